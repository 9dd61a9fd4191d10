"""Plots of gradient norms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST_BARS = 40


def plot_norms(by_tap: Mapping[str, np.ndarray], by_parameter: Mapping[str, float]) -> Any:
    """Curves for the taps that have steps, and bars for the others and for the parameters."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: pip install 'gradkit[plot]'.") from error
    curves = {name: norms.ravel() for name, norms in by_tap.items() if norms.ndim}
    bars = {name: float(norms) for name, norms in by_tap.items() if not norms.ndim}
    bars |= by_parameter
    panels: Any = [(draw, data) for draw, data in ((_curves, curves), (_bars, bars)) if data]
    if not panels:
        raise ValueError("There is nothing to plot: the loss has no tap and no parameter.")
    size = (5.5 * len(panels), max(3.5, 0.22 * min(len(bars), _MOST_BARS) + 1))
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=size, squeeze=False, layout="constrained"
    )
    for ax, (draw, data) in zip(axes[0], panels, strict=True):
        draw(ax, data)
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # a notebook shows the returned figure, and would show it twice
    return figure


def _curves(ax: Any, curves: Mapping[str, np.ndarray]) -> None:
    for name, norms in curves.items():
        shown = np.where(np.isfinite(norms) & (norms > 0), norms, np.nan)
        (line,) = ax.plot(shown, marker=".", markersize=4, label=name)
        # A log scale has no place for these, so they go on the frame.
        for height, marker, what, steps in (
            (0, "|", "zero", norms == 0),
            (1, "x", "not finite", ~np.isfinite(norms)),
        ):
            if steps.any():
                style = {"color": line.get_color(), "clip_on": False, "label": f"{name}: {what}"}
                at = np.flatnonzero(steps)
                ax.plot(at, [height] * len(at), marker, transform=ax.get_xaxis_transform(), **style)
    if any(((x > 0) & np.isfinite(x)).any() for x in curves.values()):
        ax.set_yscale("log")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.set(xlabel="step", ylabel="norm of the cotangent", title="By step")
    ax.grid(alpha=0.3)
    ax.legend()


def _bars(ax: Any, bars: Mapping[str, float]) -> None:
    title = "By parameter"
    if len(bars) > _MOST_BARS:
        order = sorted(bars, key=lambda name: np.nan_to_num(bars[name], nan=np.inf))
        extremes = {*order[: _MOST_BARS // 2], *order[-_MOST_BARS // 2 :]}
        title += f": the least and the greatest of {len(bars)}"
        bars = {name: norm for name, norm in bars.items() if name in extremes}
    drawn = [norm if 0 < norm < np.inf else np.nan for norm in bars.values()]
    ax.barh(range(len(bars)), drawn)
    if not np.isnan(drawn).all():
        ax.set(xscale="log", xlim=(np.nanmin(drawn) / 30, np.nanmax(drawn) * 3))
    for row, norm in enumerate(bars.values()):
        if np.isnan(drawn[row]):
            ax.text(0.01, row, f"{norm:g}", transform=ax.get_yaxis_transform(), va="center")
    ax.set_yticks(range(len(bars)), list(bars))
    ax.set(xlabel="norm of the gradient", title=title, ylim=(len(bars) - 0.5, -0.5))
    ax.grid(alpha=0.3, axis="x")

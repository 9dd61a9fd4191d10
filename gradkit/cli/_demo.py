"""`gradkit demo`: train on a text, and report."""

import sys
import time
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import jax
import numpy as np
import optax

import gradkit as gk
from gradkit.cli import _model
from gradkit.cli._text import InputError, read_text

BATCH, WINDOW = 32, 64
# Nine tenths of the text must fill one batch.
LEAST_CHARS = -(-(BATCH * WINDOW + 1) * 10 // 9)


def demo(path: Path | None, steps: int, out: Path) -> None:
    """Trains on the first 90% of the text, and scores the rest."""
    text = _python_help() if path is None else read_text(path)
    if len(text) < LEAST_CHARS:
        raise InputError(
            f"{path} is too short: it has {len(text):,} characters, and the demo needs "
            f"{LEAST_CHARS:,}."
        )
    can_plot = find_spec("matplotlib") is not None
    if can_plot:
        _make_folder(out)  # before the training, not after it
    alphabet, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    train, held_out = np.split(ids.astype(np.int32), [len(ids) * 9 // 10])
    print(f"Text: {len(text):,} characters, {len(alphabet)} distinct", flush=True)

    init_key, sample_key = jax.random.split(jax.random.key(0))
    params = _model.init(init_key, len(alphabet))
    started = time.perf_counter()
    result = gk.fit(
        _model.loss,
        params,
        optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.adam(optax.cosine_decay_schedule(1.2e-2, steps, 0.05)),
        ),
        cycle(gk.recurrence.token_windows(train, BATCH, WINDOW)),
        carry=_model.blank_state(BATCH),
        steps=steps,
    )
    seconds = time.perf_counter() - started

    held_out_loss = float(_model.evaluate(result.params, held_out))
    written = _model.sample(result.params, sample_key, held_out[:WINDOW], 400)
    print(f"Held-out loss: {held_out_loss:.3f} nats per character, on the last 10%")
    print(
        f"Speed: {steps * BATCH * WINDOW / seconds:,.0f} characters per second "
        f"({steps} steps in {seconds:.1f} s, compiling included)"
    )
    print(f"Sample:\n{_printable(''.join(map(chr, alphabet[np.asarray(written)])))}\n")
    if can_plot:
        _plot(result.losses, held_out_loss, out / "loss.png")
        print(f"Plot: {out / 'loss.png'}")
    else:
        print("Plot: none, since matplotlib is not installed")


def _python_help() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}.") from None


def _printable(text: str) -> str:
    """Replaces what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def _plot(losses: np.ndarray, held_out_loss: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(1, len(losses) + 1), losses, linewidth=1, label="training batch")
    axes.plot(len(losses), held_out_loss, "o", label=f"held-out text: {held_out_loss:.3f}")
    axes.set(xlabel="step", ylabel="loss (nats per character)", title="Character-level LSTM")
    axes.legend()
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None

"""`gk.recurrence.explain`, which plans each loop of a function as lowering would."""

import os
from collections.abc import Callable

import jax

from gradkit._core import PyTree
from gradkit._jaxpr import Path, Scan, Site, kinds, nested, pruned, traced_call, user_lines
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._found import ScanInfo, lax_scans
from gradkit.recurrence._schedule import PLATFORMS, Target, decide, describe


def explain(fn: Callable[..., PyTree], *args: PyTree, platform: str | None = None) -> str:
    """Says, for each `gk.scan` in `fn(*args)`, which products leave the loop, which stay, and why.

    It also lists each `lax.scan`, as `where` in `gk.replace_scans` would see it. Nothing is
    compiled or run. The text is for people, and its wording may change.

    Args:
        fn: A function that has scans. Pass `jax.grad(loss)` to see the backward loops too.
        *args: Example arguments for `fn`.
        platform: "cpu", "gpu" or "tpu", which this machine need not have. The default is the
            platform that JAX uses.

    Returns:
        One heading for each `gk.scan`, and under it one line for each of the step's products,
        and one for each stage that says which method runs it, and why others do not.
        After those comes one line for each `lax.scan`.

    Example:
        >>> def run(w, xs):
        ...     return gk.scan(lambda h, x: (jnp.tanh(x @ w + h @ w), None), xs[0], xs)[0]
        >>> text = gk.recurrence.explain(run, jnp.eye(128), jnp.ones((64, 8, 128)), platform="gpu")
        >>> print([line.split()[0] for line in text.splitlines()])
        ['Loop', 'moves', 'stays', 'Stage']
    """
    platform = platform or jax.default_backend()
    if platform not in PLATFORMS:
        raise ValueError(f'platform must be "cpu", "gpu" or "tpu", but is {platform!r}.')
    target = Target(PLATFORMS[platform])
    program, _ = traced_call(lambda: fn(*args))
    # jit removes dead code before the loops are planned.
    paths = (path for path in nested(pruned(program).jaxpr.eqns) if path[-1] in kinds.GRADKIT_SCAN)
    texts = []
    for number, path in enumerate(paths, 1):
        params = path[-1].params
        loop = Scan.of(params)
        decision = decide(loop, target, params["memory_budget"], BACKENDS, params["method"])
        texts.append(f"Loop {number} ({_place(path)}): {describe(loop, decision)}")
    scans = list(lax_scans(program))
    infos = [ScanInfo.of(site.path) for site in scans]
    texts += [_describe_lax_scan(site, infos) for site in scans]
    return "\n".join(texts) or "There is no loop that gk.scan could split."


def _place(path: Path) -> str:
    info = ScanInfo.of(path)
    return f"{os.path.basename(info.file)}:{info.line}"


def _describe_lax_scan(site: Site, scans: list[ScanInfo]) -> str:
    info, own = ScanInfo.of(site.path), user_lines(site.path)
    text = f"lax.scan of {info}"
    alike = [other.callers for other in scans if str(other) == str(info)]
    telling = [place for place in info.callers if not all(place in each for each in alike)]
    users = [f"{line.file}:{line.number}" for line in own[:1]]
    if shown := [place for place in info.callers if place in (*users, *telling[:1])]:
        text += f", called from {' and '.join(shown)}"
    return f"{text}, inside {site.obstacle()}" if site.barriers else text

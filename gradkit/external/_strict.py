"""`external.strict`: follow each scene's tag through a program, and refuse where two meet."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import SCANS, Loop, bodies, called, closed, evaluate, traced_call
from gradkit.external._tags import UNKNOWN, Identity, assert_p, is_library, tag_p, users_line

# Calls that `called` leaves closed, by the parameter that holds the body.
_OTHER_CALLS = {"custom_vmap_call": "call", "shard_map": "jaxpr"}
# Equations whose results are their operands, one for one.
_HANDED_ON = frozenset({"device_put", "optimization_barrier"})


def strict(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, refusing to compute any value from two scenes.

    The check reads the traced program, so it sees through every `jnp` function, `jit` and control
    flow, and costs nothing once compiled. `fn` is traced on each call, so jit the result. Plain
    arrays that `fn` is given or closes over count as from no scene, and so do gradients.

    Raises:
        ValueError: When the result is called. It names the line, and where each side came from.
    """
    if not callable(fn):
        raise TypeError(f"external.strict takes a function, but got {fn!r}.")

    @functools.wraps(fn, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        program, rebuild = traced_call(lambda: fn(*args, **kwargs))
        for tag in _Follower().run(program, []):
            _settled(tag)
        return rebuild([jnp.asarray(x) for x in evaluate(program, [])])

    return checked


@dataclass(frozen=True)
class _Site:
    """An equation, and the one whose body it is in."""

    eqn: JaxprEqn
    outer: "_Site | None"

    def located(self) -> tuple[str, JaxprEqn]:
        """The user's line, and the innermost equation that records it."""
        frames = getattr(self.eqn.source_info.traceback, "frames", [])
        line = users_line((frame.file_name, frame.line_num) for frame in frames)
        return self.outer.located() if line == UNKNOWN and self.outer else (line, self.eqn)


@dataclass(frozen=True)
class _Origin:
    """The tag of a value that was computed from what `scene` gave at `site`."""

    scene: Identity
    site: _Site

    def __str__(self) -> str:
        return f"{self.site.located()[0]}, from {self.scene}"


@dataclass(frozen=True)
class _Either:
    """The tag of a value that `site` chooses from two scenes. Reading it is the error.

    Under `grad`, the branches of a `cond` share the outputs that only the backward pass reads.
    """

    first: _Origin
    second: _Origin
    site: _Site


@dataclass
class _Reference:
    """The tag of a mutable array, which writes change."""

    tag: _Origin | None = None


def _mixing_error(first: _Origin, second: _Origin, site: _Site) -> ValueError:
    line, eqn = site.located()
    name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
    what = "a call of a scene" if eqn.primitive is tag_p else name.removeprefix("gradkit_")
    return ValueError(
        f"Values from two scenes are mixed at {line} ({what}).\n"
        f"  One comes from {first}.\n"
        f"  The other comes from {second}.\n"
        "If that is meant, pass one of them through external.sceneless."
    )


def _settled(tag: Any) -> _Origin | None:
    """The origin of a value that is read. Constants stand for themselves, and have none."""
    if isinstance(tag, _Either):
        raise _mixing_error(tag.first, tag.second, tag.site)
    tag = tag.tag if isinstance(tag, _Reference) else tag
    return tag if isinstance(tag, _Origin) else None


def _joined(tags: Iterable[Any], at: _Site) -> _Origin | None:
    origins = [origin for origin in map(_settled, tags) if origin is not None]
    for origin in origins:
        if origin.scene is not origins[0].scene:
            raise _mixing_error(origins[0], origin, at)
    return origins[0] if origins else None


def _chosen(tags: Sequence[Any], at: _Site) -> Any:
    """As `_joined`, for alternatives."""
    origins = [tag for tag in tags if isinstance(tag, _Origin)]
    clashes = [_Either(origins[0], tag, at) for tag in origins if tag.scene is not origins[0].scene]
    earlier = [tag for tag in tags if isinstance(tag, _Either)]
    return next(iter([*earlier, *clashes, *origins]), None)


@dataclass(frozen=True)
class _Follower:
    """Runs programs on tags in place of values.

    Attributes:
        outer: The equation whose body is being run.
        in_library: Whether that is a call of a library's jitted function, and stands for all
            that is inside. The lines recorded there are those of whoever called it first.
    """

    outer: _Site | None = None
    in_library: bool = False

    def run(self, body: Any, tags: Sequence[Any]) -> list[Any]:
        return evaluate(closed(body), tags, self._apply)

    def _apply(self, eqn: JaxprEqn, tags: Sequence[Any]) -> Sequence[Any]:
        at = self.outer if self.outer and self.in_library else _Site(eqn, self.outer)
        return _Follower(at, self.in_library or _is_library_call(eqn))._results(eqn, tags, at)

    def _results(self, eqn: JaxprEqn, tags: Sequence[Any], at: _Site) -> Sequence[Any]:
        name = eqn.primitive.name
        # The backward pass sums every scene's share of a gradient, which is no mistake.
        if "transpose(" in str(eqn.source_info.name_stack):
            return [None] * len(eqn.outvars)
        if eqn.primitive is tag_p:
            return [_retagged(tags[0], eqn.params["scene"], at)]
        if eqn.primitive is assert_p:
            if (origin := _settled(tags[0])) is not None:
                raise ValueError(
                    f"assert_sceneless at {at.located()[0]} got a value that comes from {origin}."
                )
            return [None]
        if body := eqn.params[_OTHER_CALLS[name]] if name in _OTHER_CALLS else called(eqn):
            return self.run(body, tags)
        if name in _HANDED_ON:
            return tags
        if name in SCANS:
            return self._scan(Loop.of(eqn.params), tags, at)
        if name == "while":
            return self._while(eqn.params, tags, at)
        if name == "cond":
            branches = [self.run(branch, tags[1:]) for branch in eqn.params["branches"]]
            return [_chosen([tags[0], *each], at) for each in zip(*branches, strict=True)]
        if name == "select_n" and "jvp(" in str(eqn.source_info.name_stack):
            return [_chosen(tags, at)]  # what vmap makes of a cond
        return self._opaque(eqn, tags, at)

    def _opaque(self, eqn: JaxprEqn, tags: Sequence[Any], at: _Site) -> list[Any]:
        """Every result depends on every operand, and on every scene that a body uses."""
        tag = _joined(tags, at)
        for body in bodies(eqn):
            tag = _joined([tag, *self.run(body, [tag] * len(body.in_avals))], at)
        if eqn.primitive.name in ("swap", "addupdate") and isinstance(tags[0], _Reference):
            tags[0].tag = tag
        is_reference = [type(var.aval).__name__ == "AbstractRef" for var in eqn.outvars]
        return [_Reference(tag) if flag else tag for flag in is_reference]

    def _scan(self, loop: Loop, tags: Sequence[Any], at: _Site) -> list[Any]:
        consts, init, xs = loop.inputs(tags)

        def step(carry: list[Any]) -> list[Any]:
            return self.run(loop.body, [*consts, *carry, *xs])

        return _fixed_point(step, init, tags, at)

    def _while(self, params: Any, tags: Sequence[Any], at: _Site) -> list[Any]:
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def step(carry: list[Any]) -> list[Any]:
            (goes_on,) = self.run(params["cond_jaxpr"], [*tags[:first], *carry])
            after = self.run(params["body_jaxpr"], [*tags[first:last], *carry])
            return [_joined([tag, goes_on], at) for tag in after]

        return _fixed_point(step, tags[last:], tags, at)


def _retagged(tag: Any, scene: Identity | None, at: _Site) -> _Origin | None:
    if scene is None:
        _settled(tag)  # too late, if two have already met
        return None
    _joined([tag, origin := _Origin(scene, at)], at)
    return origin


def _fixed_point(
    step: Callable[[list[Any]], list[Any]], init: Sequence[Any], tags: Sequence[Any], at: _Site
) -> list[Any]:
    """Repeats a loop's body until no carry, and no reference among `tags`, gains a tag."""
    references = [tag for tag in tags if isinstance(tag, _Reference)]
    carry = list(map(_settled, init))
    while True:
        before = list(map(_settled, [*carry, *references]))
        outs = step(carry)
        carry = [_joined([new, old], at) for old, new in zip(carry, outs, strict=False)]
        if list(map(_settled, [*carry, *references])).count(None) == before.count(None):
            return [*carry, *outs[len(carry) :]]


def _is_library_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit":
        return False
    source = closed(eqn.params["jaxpr"]).jaxpr.debug_info.func_src_info or ""
    return is_library(source.partition(" at ")[2].rpartition(":")[0])

"""Identity equations that mark which scene a value comes from, for `strict` to read.

They are left in every program, since `jit` may have traced a function before `strict` meets it.
They vanish when it is compiled.
"""

import itertools
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradkit._jaxpr import declare_composite, is_tracing
from gradkit.external._layout import has_gradient

UNKNOWN = "an unknown line"
_LIBRARIES = (Path(jax.__file__).parent, Path(__file__).parent.parent)
_CONTEXTLIB = str(Path(sysconfig.get_path("stdlib"), "contextlib.py"))


@dataclass(frozen=True, eq=False)
class Identity:
    """Stands for one scene, without keeping its engine alive."""

    name: str
    made_at: str
    number: int = field(default_factory=itertools.count(1).__next__)  # one line may make many

    def __repr__(self) -> str:
        return f"the {self.name} scene made at {self.made_at} (number {self.number})"

    def __deepcopy__(self, _: Any) -> Self:
        return self


def is_library(file: str) -> bool:
    """Whether a source file is JAX's or gradkit's."""
    return file == _CONTEXTLIB or any(map(Path(file).is_relative_to, _LIBRARIES))


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """The first (file, line) that is the user's, as "file:line"."""
    return next((f"{f}:{line}" for f, line in frames if not is_library(f)), UNKNOWN)


def tagged(tree: Any, scene: Identity | None) -> Any:
    """`tree`, marked as coming from `scene`, or from none."""
    return _marked(tree, tag_p, scene=scene)


def asserted(tree: Any) -> Any:
    """`tree`, marked as having to come from no scene."""
    return _marked(tree, assert_p)


def _marked(tree: Any, primitive: Primitive, **params: Any) -> Any:
    if not is_tracing():
        return tree
    return jax.tree.map(
        lambda x: primitive.bind(x, **params)[0] if isinstance(x, jax.Array) else x, tree
    )


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        still = isinstance(tangents[0], ad.Zero) or not has_gradient(jax.typeof(primals[0]))
        outs = primitive.bind(*primals, **params)
        return outs, list(tangents) if still else primitive.bind(*tangents, **params)

    def batch(_: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        return primitive.bind(*args, **params), dims

    primitive.multiple_results = True
    primitive.def_impl(lambda x, **_: [x])
    primitive.def_abstract_eval(lambda x, **_: [x])
    mlir.register_lowering(primitive, lambda ctx, x, **_: [x])
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = lambda cotangents, x, **_: cotangents
    batching.fancy_primitive_batchers[primitive] = batch
    declare_composite(primitive)
    return primitive


tag_p = _identity("gradkit_scene")
assert_p = _identity("gradkit_assert_sceneless")

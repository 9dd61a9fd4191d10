"""Forward mode for an external function whose bprop is differentiable in reverse mode.

`jax.hessian` is forward mode over reverse mode, so it needs a jvp of the function and one of its
bprop. Neither has to be written. A bprop is linear in `dout`, so its own pullback by `dout` is the
function's jvp. And a Hessian is symmetric, so the bprop's pullback by the inputs is its jvp too.
"""

from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp

from gradkit._core import PyTree, Value, cast_like, is_inexact, merge, select, tree_like
from gradkit.external._layout import Layout, inexact_leaves
from gradkit.rules import Op, _call_op, _Definition

USE_JVP = (
    "This call is a derivative of outside code, and only one that jax.jvp takes can be transposed. "
    "Write a Hessian-vector product as jax.jvp(jax.grad(f), (x,), (v,))[1]."
)


def transposed_bprop(
    bprop: Callable[..., PyTree],
    inputs: PyTree,
    tangents: PyTree,
    out: PyTree,
    /,
    **attributes: object,
) -> PyTree:
    """The tangent of `out`, from the function's differentiable `bprop`."""
    blank = jax.tree.map(jnp.zeros_like, out)

    def gradients(douts: list[Value]) -> list[Value]:
        return _filled(bprop(*inputs, out, _with_inexact(blank, douts), **attributes), inputs)

    _, pullback = jax.vjp(gradients, inexact_leaves(blank))
    return Layout.of(out, "out").build_gradient(pullback(inexact_leaves(tangents))[0])


def reversible_transposed_bprop(
    bprop: Op, inputs: PyTree, tangents: PyTree, out: PyTree, /, **attributes: object
) -> PyTree:
    """As `transposed_bprop`, with a pullback that needs no derivative of `bprop`'s own bprop."""

    def tangent(inputs: PyTree, tangents: PyTree, out: PyTree) -> PyTree:
        return transposed_bprop(bprop, inputs, tangents, out, **attributes)

    def pullback(inputs: PyTree, tangents: PyTree, out: PyTree, _: PyTree, d: PyTree) -> PyTree:
        dout = _with_inexact(jax.tree.map(jnp.zeros_like, out), inexact_leaves(d))
        grads, through = jax.vjp(
            lambda inputs, out: _filled(bprop(*inputs, out, dout, **attributes), inputs),
            inputs,
            out,
        )
        d_inputs, d_out = through(inexact_leaves(tangents))
        return d_inputs, Layout.of(tangents, "tangents").build_gradient(grads), d_out

    def refuse(*_: PyTree) -> NoReturn:
        raise TypeError(
            f"Forward mode over forward mode would need a derivative of the bprop of {bprop.name!r}"
            ", which runs outside JAX. Take one of the two in reverse mode, as jax.hessian does."
        )

    arguments = {"inputs": inputs, "tangents": tangents, "out": out}
    definition = _Definition(bprop.name, tangent, pullback, refuse, transpose_remedy=USE_JVP)
    return _call_op(definition, arguments, {})


def hessian_symmetric_jvp(
    bprop: Op, args: PyTree, tangents: PyTree, grads: PyTree, /, **attributes: object
) -> PyTree:
    """The jvp of an op that is some function's exact bprop, from its own bprop.

    Args:
        args, tangents: The function's inputs, `out` and `dout`, and their tangents. That of `out`
            follows from those of the inputs, and is not read.
        grads: What `bprop` returned for `args`.
    """
    assert bprop.bprop is not None
    *inputs, out, dout = args
    direction = _shaped_like(grads, inexact_leaves(tangents[:-2]), inputs)
    *by_inputs, by_out, _ = bprop.bprop(*args, grads, direction, **attributes)
    # What reaches `out` goes on to the inputs through the bprop, as the tangent of `dout` does.
    onward = map(jnp.add, _filled([by_out], [out]), inexact_leaves(tangents[-1]))
    rest = bprop(*inputs, out, _with_inexact(dout, list(onward)), **attributes)
    total = map(jnp.add, _filled(by_inputs, inputs), _filled(rest, inputs))
    return _shaped_like(grads, list(total), inputs)


def _with_inexact(tree: PyTree, new: list[Value]) -> PyTree:
    """`tree`, with `new` in place of its float and complex leaves."""
    leaves = jax.tree.leaves(tree)
    flags = list(map(is_inexact, leaves))
    return tree_like(tree, merge(flags, new, select(leaves, flags, False)))


def _entries(grads: PyTree, inputs: PyTree) -> list[Value]:
    """A gradient or None for each leaf of `inputs`, from what a bprop returned."""
    layout = Layout.of(tuple(inputs), "inputs")
    return layout.flatten_derivative(tuple(grads) if isinstance(grads, list) else grads, "A bprop")


def _filled(grads: PyTree, inputs: PyTree) -> list[Value]:
    """A gradient for each float or complex leaf of `inputs`, with zeros in place of None."""
    pairs = zip(_entries(grads, inputs), jax.tree.leaves(inputs), strict=True)
    return [
        jnp.zeros_like(x) if d is None else cast_like(jnp.asarray(d), x)
        for d, x in pairs
        if is_inexact(x)
    ]


def _shaped_like(grads: PyTree, new: list[Value], inputs: PyTree) -> PyTree:
    """`grads`, with the arrays `new`, of which there is one for each inexact leaf of `inputs`."""
    rest = iter(new)
    each = [next(rest) if is_inexact(x) else None for x in jax.tree.leaves(inputs)]
    pairs = zip(_entries(grads, inputs), each, strict=True)
    return tree_like(
        grads,
        [jnp.zeros_like(d) if x is None else cast_like(x, d) for d, x in pairs if d is not None],
    )

"""Read a PyTorch graph, and run its backward pass without leaving gradients behind."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

from gradkit._core import PyTree
from gradkit.external._torch._tensors import Node, Tensor, pytorch


def nodes(outs: PyTree) -> Iterator[Node]:
    """Each node of the graph that led to the tensors in a pytree."""
    pending: list[Node] = [getattr(y, "grad_fn", None) for y in jax.tree.leaves(outs)]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


def custom_nodes(outs: PyTree) -> list[Node]:
    """Those of the `nodes` that belong to a custom `Function`."""
    kind = pytorch().autograd.function.BackwardCFunction
    return [node for node in nodes(outs) if isinstance(node, kind)]


def leaves(graph: Iterable[Node]) -> list[Tensor]:
    """The tensors that these nodes accumulate gradients in."""
    return [node.variable for node in graph if type(node).__name__ == "AccumulateGrad"]


def gradients(
    ys: Sequence[Tensor],
    sources: Sequence[Tensor],
    dys: Sequence[Tensor],
    check: Callable[[PyTree], None],
) -> Sequence[Tensor]:
    """As `torch.autograd.grad`, even if a custom `Function` runs a backward pass of its own.

    A reentrant checkpoint does. What such a pass finds goes to each leaf's `grad`, so the outer
    pass has to do the same.

    Args:
        check: Is called with `ys`, and with the results of each reentrant checkpoint.
    """
    autograd = pytorch().autograd
    if not custom_nodes(ys):
        check(ys)
        return autograd.grad(ys, sources, dys, allow_unused=True)
    before = {id(x): (x, None) for x in sources}

    def set_aside(outs: PyTree) -> PyTree:
        check(outs)
        for leaf in leaves(graph := list(nodes(outs))):
            if id(leaf) not in before:
                before[id(leaf)], leaf.grad = (leaf, leaf.grad), None
        for node in graph:
            if hasattr(node, "run_function"):  # a checkpoint, whose graph does not exist yet
                node.run_function = partial(recomputed, node.run_function)
        return outs

    def recomputed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PyTree:
        return set_aside(fn(*args, **kwargs))

    try:
        # A tensor that the function closes over may have a graph, which its owner still needs.
        autograd.backward(set_aside(ys), dys, retain_graph=True)
        return [x.grad for x in sources]
    finally:
        for leaf, grad in before.values():
            leaf.grad = grad

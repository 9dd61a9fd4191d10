"""Derivatives of any order in PyTorch, as a chain of pullbacks and pushforwards.

Each link differentiates the results of the chain before it, by that chain's arguments, and adds
its cotangents or tangents to those arguments. A pushforward is the pullback of a pullback by its
cotangents, since far more of PyTorch has a second backward pass than has forward mode.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from gradkit._core import select
from gradkit.external._calls import import_extra
from gradkit.external._torch._graph import custom_nodes
from gradkit.external._torch._tensors import Node, Tensor, pytorch


class Link(NamedTuple):
    """One differentiation.

    Attributes:
        reverse: Whether it is a pullback, and not a pushforward.
        perturbed: For each argument so far, whether it is by that one.
    """

    reverse: bool
    perturbed: tuple[bool, ...]


def evaluate_chain(chain: Sequence[Link], outs: list[Tensor], args: list[Tensor]) -> list[Tensor]:
    """The results of `chain`, on the graph from a function's inputs to its inexact `outs`.

    `args` holds the leaves of those inputs, and then the cotangents or tangents of each link.
    """
    for i, (reverse, perturbed) in enumerate(chain, 1):
        sources, keep = select(args[: len(perturbed)], perturbed), i < len(chain)
        vectors = list(islice(args[len(perturbed) :], len(outs if reverse else sources)))
        outs = (pulled if reverse else pushed)(outs, sources, vectors, keep)
    return outs


def pulled(ys: list[Tensor], xs: list[Tensor], dys: list[Tensor], keep: bool) -> list[Tensor]:
    """The cotangents of `xs` by JAX's convention, which can be differentiated if `keep` is set."""
    torch = pytorch()
    roots = [(y, dy.to(y).conj()) for y, dy in zip(ys, dys, strict=True) if y.requires_grad]
    if not roots or not xs:
        return list(map(torch.zeros_like, xs))
    outs, douts = zip(*roots, strict=True)
    with _refusing_cut_graphs(custom_nodes(outs) if keep else []):
        grads = torch.autograd.grad(
            outs, xs, douts, allow_unused=True, retain_graph=True, create_graph=keep
        )
    pairs = zip(grads, xs, strict=True)
    return [torch.zeros_like(x) if d is None else d.to_dense().conj() for d, x in pairs]


def pushed(ys: list[Tensor], xs: list[Tensor], dxs: list[Tensor], keep: bool) -> list[Tensor]:
    """The tangents of `ys`, which can be differentiated if `keep` is set."""
    dys = [pytorch().zeros_like(y, requires_grad=True) for y in ys]
    return pulled(pulled(ys, xs, dys, True), dys, dxs, keep)


@contextmanager
def differentiable_kernels() -> Iterator[None]:
    """Keeps PyTorch from the fused attention kernels, which have no second backward pass."""
    attention = import_extra("torch.nn.attention", "torch")
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        yield


@contextmanager
def _refusing_cut_graphs(custom: list[Node]) -> Iterator[None]:
    """Raises if the backward pass of one of these nodes records no graph.

    `torch.autograd.grad` would take its derivative to be zero, even under `once_differentiable`.
    """

    def watch(node: Node) -> Node:
        name = type(node).__name__.removesuffix("Backward")

        def check(grads: Sequence[Tensor], douts: Sequence[Tensor]) -> None:
            if any(d is not None and d.requires_grad for d in douts) and any(
                d is not None
                and (d.grad_fn.name().endswith("Error") if d.grad_fn else not d.requires_grad)
                for d in grads
            ):
                raise RuntimeError(
                    f"The backward method of {name} is not differentiable, which second "
                    "derivatives need, as forward mode does without a jvp method. Write it in "
                    "PyTorch operations on its arguments, without once_differentiable, and return "
                    "None for a gradient of zero."
                )

        return node.register_hook(check)

    hooks = list(map(watch, custom))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()

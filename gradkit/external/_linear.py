"""Find the inputs in which an external function with `linear=True` is linear.

A linear op's bprop shows by what it reads which inputs are coefficients, such as the matrix of a
product, and the others are replaced by zeros. Host code is handed every input, and cannot close
over a traced one. So trial calls tell the two kinds apart, and the bprop gets zeros for the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree, in_double, is_inexact, norm
from gradkit.external._host_function import Attributes, HostFunction
from gradkit.external._layout import Layout, inexact_leaves


@dataclass(frozen=True)
class LinearBprop:
    """The rule `bprop` of `host`, with no gradient reading what linearity makes irrelevant."""

    host: HostFunction
    bprop: Callable[..., PyTree]

    def linear_groups(self, inputs: Sequence[PyTree], attributes: Attributes) -> list[range]:
        """For each input, the inputs with which the function is linear in it: all, itself or none.

        The answer is kept. The op asks first, while indices among the inputs may still be concrete.
        """
        return self.host.remembered(_linear_groups, inputs, attributes)

    def __call__(self, /, *args: PyTree, **attributes: object) -> PyTree:
        *inputs, out, dout = args
        groups = self.linear_groups(inputs, attributes)

        @cache
        def gradients(group: range) -> PyTree:
            point = [_blank(x) if i in group else x for i, x in enumerate(inputs)]
            return self.bprop(*point, _blank(out) if group else out, dout, **attributes)

        if len(set(groups)) == 1:
            return gradients(groups[0])
        return tuple(gradients(group)[i] for i, group in enumerate(groups))


def _blank(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_inexact(x) else x, tree)


def _linear_groups(
    host: HostFunction, inputs: Sequence[PyTree], attributes: Attributes
) -> list[range]:
    layout, rng = Layout.of(inputs, "inputs").narrowed(), np.random.default_rng(0)
    made_up = layout.trial_values([None if is_inexact(x) else x for x in jax.tree.leaves(inputs)])
    first = [np.ones_like(x) if x.dtype == bool else x for x in made_up]  # no mask hides a thing
    second = [x * rng.uniform(0.5, 0.9, x.shape) for x in first]
    owners = [i for i, x in enumerate(inputs) for _ in jax.tree.leaves(x)]
    floats = [k for k, x in enumerate(first) if is_inexact(x) and x.size]
    tolerance = max([1e-3, *(16 * float(jnp.finfo(first[k].dtype).eps) for k in floats)])

    def at(leaves: list[int], a: float, b: float) -> np.ndarray:
        """The results with these leaves at `a * first + b * second`, or NaN if the call fails."""
        point = [
            np.array(a * x + b * y, x.dtype) if k in leaves else x
            for k, (x, y) in enumerate(zip(first, second, strict=True))
        ]
        try:
            with jax.ensure_compile_time_eval():
                outs = inexact_leaves(host.forward(layout.build(point), attributes))
        except (RuntimeError, ValueError):
            return np.array(np.nan)
        return np.concatenate([0.0, *map(in_double, outs)], axis=None)

    base = at([], 1, 0)

    def is_linear(group: range) -> bool:
        leaves = [k for k in floats if owners[k] in group]
        if not 0 < norm(base) < np.inf:  # the trial shows nothing, but a lone array is the operand
            return leaves == floats and len(floats) == 1
        if not norm(at(leaves, 1, -4) - base + 4 * at(leaves, 0, 1)) <= tolerance * norm(base):
            return False
        # An array without effect may be a coefficient that acts only beyond some threshold.
        return len(leaves) == 1 or all(norm(at([k], 0, 1) - base) > 0 for k in leaves)

    def is_linear_at_extremes(group: range) -> bool:
        leaves = [k for k in floats if owners[k] in group]
        large = min(float(jnp.finfo(first[k].dtype).max) for k in floats) ** 0.25
        gaps = (norm(at(leaves, s, 0) / s - base) for s in (large, -large, 1 / large))
        return all(gap <= tolerance * norm(base) for gap in gaps)

    if is_linear(every := range(len(inputs))):
        return [every] * len(inputs)
    alone = [range(i, i + 1) for i in every]
    found = [group for group in alone if len(inputs) > 1 and is_linear(group)]
    # The claim covers only one of them. Another may be a coefficient that is clipped or floored.
    found = list(filter(is_linear_at_extremes, found)) if len(found) > 1 else found
    return [group if group in found else range(0) for group in alone]

"""What `gk.grad_flow`'s function returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from gradkit.diagnose._display import Readable, Rows
from gradkit.diagnose._plots import plot_norms


@jax.tree_util.register_pytree_node_class
class Flow(Readable, Mapping[str, Any]):
    """The cotangents of a loss, by the name of their tap. It is a pytree.

    Attributes:
        loss: The loss.
        grads: Its gradient with respect to the first argument.
    """

    def __init__(self, cotangents: dict[str, Any], depths: dict[str, int], loss: Any, grads: Any):
        self._cotangents, self._depths, self.loss, self.grads = cotangents, depths, loss, grads

    def __getitem__(self, name: str) -> Any:
        if name not in self._cotangents:
            raise KeyError(
                f"No tap is named {name!r}. There are {list(self)}. A tap is not seen inside a "
                "function with a custom rule, or one that the loss itself differentiates."
            )
        return self._cotangents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cotangents)

    def __len__(self) -> int:
        return len(self._cotangents)

    def norms(self) -> dict[str, np.ndarray]:
        """Each tap's Euclidean norm at each step, in float64 so that faint ones are not lost."""
        return {name: _norm(self[name], self._depths[name]) for name in self}

    def plot(self) -> Any:
        """A Matplotlib figure of the gradient's norm by step, and by parameter."""
        return plot_norms(self.norms(), self._by_parameter())

    def tree_flatten(self) -> tuple[Any, Any]:
        return (list(self.values()), self.loss, self.grads), tuple(self._depths.items())

    @classmethod
    def tree_unflatten(cls, depths: Any, children: Any) -> "Flow":
        values, loss, grads = children
        return cls(dict(zip(dict(depths), values, strict=True)), dict(depths), loss, grads)

    def _by_parameter(self) -> dict[str, float]:
        leaves = jax.tree.leaves_with_path(self.grads)
        return {f"grads{keystr(path)}": float(_norm(x, 0)) for path, x in leaves}

    def _layout(self) -> tuple[str, Rows]:
        if not isinstance(self.loss, (jax.Array, np.ndarray)) or isinstance(
            self.loss, jax.core.Tracer
        ):
            return f"Cotangents of {list(self)}", []
        rows = [(name, _summary(norms)) for name, norms in self.norms().items()]
        rows += [(name, f"{norm:.3g}") for name, norm in self._by_parameter().items()]
        return f"Gradient norms, at a loss of {np.mean(np.asarray(self.loss, float)):.6g}", rows


def _norm(tree: Any, depth: int) -> np.ndarray:
    arrays = [np.abs(np.asarray(x).astype(complex)) for x in jax.tree.leaves(tree)]
    return np.sqrt(sum(np.sum(x**2, tuple(range(depth, x.ndim))) for x in arrays))


def _summary(norms: np.ndarray) -> str:
    if norms.size < 2:
        return f"{norms.sum():.3g}"
    steps, flat = " x ".join(map(str, norms.shape)), norms.ravel()
    first, last, most = (f"{x:.3g}" for x in (flat[0], flat[-1], flat.max()))
    return f"{first} at the first of {steps} steps, {last} at the last, {most} at most"

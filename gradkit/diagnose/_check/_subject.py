"""The function under test, weighted to one number whose differences are summed in float64."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Flat = Callable[..., list[Any]]


def wide(x: Any) -> np.ndarray:
    """On the host, in double precision."""
    return np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else np.float64)


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.abs(x) ** 2))) if x.size else 0.0


def norm(arrays: Iterable[Any]) -> float:
    """The Euclidean norm of all elements together."""
    return float(np.linalg.norm([np.linalg.norm(np.ravel(x)) for x in arrays]))


def signs(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Random numbers of any sign or phase, none of them small."""
    size = rng.uniform(0.75, 1.25, like.shape)
    if np.iscomplexobj(like):
        return size * np.exp(2j * np.pi * rng.random(like.shape))
    return size * rng.choice([-1.0, 1.0], like.shape)


class Subject:
    """A function of float arrays near one point.

    Attributes:
        point, outputs: The inputs and the results there.
        weights: One per output. The checked number is the real part of `sum(weights * outputs)`.
        grads: The gradient of that number, as the rules give it.
        outputs_in_vjp: The results, as the forward half of the rules gives them.
        grads_noise, outputs_noise: How far both move when the inputs move by a rounding error.
        eps: The precision of the narrowest type in the function.
        rounding: The least that rounding adds to the checked number.
        size: How much it would change if every input moved by its own size.
    """

    def __init__(
        self, fn: Flat, point: Sequence[Any], rng: np.random.Generator, jit: bool, eps: float
    ) -> None:
        def backward(point: Sequence[Any], weights: Sequence[Any]) -> Any:
            outputs, pullback = jax.vjp(fn, *point)
            return outputs, pullback(list(weights))

        self.fn, self.dtypes, self.eps = fn, [x.dtype for x in point], eps
        self.arrays = [jnp.asarray(x, x.dtype) for x in point]  # not weak, so one compile serves
        self._forward = jax.jit(fn) if jit else fn
        self._backward = jax.jit(backward) if jit else backward
        results = self._forward(*self.arrays)
        self.point, self.outputs = list(map(wide, point)), list(map(wide, results))

        # Each output counts as much as any other, whatever its size.
        sizes = [size if 0 < (size := rms(y)) < np.inf else 1.0 for y in self.outputs]
        self.cotangents = [
            jnp.asarray(signs(rng, y) * min(sizes) / size, result.dtype)
            for y, size, result in zip(self.outputs, sizes, results, strict=True)
        ]
        self.weights = list(map(wide, self.cotangents))
        self.outputs_in_vjp, self.grads = self._both(self.arrays)
        nudged = [self._both(self._nudged(rng)) for _ in range(2)]
        self.outputs_noise = _spread(self.outputs_in_vjp, [outputs for outputs, _ in nudged])
        self.grads_noise = _spread(self.grads, [grads for _, grads in nudged])
        self.rounding = eps / 4 * norm(map(np.multiply, self.weights, self.outputs))
        self.size = norm(np.nan_to_num(g) * x for g, x in zip(self.grads, self.point, strict=True))

    def moved(self, leaf: int, shift: np.ndarray) -> np.ndarray:
        """The nearest input that the leaf's dtype can hold."""
        return np.asarray(self.point[leaf] + shift).astype(self.dtypes[leaf])

    def change(self, leaf: int, value: np.ndarray) -> float:
        """How much the checked number changes when one input becomes `value`."""
        outputs = self._forward(*self._with(leaf, value))
        triples = zip(self.weights, outputs, self.outputs, strict=True)
        return float(sum(np.sum(w * (wide(new) - old)).real for w, new, old in triples))

    def grad_at(self, leaf: int, value: np.ndarray) -> np.ndarray:
        """The gradient of one input when it is `value`."""
        return wide(self._backward(self._with(leaf, value), self.cotangents)[1][leaf])

    def _with(self, leaf: int, value: np.ndarray) -> list[Any]:
        new = jax.device_put(
            value, self.arrays[leaf].sharding if self.arrays[leaf].committed else None
        )
        return [*self.arrays[:leaf], new, *self.arrays[leaf + 1 :]]

    def _both(self, point: Sequence[Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        outputs, grads = self._backward(point, self.cotangents)
        return list(map(wide, outputs)), list(map(wide, grads))

    def _nudged(self, rng: np.random.Generator) -> list[Any]:
        shifts = [
            2 * float(jnp.finfo(dtype).eps) * np.abs(x) * signs(rng, x)
            for x, dtype in zip(self.point, self.dtypes, strict=True)
        ]
        return [self._with(i, self.moved(i, shift))[i] for i, shift in enumerate(shifts)]


def _spread(centre: list[np.ndarray], others: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.fmax.reduce([np.abs(o[i] - x) for o in others]) for i, x in enumerate(centre)]

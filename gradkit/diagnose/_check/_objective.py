"""The function under test, reduced to one number: a randomly weighted sum of its results.

The results are subtracted first and summed afterwards, in float64, so the sum adds no rounding.
"""

from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradkit._core import PyTree, Value, displaced, in_double, norm, widened
from gradkit._jaxpr import pointing_to_reverse_mode
from gradkit.diagnose._check._widen import in_float32

# From the arrays that are checked to the float and complex arrays among the results.
FlatFunction = Callable[..., list[Value]]


def rms(x: np.ndarray) -> float:
    """The root mean square of the entries, or 0 if there are none."""
    return float(np.sqrt(np.mean(np.abs(x) ** 2))) if x.size else 0.0


def random_direction(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    """Random numbers in the shape of `like`, of any sign or phase and of a size near 1."""
    size = rng.uniform(0.75, 1.25, like.shape)
    if np.iscomplexobj(like):
        return size * np.exp(2j * np.pi * rng.random(like.shape))
    return size * rng.choice([-1.0, 1.0], like.shape)


class Objective:
    """A function of float arrays near one point, and the weighted sum of its results.

    Attributes:
        given: The point, in its own dtypes.
        inputs, arrays: The point, in the dtypes in which it is moved, for NumPy and for JAX.
        max_step: The farthest that any element may be moved.
        point, outputs: The point and the results there, in double precision.
        weights: One for each output. The objective is the real part of `sum(weights * outputs)`.
        cotangents: The weights, as JAX arrays in the dtypes of the results.
        grads: The gradient of the objective, as the rules give it.
        outputs_in_vjp: The results, as the forward half of the rules gives them.
        grads_noise, outputs_noise: How far both change when the inputs move by a rounding error.
        own_grads: `grads` in the function's own dtypes, if it is otherwise run in float32, or None.
        eps: The machine epsilon of the narrowest dtype that the function is run in.
        magnitude: The norm of the objective's terms.
        rounding: The least that rounding adds to the objective.
        size: How much the objective would change if every input moved by its own size.
    """

    def __init__(
        self,
        fn: FlatFunction,
        point: Sequence[Value],
        rng: np.random.Generator,
        jit: bool,
        eps: float,
        max_step: float,
        widen: bool = False,
    ) -> None:
        """With `widen`, narrower floats become float32, or a `CannotWidenError` is raised."""

        @pointing_to_reverse_mode()
        def backward(point: Sequence[Value], weights: Sequence[Value]) -> PyTree:
            outputs, pullback = jax.vjp(fn, *point)
            return outputs, pullback(list(weights))

        self.fn, self.max_step, self._jit, self._widen = fn, max_step, jit, widen
        self.eps = float(np.finfo(np.float32).eps) if widen else eps
        self.given = [jnp.asarray(x, x.dtype) for x in point]  # not weak, so one compile serves
        self.arrays = self.as_run(self.given)
        self.inputs = list(map(np.asarray, self.arrays))
        self._forward = self.compiled(fn, *self.given)
        results = self._forward(*self.arrays)
        self.point, self.outputs = list(map(in_double, point)), list(map(in_double, results))

        # Each output counts as much as any other, whatever its size.
        sizes = [size if 0 < (size := rms(y)) < np.inf else 1.0 for y in self.outputs]
        types = jax.eval_shape(fn, *self.given) if widen else results
        self.cotangents = [
            jnp.asarray(random_direction(rng, y) * min(sizes) / size, result.dtype)
            for y, size, result in zip(self.outputs, sizes, types, strict=True)
        ]
        self.weights = list(map(in_double, self.cotangents))
        self._backward = self.compiled(backward, self.given, self.cotangents)
        self.outputs_in_vjp, self.grads = self._outputs_and_grads(self.arrays)
        nudged = [self._outputs_and_grads(self._nudged(rng)) for _ in range(2)]
        self.outputs_noise = _spread(self.outputs_in_vjp, [outputs for outputs, _ in nudged])
        self.grads_noise = _spread(self.grads, [grads for _, grads in nudged])
        self.magnitude = _joint_norm(map(np.multiply, self.weights, self.outputs))
        self.rounding = self.eps / 4 * self.magnitude
        self.size = _joint_norm(map(np.multiply, map(np.nan_to_num, self.grads), self.point))
        own = jax.jit(backward)(self.given, self.cotangents)[1] if widen else None
        self.own_grads = own and list(map(in_double, own))

    @property
    def is_narrow(self) -> bool:
        """Whether the function is run in a float of fewer than 32 bits."""
        return self.eps > float(np.finfo(np.float32).eps)

    def compiled(self, fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
        """`fn`, for arguments like `as_run(args)`."""
        return in_float32(fn, *args) if self._widen else jax.jit(fn) if self._jit else fn

    def as_run(self, arrays: Sequence[Value]) -> list[Value]:
        """Arrays in the dtypes in which the function is run."""
        return list(map(widened, arrays) if self._widen else arrays)

    def change(self, leaf: int, value: np.ndarray) -> float:
        """How much the objective changes when the input at index `leaf` becomes `value`."""
        outputs = self._forward(*self._with(leaf, value))
        triples = zip(self.weights, outputs, self.outputs, strict=True)
        return float(sum(np.sum(w * (in_double(new) - old)).real for w, new, old in triples))

    def grad_at(self, leaf: int, value: np.ndarray) -> np.ndarray:
        """The gradient of the input at index `leaf`, when that input is `value`."""
        return self._outputs_and_grads(self._with(leaf, value))[1][leaf]

    def _with(self, leaf: int, value: np.ndarray) -> list[Value]:
        new = jax.device_put(
            value, self.arrays[leaf].sharding if self.arrays[leaf].committed else None
        )
        return [*self.arrays[:leaf], new, *self.arrays[leaf + 1 :]]

    def _outputs_and_grads(
        self, point: Sequence[Value]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        outputs, grads = self._backward(list(point), self.as_run(self.cotangents))
        return list(map(in_double, outputs)), list(map(in_double, grads))

    def _nudged(self, rng: np.random.Generator) -> list[Value]:
        """The inputs, each moved at random by about one rounding error."""
        ulps = 2 / 3 if self.is_narrow else 2
        shifts = [
            ulps * float(jnp.finfo(given.dtype).eps) * np.abs(x) * random_direction(rng, x)
            for x, given in zip(self.point, self.inputs, strict=True)
        ]
        shifts = [shift * (np.abs(shift) < self.max_step / 2) for shift in shifts]
        nudged = map(displaced, self.inputs, shifts)
        return [self._with(i, value)[i] for i, value in enumerate(nudged)]


def _joint_norm(arrays: Iterable[np.ndarray]) -> float:
    return norm([norm(x) for x in arrays])


def _spread(centre: list[np.ndarray], others: list[list[np.ndarray]]) -> list[np.ndarray]:
    """For each entry of each array in `centre`, its largest distance from one in `others`."""
    return [np.fmax.reduce([np.abs(o[i] - x) for o in others]) for i, x in enumerate(centre)]

"""Find the states of one recurrence at all steps of a block.

A guess h is improved by solving d[t] = a[t] d[t - 1] + f(h[t - 1]) - h[t] and adding d, where f is
the step and a its Jacobian. The residual always comes from the step itself, so a rounded or rough
Jacobian can only slow the iteration down. At the end each state is checked against the step, and
from the first that is off by more than rounding, the steps run one at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from gradkit._core import Leaves, PyTree
from gradkit._jaxpr import Apply, bind, kinds, nested, read, varying, varying_axes
from gradkit.recurrence._backends.parallel._affine import linear_part
from gradkit.recurrence._backends.parallel._linear_scan import (
    Blocks,
    Coefficients,
    Diagonal,
    linear_scan,
)
from gradkit.recurrence._backends.parallel._recurrences import Recurrence

# One step's inputs, or a stack of those of all steps.
Rows = dict[Var, Array]

# With more entries in a block, Newton's method takes only the diagonal of the Jacobian.
WIDEST_BLOCK = 32
MOST_ITERATIONS = 100
# The residuals that end the iteration, and that pass the check, in units of the dtype's epsilon.
_CONVERGED, _ACCEPTED = 8, 32
# The number of steps on either side whose states count as a state's neighbours.
_NEAR = 4
# These pass on a NaN in any entry that they read. Other equations may drop an entry.
_KEEPS_NAN = kinds.ARITHMETIC | kinds.IDENTITIES | kinds.VIEWS
_KEEPS_PLACES = kinds.ELEMENTWISE | kinds.RESHAPE | kinds.SQUEEZE


class Solver:
    """Solves a recurrence from `first`, its leaves before the block, over `size` steps.

    `rows` holds stacks in the order the steps run. A method that solves returns the leaves before
    each step, as stacks (size, ...).
    """

    def __init__(
        self, recurrence: Recurrence, invariants: Rows, rows: Rows, first: Leaves, size: int
    ) -> None:
        self._recurrence, self._invariants = recurrence, invariants
        self._first, self._size = first, size
        self._inputs, self._rows = list(rows), list(rows.values())

    def by_delay(self) -> Leaves:
        """For a recurrence that does not read its own state."""
        after = self._each_step(lambda row: self._next(self._first, row))
        return list(map(_shifted, self._first, after))

    def step_by_step(self) -> Leaves:
        """In an ordinary loop."""

        def body(state: Leaves, row: Leaves) -> tuple[Leaves, Leaves]:
            return self._next(state, row), state

        first: Leaves = list(self._first)
        return lax.scan(body, first, self._rows, self._size)[1]

    def affine(self, checked: bool) -> Leaves:
        """For an affine recurrence. Only if it is `checked` can the time depend on the data."""
        start = self._start
        if not self._recurrence.is_inexact:
            zeros = lax.broadcast(jnp.zeros_like(start), [self._size])
            return self._leaves(linear_scan(self._affine_coefficients(), self._images(zeros)))

        def improve(_: Array, states: Array) -> Array:
            residual = jnp.where(jnp.isfinite(states), self._images(states) - states, 0)
            return states + linear_scan(self._affine_coefficients(), residual)

        # A lane that starts at rest stays there exactly, even if the equilibrium is unstable.
        moves = self._each_step(lambda row: (self._packed_next(start, row) != start).any(0))
        position = lax.broadcasted_iota(jnp.int32, moves.shape, 0)
        at_rest = position < jnp.where(moves, position, self._size).min(0, keepdims=True)
        # The second pass mends what rounding a coefficient such as 1 - dt has cost.
        states = lax.fori_loop(0, 2, improve, jnp.where(at_rest[:, None], start[None], 0))
        return self._leaves(self._finished(states) if checked else states)

    def newton(self) -> Leaves:
        """For any recurrence on floating-point numbers."""

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            states, count, _ = state
            images = self._images(states)
            new = states + linear_scan(self._jacobians(states), images - states)
            converged = self._are_settled(states, images, _CONVERGED).all()
            return jnp.where(jnp.isfinite(new), new, guess), count + 1, converged

        guess = lax.broadcast(self._start, [self._size])
        init = varying((guess, jnp.int32(0), jnp.bool(False)), varying_axes(guess))
        states, *_ = lax.while_loop(lambda s: ~s[2] & (s[1] < MOST_ITERATIONS), improve, init)
        return self._leaves(self._finished(states))

    @property
    def _start(self) -> Array:
        return self._recurrence.pack(self._first)

    def _env(self, row: Sequence[Array]) -> Rows:
        return self._invariants | dict(zip(self._inputs, row, strict=True))

    def _next(self, leaves: Leaves, row: Sequence[Array], apply: Apply = bind) -> Leaves:
        own = self._recurrence
        env = self._env(row) | dict(zip(own.state, leaves, strict=True))
        return list(map(jnp.asarray, own.step.compute(own.next_state, env, apply)))

    def _packed_next(self, state: Array, row: Sequence[Array], apply: Apply = bind) -> Array:
        return self._recurrence.pack(self._next(self._recurrence.unpack(state), row, apply))

    def _each_step(self, fn: Callable[..., PyTree], *stacks: Array) -> PyTree:
        return jax.vmap(fn, axis_size=self._size)(*stacks, self._rows)

    def _images(self, states: Array) -> Array:
        """What each step makes of the state that `states` has before it."""
        return self._each_step(self._packed_next, _shifted(self._start, states))

    def _leaves(self, states: Array) -> Leaves:
        return jax.vmap(self._recurrence.unpack)(_shifted(self._start, states))

    def _affine_coefficients(self) -> Coefficients:
        own = self._recurrence

        def linear(probe: Array, row: Sequence[Array]) -> Array:
            state = dict(zip(own.state, own.unpack(probe), strict=True))
            values = linear_part(own.step, own.eqns, state, self._env(row))
            return own.pack(read(values, own.next_state))

        if own.width > 1:
            return Blocks(self._each_step(lambda row: self._matrix(partial(linear, row=row))))
        factor = self._each_step(partial(linear, lax.full_like(self._start, 1)))
        if not own.is_inexact or all(eqn in _KEEPS_NAN for eqn in own.eqns):
            return Diagonal(factor)
        spoilt = self._each_step(partial(linear, lax.full_like(self._start, jnp.nan)))
        return Diagonal(factor, linked=jnp.isnan(spoilt))

    def _matrix(self, linear: Callable[[Array], Array]) -> Array:
        """The matrix (width, width, *lanes) of a linear function of one packed state."""
        start = self._start
        rows, columns = (lax.broadcasted_iota(int, (len(start), *start.shape), a) for a in (0, 1))
        units = varying((rows == columns).astype(start.dtype), varying_axes(start))
        return jax.vmap(linear, out_axes=1)(units)

    def _jacobians(self, states: Array) -> Coefficients:
        own = self._recurrence
        is_whole = own.width <= WIDEST_BLOCK

        def jacobian(state: Array, row: Sequence[Array]) -> Array:
            if is_whole:
                step = partial(self._packed_next, row=row, apply=partial(_for_jacobian, True))
                return self._matrix(lambda unit: jax.jvp(step, (state,), (unit,))[1])
            leaves = own.unpack(state)

            def own_part(i: int, leaf: Array) -> Array:
                others = [*leaves[:i], leaf, *leaves[i + 1 :]]
                return self._next(others, row, partial(_for_jacobian, False))[i]

            slopes = [
                jax.jvp(partial(own_part, i), (leaf,), (lax.full_like(leaf, 1),))[1].real
                for i, leaf in enumerate(leaves)
            ]
            # A complex entry's two parts get the same slope.
            both = (
                s * (1 + 1j) if jnp.iscomplexobj(x) else s
                for s, x in zip(slopes, leaves, strict=True)
            )
            return jnp.clip(own.pack(list(both)), -1, 1)

        a = self._each_step(jacobian, _shifted(self._start, states))
        a = jnp.where(jnp.isfinite(a), a, 0)
        if own.width == 1:
            return Diagonal(a[:, 0])
        return Blocks(a) if is_whole else Diagonal(a)

    def _are_settled(self, states: Array, images: Array, epsilons: int) -> Array:
        """For each step, whether its state is within rounding of what the step gives.

        An entry near zero is often a difference of larger numbers, and has their rounding errors.
        So it is judged by the size of its neighbours in time and in its block, if that is greater.
        """
        info = jnp.finfo(states.dtype)
        sizes = jnp.where(jnp.isfinite(states), jnp.abs(states), 0)
        ones, others = [1] * (sizes.ndim - 1), [(0, 0)] * (sizes.ndim - 1)
        nearby = jnp.pad(
            sizes.max(1, keepdims=True), [(_NEAR, _NEAR), *others], constant_values=np.inf
        )
        nearby = lax.reduce_window(
            nearby, -np.inf, lax.max, [_NEAR + 1, *ones], [1, *ones], "VALID"
        )
        # They must be large both before and after it, or a state that decays would go unchecked.
        # An entry may also have a much smaller unit than the others in its block.
        usual = reduce(jnp.minimum, [nearby[:-_NEAR], nearby[_NEAR:], sizes.max(0, keepdims=True)])
        if self._recurrence.nonlinearity:
            usual = jnp.minimum(usual, 1)  # a neighbour may stand for infinity, as -1e30 does
        allowed = epsilons * (info.eps * jnp.maximum(sizes, usual) + info.tiny)
        return (jnp.abs(images - states) <= allowed).all(tuple(range(1, states.ndim)))

    def _finished(self, states: Array) -> Array:
        """The states, with those from the first unsettled one on computed by the loop."""
        settled = self._are_settled(states, self._images(states), _ACCEPTED)
        first = jnp.where(settled, self._size, jnp.arange(self._size, dtype=jnp.int32)).min()
        return run_rest(self._packed_next, self._start, states, self._rows, first)


def run_rest(
    step: Callable[[Array, Leaves], Array], start: Array, states: Array, rows: Leaves, first: Array
) -> Array:
    """`states`, with those of the steps from `first` on computed one after another."""

    def body(t: Array, states: Array) -> Array:
        return states.at[t].set(step(jnp.where(t > 0, states[t - 1], start), [x[t] for x in rows]))

    return lax.fori_loop(first, jnp.int32(len(states)), body, states)


def _shifted(first: Array, stack: Array) -> Array:
    """The values before each step, from those after each step."""
    return jnp.concatenate([jnp.asarray(first)[None], stack[:-1]])


def _for_jacobian(is_whole: bool, eqn: JaxprEqn, args: Leaves) -> Leaves:
    """Applies an equation so that its tangent is the true one, or zero if it is not wanted.

    For the diagonal, only the paths on which each entry stays in its place are followed.
    """
    if eqn in kinds.STOP_GRADIENT:
        return args
    has_rules = any(path[-1] in kinds.CUSTOM_CALLS for path in nested([eqn]))
    if eqn in _KEEPS_PLACES or (is_whole and not has_rules):
        try:
            return bind(eqn, args)
        except NotImplementedError:  # JAX cannot differentiate it
            pass
    return bind(eqn, lax.stop_gradient(list(args)))

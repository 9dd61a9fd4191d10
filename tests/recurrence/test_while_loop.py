"""`gk.while_loop` against Python loops, and under each of JAX's transformations."""

import math
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import gradkit as gk
from tests.helpers import assert_close, normal, score, temp_bytes
from tests.recurrence.random_whiles import (
    LIMIT,
    counting,
    damped,
    fixed,
    fixed_point,
    problem,
    python_loop,
)

SEEDS = int(os.environ.get("GRADKIT_SEEDS", 3))
W, X = normal(np.random.default_rng(0), 3, 3, scale=0.6), jnp.array([0.5, -1.0, 2.0])


def with_gradients(run, loop, params, x, limit):
    def loss(params, x):
        out = run(loop, params, x, limit)
        return score(out), out

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.long
def test_random_loops_equal_python_loops(seed):
    run, params, x = problem(seed)
    loop = partial(gk.while_loop, checkpoint=gk.Snapshots([2, 3, 1, 16][seed % 4]))
    compiled = jax.jit(partial(with_gradients, run, loop))
    for limit in (0, 1, 7):
        assert_close(compiled(params, x, limit), with_gradients(run, python_loop, params, x, limit))


@pytest.mark.parametrize("snapshots", [1, 2, 3, 5])
def test_every_count_gives_the_gradient_of_a_scan(snapshots):
    loop = partial(gk.while_loop, checkpoint=gk.Snapshots(snapshots))
    ours = jax.jit(jax.grad(partial(damped, loop), (0, 1)))
    theirs = jax.jit(jax.grad(partial(damped, fixed), (0, 1)))
    for count in range(LIMIT + 1):
        assert_close(ours(W, X, count), theirs(W, X, count))


def least_steps(length, snapshots):
    """The fewest steps that any schedule runs again, by Griewank's formula."""
    r = next(r for r in range(length + 1) if math.comb(snapshots + r, r) >= length)
    return r * length - math.comb(snapshots + r, snapshots + 1)


def test_little_is_recomputed():
    calls = []

    def loss(x, count):
        loop = partial(gk.while_loop, checkpoint=gk.Snapshots(4))
        return loop(lambda s: s[0] < count, lambda s: (s[0] + 1, counting(calls, s[1])), (0, x))[1]

    gradient = jax.jit(jax.grad(loss))
    for count in (3, 20, 200):
        calls.clear()
        gradient(0.5, count).block_until_ready()
        # Each step runs once forward and once to be undone, whatever is stored.
        assert 0 <= len(calls) - 2 * count <= least_steps(count, 4) * 1.1


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (W,), (W.T,)),
    "linearize": lambda f: jax.linearize(f, W)[1](W.T),
    "forward over reverse": lambda f: jax.jvp(jax.grad(f), (W,), (W.T,)),
    "reverse over forward": lambda f: jax.grad(lambda w: jax.jvp(f, (w,), (W.T,))[1])(W),
    "reverse over reverse": lambda f: jax.grad(lambda w: score(jax.grad(f)(w)))(W),
    "jacrev": lambda f: jax.jacrev(lambda w: jnp.sin(f(w) * jnp.arange(2.0)))(W),
    "checkpoint": lambda f: jax.grad(lambda w: jnp.sin(jax.checkpoint(f)(w)))(W),
    "in a scan": lambda f: jax.grad(
        lambda w: lax.scan(lambda w, _: (w * f(w) / 9, 0), w, None, 2)[0].sum()
    )(W),
    "in a cond": lambda f: jax.grad(lambda w: lax.cond(w[0, 0] > 0, f, jnp.sum, w))(W),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    def run(loop):
        return jax.jit(lambda n: TRANSFORMS[name](lambda w: damped(loop, w, X, n)))(6)

    assert_close(run(partial(gk.while_loop, checkpoint=gk.Snapshots(2))), run(fixed), 3e-4)


def test_a_linear_loop_can_be_transposed():
    def power(x):
        return gk.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, W @ s[1]), (0, x))[1]

    (got,) = jax.linear_transpose(power, X)(X)
    assert_close(got, X @ jnp.linalg.matrix_power(W, 4))


def test_without_jit():
    want = jax.grad(partial(damped, python_loop))(W, X, 3)
    assert_close(jax.grad(partial(damped, gk.while_loop))(W, X, 3), want)
    with jax.disable_jit():
        assert_close(jax.grad(partial(damped, gk.while_loop))(W, X, 3), want)
        assert gk.while_loop(lambda x: float(x) < 5, lambda x: x * 2, 1.0) == 8


def test_a_bfloat16_weight_sums_its_gradient_in_float32():
    def total(w):
        return gk.while_loop(lambda s: s[0] < 1000, lambda s: (s[0] + 1, s[1] + w), (0, w * 0))[1]

    assert jax.grad(total)(jnp.bfloat16(0)) == 1000


def test_complex_carries():
    def loss(loop, c):
        return abs(loop(lambda z: abs(z) < 2, lambda z: z * z + c, c))

    c = jnp.complex64(0.4 + 0.2j)
    assert_close(
        jax.grad(partial(loss, gk.while_loop))(c), jax.grad(partial(loss, python_loop))(c), 1e-3
    )


def test_an_error_that_only_the_test_reads_may_have_no_derivative():
    def solve(a):
        def body(state):
            new = jnp.minimum(state[0] + 1, a)
            return new, jnp.sqrt((new - state[0]) ** 2)  # ends on the square root of 0

        return gk.while_loop(lambda state: state[1] > 0, body, (0.0, 1.0))[0]

    assert jax.grad(solve)(2.5) == 1


# Memory


def test_memory_is_that_of_the_snapshots():
    def loss(x, count):
        step = lambda s: (s[0] + 1, jnp.sin(s[1]))  # noqa: E731
        return gk.while_loop(lambda s: s[0] < count, step, (0, x))[1].sum()

    x = jnp.zeros(2**14)
    assert 16 <= temp_bytes(jax.grad(loss), x, 10**6) / x.nbytes <= 21


@pytest.mark.parametrize("truncate", [None, gk.Last(40)], ids=str)
def test_an_array_that_is_only_written_is_in_no_snapshot(truncate):
    def loss(x, count):
        def body(state):
            i, h, trail = state
            return i + 1, jnp.sin(h), trail.at[i].set(h)

        start = 0, x, jnp.zeros((4096, *x.shape))
        return (gk.while_loop(lambda s: s[0] < count, body, start, truncate=truncate)[2] ** 2).sum()

    x = jnp.ones(16)
    assert temp_bytes(jax.grad(loss), x, 9) < 5 * 4096 * x.nbytes


def test_an_array_that_is_written_and_read_back():
    def loss(loop, x):
        def body(state):
            i, trail = state
            return i + 1, trail.at[i % 3].set(jnp.sin(trail[(i + 1) % 3] * trail[i % 3]) + x[0])

        return score(loop(lambda state: state[0] < 8, body, (0, x))[1])

    for options, last in [({"checkpoint": gk.Snapshots(2)}, None), ({"truncate": gk.Last(3)}, 3)]:
        got = jax.jit(jax.grad(partial(loss, partial(gk.while_loop, **options))))(X)
        assert_close(got, jax.grad(partial(loss, partial(python_loop, last=last)))(X))


# Truncation


def test_last_equals_a_python_loop_at_every_count():
    run, params, x = problem(4)
    compiled = jax.jit(partial(with_gradients, run, partial(gk.while_loop, truncate=gk.Last(2))))
    for limit in range(6):
        want = with_gradients(run, partial(python_loop, last=2), params, x, limit)
        assert_close(compiled(params, x, limit), want)


def test_last_gives_the_implicit_gradient_of_a_converged_solver_in_a_few_steps():
    calls = []

    def solve(a):
        return fixed_point(
            partial(gk.while_loop, truncate=gk.Last(8)), partial(contracting, a), 1e30
        )

    def contracting(a, x):
        return x / 8 + a + 0 * counting(calls, a * x)

    forward = jax.jit(solve)(1.0).block_until_ready(), len(calls)
    calls.clear()
    assert_close(jax.jit(jax.value_and_grad(solve))(1.0), (forward[0], jnp.float32(8 / 7)), 1e-6)
    assert forward[1] > 32
    assert len(calls) - forward[1] <= 3 * 8


PASSING_ON = {
    "as it is": lambda step: step,
    "jit": jax.jit,
    "copy": lambda step: lambda state: jax.tree.map(jnp.array, step(state)),
    "cond": lambda step: lambda state: lax.cond(state[0] > 0, step, lambda same: same, state),
    "loop": lambda step: lambda state: lax.fori_loop(0, 2, lambda _, s: jax.jit(step)(s), state),
}


@pytest.mark.parametrize("name", PASSING_ON)
def test_last_does_not_cut_off_a_parameter_in_the_carry(name):
    def root(a):
        step = PASSING_ON[name](lambda s: ((s[0] + s[1] / s[0]) / 2, s[1]))
        return gk.while_loop(lambda s: s[0] ** 2 - s[1] > 0.1, step, (a, a), truncate=gk.Last(2))[0]

    assert_close(jax.jit(jax.grad(root))(1e4), jnp.float32(0.005), 1e-3)


# Effects


@pytest.mark.parametrize(
    "options", [{"checkpoint": gk.Snapshots(2)}, {"truncate": gk.Last(2)}], ids=str
)
def test_callbacks_run_once_for_each_iteration(options):
    seen, tested = [], []

    def test(state):
        jax.debug.callback(tested.append, state[0])
        return state[0] < 7

    def body(state):
        jax.debug.callback(seen.append, state[0])
        io_callback(seen.append, None, state[0] + 10)
        return state[0] + 1, jnp.sin(state[1])

    jax.jit(jax.grad(lambda x: gk.while_loop(test, body, (0, x), **options)[1]))(1.0)
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [*range(7), *range(10, 17)]
    assert sorted(map(int, tested)) == [*range(8)]


def checked(x):
    checkify.check(x > 0, "negative")
    return 2 * x


UNREPEATABLE = {
    "io_callback": lambda x: x * io_callback(lambda: np.float32(2), jax.typeof(jnp.float32(0))),
    "rng_uniform": lambda x: x * lax.rng_uniform(1.0, 2.0, ()),
    "checkify.check": checked,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
@pytest.mark.parametrize("truncate", [None, gk.Last(2)], ids=str)
def test_a_step_that_cannot_run_again_is_refused_by_name(name, truncate):
    def loss(x):
        body = lambda s: (s[0] + 1, UNREPEATABLE[name](s[1]))  # noqa: E731
        return gk.while_loop(lambda s: s[0] < 3, body, (0, x), truncate=truncate)[1]

    with pytest.raises(NotImplementedError, match=name):
        jax.make_jaxpr(jax.grad(loss))(1.0)


def test_a_reference_is_refused_by_name():
    def loss(x):
        total = jax.new_ref(0.0)

        def body(x):
            total[...] += x
            return x * 2

        return gk.while_loop(lambda x: x < 5, body, x) + total[...]

    assert jax.jit(loss)(1.0) == 8 + 7
    with pytest.raises(NotImplementedError, match=r"jax\.Ref"):
        jax.make_jaxpr(jax.grad(loss))(1.0)


# JAX's other tools


def test_checkify_sees_inside_or_says_that_it_cannot(recwarn):
    def root(x):
        return gk.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.log(s[1])), (0, x))[1]

    error, _ = checkify.checkify(root, checkify.nan_checks)(2.0)
    if jax.__version_info__ < (0, 11):
        assert "log" in error.get()
    else:
        assert any("cannot look inside gk.while_loop" in str(w.message) for w in recwarn)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_gradient_exports_with_a_symbolic_batch(platform):
    def loss(loop, w, x):
        return loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0, x))[1].sum()

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "float32")
    gradient = jax.jit(jax.grad(partial(loss, gk.while_loop)))
    exported = jax.export.export(gradient, platforms=[platform])(W, x)
    assert exported.out_avals[0].shape == W.shape
    if platform == jax.default_backend():
        assert_close(exported.call(W, W[:2]), jax.grad(partial(loss, python_loop))(W, W[:2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "auto"}, r"must be gk\.Snapshots\(n\), but is 'auto'"),
        ({"checkpoint": 4}, "would need a bound"),
        ({"truncate": 4}, r"must be gk\.Last\(k\), but is 4"),
    ],
)
def test_options_for_a_scan_are_refused(options, message):
    with pytest.raises(TypeError, match=message):
        gk.while_loop(lambda x: x < 1, lambda x: x + 1, 0, **options)
    with pytest.raises(TypeError, match=message):
        gk.reverse_mode(abs, **options)


@pytest.mark.parametrize("n", [0, -1, 2.5, True])
def test_snapshots_takes_a_positive_integer(n):
    with pytest.raises((TypeError, ValueError), match="Snapshots"):
        gk.Snapshots(n)

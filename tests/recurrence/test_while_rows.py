"""While loops whose rows finish at different steps, under `vmap` and on several devices."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from tests.helpers import assert_close, normal, score
from tests.recurrence.random_whiles import damped, fixed, problem, python_loop

SEEDS = int(os.environ.get("GRADKIT_SEEDS", 3))
RNG = np.random.default_rng(0)
W, XS = normal(RNG, 3, 3, scale=0.6), normal(RNG, 4, 3)
COUNTS = jnp.array([0, 7, 1, 4])
TWO = partial(gk.while_loop, checkpoint=gk.Snapshots(2))


def summed(loss, params, xs, limits):
    """The gradients of the sum of all rows' losses, one row at a time."""
    each = [jax.grad(loss, (0, 1))(params, x, int(n)) for x, n in zip(xs, limits, strict=True)]
    shared, own = jax.tree.map(lambda *rows: jnp.stack(rows), *each)
    return jax.tree.map(lambda g: g.sum(0), shared), own


def grad_of_vmap(loss):
    return jax.grad(lambda *args: jax.vmap(loss, (None, 0, 0))(*args).sum(), (0, 1))


def vmap_of_grad(loss):
    def gradients(*args):
        shared, own = jax.vmap(jax.grad(loss, (0, 1)), (None, 0, 0))(*args)
        return jax.tree.map(lambda g: g.sum(0), shared), own

    return gradients


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.long
def test_random_batched_loops_equal_python_loops(seed):
    """Each of these bodies gives NaN on a row that has finished."""
    run, params, _ = problem(seed + 100)
    last = 2 if seed % 3 == 2 else None
    order = [grad_of_vmap, vmap_of_grad][seed % 2]
    loop = partial(TWO, truncate=last and gk.Last(last))
    got = jax.jit(order(lambda *args: score(run(loop, *args))))(params, XS, COUNTS)
    python = partial(python_loop, last=last)
    assert_close(got, summed(lambda *args: score(run(python, *args)), params, XS, COUNTS))


def logs(loop, w, x, _):
    """Takes logarithms down to 0. The body gives NaN on every result, and on an input below 0."""

    def body(h):
        return jnp.log(h) * jnp.cos(w[0] / 9) - jnp.sqrt(x) / 99

    return loop(lambda h: h.min() > 0, body, x).sum()


@pytest.mark.parametrize("order", [grad_of_vmap, vmap_of_grad])
@pytest.mark.parametrize("last", [None, 2])
def test_a_finished_row_adds_no_nan(order, last):
    xs = jnp.array([[-1.0, 2, 3], [900, 800, 700], [0.5, 4, 4], [0, 0, 0]])
    loss = partial(logs, partial(TWO, truncate=last and gk.Last(last)))
    want = summed(partial(logs, partial(python_loop, last=last)), abs(W), xs, COUNTS)
    assert_close(jax.jit(order(loss))(abs(W), xs, COUNTS), want)


def test_reverse_mode_around_a_vmap():
    xs = jnp.array([[-1.0, 2, 3], [900, 800, 700], [0.5, 4, 4], [0, 0, 0]])
    losses = gk.reverse_mode(jax.vmap(partial(logs, lax.while_loop), (None, 0, 0)))
    got = jax.jit(jax.grad(lambda *args: losses(*args).sum(), (0, 1)))(abs(W), xs, COUNTS)
    assert_close(got, summed(partial(logs, python_loop), abs(W), xs, COUNTS))


def test_no_row_takes_a_step():
    got = jax.jit(grad_of_vmap(partial(logs, TWO)))(W, -abs(XS), COUNTS)
    assert_close(got, (jnp.zeros_like(W), jnp.ones_like(XS)))


def test_a_vmap_inside_another():
    def gradients(loop):
        inner = jax.vmap(partial(damped, loop), (None, 0, 0))
        losses = jax.vmap(inner, (0, None, 0))
        gradient = jax.grad(lambda *args: score(losses(*args)), (0, 1))
        return jax.jit(gradient)(jnp.stack([W, W.T]), XS, jnp.stack([COUNTS, 7 - COUNTS]))

    assert_close(gradients(TWO), gradients(fixed))


def test_a_hessian_vector_product_over_rows():
    def product(loop):
        gradient = lambda w: grad_of_vmap(partial(damped, loop))(w, XS, COUNTS)  # noqa: E731
        return jax.jit(lambda: jax.jvp(gradient, (W,), (W.T,)))()

    assert_close(product(TWO), product(fixed))


def in_a_mapped_cond(loss):
    return vmap_of_grad(lambda w, x, n: lax.cond(n >= 0, loss, lambda *_: x[0], w, x, n))


def pullbacks_one_by_one(loss):
    def gradients(w, xs, counts):
        pullbacks = jax.vmap(lambda x, n: jax.vjp(lambda *a: loss(*a, n), w, x)[1])(xs, counts)
        shared, own = lax.map(lambda pullback: pullback(jnp.float32(1)), pullbacks)
        return shared.sum(0), own

    return gradients


@pytest.mark.parametrize("order", [in_a_mapped_cond, pullbacks_one_by_one, grad_of_vmap])
def test_each_row_undoes_only_its_own_steps(order):
    def loss(loop, w, x, count):
        body = lambda s: (s[0] + 1, s[1] + jnp.sin(s[1] @ w) / 8)  # noqa: E731
        return loop(lambda s: s[0] < count, body, (0, x))[1].sum()

    with jax.numpy_dtype_promotion("strict"):
        got = jax.jit(order(partial(loss, TWO)))(W, XS, COUNTS)
    assert_close(got, jax.jit(grad_of_vmap(partial(loss, fixed)))(W, XS, COUNTS))


def test_the_jacobian_of_rows_in_a_shared_scalar():
    def rows(w):
        return jax.vmap(lambda x: TWO(lambda x: x < 5, lambda x: x * w + 1, x))(XS[:, 0])

    assert_close(jax.jit(jax.jacrev(rows))(1.1), jax.jit(jax.jacfwd(rows))(1.1))


RULES = {
    "clipped": lambda x, dout: jnp.where(dout > 0.1, 0.1, dout),
    "normalised": lambda x, dout: dout / jnp.linalg.norm(dout),
    "with a penalty": lambda x, dout: dout + jax.nn.relu(x) / 10,
}


@pytest.mark.parametrize("name", RULES)
def test_a_finished_row_adds_nothing_through_a_rule_that_is_not_linear(name):
    ruled = jax.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, x), lambda x, dout: (RULES[name](x, dout),))

    def loss(loop, w, x, count):
        body = lambda s: (s[0] + 1, ruled(jnp.sin(s[1] @ w)))  # noqa: E731
        return loop(lambda s: s[0] < count, body, (0, x))[1].sum()

    want = summed(partial(loss, python_loop), W, XS, COUNTS)
    assert_close(jax.jit(vmap_of_grad(partial(loss, TWO)))(W, XS, COUNTS), want)
    if name == "clipped":
        assert_close(jax.jit(grad_of_vmap(partial(loss, TWO)))(W, XS, COUNTS), want)
    if name == "with a penalty":
        with pytest.raises(NotImplementedError, match="does not depend on its cotangent"):
            jax.jit(grad_of_vmap(partial(loss, TWO)))(W, XS, COUNTS)


def test_the_zeros_that_an_inner_loop_starts_from_are_no_such_term():
    def loss(loop, scan, w, x, count):
        def step(h, row):
            return gk.surrogate.clip_gradient(jnp.sin(h[::-1] * row), 0.5), h[0]

        def body(state):
            return state[0] + 1, scan(step, state[1], w)[1] + x

        return loop(lambda state: state[0] < count, body, (0, x))[1].sum()

    inner = partial(gk.scan, checkpoint=gk.Snapshots(1), split=False)
    got = jax.jit(grad_of_vmap(partial(loss, TWO, inner)))(W, XS, COUNTS)
    assert_close(got, jax.jit(grad_of_vmap(partial(loss, fixed, lax.scan)))(W, XS, COUNTS))


def test_an_inner_loop_sees_only_carries_that_a_row_has_had():
    gaps = []

    def loss(w, x, count):
        def body(state):
            i, j, x, total = state
            jax.debug.callback(gaps.append, j - i)
            reached = TWO(lambda k: k < j, lambda k: k + 1, i)
            return i + 1, j + 1, x * w * i, total + reached

        *_, x, total = TWO(lambda state: state[0] < 5, body, (count, count + 1, x, 0))
        return x, total

    jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0, 0)))(1.1, XS[:, 0], COUNTS)
    jax.effects_barrier()
    assert set(map(int, gaps)) == {1}


def coupled(loop, w, x, count):
    def body(state):
        return state[0] + 1, jnp.sin(state[1] @ w + lax.pmean(state[1], "rows"))

    return score(loop(lambda state: state[0] < count, body, (0, x))[1])


def coupled_gradient(loop):
    losses = jax.vmap(partial(coupled, loop), (None, 0, 0), axis_name="rows")
    return jax.jit(jax.grad(lambda *args: losses(*args).sum(), (0, 1)))(W, XS, COUNTS)


def test_rows_that_read_each_other():
    def selecting(cond_fun, body_fun, carry):
        for _ in range(7):
            carry = jax.tree.map(partial(jnp.where, cond_fun(carry)), body_fun(carry), carry)
        return carry

    assert_close(coupled_gradient(TWO), coupled_gradient(selecting))
    with pytest.raises(NotImplementedError, match="depend on each other"):
        coupled_gradient(partial(gk.while_loop, truncate=gk.Last(2)))


def mesh_of(kind):
    return jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_on_two_devices(kind):
    want = grad_of_vmap(partial(damped, fixed))(W, XS, COUNTS)
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        xs, counts = jax.device_put((XS, COUNTS), NamedSharding(mesh, P("rows")))
        w = jax.device_put(W, NamedSharding(mesh, P()))
        got = jax.jit(grad_of_vmap(partial(damped, TWO)))(w, xs, counts)
    assert not got[1].is_fully_replicated
    assert_close(jax.device_get(got), want)


def test_devices_that_take_different_numbers_of_steps():
    def loss(cast, w, xs, counts):
        def own(w, x, count):
            return damped(TWO, cast(w), x[0], count[0])[None]

        specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P("rows")}
        return jax.shard_map(own, mesh=mesh_of(AxisType.Auto), **specs)(w, xs, counts).sum()

    def varying(w):
        return lax.pcast(w, "rows", to="varying") if hasattr(lax, "pcast") else lax.pvary(w, "rows")

    args = W, XS[:2], jnp.array([2, 6])
    got = jax.jit(jax.grad(partial(loss, varying), (0, 1)))(*args)
    assert_close(jax.device_get(got), grad_of_vmap(partial(damped, fixed))(*args))
    with pytest.raises(NotImplementedError, match="different number of steps on each device"):
        jax.make_jaxpr(jax.grad(partial(loss, lambda w: w)))(*args)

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

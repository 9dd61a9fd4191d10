"""`gk.reverse_mode`, on loops in code that knows nothing of gradkit."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gradkit as gk
from tests.helpers import assert_close, normal, score
from tests.recurrence.random_whiles import damped, fixed, problem, python_loop

W, X = normal(np.random.default_rng(0), 3, 3, scale=0.6), jnp.array([0.5, -1.0, 2.0])


def in_shard_map(f):
    mesh = jax.make_mesh((2,), ("all",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())


PLACES = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda w: lax.map(f, jnp.stack([w, w.T])).prod(),
    "gk.scan": lambda f: lambda w: gk.scan(lambda s, _: (s + f(w / s), 0), 1.0, length=2)[0],
    "cond": lambda f: lambda w: lax.cond(w[0, 0] > 0, f, jnp.sum, w),
    "shard_map": in_shard_map,
    "jvp": lambda f: lambda w: jax.jvp(f, (w,), (w,))[1],
}


@pytest.mark.parametrize("place", PLACES)
def test_a_loop_at_any_depth(place):
    def loss(loop, w, count):
        return PLACES[place](lambda w: damped(loop, w, X, count))(w)

    got = jax.jit(jax.value_and_grad(gk.reverse_mode(partial(loss, lax.while_loop))))(W, 5)
    assert_close(got, jax.jit(jax.value_and_grad(partial(loss, fixed)))(W, 5), 3e-4)


@pytest.mark.long
def test_nested_loops_keep_their_values_exactly():
    run, params, x = problem(2)
    theirs = partial(run, lax.while_loop)
    ours = gk.reverse_mode(theirs, checkpoint=gk.Snapshots(2))
    assert str(jax.make_jaxpr(ours)(params, x, 6)).count("gradkit_while") == 2
    assert_close(jax.jit(ours)(params, x, 6), jax.jit(theirs)(params, x, 6), 0)
    got = jax.jit(jax.grad(lambda p, n: score(ours(p, x, n))))(params, 6)
    assert_close(got, jax.grad(lambda p: score(run(python_loop, p, x, 6)))(params))


def test_fori_loop_with_traced_bounds_and_arguments_that_are_not_arrays():
    def power(x, n, *, label):
        return {label: lax.fori_loop(1, n, lambda i, y: y * x, x), "name": label}

    def cube(x, n):
        out = gk.reverse_mode(power, truncate=gk.Last(5))(x, n, label="y")
        return out[out["name"]]

    assert jax.jit(jax.grad(cube))(2.0, 3) == 12


def loops_in(fn, *args):
    return jax.jit(fn).lower(*args).as_text().count("stablehlo.while")


def root(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)


@jax.custom_vjp
def ruled_root(a):
    return root(a)


ruled_root.defvjp(lambda a: (root(a),) * 2, lambda x, dout: (dout / (2 * x),))

FREE = {
    "custom_vjp": ruled_root,
    "custom_root": lambda a: lax.custom_root(
        lambda x: x * x - a, a, lambda f, x: root(x), lambda g, y: y / g(1.0)
    ),
    "a stopped input": lambda a: a * root(lax.stop_gradient(a)),
    "a stopped output": lambda a: a * lax.stop_gradient(root(a)),
    "an integer output": lambda a: a * (root(a) > 1),
}


@pytest.mark.parametrize("name", FREE)
def test_a_loop_that_needs_no_reverse_mode_costs_nothing(name):
    ours, theirs = map(jax.value_and_grad, (gk.reverse_mode(FREE[name]), FREE[name]))
    assert loops_in(ours, 4.0) == loops_in(theirs, 4.0) == 1
    assert_close(jax.jit(ours)(4.0), jax.jit(theirs)(4.0), 0)


@jax.custom_vjp
def halve(x):
    return x / 2


halve.defvjp(lambda x: (x / 2, None), lambda _, dout: (dout / 2,))


def layered(loop, half, w, count):
    def step(h, _):
        return loop(lambda s: s[0] < count, lambda s: (s[0] + 1, half(s[1] @ w) + X), (0, h))[1], 0

    return score(lax.scan(step, X, length=3)[0])


WRAPPERS = {
    "override": lambda f: gk.override(f, {halve: lambda x, out, dout: (dout,)}),
    "forward_mode": gk.forward_mode,
    "reverse_mode": gk.reverse_mode,
    "replace_scans": partial(gk.replace_scans, checkpoint=2),
}
# Each one comes before and after each other one in these orders.
ORDERS = list(itertools.permutations(WRAPPERS))[::5]


@pytest.mark.parametrize("order", [*ORDERS, ORDERS[0][::-1]], ids=" in ".join)
@pytest.mark.long
def test_the_transforms_compose_in_any_order(order):
    fn = partial(layered, lax.while_loop, halve)
    for name in order:
        fn = WRAPPERS[name](fn)

    def derivatives(fn):
        if order.index("forward_mode") < order.index("override"):  # the new rule has no jvp
            return jax.jit(jax.grad(fn))(W, 2)
        return jax.jit(lambda n: jax.jvp(jax.grad(lambda w: fn(w, n)), (W,), (W.T,)))(2)

    def passing(x):
        return x - lax.stop_gradient(x / 2)

    assert_close(derivatives(fn), derivatives(partial(layered, fixed, passing)), 3e-4)


TOOLS = {
    "check_grad": lambda: gk.check_grad(root, 4.0),
    "fit": lambda: gk.fit(lambda a, _: root(a), 4.0, optax.sgd(0.1), [0.0], progress=False),
    "grad_flow": lambda: gk.grad_flow(lambda a: root(gk.tap(a, "a")))(4.0),
    "tbptt": lambda: gk.tbptt(lambda a, h, x: (h, root(a)), 2)(4.0, 0.0, jnp.zeros(4)),
    "row_grad": lambda: gk.sparse.value_and_row_grad(lambda a: root(a[0, 0]))(jnp.ones((2, 2))),
    "a gradient inside": lambda: gk.reverse_mode(jax.grad(root))(4.0),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_points_to_reverse_mode(tool):
    with pytest.raises(ValueError, match=r"while_loop.*gk\.reverse_mode"):
        TOOLS[tool]()

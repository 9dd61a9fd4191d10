"""The diagnosis tools on linear ops, and on ops that save values from their forward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from tests.diagnose.test_check_grad import X
from tests.helpers import assert_close

POSITIVE = jnp.abs(X[0]) / 4 + 0.5


def declared_linear(fn):
    """An op whose bprop is that of the identity."""
    op = gk.op(fn, name="claimed", linear=True)
    op.def_bprop(lambda x, out, dout: (dout,))
    return op


@pytest.mark.parametrize(
    ("fn", "word"),
    [
        (lambda x: x + 0.01, "is affine"),
        (lambda x: jnp.abs(x), "is not linear"),
        (lambda x: jnp.clip(x, -20, 20), "is not linear"),
    ],
)
def test_a_false_claim_fails_although_the_bprop_is_right_at_the_point(fn, word):
    report = gk.check_grad(declared_linear(fn), POSITIVE)
    assert report.status == "fail" and "'claimed'" in report.reason and word in report.reason


def in_a_loop(op, x):
    return lax.scan(lambda h, _: (jnp.sin(jax.vmap(op)(h)), None), x, length=2)[0]


def in_a_solver(op, x):
    def solve(matvec, b):
        return 2 * b - matvec(b)

    return lax.custom_linear_solve(op, x, solve, solve)


def in_a_forward_rule(op, x):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], op(tangents[0])))
    return identity(x)


@pytest.mark.parametrize("place", [in_a_loop, in_a_solver, in_a_forward_rule])
def test_the_claim_is_tested_wherever_the_op_is_called(place):
    true, false = declared_linear(lambda x: x * 1), declared_linear(lambda x: x + 1)
    assert gk.check_grad(lambda x: place(true, x), POSITIVE)
    assert "is affine" in gk.check_grad(lambda x: place(false, x), POSITIVE).reason


def test_coefficients_are_not_held_to_the_claim():
    def closing_over(w, x, power):
        op = gk.op(lambda x, i: (jnp.sin(w) * x**power)[i], name="closed", linear=True)
        return op(x, np.array([3, 0]))

    assert gk.check_grad(closing_over, X[1], POSITIVE, 1)
    product = gk.op(lambda a, x: a @ x, name="product", linear=True)
    product.def_bprop(lambda a, x, out, dout: (jnp.outer(dout, x), dout @ a))
    assert gk.check_grad(product, X, POSITIVE, argnums=1)
    assert "is not linear" in gk.check_grad(product, X, POSITIVE).reason
    # It is linear in what it closes over, which does not count.
    square = lambda w, x: gk.op(lambda x: w * x * x, name="square", linear=True)(x)  # noqa: E731
    assert "is not linear" in gk.check_grad(square, X[1], POSITIVE, argnums=0).reason


@pytest.mark.parametrize(("offset", "status"), [(0, "pass"), (1, "fail")])
def test_host_code_may_take_its_coefficients_as_inputs(offset, status):
    host = gk.external.function(lambda a, x: a @ x + offset, lambda a, x, out, dout: (None, None))
    product = gk.op(lambda a, x: host(a, x), name="on_host", linear=True)
    product.def_bprop(lambda a, x, out, dout: (jnp.outer(dout, x), dout @ a))
    assert gk.check_grad(product, X, POSITIVE).status == status


@pytest.mark.parametrize(("dtype", "rtol"), [(jnp.float32, None), (jnp.bfloat16, 0.1)])
@pytest.mark.parametrize(
    ("fn", "word"),
    [(np.copy, None), (lambda x: x + 1, "is affine"), (lambda x: x.clip(-20, 20), "is not linear")],
)
def test_the_claim_of_an_external_function_is_tested(fn, word, dtype, rtol):
    host = gk.external.function(fn, lambda x, out, dout: (dout,), linear=True)
    report = gk.check_grad(host, POSITIVE.astype(dtype), rtol=rtol)
    assert report if word is None else report.status == "fail" and word in report.reason


@pytest.mark.parametrize(("offset", "status"), [(0, "pass"), (1, "fail")])
def test_a_host_solver_may_refuse_a_singular_matrix(offset, status):
    def bprop(a, b, out, dout):
        u = np.linalg.solve(a.T, dout)
        return -np.outer(u, np.linalg.solve(a, b)), u

    solve = gk.external.function(
        lambda a, b: np.linalg.solve(a, b) + offset, bprop, linear=True, out_like=POSITIVE
    )
    assert gk.check_grad(solve, 2 * jnp.eye(4) + 0.1, POSITIVE).status == status


@pytest.mark.parametrize(("offset", "status"), [(0, "pass"), (1, "fail")])
def test_the_claim_is_tested_within_max_step(offset, status):
    seen = []
    host = gk.external.function(
        lambda x: seen.append(x) or x + offset, lambda x, out, dout: (dout,), out_like=POSITIVE
    )
    op = gk.op(lambda x: host(x), name="watched", linear=True)
    op.def_bprop(lambda x, out, dout: (dout,))
    op.def_jvp(lambda inputs, tangents, out: tangents[0])  # so the host sees no tangents
    assert gk.check_grad(op, POSITIVE, max_step=0.02).status == status
    assert np.abs(np.array(seen) - np.asarray(POSITIVE)).max() <= 0.02


def test_a_large_max_step_leaves_room_for_the_other_sign():
    op = gk.op(lambda x: jnp.abs(x), name="one_sided", linear=True)
    op.def_bprop(lambda x, out, dout: (dout,))
    assert "is not linear" in gk.check_grad(op, POSITIVE, max_step=5).reason


def test_terms_that_cancel_do_not_refute_the_claim_within_max_step():
    centre = gk.op(lambda x: 0.3 * x - jnp.mean(0.3 * x), name="centre", linear=True)
    assert gk.check_grad(centre, jnp.full(7, 1.7), max_step=0.01).status != "fail"


def magnitude(offset=0.0):
    op = gk.op(lambda x: jnp.abs(x), name="magnitude")
    op.def_forward(lambda x: (jnp.abs(x) + offset, x / jnp.sqrt(x * x)))
    op.def_bprop(lambda x, out, dout, *, saved: (dout * saved,))
    return op


def test_check_grad_compares_def_forward_with_the_function():
    assert gk.check_grad(magnitude(), X, order=2)
    report = gk.check_grad(magnitude(0.01), X)
    assert report.status == "fail" and "def_forward" in report.reason


@pytest.mark.parametrize("has_jvp", [False, True])
def test_find_nan_blames_the_line_of_def_forward(has_jvp):
    op = magnitude()
    if has_jvp:
        op.def_jvp(lambda inputs, tangents, out, *, saved: tangents[0] * saved)

    def loss(xs):
        return lax.scan(lambda h, x: (h + op(x), None), 0.0, xs)[0]

    found = gk.find_nan(loss, jnp.array([1.0, 2.0, 0.0, 3.0]))
    assert (found.operation, found.steps) == ("div", (2,)) and "def_forward" in found.source


def test_find_nan_and_grad_flow_pass_through_both_kinds():
    absolute, double = magnitude(), gk.op(lambda x: 2 * x, name="double", linear=True)

    def loss(x):
        return double(absolute(gk.tap(jnp.sqrt(x) - 2, "root"))).sum()

    assert_close(gk.grad_flow(loss)(jnp.array([1.0, 9.0]))["root"], jnp.array([-2.0, 2.0]))
    found = gk.find_nan(loss, jnp.array([1.0, 0.0]))
    assert (found.phase, found.operation, found.index) == ("backward", "sqrt", (1,))

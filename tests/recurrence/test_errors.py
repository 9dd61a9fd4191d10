"""Bad arguments are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk

H, XS = jnp.zeros((2, 3)), jnp.ones((4, 2, 3))
ROWS = np.ones((4, 2), bool)


def add(h, x):
    return h + x, h


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"truncate": 0}, ValueError, "truncate must be at least 1, but is 0"),
        ({"truncate": 2.0}, TypeError, "truncate must be an integer, gk.Last"),
        ({"truncate": True}, TypeError, "truncate must be an integer"),
        ({"checkpoint": -1}, ValueError, "checkpoint must be at least 1"),
        ({"checkpoint": "sqrt"}, ValueError, "checkpoint must be a number of steps, 'auto' or"),
        ({"checkpoint": True}, TypeError, "checkpoint must be a number of steps, 'auto' or"),
        ({"mask": np.ones(4)}, TypeError, "mask must be boolean, but has dtype float32"),
        ({"mask": ROWS.T}, ValueError, r"mask must have shape \(4,\).*has shape \(2, 4\)"),
        ({"mask": ROWS[..., None]}, ValueError, "mask must have shape"),
        ({"mask": np.ones((4, 3), bool)}, ValueError, r"mask has a batch axis of 3.* init"),
        ({"reset": np.ones(4, int)}, TypeError, "reset must be boolean"),
        ({"reset": np.ones((4, 3), bool)}, ValueError, "reset has a batch axis of 3"),
        ({"reset_to": H}, ValueError, "reset_to has no effect without reset"),
        ({"reset": ROWS, "reset_to": (H, H)}, TypeError, "reset_to must have the carry's struct"),
        ({"reset": ROWS, "reset_to": jnp.ones(2)}, ValueError, r"reset_to has shape \(2,\)"),
        ({"reset": ROWS, "reset_to": H.astype(int)}, TypeError, "reset_to has dtype int32"),
        ({"param_scales": np.ones(3)}, ValueError, r"param_scales must have shape \(4,\)"),
        ({"param_scales": np.ones(4, complex)}, TypeError, "param_scales must be real"),
        ({"length": 5, "truncate": 2}, ValueError, "5 from length, 4 from xs"),
    ],
)
def test_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        gk.scan(add, H, XS, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gk.Last(0), "rho must be at least 1"),
        (lambda: gk.Sliding(0, 2), "k1 must be at least 1"),
        (lambda: gk.Sliding(3, 2), "k2 must be at least k1, but k2 is 2 and k1 is 3"),
        (lambda: gk.tbptt(add, 0), "window must be at least 1"),
    ],
)
def test_bad_window(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_traced_window():
    with pytest.raises(TypeError, match="truncate must be known when tracing"):
        jax.jit(lambda k: gk.scan(add, H, XS, truncate=k))(2)


@pytest.mark.parametrize(
    "options", [{}, {"truncate": 2}, {"mask": ROWS}], ids=["plain", "k", "mask"]
)
@pytest.mark.parametrize("change", [lambda h: h[:, :1], lambda h: h.astype(jnp.float16)])
def test_a_carry_that_changes(options, change):
    with pytest.raises(TypeError, match=r"(?s)carry.*\['h'\].*float32\[2, ?3\]"):
        gk.scan(lambda c, x: ({"h": change(c["h"])}, None), {"h": H}, XS, **options)


def test_a_leaf_without_the_batch_axis():
    with pytest.raises(ValueError, match=r"xs\['b'\], but that has shape \(3,\)"):
        gk.scan(lambda h, x: (h + x["a"], None), H, {"a": XS, "b": XS[:, 0]}, mask=ROWS)
    with pytest.raises(ValueError, match=r"y\[1\], but that has shape \(3, 2\)"):
        gk.scan(lambda h, x: (h, (h, h.T)), H, XS, mask=ROWS)


def test_a_scalar_that_mixes_masked_rows():
    with pytest.raises(ValueError, match="computes y, which has no batch axis, from the rows"):
        gk.scan(lambda h, x: (h, x.mean()), H, XS, mask=ROWS)
    with pytest.raises(ValueError, match=r"computes carry\[1\], which has no batch axis"):
        gk.scan(lambda c, x: ((c[0], c[1] + x.sum()), None), (H, 0.0), XS, mask=ROWS)


def test_steps_that_cannot_be_counted():
    with pytest.raises(ValueError, match="xs holds no array, and length is None"):
        gk.scan(add, H, truncate=2)
    with pytest.raises(ValueError, match=r"xs\[1\] is a scalar"):
        gk.scan(add, H, (XS, 1.0), truncate=2)


def test_a_step_that_returns_something_else():
    with pytest.raises(TypeError, match=r"step must return \(carry, y\)"):
        gk.scan(lambda h, x: h, H, XS, truncate=2)
    with pytest.raises(TypeError, match="carry must keep its structure"):
        gk.scan(lambda h, x: ((h, h), x), H, XS, truncate=2)

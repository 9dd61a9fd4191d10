"""JAX's tools for debugging, exporting and saving memory work on `gk.scan` as on `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify

import gradkit as gk
from tests.helpers import assert_close, normal

RNG = np.random.default_rng(0)
W, XS = normal(RNG, 4, 4, scale=0.5), normal(RNG, 7, 3, 4)
MASK = np.arange(7)[:, None] < np.array([7, 0, 4])
OPTIONS = {"plain": {}, "options": {"truncate": 2, "checkpoint": 3, "mask": MASK}}


def loss(w, xs, scan=gk.scan, fault=lambda h, x: h, **options):
    def step(h, x):
        h = jnp.tanh(x @ w + h @ w)
        return h, fault(h, x)

    return scan(step, jnp.zeros_like(xs[0]), xs, **options)[1].sum()


def test_the_step_by_either_name():
    def add(total, x):
        return total + x, None

    assert gk.scan(f=add, init=0, xs=jnp.arange(4))[0] == 6
    assert gk.scan(step=add, init=0, xs=jnp.arange(4), truncate=2)[0] == 6
    assert gk.scan(f=lambda _, x: (None, x), init=None, xs=jnp.arange(2))[1].tolist() == [0, 1]
    with pytest.raises(TypeError, match="both step and f"):
        gk.scan(add, 0, jnp.arange(4), f=add)
    with pytest.raises(TypeError, match="'step'"):
        gk.scan(init=0, xs=jnp.arange(4))
    with pytest.raises(TypeError, match="'init'"):
        gk.scan(add, xs=jnp.arange(4))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(
    ("flag", "transform", "fault"),
    [
        (jax.debug_nans, lambda f: f, lambda h, x: jnp.log(h - 2)),
        (jax.debug_infs, jax.jit, lambda h, x: jnp.exp(200 + h)),
        (jax.debug_nans, lambda f: jax.jit(jax.grad(f)), lambda h, x: jnp.sqrt(h * 0)),
    ],
    ids=["eager", "jit", "backward"],
)
@pytest.mark.long
def test_debug_flags(flag, transform, fault, options, split_everything):
    with flag(True):
        assert np.isfinite(transform(partial(loss, **options))(W, XS)).all()
        with pytest.raises(FloatingPointError):
            transform(partial(loss, fault=fault, **options))(W, XS)


def test_debug_nans_passes_nan_padding():
    padded = jnp.where(MASK[..., None], XS, np.nan)
    with jax.debug_nans(True):
        got = gk.scan(lambda h, x: (h + x, None), XS[0], padded, mask=MASK)[0]
    assert_close(got, XS[0] + np.nansum(padded, 0))


FAULTS = {
    "nan": (checkify.nan_checks, lambda h, x: jnp.nan_to_num(jnp.log(h - 2))),
    "division by zero": (checkify.div_checks, lambda h, x: jnp.tanh(h / (x * 0))),
    "out-of-bounds": (checkify.index_checks, lambda h, x: h[:, 4 + (x[0, 0] > 0)]),
}
TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad of jit": lambda f: jax.value_and_grad(jax.jit(f)),
    "vmap": lambda f: lambda w, xs: jax.vmap(f, (None, 0))(w, xs[None]),
    "checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize(
    ("message", "transform", "options"),
    [
        *(("nan", name, "plain") for name in TRANSFORMS),
        ("division by zero", "jit", "options"),
        ("out-of-bounds", "eager", "plain"),
        ("out-of-bounds", "grad of jit", "options"),
    ],
)
@pytest.mark.long
def test_checkify_finds_a_fault_inside_the_loop(message, transform, options):
    errors, fault = FAULTS[message]
    run = partial(loss, **OPTIONS[options])
    error, _ = checkify.checkify(TRANSFORMS[transform](partial(run, fault=fault)), errors)(W, XS)
    assert message in error.get()
    error, got = checkify.checkify(TRANSFORMS[transform](run), errors)(W, XS)
    assert error.get() is None
    assert_close(got, TRANSFORMS[transform](run)(W, XS))


def test_checkify_on_a_function_that_has_run(recwarn):
    errors, fault = FAULTS["nan"]
    run = jax.jit(partial(loss, fault=fault))
    run(W, XS)
    error, _ = checkify.checkify(run, errors)(W, XS)
    if jax.__version_info__ < (0, 11):
        assert "nan" in error.get()
    else:
        assert any("jax.clear_caches()" in str(w.message) for w in recwarn)


def test_checkify_sees_the_step_that_an_override_left():
    rule = {jnp.tanh: lambda x, out, dout: (dout * jnp.nan_to_num(jnp.log(out - 2)),)}
    error, _ = checkify.checkify(jax.grad(gk.override(loss, rule)), checkify.nan_checks)(W, XS)
    assert "nan" in error.get()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("7, b, 4", {}),
        ("t, b, n", {}),
        ("t, b, 4", {"truncate": 2}),
        ("7, b, 4", {"checkpoint": 3}),
        ("7, b, 4", {"truncate": gk.Sliding(2, 4)}),
    ],
    ids=str,
)
@pytest.mark.long
def test_export_with_symbolic_shapes(shape, options, split_everything):
    def run(w, xs):
        flags = {"mask": xs[..., 0] > 0, "reset": xs[..., -1] > 1, "param_scales": xs[:, 0, 0]}
        return jax.value_and_grad(loss)(w, xs, **options, **flags if options else {})

    dims = export.symbolic_shape(shape)
    specs = (jax.ShapeDtypeStruct(dims, "f") for dims in (dims[2:] * 2, dims))
    assert_close(export.export(jax.jit(run))(*specs).call(W, XS), jax.jit(run)(W, XS))


def test_export_of_tbptt_with_a_symbolic_batch():
    run = gk.tbptt(lambda w, h, x: (jnp.tanh(h @ w + x), h.sum(-1)), 3)
    specs = export.symbolic_args_specs((W, XS[0], XS, MASK), (None, "b, _", "_, b, _", "_, b"))
    assert_close(export.export(run)(*specs).call(W, XS[0], XS, MASK), run(W, XS[0], XS, MASK))
    specs = export.symbolic_args_specs((W, XS[0], XS), (None, None, "t, _, _"))
    with pytest.raises(ValueError, match="tbptt needs a fixed number of steps"):
        export.export(run)(*specs)


@pytest.mark.parametrize("options", [{"checkpoint": "auto"}, {"truncate": gk.Last(2)}], ids=str)
def test_a_symbolic_length_that_cannot_be_cut(options):
    xs = jax.ShapeDtypeStruct(export.symbolic_shape("t, 3, 4"), "f")
    with pytest.raises(ValueError, match="needs a fixed number of steps"):
        export.export(jax.jit(partial(loss, **options)))(W, xs)


POLICIES = {
    "names": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["a"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "products": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("where", ["step", "loop"])
def test_policies_that_offload_to_the_host(policy, where, split_everything):
    def gradient(scan, **options):
        def run(w):
            def step(h, x):
                return jnp.tanh(checkpoint_name(x @ w + h @ w, "a")), None

            step = jax.checkpoint(step, policy=policy) if where == "step" else step
            return scan(step, XS[0], XS, **options)[0].sum()

        return jax.jit(jax.grad(jax.checkpoint(run, policy=policy) if where == "loop" else run))(W)

    want = gradient(lax.scan)
    assert_close(gradient(gk.scan), want)
    assert_close(gradient(gk.scan, checkpoint=3, mask=np.ones(7, bool)), want)

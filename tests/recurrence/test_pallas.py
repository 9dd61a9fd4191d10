"""The kernels for accelerators, in Pallas' interpreters. GRADKIT_SEEDS=200 tries more steps."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import gradkit as gk
from gradkit._jaxpr import Scan, bind, evaluate, has_mosaic_gpu, kinds
from gradkit.recurrence import explain
from gradkit.recurrence._backends import BACKENDS
from gradkit.recurrence._backends.pallas import _launch
from gradkit.recurrence._loop._blocks import run_plan
from gradkit.recurrence._schedule import Target, decide
from tests.helpers import assert_close, normal, score
from tests.recurrence import affine_steps, kernel_steps
from tests.recurrence.test_random_steps import MODES, SEEDS

pytestmark = pytest.mark.rank_promotion
RNG = np.random.default_rng(0)
kernel = partial(gk.scan, method="kernel")
NEW_JAX = pytest.mark.skipif(not has_mosaic_gpu(), reason="kernels for GPUs need jax 0.11")


@pytest.fixture(params=[pytest.param("gpu", marks=NEW_JAX), "tpu"])
def platform(request):
    return request.param


@pytest.fixture
def interpreted(platform):
    """Calls a function with its loops planned for an accelerator, and counts the kernels too.

    The interpreters have effects, which a lowering cannot add, so the plans run while tracing.
    """
    name = {"gpu": "mosaic_gpu", "tpu": "tpu"}[platform]
    pallas = importlib.import_module(f"jax.experimental.pallas.{name}")

    def call(fn, *args):
        kernels = []

        def apply(eqn, args):
            if eqn not in kinds.GRADKIT_SCAN:
                return bind(eqn, args)
            budget, target = eqn.params["memory_budget"], Target(platform)
            plan = decide(Scan.of(eqn.params), target, budget, BACKENDS, "kernel").plan
            kernels.extend(c for c in (plan.choices if plan else ()) if c.backend.name == "kernel")
            return run_plan(plan, args) if plan else bind(eqn, args)

        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        with getattr(pallas, f"force_{platform}_interpret_mode")():
            outs = jax.jit(lambda leaves: evaluate(program, leaves, apply))(jax.tree.leaves(args))
            jax.block_until_ready(outs)
        return jax.tree.unflatten(jax.tree.structure(shapes), outs), len(kernels)

    return call


@pytest.mark.parametrize("seed", range(SEEDS // 3))
@pytest.mark.parametrize("steps", [affine_steps, kernel_steps], ids=["affine", "lanes"])
@pytest.mark.long
def test_random_steps(steps, seed, interpreted):
    run, args = steps.random_problem(seed + 1)
    got, kernels = interpreted(partial(MODES["grad"], partial(run, kernel)), args)
    assert_close(got, jax.jit(partial(MODES["grad"], partial(run, lax.scan)))(args), 2e-4)
    assert kernels or seed  # some later steps have an operation that no kernel can hold


def spiking(scan, w, xs, **options):
    """Two axes of lanes, a weight that lacks one, a complex state, a flag and a counter."""

    def step(carry, x):
        v, trace, fired, count = carry
        v = jnp.where(fired, 0, v / 2) + x * w + count / 64
        spikes = gk.surrogate.spike(v - 0.3)
        return (v, trace * (0.5 + 0.5j) + spikes, v > 0.3, count + 1), trace.imag

    return scan(step, (xs[0], xs[0] * 1j, xs[0] > 9, 0), xs, **options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.long
def test_several_tiles_and_pieces(reverse, platform, interpreted, monkeypatch):
    def gradient(scan):
        def loss(w, xs):
            out = spiking(scan, w, xs, reverse=reverse)
            return score(out), out

        return jax.grad(loss, (0, 1), has_aux=True)

    monkeypatch.setattr(_launch, "_TPU_PIECE_BYTES", 2**15)
    shape = 3, _launch.TILES[platform] // 3 + 5
    args = jnp.round(8 * normal(RNG, shape[1])) / 8, jnp.round(8 * normal(RNG, 5, *shape)) / 8
    got, kernels = interpreted(gradient(kernel), *args)
    assert_close(got, jax.jit(gradient(lax.scan))(*args))
    assert kernels == 2


UNARY = "abs ceil cos exp exp2 expm1 floor log log1p negative round sign sin sqrt square tanh"


def every_operation(scan, xs):
    """Each operation on a carry of its own."""
    functions = [getattr(jnp, name) for name in UNARY.split()]
    functions += [lax.logistic, lax.rsqrt, jnp.isfinite, jnp.isnan, lambda x: 1 / x]
    functions += [partial(jnp.maximum, 0.5), partial(jnp.minimum, 0.5), lambda x: x.astype(bool)]
    functions += [lambda x: ~((x < 0) ^ (x >= 1)) & (x <= 9) | (x == -2)]

    def on_integers(x):
        n = (x > 0) * 5 - (x > 1) * 9
        return jnp.maximum(abs(n) * jnp.sign(n), -n) + (~n & 6 | n ^ 3) + jnp.minimum(n, 2)

    def step(hs, x):
        pairs = zip([*functions, on_integers], hs, strict=True)
        new = [f(jnp.where(x == 77, h, x)).astype(x.dtype) for f, h in pairs]
        return new, new

    return scan(step, [xs[0]] * (len(functions) + 1), xs)[1]


@pytest.mark.long
def test_every_operation(interpreted):
    special = [0, 0.5, 1, 1.5, 2, 2.5, np.inf, np.nan]
    xs = np.concatenate([special, np.geomspace(1e-12, 60, 120)]).astype("f") * np.float32(
        [[1], [-1]]
    )
    got, kernels = interpreted(partial(every_operation, kernel), xs)
    for i, (a, b) in enumerate(zip(got, every_operation(lax.scan, xs), strict=True)):
        np.testing.assert_allclose(a, b, rtol=2e-6, err_msg=str(i))
    assert kernels == 1


def test_they_lower_for_a_tpu():
    xs = jnp.ones((2000, 3, 400))
    gradient = jax.grad(lambda w, xs: score(spiking(kernel, w, xs)))
    mesh = jax.sharding.Mesh(
        jax.devices("cpu")[:2], ("d",), axis_types=(jax.sharding.AxisType.Auto,)
    )
    specs = {"in_specs": (jax.P("d"), jax.P(None, None, "d")), "out_specs": jax.P("d")}
    mapped = jax.shard_map(gradient, mesh=mesh, **specs)
    for fn, calls in (
        (gradient, 2),
        (mapped, 2),
        (lambda _, xs: every_operation(kernel, xs[:100]), 1),
    ):
        text = export.export(jax.jit(fn), platforms=["tpu"])(xs[0, 0], xs).mlir_module()
        assert text.count("@tpu_custom_call") >= calls


REFUSED = {
    "Pallas has no atan of float32": lambda h: jnp.arctan(h),
    "no safe cast": lambda h: h.astype(int).astype(h.dtype),
    "operations for each of 2 independent lanes": lambda h: h @ jnp.ones((64, 64)),
    "values of type uint8": lambda h: (h > 0).astype("uint8") * h,
}


@pytest.mark.parametrize("why", REFUSED)
def test_refusals(why, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(ValueError, match=f'method="kernel" cannot run .* since .*{why}'):
        kernel(lambda h, _: (REFUSED[why](h), None), jnp.ones((2, 64)), length=9)


def test_auto_never_picks_one(platform):
    args = jnp.ones(512), jnp.ones((500, 8, 512))
    assert "kernel" not in explain(partial(spiking, gk.scan), *args, platform=platform)

"""`method="parallel"` against `lax.scan`. GRADKIT_SEEDS=200 tries more random steps."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit.recurrence import explain
from tests.helpers import assert_close, normal, score, temp_bytes, x64
from tests.recurrence.affine_steps import random_problem
from tests.recurrence.test_random_steps import MODES, SEEDS

pytestmark = pytest.mark.rank_promotion
RNG = np.random.default_rng(0)
T, B, H = 20, 4, 3
W, XS = normal(RNG, H), normal(RNG, T, B, H)
FLAGS = RNG.random((T, B)) < 0.7
parallel = partial(gk.scan, method="parallel")


def backends(plans):
    return [{choice.backend.name for choice in plan.choices} for plan in plans]


def gated(w, h, x):
    h = jax.nn.sigmoid(x * w) * h + x
    return h, (h**2).sum(-1)


def gradient(scan, step=gated, **options):
    def loss(w, h, xs):
        return score(scan(partial(step, w), h, xs, **options)) + 100

    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))


@pytest.mark.against_lax_scan
@pytest.mark.parametrize(
    ("mode", "seed"),
    [
        *(("values", seed) for seed in range(SEEDS)),
        *(("grad", 1000 + seed) for seed in range(SEEDS)),
        *((mode, 2000 + seed) for mode in ("hvp", "grad of vmap") for seed in range(SEEDS // 10)),
    ],
)
@pytest.mark.long
def test_random_affine_steps(mode, seed, plans, planned_for, finished_from):
    if seed % 2:  # where no check could hide a wrong elementwise scan
        planned_for("gpu")
    run, args = random_problem(seed)
    got, want = (jax.jit(partial(MODES[mode], partial(run, s)))(args) for s in (parallel, lax.scan))
    assert_close(got, want, 2e-3 if mode == "hvp" else 2e-4)
    assert plans and all("parallel" in names for names in backends(plans))
    assert not finished_from()


def oscillator(w, state, x):
    position, speed = state
    speed = 0.99 * speed + 0.1 * (x - w**2 * position)
    return (position + 0.1 * speed, speed), position


def lru(w, h, x):
    h = jnp.exp(-0.01 + 1j * w) * h + (1 + 0.5j) * x
    return h, h.real


def selective(w, h, x):
    dt = jax.nn.softplus(x)[..., None]
    h = jnp.exp(-dt * w**2) * h + dt * x[:, None]
    return h, (h * x[:, None]).sum(-1)


MODELS = {
    "oscillator": (oscillator, (XS[0], XS[1]), "with 2 entries coupled"),
    "LRU": (lru, XS[0] + 0j, "elementwise"),
    "selective scan": (selective, jnp.ones((B, H, H)), "elementwise"),
    "returns": (lambda w, g, x: (x + 0.99 * (x > -2) * g,) * 2, XS[0], "elementwise"),
    "filter": (lambda w, h, x: (h @ jnp.outer(w, w[::-1]) + x, h), XS[0], "with 3 entries coupled"),
}


@pytest.mark.default_xla
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_models_run_in_parallel_in_both_passes(name, plans, finished_from):
    (step, h, remark), xs = MODELS[name], normal(RNG, 50, B, H)
    assert_close(gradient(parallel, step)(W, h, xs), gradient(lax.scan, step)(W, h, xs))
    assert backends(plans) == [{"parallel"}] * 2 and not finished_from()
    assert explain(gradient(parallel, step), W, h, xs).count(f"parallel runs it {remark}") == 2


OPTIONS = [
    {"truncate": 6, "reverse": True},
    {"truncate": gk.Last(7)},
    {"truncate": gk.Sliding(4, 8)},
    {"checkpoint": gk.Snapshots(2)},
    {"mask": FLAGS, "reset": ~FLAGS[::-1], "reset_to": 0.5},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: str(options)[:30])
def test_options(options, plans, finished_from):
    xs = jnp.where(options.get("mask", FLAGS | True)[..., None], XS, jnp.nan)
    got = gradient(parallel, **options)(W, XS[0], xs)
    assert backends(plans).count({"parallel"}) >= 2 and not finished_from()
    assert_close(got, gradient(gk.scan, split=False, **options)(W, XS[0], xs))


def test_tbptt_and_replace_scans(plans):
    got, want = (gk.tbptt(gated, 10, method=m)(W, XS[0], XS) for m in ("parallel", "sequential"))
    assert_close(got, want)
    replaced = gk.replace_scans(lambda w: lax.scan(partial(gated, w), XS[0], XS), method="parallel")
    assert_close(replaced(W), lax.scan(partial(gated, W), XS[0], XS))
    assert backends(plans) == [{"parallel"}] * 3


def stretches(*pairs):
    return np.concatenate([np.full(count, value, "f") for value, count in pairs])


def extremes():
    """Lanes of h = where(cut, 0, a * h) + b, each as (first h, a, b, cut)."""
    n = 600
    zeros, ones = np.zeros(n, "f"), np.ones(n, "f")

    def at(position, value, others=zeros):
        return np.where(np.arange(n) == position, np.float32(value), others)

    return {
        "growth of a zero state": (0, 3 * ones, at(590, 1), zeros),
        "huge coefficients on a zero state": (0, 1e30 * ones, at(599, 1), zeros),
        "growth of a zero state after a cut": (1, at(0, 1, 9 * ones), at(580, 1), at(5, 1)),
        "a tiny state that grows": (1e-35, stretches((1e10, 7), (1, 593)), zeros, zeros),
        "a huge state that shrinks": (1e35, stretches((1e-10, 7), (1, 593)), zeros, zeros),
        "there and back": (1e-30, np.tile(stretches((2, 200), (0.5, 200)), 2)[:n], zeros, zeros),
        "an unstable equilibrium": (1, 2 * ones, -ones, zeros),
        "a state that overflows": (1, stretches((2, 200), (0.25, 400)), ones, zeros),
        "a NaN": (1, ones / 2, at(301, np.nan, ones), zeros),
        "a NaN that a cut removes": (1, at(9, np.nan, ones / 2), ones, at(77, 1)),
        "a NaN times zero": (1, at(77, 0, ones / 2), at(9, np.nan, ones), zeros),
        "an infinity": (1, ones / 2, at(301, np.inf, ones), zeros),
    }


@pytest.mark.default_xla
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_overflow_and_nan_are_the_loops(platform, planned_for, finished_from):
    def step(h, x):
        h = jnp.where(x[2] > 0, 0, x[0] * h) + x[1]
        return h, h

    planned_for(platform)
    h, *xs = (np.stack(parts, -1).astype("f") for parts in zip(*extremes().values(), strict=True))
    got, want = (jax.jit(partial(s, step))(h, xs)[1] for s in (parallel, lax.scan))
    for lane, name in enumerate(extremes()):
        np.testing.assert_allclose(got[:, lane], want[:, lane], rtol=1e-5, err_msg=name)
    assert bool(finished_from()) == (platform == "cpu")  # which checks its states


def test_a_nan_that_is_overwritten_is_gone_with_no_check(planned_for):
    def step(buffers, i):
        first, second = buffers
        return (first.at[i % 4].set(1), lax.dynamic_update_slice(second, jnp.ones(4), [i])), None

    planned_for("gpu")
    got, _ = parallel(step, (jnp.full(4, jnp.nan),) * 2, jnp.arange(40))
    assert_close(got, (jnp.ones(4),) * 2)


def test_truncation_stops_a_nan_cotangent_with_no_check(planned_for):
    def loss(xs, **options):
        ys = gk.scan(lambda h, x: (h / 2 + x,) * 2, 0.0, xs, truncate=25, **options)[1]
        return (ys * jnp.ones(100).at[60].set(jnp.nan)).sum()

    want = jax.grad(loss)(jnp.ones(100), split=False)
    planned_for("gpu")
    np.testing.assert_allclose(jax.grad(loss)(jnp.ones(100), method="parallel"), want, rtol=1e-5)
    assert np.isnan(want).sum() == 11


@pytest.mark.default_xla
def test_rounding_a_coefficient_near_one_costs_no_accuracy(planned_for):
    def last(scan, dt, h):
        return scan(lambda h, _: (h - dt * h, None), h, length=8000)[0]

    planned_for("gpu")
    dt = np.geomspace(1e-5, 1e-3, 64, dtype="f")
    exact = (1 - dt.astype(float)) ** 8000
    assert np.abs((1 - dt).astype(float) ** 8000 / exact - 1).max() > 1e-4
    np.testing.assert_allclose(jax.jit(partial(last, parallel))(dt, 1 + 0 * dt), exact, rtol=1e-5)


@pytest.mark.default_xla
def test_an_ill_conditioned_filter_is_as_accurate_as_in_the_loop():
    from scipy.signal import butter, lfilter

    (b, a), xs = butter(4, 0.02), RNG.normal(size=500).astype("f")
    feedback, gain = -a[1:].astype("f"), np.float32(b[0])

    def step(past, x):
        y = gain * x + past @ feedback
        return jnp.concatenate([y[None], past[:-1]]), y

    exact = lfilter([gain], [1, *-feedback.astype(float)], xs.astype(float))
    ours, loop = (np.abs(s(step, jnp.zeros(4), xs)[1] - exact).max() for s in (parallel, lax.scan))
    assert ours < 5 * loop


def test_float64_and_integers():
    def step(carry, x):
        h, n = carry
        return (h * jnp.cos(x) + n % 7, n * 1664525 + 1013904223), h

    with x64():
        args = (np.ones(3), np.arange(3, dtype=np.uint32)), RNG.normal(size=(90, 3))
        assert_close(parallel(step, *args), lax.scan(step, *args), 1e-13)


def test_a_key_and_a_flag_in_the_carry_run_beside_it(plans):
    def step(carry, x):
        h, done, key = carry
        key, own = jax.random.split(key)
        h = jnp.where(done, h, h / 2 + x * jax.random.normal(own, h.shape))
        return (h, done | (x > 1.5), key), h

    args = (XS[0], XS[0] > 9, jax.random.key(0)), XS
    assert_close(parallel(step, *args), lax.scan(step, *args))
    assert "parallel" in backends(plans)[0]


def neuron(w, v, x):
    spikes = gk.surrogate.spike(v / 2 + x * w - 0.3)
    return (v / 2 + x * w) * (1 - spikes), spikes


def test_the_backward_pass_of_a_nonlinear_elementwise_step(plans):
    args = jnp.round(8 * W) / 8, 0 * XS[0], jnp.round(8 * XS) / 8
    assert_close(gradient(parallel, neuron)(*args), gradient(lax.scan, neuron)(*args))
    assert backends(plans)[-1] == {"parallel"} and plans[-1].loop.reverse
    gradient(parallel, neuron, truncate=gk.Last(5), checkpoint=2).lower(*args)
    with pytest.raises(ValueError, match=r"applies gt to the carry.*no gradient is taken"):
        parallel(partial(neuron, W), *args[1:])


REFUSED = {
    "it applies tanh to the carry": lambda h, x: jnp.tanh(h @ jnp.ones((H, H)) + x),
    "it multiplies the carry by itself": lambda h, x: h @ h.T @ x,
    "it applies div to the carry": lambda h, x: x / h,
    "it applies convert_element_type": lambda h, x: h.astype("bfloat16").astype(h.dtype) + x,
    "it applies cond": lambda h, x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, h),
    "has a side effect": lambda h, x: jax.debug.callback(lambda h: None, h) or h + x,
    "its while cannot": lambda h, x: lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, h),
}


@pytest.mark.parametrize("why", REFUSED)
def test_a_step_that_is_not_affine_is_refused(why):
    def step(carry, x):
        return (REFUSED[why](carry[0], x), carry[1] + 1), carry[0]

    with pytest.raises(ValueError, match=f'method="parallel" cannot run .* since .*{why}'):
        parallel(step, (XS[0], 0), XS)


def test_wide_blocks_and_narrow_floats_are_refused():
    with pytest.raises(ValueError, match="40 entries of the carry depend on each other"):
        parallel(lambda h, x: (h @ jnp.eye(40), h), jnp.ones((2, 40)), length=9)
    with pytest.raises(ValueError, match="rounds its carry to bfloat16"):
        parallel(lambda h, x: (h / 2, h), jnp.ones(2, "bfloat16"), length=9)


def test_a_loop_with_nothing_sequential_is_accepted():
    def step(total, x):
        return total + x.sum(), jnp.sin(x)

    assert_close(parallel(step, 0.0, XS), lax.scan(step, 0.0, XS))


def test_neither_the_program_nor_the_memory_grows_with_the_length():
    def last(xs):
        return parallel(partial(gated, 1.0), xs[0], xs)[0]

    short, long = (jax.ShapeDtypeStruct((2**n, 16, 256), "f") for n in (12, 16))
    lines = [jax.jit(last).lower(xs).as_text().count("\n") for xs in (short, long)]
    assert lines[0] == lines[1] and temp_bytes(last, long) < 16e6


def test_auto_picks_it_on_accelerators_where_it_pays():
    def chosen(platform, length, lanes):
        def run():
            xs = jnp.ones((length, lanes, H))
            return gradient(gk.scan)(W, xs[0], xs)

        return re.findall(r"(\w+) runs it", explain(run, platform=platform))

    assert chosen("gpu", 4096, 8) == chosen("tpu", 4096, 8) == ["parallel"] * 2
    for case in ("cpu", 4096, 8), ("gpu", 16, 8), ("gpu", 512, 2**18):
        assert "parallel" not in chosen(*case)


@pytest.mark.parametrize("method", ["parallel", "newton"])
def test_on_two_devices(method, plans):
    mesh = Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(jax.sharding.AxisType.Auto,))

    def run(scan, w, xs):
        step = (
            oscillator
            if method == "parallel"
            else lambda w, h, x: oscillator(w, h, x * jnp.sin(h[0]))
        )
        return scan(partial(step, w), (xs[0], xs[1]), xs)[1]

    ours, rows = partial(run, partial(gk.scan, method=method)), P(None, "rows")
    sharded = jax.device_put(XS, NamedSharding(mesh, rows))
    program = jax.jit(ours).lower(np.asarray(W), sharded).compile()
    assert "all-gather" not in program.as_text()
    mapped = jax.jit(jax.shard_map(ours, mesh=mesh, in_specs=(P(), rows), out_specs=rows))
    for compiled in program, mapped:
        assert_close(jax.device_get(compiled(np.asarray(W), sharded)), run(lax.scan, W, XS))
    assert backends(plans) == [{method}] * 2

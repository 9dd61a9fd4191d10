import os
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradkit as gk
from gradkit import nn, sparse, surrogate
from tests.diagnose import functions
from tests.helpers import normal
from tests.sparse.op_examples import EXAMPLES

SEEDS = int(os.environ.get("GRADKIT_SEEDS", 3))
X = normal(np.random.default_rng(0), 3, 4)


def scaled(x, factor):
    """The identity, with its gradient multiplied by `factor`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, dout: (dout * factor,))
    return identity(x)


def statuses(seeds, smooth):
    found = Counter()
    for seed in seeds:
        fn, shape, description = functions.structure(seed, smooth)
        report = gk.check_grad(fn, *functions.point(seed, shape, smooth), argnums=0, seed=seed)
        assert report.status != "fail", (seed, description, report)
        found[report.status] += 1
    return found


@pytest.mark.slow
def test_fails_no_correct_function_and_passes_nearly_all_smooth_ones():
    jax.config.update("jax_disable_most_optimizations", True)
    smooth, rough = statuses(range(40 * SEEDS), True), statuses(range(30 * SEEDS), False)
    print(f"smooth: {dict(smooth)}, rough: {dict(rough)}")
    assert smooth["pass"] >= 0.95 * smooth.total()


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e6])
@pytest.mark.parametrize(
    "fn", [jnp.sin, lambda x: jnp.sum(x**2) + 100, lambda x: jax.nn.softmax(x @ X.T)]
)
def test_fails_a_rule_that_is_one_percent_wrong(fn, scale):
    assert gk.check_grad(lambda x: scale * fn(x), X).status == "pass"
    report = gk.check_grad(lambda x: scale * fn(scaled(x, 1.01)), X)
    assert report.status == "fail" and not report
    assert report.analytic / report.numeric == pytest.approx(1.01, abs=2e-3)


@pytest.mark.parametrize("size", [1e-6, 1e4])
def test_follows_the_scale_of_the_input(size):
    assert gk.check_grad(lambda x: jnp.tanh(x / size), X * size)
    assert gk.check_grad(lambda x: jnp.tanh(scaled(x, 0.99) / size), X * size).status == "fail"


def test_inputs_of_many_sizes_near_the_edge_of_a_domain():
    x = jnp.array([1e-7, 1e-3, 1.0, 1e3])
    assert gk.check_grad(jnp.log, x)
    assert gk.check_grad(lambda x: jnp.log(scaled(x, 1.01)), x).status == "fail"


def test_small_errors_show_and_rtol_lets_them_pass():
    def fn(x):
        return jnp.sin(scaled(x, 1.0005))

    assert gk.check_grad(fn, X).status == "fail"
    assert gk.check_grad(fn, X, rtol=1e-2)


def test_float64_is_held_to_more():
    jax.config.update("jax_enable_x64", True)
    try:
        x = np.asarray(X, np.float64)
        assert gk.check_grad(jnp.sin, x).error < 1e-8
        assert gk.check_grad(lambda x: jnp.sin(scaled(x, 1.00002)), x).status == "fail"
        assert gk.check_grad(lambda x: jnp.sin(x.astype(jnp.float32)), x)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("shape", [(3, 4), (30, 40)])
def test_names_the_argument_and_the_worst_element(shape):
    factor = np.ones(shape, "f")
    factor[2, 1], factor[0, 0] = -1, 1.01

    def fn(count, params, mode):
        assert mode == "train"
        return sum(jnp.exp(scaled(params["w"], factor)).sum() for _ in range(count)) + params["b"]

    report = gk.check_grad(fn, 2, {"b": 1.0, "w": jnp.zeros(shape), "n": np.arange(2)}, "train")
    assert (report.status, report.argument, report.index) == ("fail", "params['w']", (2, 1))
    assert (report.analytic, report.numeric) == pytest.approx((-2, 2), rel=1e-2)
    assert "params['w']" in str(report) and "[2, 1]" in report._repr_html_()


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, dout: jnp.cos(x),
        lambda x, dout: 0 * dout,
        lambda x, dout: (dout * jnp.cos(x))[::-1],
        lambda x, dout: dout * jnp.nan,
    ],
    ids=["ignores dout", "zero", "reversed", "nan"],
)
def test_usual_mistakes_fail(rule):
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dout: (rule(x, dout),))
    assert gk.check_grad(lambda x: sine(x).sum(), X).status == "fail"


def test_complex_numbers():
    z = X[0] + 1j * X[1]
    assert gk.check_grad(lambda z, x: (z**2 * x, jnp.abs(z), jnp.conj(z)), z, X[2])
    square = jax.custom_vjp(lambda z: z**2)
    square.defvjp(lambda z: (z**2, z), lambda z, dout: (2 * jnp.conj(z) * dout,))
    report = gk.check_grad(lambda z: square(z).real, z[0])
    assert report.status == "fail"
    assert report.numeric == pytest.approx(complex(2 * z[0]), rel=1e-3)


def test_a_fwd_that_disagrees_with_its_function():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x) + 0.01, x), lambda x, dout: (dout * jnp.cos(x),))
    report = gk.check_grad(sine, X)
    assert report.status == "fail" and "fwd" in report.reason


def test_a_wrong_jvp_beside_a_right_bprop():
    sine = gk.op(lambda x: jnp.sin(x), name="Sine")
    sine.def_bprop(lambda x, out, dout: (dout * jnp.cos(x),))
    sine.def_jvp(lambda inputs, tangents, out: 1.01 * tangents[0] * jnp.cos(inputs[0]))
    report = gk.check_grad(sine, X)
    assert report.status == "fail" and "def_jvp" in report.reason


def test_second_order():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dout: (dout * jnp.cos(scaled(x, 1.1)),))
    assert gk.check_grad(sine, X) and gk.check_grad(jnp.sin, X, order=2).order == 2
    report = gk.check_grad(sine, X, order=2)
    assert (report.status, report.order) == ("fail", 2)


def test_mentions_surrogates():
    report = gk.check_grad(jax.jit(jax.vmap(surrogate.spike)), X)
    assert report.status == "fail"
    assert report.surrogates == ("surrogate.spike",) and "surrogate.spike" in str(report)


@pytest.mark.parametrize(
    ("fn", "x", "word"),
    [
        (jax.nn.relu, 0.0, "kink"),
        (lambda x: jnp.abs(x[0]) - jnp.abs(x[1]), jnp.zeros(2), "kink"),
        (jnp.floor, 1.0, "jump"),
        (lambda x: 1e6 + 1e-2 * jnp.sin(x), 0.5, "Rounding"),
        (lambda x: 1e6 + 1e-2 * jnp.sin(scaled(x, 2.0)), 0.5, "Rounding"),
        (jnp.log, -1.0, "find_nan"),
        (jnp.linalg.norm, jnp.zeros(2), "find_nan"),
    ],
)
def test_does_not_guess(fn, x, word):
    report = gk.check_grad(fn, x)
    assert report.status == "inconclusive" and word in report.reason
    with pytest.raises(AssertionError, match="inconclusive"):
        gk.assert_grad(fn, x)


def test_gradients_of_zero_pass():
    gk.assert_grad(lambda x, unused: jnp.sum(x**2), jnp.zeros(3), 1.0)
    gk.assert_grad(lambda x, shift: jax.nn.softmax(x + shift), X, 0.3)


def test_a_function_that_branches_in_python():
    assert gk.check_grad(lambda x: x**2 if x > 0 else -x, 1.5)


def test_a_sparse_tensor_as_the_argument():
    a = sparse.make_sparse_tensor(np.array([[0, 1], [1, 2]]), jnp.array([1.0, 2.0]), (2, 3))
    report = gk.check_grad(lambda a: a.with_values(scaled(a.values, np.array([1, 2]))) @ X, a)
    assert (report.status, report.index) == ("fail", (1,))


def test_the_same_seed_gives_the_same_report():
    errors = [gk.check_grad(jnp.sin, X, seed=seed).error for seed in (1, 1, 2)]
    assert errors[0] == errors[1] != errors[2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gk.check_grad(jnp.sin, 1), ValueError, "no float"),
        (lambda: gk.check_grad(jnp.argmax, X), TypeError, "returns no float"),
        (lambda: gk.check_grad(jnp.sin, X, order=3), ValueError, "order"),
        (lambda: gk.check_grad(jnp.sin, X, argnums=1), ValueError, "argnums"),
        (lambda: gk.check_grad(X, jnp.sin), TypeError, "must be a function"),
        (lambda: jax.jit(lambda x: gk.check_grad(jnp.sin, x))(X), TypeError, "under jit"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


LABELS = np.array([0, 3, 1])
EXACT_OPS = EXAMPLES | {
    "nn.affine": lambda: (nn.affine, ({"w": X.T, "b": X[:, 0]}, X)),
    "analog.clamp": lambda: (gk.analog.clamp, (X, -0.5, 0.5)),
    "nn.sigmoid": lambda: (nn.sigmoid, (X,)),
    "nn.relu": lambda: (nn.relu, (X,)),
    "nn.softmax": lambda: (nn.softmax, (X,)),
    "nn.log_loss": lambda: (nn.log_loss, (jnp.exp(X), LABELS)),
    "nn.cross_entropy": lambda: (nn.cross_entropy, (X, LABELS)),
}


@pytest.mark.parametrize("name", [name for name, op in gk.registry().items() if not op.surrogate])
@pytest.mark.long
def test_every_exact_op(name):
    assert name in EXACT_OPS, f"Give the op {name} an example."
    fn, args = EXACT_OPS[name]()
    report = gk.check_grad(fn, *args, order=2)
    assert report, report
    assert name in report._rules, "The example does not call the op."

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradkit as gk
from tests.diagnose import faulty


def test_the_report_reads_as_text_and_as_html():
    found = gk.find_nan(*faulty.norm_at_zero(0.0))
    text = str(found)
    for part in ("backward", "the gradient of x", f"faulty.py:{found.line}", "inside norm", "[2]"):
        assert part in text
    assert max(map(len, text.splitlines())) <= max(100, len(found.file) + 20)
    assert "sqrt(0)" in found._repr_html_()


def test_masked_values_are_no_fault():
    def loss(x):
        scores = jnp.where(jnp.tri(3, dtype=bool), x, -jnp.inf)
        largest = lax.scan(lambda m, row: (jnp.maximum(m, row), None), jnp.full(3, -jnp.inf), x)[0]
        unused = jnp.where(x > 0, x, jnp.log(-lax.stop_gradient(x)))
        return (jax.nn.softmax(scores) * largest * unused).sum(), jnp.nan

    assert gk.find_nan(loss, jnp.ones((3, 3))) is None


def test_an_infinite_loss_is_blamed_on_the_mask_that_it_comes_from():
    def loss(x):
        masked = jnp.where(jnp.arange(3) < 2, x, -jnp.inf)
        return -jax.nn.log_softmax(masked)[2]

    found = gk.find_nan(loss, jnp.ones(3))
    assert found.source.startswith("masked =") and found.value == -np.inf


def test_a_library_function_is_blamed_on_this_call_and_not_on_an_earlier_one():
    jax.grad(lambda x: jnp.std(x))(jnp.arange(7.0))
    found = gk.find_nan(lambda x: 2 * jnp.std(x), jnp.ones(7))
    assert "2 * jnp.std" in found.source


def test_only_the_first_argument_has_a_gradient():
    assert gk.find_nan(lambda w, x, n: w * jnp.sqrt(x)[:n].sum(), 1.0, jnp.zeros(3), 2) is None


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_other_dtypes(dtype):
    found = gk.find_nan(lambda x: jnp.abs(1 / x).sum(), jnp.array([1, 0], dtype))
    assert (found.operation, found.index) == ("div", (1,)) and "div(1" in str(found)


def test_keys_prints_and_debug_nans_do_not_get_in_the_way(capsys):
    def loss(w, key):
        def step(key, x):
            jax.debug.print("{}", x)
            key, own = jax.random.split(key)
            return key, jnp.log(w * x) * jax.random.normal(own)

        return lax.scan(step, key, jnp.array([1.0, -1.0]))[1].sum()

    with jax.debug_nans(True):
        assert gk.find_nan(loss, 1.0, jax.random.key(0)).steps == (1,)
    assert not capsys.readouterr().out


def test_warns_that_a_while_loop_has_no_gradient():
    with pytest.warns(UserWarning, match="loss alone"):
        assert gk.find_nan(lambda x: lax.while_loop(lambda x: x < 3, jnp.exp, x), 1.0) is None


def test_an_error_in_a_rule_comes_through():
    broken = jax.custom_vjp(jnp.sin)
    broken.defvjp(lambda x: (x, None), lambda _, dout: {}["mistake"])
    with pytest.raises(KeyError, match="mistake"):
        gk.find_nan(broken, 1.0)


def test_a_shard_map_counts_as_one_operation():
    mesh, rows = (
        jax.sharding.Mesh(jax.devices("cpu")[:2], "rows"),
        jax.sharding.PartitionSpec("rows"),
    )
    root = jax.shard_map(jnp.sqrt, mesh=mesh, in_specs=rows, out_specs=rows)
    for value, phase in ((0.0, "backward"), (-1.0, "forward")):
        found = gk.find_nan(lambda x: root(x).sum(), np.array([1, value], "f"))
        assert (found.operation, found.phase, found.index) == ("shard_map", phase, (1,))


def test_outside_code_is_named():
    def bprop(x, out, dout):
        return (np.where(x > 0, dout, np.nan),)

    rectify = gk.external.function(lambda x: np.maximum(x, 0), bprop, name="rectifier")
    found = gk.find_nan(lambda x: rectify(x).sum(), jnp.array([1.0, -1.0]))
    assert (found.phase, found.index) == ("backward", (1,))
    assert "rectifier" in str(found) and "rectify(x)" in found.source


def test_bad_calls():
    with pytest.raises(NotImplementedError, match=r"jax\.Ref"):
        gk.find_nan(lambda x: jax.new_ref(x)[...], 1.0)
    with pytest.raises(TypeError, match="float loss"):
        gk.find_nan(lambda x: {"loss": x}, 1.0)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda x: gk.find_nan(jnp.sin, x))(1.0)
    with pytest.raises(TypeError, match="result, grads"):
        gk.find_nan(jnp.sin, 1.0, returns_grads=True)


def test_fit_points_to_it():
    def loss(w, carry, batch, key):
        return jnp.sqrt(w * batch) + 0 * jax.random.normal(key), carry

    with pytest.raises(
        gk.NonFiniteError, match=r"gk.find_nan\(loss_fn, \*error.inputs\)"
    ) as caught:
        options = {"carry": 0.0, "key": jax.random.key(0), "progress": False}
        gk.fit(loss, 1.0, optax.sgd(0.1), [1.0, 0.0], **options)
    assert gk.find_nan(loss, *caught.value.inputs).operation == "sqrt"


@pytest.mark.parametrize(("value", "at", "phase"), [(-1, 5, "forward"), (0, 9, "backward")])
def test_a_loss_that_returns_its_own_gradient(value, at, phase):
    def step(w, h, x):
        h = h + jnp.sqrt(w * x)
        return h, h**2

    loss, xs = gk.tbptt(step, 4), faulty.ones_but(10, at, value)
    with pytest.raises(gk.NonFiniteError, match="returns_grads=True") as caught:
        gk.fit(loss, 1.0, optax.sgd(0.1), [xs], carry=0.0, returns_grads=True, progress=False)
    found = gk.find_nan(loss, *caught.value.inputs, returns_grads=True)
    assert (found.steps, found.phase, found.source) == ((at,), phase, "h = h + jnp.sqrt(w * x)")


LONG_SCAN = """
import resource, jax, jax.numpy as jnp, gradkit as gk

def loss(w, xs):
    def step(h, x):
        wide = jnp.tanh(jnp.outer(h + x, w))
        return jnp.tanh(wide.mean(1) + jnp.sqrt(x * w[0])), None
    return jax.lax.scan(step, jnp.zeros(64), xs)[0].sum()

def peak(steps):
    xs = jnp.ones(steps).at[steps - 7].set(0)
    assert gk.find_nan(loss, jnp.ones(256), xs).steps == (steps - 7,)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

short = peak(10)
print(peak(10_000) - short)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_a_long_scan_keeps_none_of_its_intermediates():
    run = subprocess.run([sys.executable, "-c", LONG_SCAN], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    one_intermediate_at_every_step = 10_000 * 64 * 256 * 4
    assert 1024 * int(run.stdout) < one_intermediate_at_every_step / 3

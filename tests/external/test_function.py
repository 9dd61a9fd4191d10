"""Host functions against the same functions in JAX."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk
from gradkit import external
from tests.external.engines import FAILURE, float64, pending
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
W, X = normal(RNG, 3, 3), normal(RNG, 4, 3)


def layer(w, x, np=np):
    return np.tanh(w @ x)


def layer_bprop(w, x, out, dout):
    d = dout * (1 - out**2)
    return np.outer(d, x), d @ w


def layer_jvp(inputs, tangents, out):
    return (1 - out**2) * (tangents[0] @ inputs[1] + inputs[0] @ tangents[1])


def recurrent(f, scan=lax.scan):
    return lambda w, xs: scan(lambda h, x: (f(w, h + x),) * 2, xs[0], xs)[1].var()


def sine(**options):
    return external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),), **options)


TRANSFORMS = {
    "eager grad": lambda f: jax.grad(lambda w: f(w, X[0]).sum())(W),
    "scan": lambda f: jax.jit(jax.grad(recurrent(f), (0, 1)))(W, X),
    "gk.scan": lambda f: jax.jit(jax.grad(recurrent(f, partial(gk.scan, truncate=2))))(W, X),
    "nested vmap": lambda f: jax.jit(
        jax.grad(lambda w: score(jax.vmap(jax.vmap(f, (None, 1)), (2, None))(w, X.T)))
    )(jnp.stack([W, W.T], 2)),
    "empty batch": lambda f: jax.grad(lambda w: jax.vmap(f, (None, 0))(w, X[:0]).sum())(W),
    "jacrev": lambda f: jax.jit(jax.jacrev(f, (0, 1)))(W, X[0]),
    "jacfwd": lambda f: jax.jit(jax.jacfwd(recurrent(f)))(W, X),
    "cond": lambda f: jax.jit(
        jax.grad(lambda w: lax.cond(w.sum() < 9, f, lambda w, x: x, w, X[0]).sum())
    )(W),
    "constant inputs in a loop": lambda f: jax.grad(
        lambda w: lax.scan(lambda total, _: (total + f(w, X[0]).sum(), None), 0.0, length=3)[0]
    )(W),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    f = external.function(lambda w, x: layer(w, x), layer_bprop, jvp=layer_jvp)
    assert_close(TRANSFORMS[name](f), TRANSFORMS[name](lambda w, x: layer(w, x, jnp)))


def test_pytrees_integers_keys_and_attributes():
    def forward(data, index, key, *, power=2):
        assert key.dtype == np.uint32
        return {"y": data["a"][index] ** power * data["b"][0], "where": index.astype(np.int64)}

    def bprop(data, index, key, out, dout, *, power):
        assert not dout["where"].any()
        d_a = np.zeros_like(data["a"])
        np.add.at(d_a, index, dout["y"] * power * data["a"][index] ** (power - 1) * data["b"][0])
        return {"a": d_a, "b": None}, None, None

    f, index = external.function(forward, bprop), jnp.array([2, 2, 0])
    data = {"a": X[0], "b": (2.0, X[1])}
    assert_close(f(data, index, jax.random.key(0)), {"y": X[0][index] ** 2 * 2, "where": index})
    got = jax.jit(jax.grad(lambda d, key: f(d, index, key, power=3)["y"].sum()))(
        data, jax.random.key(0)
    )
    assert_close(got["a"], jax.grad(lambda a: (a[index] ** 3 * 2).sum())(X[0]))
    assert not got["b"][0]
    assert not got["b"][1].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "float64", "complex128"])
def test_dtypes(dtype):
    with float64():
        x = (X * (1 + 0.5j) if "complex" in dtype else X).astype(dtype)
        got, want = (
            jax.jit(jax.value_and_grad(lambda x, f=f: f(x).real.sum()))(x)
            for f in (sine(), jnp.sin)
        )
        assert_close(got, want, 10 * float(jnp.finfo(dtype).eps))


def test_arguments_are_contiguous_and_private_and_buffers_may_be_reused():
    buffer, kept = np.zeros((4, 3), np.float32), []

    def double(x):
        assert type(x) is np.ndarray
        assert x.flags.c_contiguous
        kept.append(x)
        buffer[:] = 2 * x
        x[:] = np.nan
        time.sleep(0.002)  # another thread would overwrite the buffer here
        return buffer

    f = external.function(double, lambda x, out, dout: (2 * dout,))
    for run in (f, jax.jit(f)):
        assert_close([run(X), run(-X), X], [2 * X, -2 * X, X + 0])
    stack = normal(RNG, 4, 5, 3)
    assert_close(jax.vmap(f, 1, 1)(stack), 2 * stack)
    with ThreadPoolExecutor(3) as pool:
        jobs = [i * X for i in range(6)]
        assert_close(list(pool.map(jax.jit(f), jobs)), [2 * x for x in jobs])
    assert all(np.isnan(x).all() for x in kept)


def test_a_runtime_has_one_thread():
    seen = set()
    f = external.function(
        lambda x: seen.add(threading.current_thread().name) or x, lambda *_: (None,), runtime="lib"
    )
    jax.block_until_ready([f(X), jax.jit(f)(pending(X))])
    assert seen == {"gradkit-lib"}


def test_shapes_come_from_one_trial_or_from_out_like():
    calls = []

    def factor(a):
        calls.append(a.shape)
        return np.linalg.cholesky(a)

    f = external.function(factor, lambda *_: (None,))
    for size in (2, 2, 5):
        chex.assert_shape(jax.eval_shape(lambda a: f(a), jnp.eye(size)), (size, size))
    assert calls == [(2, 2), (5, 5)]
    for like in (jax.ShapeDtypeStruct((2, 2), float), np.zeros((2, 2)), lambda a: a):
        f = external.function(factor, lambda *_: (None,), out_like=like)
        assert jax.eval_shape(f, jnp.eye(2)).dtype == jnp.float32
    assert len(calls) == 2


def test_a_failed_trial_says_what_to_do():
    def picky(x):
        if x.max() < 1:
            raise ValueError("too small")
        return x

    f = external.function(picky, lambda *_: (None,))
    with pytest.raises(RuntimeError, match=r"(?s)'picky' raised ValueError: too small.*out_like"):
        jax.jit(f)(5.0)
    assert f(5.0) == 5


def test_it_is_an_op():
    f = sine()
    assert isinstance(f, gk.Op)
    assert (f.name, f.surrogate) == ("sin", False)
    assert jax.grad(f.with_bprop(lambda x, out, dout: (3 * dout,)))(1.0) == 3
    assert jax.grad(gk.override(lambda x: f(x), {f: lambda x, out, dout: (5 * dout,)}))(1.0) == 5


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda d: d, r"must return the tuple \(d_inputs\[0\],\), but returned no tuple"),
        (lambda d: (d[:2],), r"shape \(2,\) for the gradient of inputs\[0\], where \(3,\)"),
        (lambda d: (d.astype(int),), "dtype int64 for the gradient of .* where float32"),
        (lambda d: (d * 1j,), "dtype complex64"),
        (lambda d: (d.astype(np.float16),), "dtype float16"),
        (lambda d: ({"x": d},), "returned {'x'"),
        (lambda d: 1 / 0, r"raised ZeroDivisionError: division by zero \(at .*test_function.py"),
    ],
)
def test_a_faulty_bprop(result, message):
    f = external.function(np.sin, lambda x, out, dout: result(dout), name="wave")
    gradient = jax.grad(lambda x: f(x).sum())
    for run in (gradient, jax.jit(gradient)):
        with pytest.raises(
            (TypeError, *FAILURE), match=f"bprop of external function 'wave'.*{message}"
        ):
            jax.block_until_ready(run(X[0]))


def test_other_errors():
    with pytest.raises(TypeError, match="bprop must be a function"):
        external.function(np.sin, None)
    with pytest.raises(TypeError, match="returned None"):
        external.function(lambda x: None, print)(1.0)
    with pytest.raises(TypeError, match=r"out\[1\] must be an array of numbers, but is 'ok'"):
        external.function(lambda x: (x, "ok"), print)(1.0)
    with pytest.raises(ValueError, match="does not fit in int32"):
        external.function(lambda x: np.int64(2**40), print)(1.0)
    with pytest.raises(ValueError, match=r"shape \(2,\) for out, where \(1,\)"):
        positive = external.function(lambda x: x[x > 0], print)
        positive(jnp.array([1.0, -1.0]))
        positive(jnp.array([1.0, 1.0]))
    for wrap in (jax.jit, gk.forward_mode):
        with pytest.raises(TypeError, match=r"'sin' has none. Pass jvp=rule"):
            jax.jacfwd(wrap(sine()))(1.0)
    with pytest.raises(TypeError, match="only first derivatives"):
        jax.grad(jax.grad(sine()))(1.0)


@pytest.mark.parametrize(("how", "calls"), [("jit", [4]), ("shard_map", [2, 2])])
def test_on_two_devices_it_runs_where_pure_callback_does(how, calls):
    mesh = jax.sharding.Mesh(
        jax.devices("cpu")[:2], ("d",), axis_types=(jax.sharding.AxisType.Auto,)
    )
    rows, seen = jax.P("d"), []

    def forward(x):
        seen.append(len(x))
        return np.sin(x), x.sum(1)

    def ours(x):
        like = jax.eval_shape(lambda: (x, x[:, 0]))
        return external.function(
            forward, lambda x, out, d: (np.cos(x) * d[0] + d[1][:, None],), out_like=like
        )(x)

    def theirs(x):
        return jax.pure_callback(forward, jax.eval_shape(lambda: (x, x[:, 0])), x)

    def placed(fn):
        return (
            jax.shard_map(fn, mesh=mesh, in_specs=rows, out_specs=rows)
            if how == "shard_map"
            else fn
        )

    x, annotations = jax.device_put(X, jax.NamedSharding(mesh, rows)), []
    for fn in ours, theirs:
        text = jax.jit(placed(fn)).lower(x).as_text()
        annotations.append(re.findall(r"callback.*(sdy.sharding = .*?>\]>)", text))
    assert annotations[0] == annotations[1] != []
    seen.clear()
    assert_close(jax.device_get(jax.jit(placed(ours))(x)), (np.sin(X), X.sum(1)))
    assert seen == calls
    got = jax.jit(jax.grad(lambda x: sum(y.sum() for y in placed(ours)(x))))(x)
    assert_close(jax.device_get(got), np.cos(X) + 1)

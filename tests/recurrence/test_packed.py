"""Products that stay in a loop, on the native kernel and without it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import _native
from tests.helpers import assert_close, normal, score

pytestmark = pytest.mark.skipif(
    not _native.usable() or jax.default_backend() != "cpu", reason="needs the native kernels"
)

KERNEL = "gradkit_thin_product"
rng = np.random.default_rng(0)
W, XS = normal(rng, 96, 96, scale=0.1), normal(rng, 6, 8, 96)


def rnn(w, xs, scan=gk.scan):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


def check_every_shape_of_tile():
    assert _native.usable()
    shapes = [(rows, 37, 83) for rows in range(1, 15)]
    for rows, depth, columns in [*shapes, (1, 1, 1), (1, 700, 1100), (3, 700, 530), (33, 300, 256)]:
        x, w = rng.normal(size=(rows, depth)), rng.normal(size=(depth, columns))
        packed = np.pad(w, ((0, 0), (0, -columns % 16))).reshape(depth, -1, 16).swapaxes(0, 1)
        call = jax.ffi.ffi_call(KERNEL, jax.ShapeDtypeStruct((rows, columns), jnp.float32))
        assert_close(call(x.astype("f"), packed.astype("f")), (x @ w).astype("f"))


def test_the_kernel_equals_numpy():
    check_every_shape_of_tile()


@pytest.mark.slow
def test_the_kernel_with_narrow_vectors():
    code = "from tests.recurrence.test_packed import *; check_every_shape_of_tile()"
    env = os.environ | {"GRADKIT_VECTOR_BYTES": "16"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_the_kernel_refuses_shapes_that_do_not_agree():
    call = jax.ffi.ffi_call(KERNEL, jax.ShapeDtypeStruct((2, 17), jnp.float32))
    with pytest.raises(Exception, match="do not agree"):
        call(jnp.ones((2, 3)), jnp.ones((1, 3, 16))).block_until_ready()


@pytest.mark.parametrize("native", ["1", "0"])
@pytest.mark.parametrize(
    ("spec", "weight", "state"),
    [
        ("bi,ij->bj", (96, 96), (5, 96)),
        ("bi,ji->bj", (96, 96), (5, 96)),
        ("i,ij->j", (100, 100), (100,)),
        ("aib,ij->ajb", (96, 96), (2, 96, 3)),
        ("bik,kjil->bjl", (9, 10, 10, 9), (4, 10, 9)),
    ],
)
def test_any_layout_to_second_order(spec, weight, state, native, monkeypatch):
    monkeypatch.setenv("GRADKIT_NATIVE", native)

    def derived(scan):
        def loss(w):
            step = lambda h, _: (jnp.tanh(jnp.einsum(spec, h, w)),) * 2  # noqa: E731
            return score(scan(step, h, length=5))

        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(loss), (w,), (jnp.sin(w),)))

    w, h = normal(rng, *weight, scale=0.1), normal(rng, *state)
    lowered = derived(gk.scan).lower(w)
    assert (KERNEL in lowered.as_text()) == (native == "1")
    assert_close(lowered.compile()(w), derived(lax.scan)(w))


def test_nan_stays_in_its_row():
    out = jax.jit(rnn)(W, XS.at[2, 3, 0].set(jnp.nan))
    assert np.isnan(out).any((0, 2)).tolist() == [i == 3 for i in range(8)]


def test_is_not_used_where_it_cannot_be():
    mesh = Mesh(jax.devices()[:2], "rows", axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(XS, NamedSharding(mesh, P(None, "rows")))
    run = jax.jit(rnn)
    assert KERNEL in run.lower(W, XS).as_text()
    assert KERNEL not in run.lower(np.asarray(W), sharded).as_text()
    assert KERNEL not in run.lower(W.astype("bfloat16"), XS.astype("bfloat16")).as_text()
    assert KERNEL not in export.export(run)(W, XS).mlir_module()

    specs = {"in_specs": (P(), P(None, "rows")), "out_specs": P(None, "rows")}
    mapped = jax.jit(jax.shard_map(rnn, mesh=mesh, **specs))
    assert KERNEL in mapped.lower(np.asarray(W), sharded).as_text()
    assert_close(jax.device_get(mapped(np.asarray(W), sharded)), rnn(W, XS, lax.scan))

"""A split loop's products, on the native kernels and without them."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import _native
from gradkit.recurrence._backends.xla import _kernels
from tests.helpers import assert_close, normal, score

pytestmark = pytest.mark.skipif(
    not _native.has_wide_vectors() or jax.default_backend() != "cpu",
    reason="needs the native kernels",
)

KERNEL = "gradkit_thin_product"
SEQUENTIAL = partial(gk.scan, method="sequential")
rng = np.random.default_rng(0)
W, XS = normal(rng, 96, 96, scale=0.1), normal(rng, 6, 8, 96)


def rnn(w, xs, scan=SEQUENTIAL):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


def operand(matrix, contracted, transposed=False):
    return _kernels.Operand(
        jnp.float32(matrix.T if transposed else matrix), [contracted ^ transposed]
    )


def check_every_shape_of_tile():
    assert "none" not in _native.describe()
    shapes = [(rows, 37, columns) for rows in range(1, 15) for columns in (70, 83)]
    for rows, depth, columns in [*shapes, (1, 1, 1), (1, 700, 1100), (3, 700, 530), (33, 300, 256)]:
        x, w = rng.normal(size=(rows, depth)), rng.normal(size=(depth, columns))
        packed = _kernels.pack(operand(w, 0, transposed=rows % 2))
        assert_close(_kernels.thin_product(operand(x, 1), packed, [columns]), (x @ w).astype("f"))
    for rows, depth, columns in [
        (1, 1, 1),
        (13, 7, 17),
        (50, 257, 129),
        (301, 530, 40),
        (97, 3, 400),
    ]:
        x, w, start = (
            rng.normal(size=s) for s in ((rows, depth), (depth, columns), (rows, columns))
        )
        for left, right, adds in [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]:
            given = jnp.float32(start) if adds else None
            got = _kernels.block_product(operand(x, 1, left), operand(w, 0, right), given)
            assert_close(got, (x @ w + adds * start).astype("f"))
            assert not adds or np.array_equal(given, start.astype("f"))


def test_the_kernel_equals_numpy():
    check_every_shape_of_tile()


@pytest.mark.slow
@pytest.mark.parametrize("size", ["16", "32"])
def test_the_kernel_with_narrower_vectors(size):
    code = "from tests.recurrence.test_kernels import *; check_every_shape_of_tile()"
    env = os.environ | {"GRADKIT_VECTOR_BYTES": size}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_the_kernel_refuses_shapes_that_do_not_agree():
    x = operand(np.ones((2, 3)), 1)
    with pytest.raises(Exception, match="do not agree"):
        _kernels.thin_product(x, jnp.ones((1, 3, 16)), [17]).block_until_ready()
    with pytest.raises(Exception, match="do not agree"):
        _kernels.block_product(x, operand(np.ones((4, 2)), 0)).block_until_ready()


@pytest.mark.against_lax_scan
@pytest.mark.parametrize("native", ["1", "0"])
@pytest.mark.parametrize(
    ("spec", "weight", "state"),
    [
        ("bi,ij->bj", (96, 96), (5, 96)),
        ("bi,ji->bj", (96, 96), (5, 96)),
        ("ib,ji->jb", (96, 96), (96, 5)),
        ("i,ij->j", (100, 100), (100,)),
        ("aib,ij->ajb", (96, 96), (2, 96, 3)),
        ("bik,kjil->bjl", (9, 10, 10, 9), (4, 10, 9)),
    ],
)
@pytest.mark.long
def test_any_layout_to_second_order(spec, weight, state, native, monkeypatch, split_everything):
    monkeypatch.setenv("GRADKIT_NATIVE", native)

    def derived(scan):
        def loss(w):
            def step(h, _):
                transposed = w.T if w.ndim == 2 else w
                return jnp.tanh(jnp.einsum(spec, h, w)), jnp.einsum(spec, jnp.sin(h), transposed)

            out = scan(step, h, length=5)
            # The terms of a score nearly cancel, which would leave only its rounding to compare.
            return score(out) + (out[1] ** 2).mean() * 100

        return jax.jit(lambda w: jax.jvp(jax.value_and_grad(loss), (w,), (jnp.sin(w),)))

    w, h = normal(rng, *weight, scale=0.1), normal(rng, *state)
    lowered = derived(SEQUENTIAL).lower(w)
    for kernel in (KERNEL, "gradkit_block_product"):
        assert (kernel in lowered.as_text()) == (native == "1")
    assert_close(lowered.compile()(w), derived(lax.scan)(w))


def test_nan_stays_in_its_row():
    out = jax.jit(rnn)(W, XS.at[2, 3, 0].set(jnp.nan))
    assert np.isnan(out).any((0, 2)).tolist() == [i == 3 for i in range(8)]


@pytest.mark.against_lax_scan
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
    got = jax.jit(jax.grad(lambda w: score(mapped(w, sharded.repeat(5, 0)))))(np.asarray(W))
    assert_close(
        jax.device_get(got), jax.grad(lambda w: score(rnn(w, XS.repeat(5, 0), lax.scan)))(W)
    )

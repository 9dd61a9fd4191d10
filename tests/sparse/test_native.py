"""The native kernels: their guards, their instruction sets, and doing without them."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import _native
from gradkit.sparse._matmul._kernels import native_spmm_sddmm

WIDE = """
import jax, numpy as np
from gradkit import _native, sparse
rng = np.random.default_rng(0)
a = sparse.from_dense(rng.normal(size=(9, 7)).astype("f").clip(0))
x, full = rng.normal(size=(7, 255)).astype("f"), a.to_scipy().toarray()
da, dx = jax.grad(lambda a, x: ((a @ x) ** 2).sum() / 2, (0, 1))(a, x)
np.testing.assert_allclose(dx, full.T @ full @ x, atol=1e-4)
np.testing.assert_allclose(da.values, (full @ x @ x.T)[full > 0], atol=1e-3)
print(_native.describe())
"""


@pytest.fixture(autouse=True)
def _native_only(path):
    if path != "native":
        pytest.skip("tests the native kernels themselves")


@pytest.mark.parametrize(("size", "names"), [(16, "128-bit"), (32, ("128-bit", "AVX2"))])
@pytest.mark.long
def test_narrower_instruction_sets(size, names):
    env = os.environ | {"GRADKIT_VECTOR_BYTES": str(size)}
    done = subprocess.run([sys.executable, "-c", WIDE], env=env, capture_output=True, text=True)
    assert done.stdout.startswith(names), done.stderr


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("width", [1, 70])
def test_no_index_takes_the_kernel_out_of_bounds(width, is_sorted):
    """Passes garbage that the Python code never would."""
    rng, nnz = np.random.default_rng(0), 50_000
    garbage = rng.choice([-(2**31), -1, 0, 1, 2, 3, nnz, 10**7, 2**31 - 1], (3, 1, nnz))
    operands = jnp.ones((1, nnz)), jnp.ones((1, 3, width)), jnp.ones((1, 3, width))
    kernel = jax.jit(partial(native_spmm_sddmm, batch=1, rows=3, is_sorted=is_sorted))
    out, _ = kernel(*garbage.astype(np.int32), *operands)
    assert 0 <= out.min() <= out.max() <= nnz


def test_the_kernel_refuses_shapes_that_disagree():
    row, x = jnp.zeros((1, 4), jnp.int32), jnp.ones((1, 2, 2))
    with pytest.raises(Exception, match="shapes do not agree"):
        native_spmm_sddmm(row, row, row, jnp.ones((1, 3)), None, x, 1, 2, True)[
            0
        ].block_until_ready()


@pytest.mark.parametrize(
    ("versions", "reason"),
    [
        ({"ffi_minor": 999}, "XLA's FFI"),
        ({"ffi_major": 9}, "XLA's FFI"),
        ({"interface": 0}, "again"),
    ],
)
def test_a_library_of_another_version_is_not_registered(versions, reason, monkeypatch):
    versions = {"ffi_major": 0, "ffi_minor": 1, "interface": _native._INTERFACE} | versions
    library = SimpleNamespace(**{f"gradkit_{k}": partial(int, v) for k, v in versions.items()})
    monkeypatch.setattr(_native, "_library", lambda: library)
    monkeypatch.setattr(_native, "_register", _native._register.__wrapped__)
    assert reason in _native.describe()
    assert "portable" in _native.describe()

"""The products that an accelerator gets for a static pattern, run on the CPU."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradkit import sparse
from gradkit._jaxpr import _primitive
from gradkit.sparse._matmul import _portable, _slabs
from gradkit.sparse._pattern import pattern_of
from tests.helpers import assert_close, normal
from tests.sparse.test_products import grad, stacked

RNG = np.random.default_rng(0)
ROWS, COLUMNS, WIDTH = 40, 30, 3
# The number of entries in each row.
LENGTHS = {
    "skewed": 200 // np.arange(1, ROWS + 1) ** 1.5,
    "even": np.full(ROWS, 4),
    "mostly empty": np.eye(ROWS)[7] * 50 + np.eye(ROWS)[-1],
}


@pytest.fixture(params=["cuda", "tpu"])
def on_accelerator(request, monkeypatch):
    """Lowers products as for an accelerator, in several slabs and pieces. Gives the slabs used."""
    seen, lowering, slab_spmm = [], _primitive.Lowering, _portable.slab_spmm
    monkeypatch.setattr(
        _primitive, "Lowering", lambda *args: replace(lowering(*args), platforms=[request.param])
    )
    monkeypatch.setattr(_portable, "slab_spmm", lambda *a: seen.append(a[0]) or slab_spmm(*a))
    monkeypatch.setattr(_portable, "_ACCELERATOR_CHUNK", 200)
    monkeypatch.setattr(_slabs, "_PER_SLAB", 4)
    return seen


def indices_with(lengths):
    """Unsorted, and with repeats."""
    rows = np.repeat(RNG.permutation(len(lengths)), lengths.astype(int))
    return RNG.permutation(np.stack([rows, RNG.integers(COLUMNS, size=len(rows))], 1))


def both(indices):
    def ours(v, x, y):
        a = sparse.SparseTensor(indices, v, (ROWS, COLUMNS))
        return a @ x, a.T @ y[:, 0]

    def theirs(v, x, y):
        a = jnp.zeros((ROWS, COLUMNS), v.dtype).at[tuple(indices.T)].add(v)
        return a @ x, a.T @ y[:, 0]

    args = normal(RNG, len(indices)), normal(RNG, COLUMNS, WIDTH), normal(RNG, ROWS, WIDTH)
    return ours, theirs, args


@pytest.mark.parametrize("law", LENGTHS)
def test_gradients(law, on_accelerator):
    *functions, args = both(indices_with(LENGTHS[law]))
    assert_close(*(jax.jit(grad(fn))(*args) for fn in functions))
    assert max(map(len, on_accelerator)) > 1


def test_batches_and_other_dtypes(on_accelerator):
    def everything(fn, *args):
        return stacked(fn, (0, 0, None))(*args), fn(*(x * (1 + 2j) for x in args))

    ours, theirs, args = both(indices_with(LENGTHS["skewed"]))
    assert_close(*(jax.jit(partial(everything, fn))(*args) for fn in (ours, theirs)))
    row = sparse.SparseTensor(np.zeros((1000, 2), int), jnp.ones(1000, "bfloat16"), (1, 1))
    assert jax.jit(lambda x: row @ x)(jnp.ones(1, "bfloat16")) == 1000
    assert on_accelerator


def test_a_nan_reaches_only_its_own_rows(on_accelerator):
    indices = indices_with(LENGTHS["skewed"])
    ours, _, (v, x, y) = both(indices)
    got = jax.jit(ours)(v.at[3].set(jnp.nan), x.at[5].set(jnp.nan), y)[0]
    want = {indices[3, 0], *indices[indices[:, 1] == 5, 0]}
    assert set(np.flatnonzero(np.isnan(got).any(1))) == want and len(want) < ROWS / 2


@pytest.mark.parametrize("on_accelerator", ["cuda"], indirect=True)
def test_an_eager_product_has_slabs_too(on_accelerator, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    ours, theirs, args = both(indices_with(LENGTHS["even"])[:100])
    assert_close(ours(*args), theirs(*args))
    ours(*args)
    assert len(on_accelerator) == 2


@pytest.mark.parametrize("power", [0, 0.7, 1, 3])
def test_there_is_little_padding_however_skewed_the_rows(power):
    weights = np.arange(1, 50_001) ** -float(power)
    rows = RNG.choice(len(weights), 10**6, p=weights / weights.sum()).astype(np.int32)
    slabs = _slabs.slabs_of(pattern_of(np.stack([rows, 0 * rows], 1), (len(weights), 1)))
    assert sum(slab.width * len(slab.starts) for slab in slabs) < 3 * len(rows)

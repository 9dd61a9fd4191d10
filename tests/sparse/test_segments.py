"""`segment_reduce` against dense arithmetic and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from gradkit import sparse
from tests.helpers import assert_close, normal, score, temp_bytes, x64
from tests.sparse.cases import one_hot, random_indices

POWERS = {"sum": 0, "mean": 1, "sqrtn": 0.5}


def ours(pairs, count, x):
    return [sparse.segment_reduce(x, pairs[:, 1], pairs[:, 0], count, mode=m) for m in POWERS]


def theirs(pairs, count, x):
    bags = one_hot(pairs, (count, len(x))).sum(0).astype(x.dtype)
    sizes = np.maximum(bags.sum(1, keepdims=True), 1)
    return [jnp.tensordot(bags / sizes**power, x, 1).astype(x.dtype) for power in POWERS.values()]


def derived(f):
    def run(x):
        return f(x), jax.jvp(jax.grad(lambda x: score(jax.vmap(f)(jnp.stack([x, -x])))), (x,), (x,))

    return run


@pytest.mark.parametrize(
    ("shape", "count", "nnz"), [((7, 3), 6, 15), ((7,), 1, 4), ((4, 2, 3), 9, 5), ((3, 2), 2, 0)]
)
@pytest.mark.long
def test_against_dense_arithmetic(shape, count, nnz, path):
    rng = np.random.default_rng(nnz)
    pairs, x = random_indices(rng, (count, shape[0]), nnz), normal(rng, *shape)
    assert_close(*(jax.jit(derived(partial(f, pairs, count)))(x) for f in (ours, theirs)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("bfloat16", 4e-2)])
def test_traced_batches_with_padding_and_bad_ids(dtype, tolerance):
    rng = np.random.default_rng(0)
    batches = rng.integers(-1, [5, 14], (3, 9, 2))
    with x64():
        x = normal(rng, 12, 2).astype(dtype)
        got = jax.jit(jax.vmap(lambda pairs: derived(partial(ours, pairs, 4))(x)))(batches)
        want = jax.jit(derived(partial(theirs, batches[1], 4)))(x)
        assert_close(jax.tree.map(lambda y: y[1], got), want, tolerance)


def test_against_pytorch():
    torch = pytest.importorskip("torch")
    x, ids = normal(np.random.default_rng(0), 6, 3), [4, 0, 4, 5, 1]
    bags = torch.tensor(ids), torch.tensor(np.array(x)), torch.tensor([0, 3, 3])
    want = torch.nn.functional.embedding_bag(*bags, mode="mean").numpy()
    assert_close(sparse.segment_reduce(x, ids, [0, 0, 0, 2, 2], mode="mean"), want)


def test_integers_and_known_padding():
    run = partial(sparse.segment_reduce, np.array([1, 2]), [0, 1, 2], [0, 0, 1], 1)
    assert_close([run(), run(mode="mean")], [jnp.array([3]), jnp.array([1.5])])


@pytest.mark.parametrize("rows", [2, 2000])
def test_bfloat16_sums_do_not_stall(rows):
    zeros = np.zeros(1000, int)
    run = jax.value_and_grad(lambda x: sparse.segment_reduce(x, zeros, zeros)[0])
    value, grad = jax.jit(run)(jnp.ones(rows, jnp.bfloat16))
    assert (value, grad[0]) == (1000, 1000)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")
def test_temporaries(path):
    def loss(x, ids):
        return (sparse.segment_reduce(x, ids, ids // 9, 100, mode="mean") ** 2).sum()

    ids = jnp.zeros(200_000, int)
    assert temp_bytes(jax.grad(loss), jnp.zeros((500, 64)), ids) < len(ids) * 64
    for dtype in ("float32", "bfloat16"):
        table = jax.ShapeDtypeStruct((10**6, 8), dtype)
        assert temp_bytes(sparse.value_and_row_grad(loss), table, ids[:50]) < 100_000


def test_exports():
    run = jax.jit(lambda pairs, x: derived(partial(ours, pairs, 4))(x))
    args = np.zeros((3, 2), int), jnp.ones((5, 2), jnp.bfloat16)
    assert "gradkit_sweep" not in export.export(run, platforms=["tpu", "cuda"])(*args).mlir_module()

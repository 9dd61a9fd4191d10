"""Against MindSpore's recorded values and gradients, and a published result on Cora."""

import json
from itertools import repeat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit import nn, sparse
from tests.helpers import assert_close, normal

RECORD = json.loads((Path(__file__).parent.parent / "reference/mindspore_sparse.json").read_text())


def build(c, values):
    if "indptr" in c:
        return sparse.from_csr(c["indptr"], c["col_indices"], values, c["shape"])
    return sparse.make_sparse_tensor(c["indices"], values, c["shape"])


def product(c, values, dense):
    a = build(c, values)
    return (a.T if c.get("adjoint_sparse") else a) @ (dense.T if c.get("adjoint_dense") else dense)


def to_dense(c, values, default=0):
    return sparse.sparse_to_dense(c["indices"], values, c["shape"], default)


def on_pattern(c, tensor, indices=None):
    """The values, once they are seen to lie where MindSpore's did."""
    assert tensor.indices.tolist() == (indices or build(c, tensor.values).indices.tolist())
    return tensor.values


def added(c, values, values_b):
    total = build(c, values) + sparse.make_sparse_tensor(c["indices_b"], values_b, c["shape"])
    return on_pattern(c, total, c["out_indices"])


def added_on_pattern(c, values, dense):
    a = build(c, values)
    return on_pattern(c, a + sparse.gather(a, dense))


def sliced(c, values):
    key = tuple(slice(i, i + n) for i, n in zip(c["start"], c["size"], strict=True))
    return build(c, values)[key].values


def segments(mode):
    return lambda c, x: sparse.segment_reduce(
        x, c["indices"], c["segment_ids"], c["num_segments"], mode=mode
    )


OPS = {
    "SparseToDense SparseToDenseV2": to_dense,
    "COOTensor.values CSRTensor.values": lambda c, values: (
        sparse.get_values(build(c, 2 * values)) ** 2
    ),
    "COOTensor.to_dense CSRTensor.to_dense CSRSparseMatrixToDense": lambda c, values: build(
        c, values
    ).todense(),
    "SparseTensorDenseMatmul CSRMV CSRTensor.mm": product,
    "SparseTensorToCSRSparseMatrix": lambda c, values: build(c, values).to_csr()[2],
    "SparseMatrixTranspose": lambda c, values: build(c, values).T.to_csr()[2],
    "SparseReorder": lambda c, values: build(c, values).reorder().values,
    "SparseTensorDenseAdd": lambda c, values, dense: build(c, values) + dense,
    "SparseAdd": added,
    "SparseDenseCwiseAdd": added_on_pattern,
    "SparseDenseCwiseMul CSRMul": lambda c, values, dense: on_pattern(c, build(c, values) * dense),
    "CSRDiv": lambda c, values, dense: on_pattern(c, build(c, values) / dense),
    "SparseSoftmax": lambda c, values: on_pattern(c, sparse.softmax(build(c, values))),
    "CSRReduceSum": lambda c, values: build(c, values).sum(1, keepdims=True),
    "SparseSlice": sliced,
    "SparseFillEmptyRows": lambda c, values, default: on_pattern(
        c, sparse.fill_empty_rows(build(c, values), default), c["out_indices"]
    ),
    "DenseToCSRSparseMatrix": lambda c, dense: on_pattern(
        c, sparse.gather(build(c, np.ones(len(c["indices"]))), dense)
    ),
    "SparseSegmentSum SparseSegmentSumWithNumSegments": segments("sum"),
    "SparseSegmentMeanWithNumSegments": segments("mean"),
    "SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments": segments("sqrtn"),
}
OPS = {name: run for names, run in OPS.items() for name in names.split()}
CASES = [c for c in RECORD["cases"] if c["grad_status"] != "not_a_derivative"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_mindspore(case):
    def arrays(tree):
        return {name: jnp.float32(value) for name, value in tree.items()}

    def run(inputs):
        return OPS[case["op"]](case["constants"], **inputs)

    inputs = arrays(case["inputs"])
    out, pullback = jax.vjp(run, inputs)
    assert_close(out, jnp.float32(case["output"]), 1e-5)
    if case["grad_status"] == "ok":
        assert_close(pullback(jnp.float32(case["upstream_grad"]))[0], arrays(case["grads"]), 1e-5)
    else:
        # MindSpore has no gradient. These ops are linear in each input, so differences are exact.
        rng = np.random.default_rng(0)
        dout = normal(rng, *out.shape)
        for name, grad in pullback(dout)[0].items():
            step = normal(rng, *grad.shape)
            change = run(inputs | {name: inputs[name] + step}) - out
            assert_close(jnp.vdot(grad, step), jnp.vdot(dout, change))


@pytest.mark.slow
@pytest.mark.usefixtures("path")
def test_a_gcn_on_cora(data):
    cora = dict(np.load(data / "cora.npz"))
    parts = (cora[f"features_{name}"] for name in ("indptr", "indices", "data", "shape"))
    x, labels = sparse.from_csr(*parts), cora["labels"]
    x = x.with_values(x.values / (x @ jnp.ones(x.shape[1]))[x.indices[:, 0]])
    n = len(labels)
    edges = np.concatenate([cora["edges"], cora["edges"][:, ::-1], np.stack([np.arange(n)] * 2, 1)])
    a = sparse.make_sparse_tensor(edges, np.bincount(edges[:, 0])[edges].prod(1) ** -0.5, (n, n))

    def logits(weights, key, rate):
        first, second = jax.random.split(key)
        h = nn.relu(a @ (x.with_values(nn.dropout(first, x.values, rate)) @ weights[0]))
        return a @ (nn.dropout(second, h, rate) @ weights[1])

    def loss(weights, nodes, key):
        error = nn.cross_entropy(logits(weights, key, 0.5)[nodes], jnp.asarray(labels)[nodes])
        return error.mean() + 5e-4 * (weights[0] ** 2).sum() / 2

    def accuracy(seed):
        keys, init = jax.random.split(jax.random.key(seed), 3), jax.nn.initializers.glorot_uniform()
        weights = init(keys[0], (x.shape[1], 16)), init(keys[1], (16, 7))
        batches = repeat(cora["train_idx"], 200)
        result = gk.fit(loss, weights, optax.adam(0.01), batches, key=keys[2], progress=False)
        return (logits(result.params, keys[2], 0).argmax(1) == labels)[cora["test_idx"]].mean()

    mean = np.mean(list(map(accuracy, range(5))))
    print(f"Mean test accuracy: {mean:.2%}")
    assert mean >= 0.81

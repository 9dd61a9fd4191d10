"""Normalising, batching and sampling graphs, against dense arithmetic."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.stats

import gradkit as gk
from gradkit import nn, sparse
from tests.helpers import assert_close, normal, score
from tests.sparse.cases import HOSTILE_KINDS, compilations, dense, densified, random_indices

rng = np.random.default_rng(0)
SHAPE = (6, 6)
INDICES = random_indices(rng, (5, 5), 14)  # the last node has no edge
VALUES = rng.uniform(1, 2, 14).astype("f")
kinds = pytest.mark.parametrize("make", HOSTILE_KINDS.values(), ids=HOSTILE_KINDS)


def with_gradient(fn, *args):
    def scored(*args):
        out = densified(fn(*args))
        return score(out), out

    return jax.jit(jax.grad(scored, tuple(range(len(args))), has_aux=True))(*args)


@kinds
def test_self_loops_and_normalisation(make):
    def ours(values, weight):
        graph = make(INDICES, values, SHAPE)
        return sparse.normalize(sparse.add_self_loops(graph, weight)), sparse.normalize(
            graph, "row"
        )

    def theirs(values, weight):
        plain = dense(INDICES, values, SHAPE)
        full, sums = plain + weight * jnp.eye(6), plain.sum(1, keepdims=True)
        return full / jnp.outer(full.sum(1), full.sum(0)) ** 0.5, plain / (sums + (sums == 0))

    assert_close(with_gradient(ours, VALUES, 2.0), with_gradient(theirs, VALUES, 2.0))


@kinds
@pytest.mark.parametrize("traced", [False, True])
def test_a_subgraph_with_repeated_nodes_and_padding(make, traced):
    rows, columns = np.array([3, 0, 6, 0, 1]), np.array([0, 2, 0, 6, 1, 5])

    def ours(values):
        nodes = [jnp.asarray(x) + 0 for x in (rows, columns)] if traced else (rows, columns)
        graph = make(INDICES, values, SHAPE)
        part, entries = sparse.subgraph(graph, *nodes, nnz=40, return_entries=True)
        return part, part.with_values(values[entries])

    def theirs(values):
        return (jnp.pad(dense(INDICES, values, SHAPE), (0, 1))[rows][:, columns],) * 2

    assert_close(with_gradient(ours, VALUES), with_gradient(theirs, VALUES))


def test_a_subgraph_that_does_not_fit_is_an_error():
    graph, nodes = sparse.SparseTensor(INDICES, VALUES, SHAPE), np.arange(6)
    cut = partial(sparse.subgraph, graph, nnz=13)
    parts = (
        partial(lambda k, x: jax.tree.leaves(cut(x, return_entries=True))[k], k) for k in range(3)
    )
    for run in (cut, *map(jax.jit, parts)):
        with pytest.raises(Exception, match="nnz is 13, but the subgraph has 14 entries"):
            jax.block_until_ready(run(nodes))
    with pytest.raises(ValueError, match=r"rows\[1\] is -1"):
        cut([0, -1])


def test_batches_and_subgraphs_compile_once():
    graph = sparse.SparseTensor(INDICES, VALUES, SHAPE)
    sizes = [[3, 1], [2, 5, 4], [6]]
    graphs = [[graph[:n, :n] for n in each] for each in sizes]

    def prepare(k):
        sparse.subgraph(graph, [k, k + 1, 0], nnz=40)
        features = [np.ones((n, 2), "f") for n in sizes[k]]
        return sparse.batch_graphs(graphs[k], features, num_nodes=12, nnz=40, num_graphs=3)

    use, counts = jax.jit(lambda batch: batch.adjacency @ batch.nodes), []
    for k in range(3):
        with compilations() as compiled:
            use(prepare(k))
        counts.append(len(compiled))
    assert counts[0] and counts[1:] == [0, 0]


def test_a_batch_gives_what_each_graph_gives():
    graphs = [
        sparse.from_dense([[0.0, 2], [3, 4]]),
        sparse.DynamicTensor([[3, 3], [2, 0], [1, 0]], [0.0, 5, 6], (3, 3)),
    ]
    nodes, edges = [{"x": normal(rng, n, 2)} for n in (2, 3)], [normal(rng, 3, 2) for _ in graphs]

    def layer(graph, nodes, edges):
        return sparse.aggregate_edges(graph, sparse.gather_edges(graph, nodes["x"]) * edges) - 9

    @jax.jit
    def both(batch):
        pooled = sparse.aggregate(batch.membership, layer(*batch[:3]), "max")
        each = [layer(*args).max(0) for args in zip(graphs, nodes, edges, strict=True)]
        return pooled, jnp.stack([*each, jnp.zeros(2)])

    batch = sparse.batch_graphs(graphs, nodes, edges, num_nodes=7, nnz=6, num_graphs=3)
    assert batch.graph_ids.tolist() == [0, 0, 1, 1, 1, 3, 3]
    assert_close(*both(batch))
    assert sparse.batch_graphs(graphs, [[1, 2], [3, 4, 5]]).nodes.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="nnz is 4, but there are 5 edges"):
        sparse.batch_graphs(graphs, nnz=4)
    with pytest.raises(ValueError, match=r"Graph 0 has 2 nodes, but nodes\[0\] has shape \(3, 2\)"):
        sparse.batch_graphs(graphs, nodes[::-1])


@kinds
def test_neighbours_are_uniform_and_distinct(make):
    indices = np.array([[1, 4], *([0, j] for j in (5, 1, 3, 0, 2)), [1, 2]])
    graph, keys = make(indices, np.ones(7, "f"), (3, 6)), jax.random.split(jax.random.key(0), 2000)
    draw = jax.jit(jax.vmap(lambda key: sparse.sample_neighbors(key, graph, [0, 1, 2, 3], 3)))
    drawn = np.asarray(draw(keys))
    assert (drawn[:, 1:] == [[2, 4, 6], [6] * 3, [6] * 3]).all()
    subsets, counts = np.unique(drawn[:, 0], axis=0, return_counts=True)
    assert len(subsets) == 10 and set(subsets.flat) == {0, 1, 2, 3, 5}
    assert (np.diff(subsets) > 0).all() and scipy.stats.chisquare(counts).pvalue > 1e-3


@kinds
@pytest.mark.parametrize("which", ["w", "x", "wx"])
def test_affine_takes_sparse_operands(make, which):
    def derived(make, *args):
        def loss(w, b, x):
            w = make(INDICES, w, SHAPE) if "w" in which else w
            x = make(INDICES[::-1], x, SHAPE) if "x" in which else x
            return score(nn.affine({"w": w, "b": b}, x))

        return jax.jvp(jax.value_and_grad(loss, (0, 1, 2)), args, args)

    w, x = (
        normal(rng, *[14] if "w" in which else SHAPE),
        normal(rng, *[14] if "x" in which else (2, 3, 6)),
    )
    args = w, normal(rng, 6), x
    assert_close(*(jax.jit(partial(derived, each))(*args) for each in (make, dense)))


def test_dropout_keeps_the_pattern():
    ones = sparse.eye(1000)
    dropped = jax.jit(nn.dropout, static_argnums=2)(jax.random.key(0), ones, 0.75)
    assert dropped.indices is ones.indices and set(np.unique(dropped.values)) == {0, 4}
    assert 200 < np.count_nonzero(dropped.values) < 300


@pytest.mark.slow
def test_graphsage_on_sampled_batches_of_cora(data):
    cora = np.load(data / "cora.npz")
    parts = (cora[f"features_{name}"] for name in ("data", "indices", "indptr"))
    features = scipy.sparse.csr_array(tuple(parts)).toarray().astype("f")
    edges, labels, n = cora["edges"], jnp.asarray(cora["labels"]), len(features)
    graph = sparse.SparseTensor(np.r_[edges, edges[:, ::-1]], np.ones(2 * len(edges)), (n, n))
    features, traces = jnp.pad(features, ((0, 1), (0, 0))), []

    def layer(params, block, own, others):
        pooled = sparse.aggregate(block, nn.relu(nn.affine(params[0], others)), "max")
        return nn.affine(params[1], own) + nn.affine(params[2], pooled)

    def logits(params, nodes, blocks, key, rate):
        first, second = jax.random.split(key)
        h = nn.dropout(first, features[nodes[2]], rate)
        h = nn.relu(layer(params[0], blocks[1], h[: len(nodes[1])], h))
        h = nn.dropout(second, h, rate)
        return layer(params[1], blocks[0], h[: len(nodes[0])], h)

    def loss(params, seeds, key):
        traces.append(1)
        nodes, blocks, keys = [seeds], [], jax.random.split(key, 3)
        for hop in range(2):
            drawn = sparse.sample_neighbors(keys[hop], graph, nodes[-1], 4)
            new = jnp.where(jnp.isin(drawn, nodes[-1]), n, drawn)
            nodes.append(jnp.r_[nodes[-1], jnp.unique(new, size=drawn.size, fill_value=n)])
            blocks.append(sparse.subgraph(graph, nodes[-2], nodes[-1], nnz=4000))
        out = logits(params, nodes, blocks, keys[2], 0.5)
        return optax.softmax_cross_entropy_with_integer_labels(out, labels[seeds]).mean()

    keys = iter(jax.random.split(jax.random.key(0), 7))
    shapes = [[(1433, 32), (1433, 32), (32, 32)], [(32, 32), (32, 7), (32, 7)]]
    params = [[nn.affine_init(next(keys), *shape) for shape in each] for each in shapes]
    batches = [rng.choice(cora["train_idx"], 28, replace=False) for _ in range(150)]
    optimizer = optax.adamw(5e-3, weight_decay=0.1)
    result = gk.fit(loss, params, optimizer, batches, key=next(keys), progress=False)
    predicted = logits(result.params, [np.arange(n)] * 3, [graph] * 2, jax.random.key(0), 0)
    accuracy = (predicted.argmax(1) == labels)[cora["test_idx"]].mean()
    print(f"GraphSAGE: {accuracy:.1%}")
    assert accuracy > 0.74 and len(traces) == 1

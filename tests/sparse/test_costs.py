"""What a product computes, stores and compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from gradkit import sparse
from tests.helpers import assert_close, normal, temp_bytes
from tests.sparse.cases import KINDS, random_indices

pytestmark = pytest.mark.usefixtures("path")

ROWS, NNZ, WIDTH = 500, 200_000, 64
RNG = np.random.default_rng(0)
INDICES, V, X = random_indices(RNG, (ROWS, ROWS), NNZ), normal(RNG, NNZ), normal(RNG, ROWS, WIDTH)

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")


@pytest.fixture(params=KINDS)
def a(request):
    return KINDS[request.param](INDICES, V, (ROWS, ROWS))


def gradient(a, product=lambda a, x: a @ x, argnums=(0, 1)):
    return jax.grad(lambda v, x: (product(a.with_values(v), x) ** 2).sum(), argnums)


PRODUCTS = {
    "plain": lambda a, x: a @ x,
    "from the left": lambda a, x: x.T @ a,
    "vmap over vectors": lambda a, x: jax.vmap(lambda column: a @ column)(x.T),
    "vmap over values": lambda a, x: jax.vmap(lambda s: a.with_values(s * a.values) @ x)(x[0, :2]),
    "sampled": lambda a, x: sparse.sampled_matmul(a, x, x.T).values,
}


@on_cpu
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS.keys())
@pytest.mark.long
def test_no_temporary_of_entries_times_columns(product, a):
    assert temp_bytes(gradient(a, product), V, X) < 4 * NNZ * WIDTH / 4


@on_cpu
def test_graph_attention_on_a_million_edges(a):
    nodes, edges = 20_000, 10**6
    graph = type(a)(RNG.integers(nodes, size=(edges, 2)), np.ones(edges, "f"), (nodes, nodes))

    def loss(params, graph, x):
        h = x @ params["w"]
        scores = sparse.gather(graph, h @ params["a"][:, None]) + sparse.gather(graph, h[:, 0])
        weights = sparse.softmax(scores.with_values(jax.nn.leaky_relu(scores.values)))
        return ((weights @ h) ** 2).sum()

    params, x = {"w": X[:WIDTH], "a": X[0]}, jax.ShapeDtypeStruct((nodes, WIDTH), jnp.float32)
    assert temp_bytes(jax.grad(loss, (0, 2)), params, graph, x) < 4 * edges * WIDTH / 3


def kernel_calls(fn):
    """The products and samples in a program, before any pruning."""
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(fn)(V, X).eqns]
    return [name[8:] for name in names if name.startswith(("gradkit_prod", "gradkit_sample"))]


def test_only_the_gradients_asked_for(a):
    assert kernel_calls(gradient(a, argnums=0)) == ["product", "sample"]
    assert kernel_calls(gradient(a, argnums=1)) == ["product", "product"]
    assert kernel_calls(gradient(a)) == ["product", "product_pullback"]


def test_the_path_is_the_one_asked_for(a, path):
    assert ("gradkit_sweep" in jax.jit(gradient(a)).lower(V, X).as_text()) == (path == "native")


@pytest.mark.parametrize("platforms", [["tpu"], ["cuda"], ["cpu", "cuda", "tpu"]], ids="+".join)
@pytest.mark.long
def test_exports_without_custom_calls(platforms, a):
    exported = export.export(jax.jit(gradient(a)), platforms=platforms)(V, X)
    assert "gradkit_sweep" not in exported.mlir_module()
    if "cpu" in platforms:
        assert_close(exported.call(V, X), gradient(a)(V, X))


def test_exports_with_a_symbolic_batch(a):
    x = jax.ShapeDtypeStruct(export.symbolic_shape(f"batch, {ROWS}"), jnp.float32)
    assert_close(export.export(jax.jit(lambda x: x @ a))(x).call(X.T), X.T @ a)


def count_traces(tensors):
    traces = []

    @jax.jit
    def run(a):
        traces.append(a)
        return a @ jnp.ones(4)

    for a in tensors:
        assert_close(run(a), a.todense().sum(1))
    return len(traces)


def test_equal_patterns_share_a_program_and_others_do_not():
    patterns = [[[0, 1], [2, 3]], np.int8([[0, 1], [2, 3]]), [[2, 3], [0, 1]]]
    assert count_traces(sparse.make_sparse_tensor(p, [1.0, 2.0], (4, 4)) for p in patterns) == 2


def test_dynamic_tensors_share_one_program():
    graphs = [
        sparse.DynamicTensor(random_indices(RNG, (4, 4), n), RNG.normal(size=n), (4, 4), nnz=8)
        for n in (0, 3, 8, 5)
    ]
    assert count_traces(graphs) == 1

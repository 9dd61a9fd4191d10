"""Row gradients against `jax.grad`'s dense ones."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal, score, temp_bytes
from tests.sparse.cases import densified

ROWS, WIDTH = 1000, 4
RNG = np.random.default_rng(0)
PARAMS = {"table": normal(RNG, ROWS, WIDTH), "w": normal(RNG, WIDTH, WIDTH)}
IDS = jnp.array([[7, 3, 7], [999, 0, 3]])


def recurrent(scan, table, ids):
    return scan(lambda h, i: (jnp.tanh(h + table[i]), h), table[ids[0]], ids)


def bag(make, table, indices):
    return make(indices, jnp.arange(1.0, 4), (2, len(table))) @ table


LOOKUPS = {
    "index": lambda t, i: t[i],
    "take, twice": lambda t, i: jnp.take(t, i, 0) * t[i[0] + 1][None],
    "negative": lambda t, i: t[-i],
    "out of range": lambda t, i: [t.at[2 * i].get(mode=m, fill_value=0) for m in ("fill", "clip")],
    "some columns": lambda t, i: (t[i, 1:3], t[i, i % WIDTH], t[i, 0]),
    "elements": lambda t, i: (
        jnp.take_along_axis(t, i.ravel()[None, 2:], 0),
        t.at[2 * i, 1].get(mode="fill", fill_value=0),
    ),
    "one row": lambda t, i: (t[i[0, 0]], lax.dynamic_slice_in_dim(t, i[1, 0], 3)),
    "fixed rows too": lambda t, i: (t[i], t[0], t[2:9:3]),
    "vmap": lambda t, i: jax.vmap(jax.vmap(lambda k: t[k]))(i),
    "scaled and cast": lambda t, i: (-2 * t / 3).astype(jnp.complex64)[i],
    "jit and checkpoint": lambda t, i: jax.jit(jax.checkpoint(lambda t: jnp.sin(t[i])))(t),
    "lax.scan": partial(recurrent, lax.scan),
    "gk.scan": partial(recurrent, gk.scan),
    "gk.scan, checkpointed": partial(recurrent, partial(gk.scan, checkpoint=1)),
    "gk.scan, truncated": partial(recurrent, partial(gk.scan, truncate=1)),
    "gk.scan, masked": lambda t, i: recurrent(partial(gk.scan, mask=i > 3), t, i),
    "either of two": lambda t, i: [jnp.where(k > 5, t, 2 * t)[i[1]] for k in i[0, :2]],
    "nested loops": lambda t, i: lax.map(lambda row: lax.map(lambda k: t[k] ** 2, row), i),
    "cond": lambda t, i: lax.cond(i[0, 0] > 5, lambda: t[i[0]], lambda: t[i[1]]),
    "segments": lambda t, i: sparse.segment_reduce(t, i[0], i[1] % 2, 3, mode="mean"),
    "a fixed bag": lambda t, i: bag(sparse.SparseTensor, t, [[1, 5], [0, 9], [0, 5]]),
    "a traced bag": lambda t, i: bag(sparse.DynamicTensor, t, jnp.stack([i[1] % 3, i[0]], 1)),
}


def loss_of(lookup):
    def loss(params, ids):
        return score(lookup(params["table"], ids)) * score(params["w"])

    return loss


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS.keys())
@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.long
def test_every_kind_of_lookup(lookup):
    loss = loss_of(lookup)

    @jax.jit
    def both(params, ids):
        value, grads = sparse.value_and_row_grad(loss)(params, ids)
        assert isinstance(grads["table"], sparse.RowTensor)
        assert len(grads["table"].values) < 20
        return (value, densified(grads)), jax.value_and_grad(loss)(params, ids)

    assert_close(*both(PARAMS, IDS))


def test_rows_are_merged_sorted_and_padded():
    def loss(table, ids, *, scale):
        return scale * table[ids].sum(), {"name": "aux", "count": ids.size}

    (_, aux), rows = sparse.value_and_row_grad(loss, has_aux=True)(PARAMS["table"], IDS, scale=2)
    assert aux == {"name": "aux", "count": 6}
    assert rows.indices.tolist() == [0, 3, 7, 999, ROWS, ROWS]
    assert rows.values[:, 0].tolist() == [2, 4, 4, 2, 0, 0]


@pytest.mark.parametrize("shape", [(9,), (9, 2, 3), (1, 2), (9, 0)])
@pytest.mark.parametrize("count", [0, 20])
def test_tables_of_any_shape(shape, count):
    table, ids = normal(RNG, *shape), RNG.integers(shape[0], size=count)

    def loss(table):
        return score(table[ids])

    got = jax.jit(lambda t: sparse.value_and_row_grad(loss, True)(t)[1].todense())(table)
    assert_close(got, jax.jit(jax.grad(loss))(table))


def test_under_vmap_and_grad():
    loss = loss_of(LOOKUPS["take, twice"])

    def derived(value_and_grad):
        def grads(params, ids):
            return densified(value_and_grad(loss)(params, ids)[1])

        each = jax.vmap(grads, (None, 0))
        return jax.jit(jax.value_and_grad(lambda p: score(each(p, IDS))))(PARAMS)

    assert_close(derived(sparse.value_and_row_grad), derived(jax.value_and_grad))


def test_repeats_of_a_bfloat16_row_do_not_stall():
    grad = sparse.value_and_row_grad(lambda t, ids: t[ids].sum())
    _, rows = jax.jit(grad)(jnp.ones((5, 1), jnp.bfloat16), jnp.ones(1000, int))
    assert (rows.dtype, rows.values[0, 0]) == (jnp.bfloat16, 1000)


READS = {
    "tied": lambda t, i: t[i] @ t.T,
    "penalised": lambda t, i: (t[i], t**2),
    "in a loop": lambda t, i: lax.map(lambda k: t[k] * t.sum(), i),
    "transposed": lambda t, i: t.T[i % WIDTH],
    "reshaped": lambda t, i: t.reshape(-1, 2)[i],
    "weighted": lambda t, i: (t * jnp.arange(WIDTH)[None])[i],
    "a carry": lambda t, i: lax.scan(lambda t, k: (t[::-1], t[k]), t, i)[1],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS.keys())
def test_a_table_that_is_read_in_another_way_is_refused(read):
    with pytest.raises(ValueError, match=r"params\['table'\] of shape \(1000, 4\)"):
        sparse.value_and_row_grad(loss_of(read), {"table": True, "w": False})(PARAMS, IDS)


def test_the_error_names_a_lookup_under_a_mapped_predicate():
    def loss(table):
        rows = jax.vmap(lambda i: lax.cond(i > 3, lambda: table[i].sum(), lambda: 0.0))(IDS.ravel())
        return rows.sum() + table[IDS].sum()

    with pytest.raises(ValueError, match="cond whose predicate vmap maps over"):
        sparse.value_and_row_grad(loss)(PARAMS["table"])


def test_choosing_the_tables():
    a = sparse.from_dense(np.eye(3, dtype="f"))
    params = {
        "tied": PARAMS["table"],
        "items": [PARAMS["table"] + 1],
        "unused": PARAMS["w"],
        "a": a,
    }

    def loss(p):
        looked_up = p["tied"][IDS] + p["items"][0][IDS]
        return score([looked_up @ p["tied"][:500].T, p["tied"].sum(), p["a"].values[IDS % 3]])

    with pytest.raises(ValueError, match=r"params\['tied'\].*also read as a whole"):
        sparse.value_and_row_grad(loss)(params)
    choose = sparse.value_and_row_grad(loss, lambda p: {name: name != "tied" for name in p})
    grads = jax.jit(choose)(params)[1]
    assert [len(grads["items"][0].values), len(grads["unused"].values)] == [6, 0]
    assert_close(densified(grads), densified(jax.jit(jax.grad(loss))(params)))
    with pytest.raises(ValueError, match="booleans in the structure"):
        sparse.value_and_row_grad(loss, ["items"])(params)
    with pytest.raises(ValueError, match="found no table"):
        sparse.value_and_row_grad(score)(PARAMS)


def test_flax_and_equinox_embeddings():
    linen, eqx = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")
    models = {
        lambda p: linen.Embed(ROWS, WIDTH).apply(p, IDS): {
            "params": {"embedding": PARAMS["table"]}
        },
        lambda m: jax.vmap(m)(IDS[0]): eqx.nn.Embedding(weight=PARAMS["table"]),
    }
    for run, params in models.items():
        grads = jax.jit(sparse.value_and_row_grad(lambda p, run=run: score(run(p))))(params)[1]
        assert jax.tree.leaves(grads)[0].shape[0] <= IDS.size
        assert_close(densified(grads), jax.jit(jax.grad(lambda p, run=run: score(run(p))))(params))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")
@pytest.mark.parametrize("name", ["lax.scan", "gk.scan", "gk.scan, masked", "cond", "a traced bag"])
def test_no_temporary_of_the_tables_size(name):
    params = PARAMS | {"table": jax.ShapeDtypeStruct((10**6, WIDTH), jnp.float32)}
    assert temp_bytes(sparse.value_and_row_grad(loss_of(LOOKUPS[name])), params, IDS) < 20_000


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")
def test_many_lookups_of_single_elements_do_not_each_take_a_row():
    grad = sparse.value_and_row_grad(lambda table, ids: score(table[ids, ids]))
    assert temp_bytes(grad, jnp.ones((10, 1000)), jnp.zeros(10_000, int)) < 10**6


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(how):
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))

    def loss(params, ids, **placed):
        total = jnp.sin(params["table"].at[ids].get(**placed) * params["w"].sum()).sum()
        return lax.psum(total, "d") if how == "shard_map" and ids is not IDS else total

    run = sparse.value_and_row_grad(loss)
    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    elif how == "explicit":
        run = partial(run, out_sharding=P("d"))
    with jax.set_mesh(mesh):
        value, grads = jax.jit(run)(jax.device_put(PARAMS, P()), jax.device_put(IDS, P("d")))
        got = value, jax.jit(densified)(grads)
    assert isinstance(grads["table"], sparse.RowTensor)
    assert_close(got, jax.value_and_grad(loss)(PARAMS, IDS))


def test_row_tensor_arithmetic():
    a = sparse.RowTensor([[2, 0], [2, 4]], normal(RNG, 2, 2, 3), (5, 3))
    b, x = sparse.RowTensor([4, 5], [[1.0, 2, 3], [0, 0, 0]], (5, 3)), normal(RNG, 5, 3)
    full = np.zeros((5, 3), "f")
    np.add.at(full, [2, 0, 2, 4], a.values)
    assert_close(pickle.loads(pickle.dumps(a)).todense(), full)
    assert repr(a) == "RowTensor(shape=(5, 3), count=4, dtype=float32)"

    def results(a, b):
        return densified([sum([a, b]), 2 * a - b / 3, x + a, np.asarray(x) - a, a - x])

    assert_close(jax.jit(results)(a, b), results(full, b.todense()))


MISUSES = {
    r"\(1,\), values has shape \(1, 3\) .* \(5, 2\)": lambda a: sparse.RowTensor(
        [0], jnp.ones((1, 3)), (5, 2)
    ),
    "holds -1": lambda a: sparse.RowTensor([-1], [1.0], (5,)),
    "holds 5, .* padding": lambda a: sparse.RowTensor([5], [1.0], (5,)),
    r"\(5,\) cannot be added to shape \(4,\)": lambda a: jnp.ones(4) + a,
    r"not by shape \(5,\)": lambda a: a * jnp.ones(5),
    "todense": np.asarray,
    "sparse.lazy": lambda a: jax.tree.map(lambda x: 2 * x, a),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message](sparse.RowTensor([1], [1.0], (5,)))

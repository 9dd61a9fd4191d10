import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from tests.train import runs

DEVICES = jax.devices("cpu")[:2]
AUTO = Mesh(DEVICES, ("data",), axis_types=(AxisType.Auto,))
EXPLICIT = Mesh(DEVICES, ("data",), axis_types=(AxisType.Explicit,))
X = np.arange(24, dtype="f").reshape(6, 4) / 24


def assert_close(got, want):
    for a, b in zip(runs.arrays(got), runs.arrays(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-6)


def fit(loss, params, batches, **options):
    return gk.fit(loss, params, optax.adam(0.1), batches, progress=False, **options)


def squares(w, x):
    return jnp.mean((x @ w) ** 2)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_time_major_data_gives_the_result_of_one_device(mesh):
    result = runs.fit(runs.batches(5), mesh=mesh, batch_axis=1)
    assert_close(result, runs.fit(runs.batches(5)))
    assert result.carry.sharding == NamedSharding(mesh, P("data"))
    assert result.params["w"].sharding == NamedSharding(mesh, P())


def test_each_part_of_a_batch_is_split_on_its_own_axis():
    graph = gk.sparse.make_sparse_tensor(runs.PATTERN[:3], jnp.ones(3), (3, 4))
    batch = {"xs": X.T[:3], "ids": np.arange(6) % 4, "table": X[:3], "rate": 0.5, "graph": graph}
    seen = {}

    def loss(w, carry, batch):
        for name, x in (batch | carry).items():
            record = lambda s, name=name: seen.update({name: s.shard_shape})  # noqa: E731
            if name != "graph":
                jax.debug.inspect_array_sharding(x, callback=record)
        total = w[batch["ids"]] @ batch["xs"][0] + (batch["table"] @ w + batch["graph"] @ w).sum()
        return batch["rate"] * total**2, carry

    axes = {"xs": 1, "ids": 0, "table": None, "rate": 0, "graph": 0}
    carry = {"layers": jnp.ones((3, 6)), "means": jnp.ones(5)}
    result = fit(loss, jnp.ones(4), [batch] * 2, carry=carry, mesh=EXPLICIT, batch_axis=axes)
    shards = [seen[name](np.shape(x)) for name, x in (("xs", X.T[:3]), ("ids", X[:, 0]))]
    assert shards == [(3, 3), (3,)]
    assert [result.carry[name].sharding.spec for name in carry] == [P(None, "data"), P()]
    assert_close(result, fit(loss, jnp.ones(4), [batch] * 2, carry=carry))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_stay_so_and_resume_bit_for_bit(axis_type, tmp_path):
    mesh = Mesh(np.reshape(DEVICES, (2, 1)), ("model", "data"), axis_types=(axis_type,) * 2)
    sharding = NamedSharding(mesh, P(None, "model"))
    w = jax.device_put(X[:4], sharding)
    result = fit(squares, w, [X[:3]] * 4, mesh=mesh)
    assert result.params.sharding == result.opt_state[0].mu.sharding == sharding
    assert_close(result, fit(squares, X[:4], [X[:3]] * 4))
    np.testing.assert_array_equal(w, X[:4])

    pytest.importorskip("orbax.checkpoint")
    fit(squares, w, [X[:3]] * 2, mesh=mesh, checkpoint_dir=tmp_path)
    resumed = fit(squares, w, [X[:3]] * 4, mesh=mesh, checkpoint_dir=tmp_path)
    assert resumed.params.sharding == sharding
    np.testing.assert_array_equal(resumed.params, result.params)


@pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_loss_that_is_written_for_the_mesh(mesh):
    def loss(w, x):
        local = lambda w, x: jax.lax.pmean(squares(w, x), "data")  # noqa: E731
        return jax.shard_map(local, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())(w, x)

    want = fit(squares, jnp.ones(4), [X] * 2)
    assert_close(fit(loss, jnp.ones(4), [X] * 2, mesh=mesh), want)
    with jax.set_mesh(mesh):
        assert_close(fit(loss, jnp.ones(4), [X] * 2, mesh=mesh), want)


def test_a_batch_that_does_not_divide_gives_both_numbers_and_loses_nothing():
    with pytest.raises(ValueError, match=r"batch has 5 rows.* 2 devices") as caught:
        fit(squares, jnp.ones(4), [X, X, X[:5]], mesh=AUTO)
    assert_close(caught.value.fit_result, fit(squares, jnp.ones(4), [X, X]))


def test_a_step_that_is_not_finite():
    with pytest.raises(gk.NonFiniteError) as caught:
        fit(squares, jnp.ones(4), [X, X + np.inf], mesh=EXPLICIT)
    assert gk.find_nan(squares, *caught.value.inputs).argument == "x"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mesh": DEVICES}, TypeError, "must be a jax.sharding.Mesh"),
        ({"mesh": AUTO, "batch_axis": "data"}, TypeError, "integers or None"),
        ({"mesh": AUTO, "batch_axis": 2}, ValueError, r"batch_axis is 2.*\(6, 4\)"),
        ({"mesh": AUTO, "batch_axis": (0, 1)}, ValueError, "does not fit"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fit(squares, jnp.ones(4), [X], **options)

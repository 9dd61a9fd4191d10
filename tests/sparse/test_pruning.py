"""Patterns that train: pruning, growth, optimisers and checkpoints."""

import dataclasses
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal, temp_bytes
from tests.sparse import rigl
from tests.sparse.cases import compilations

rng = np.random.default_rng(0)


def stored(tensor):
    return {tuple(index) for index in tensor.indices.tolist()} - {tensor.shape}


def largest(array, count):
    places = np.argsort(-np.abs(array), None, stable=True)[:count]
    return set(zip(*np.unravel_index(places, array.shape), strict=True))


def test_pruning_and_growth_against_masks():
    weights, scores = np.asarray(normal(rng, 2, 5, 4))
    first = sparse.prune(weights, 8)
    pruned = jax.jit(sparse.prune)(first, 5)
    assert (stored(first), stored(pruned)) == (largest(weights, 8), largest(weights, 5))
    assert stored(sparse.prune(sparse.from_dense(weights), 8)) == stored(first)
    free = scores * (pruned.todense() == 0)
    for count in (None, 2):
        grown = sparse.grow(pruned, scores, count)
        assert stored(grown) == stored(pruned) | largest(free, count or 3)
        assert grown.nnz == 8 and (grown.values == pruned.values).all()


def test_growth_stops_when_no_position_is_free():
    tensor = sparse.DynamicTensor([[1]], [2.0], (3,), nnz=5)
    assert sorted(sparse.grow(tensor, np.zeros(3)).indices.ravel().tolist()) == [0, 1, 2, 3, 3]


def test_random_growth_avoids_entries_in_little_memory():
    shape, keys = (60, 50), jax.random.split(jax.random.key(0), 50)
    tensor = sparse.DynamicTensor(np.argwhere(np.ones((2, 50))), np.ones(100), shape, nnz=200)
    grown = jax.vmap(sparse.grow_random, (0, None))(keys, tensor)
    flat = np.sort(np.asarray(grown.indices) @ [50, 1])
    assert (np.diff(flat) > 0).all() and flat.max() < 3000 and (flat[:, :100] == range(100)).all()
    huge = sparse.DynamicTensor([[0, 0]], [1.0], (10**6, 10**6), nnz=100)
    assert temp_bytes(sparse.grow_random, keys[0], huge) < 100_000


OPTIMIZERS = {
    "adamw": optax.adamw(0.1, weight_decay=0.5),
    "noisy": optax.chain(optax.clip_by_global_norm(1.0), optax.noisy_sgd(0.1, key=0)),
    "novograd": optax.novograd(0.1),
    "lbfgs": optax.lbfgs(),
    "schedule_free": optax.contrib.schedule_free_sgd(0.1, weight_decay=0.1),
    "accumulating": optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(),
}


@pytest.mark.parametrize(
    "name", ["adamw", *(pytest.param(n, marks=pytest.mark.long) for n in list(OPTIMIZERS)[1:])]
)
def test_no_optimiser_touches_the_indices(name):
    tensor = sparse.DynamicTensor([[100], [2**24 + 1], [7]], [1.0, -2.0, 3.0], (2**25,))

    def train(optimizer, w, values_of):
        def loss(params):
            return ((values_of(params["w"]) * params["b"] - 1) ** 2).sum()

        def step(carry, _):
            params, state = carry
            value, grads = jax.value_and_grad(loss, allow_int=True)(params)
            extra = {"value": value, "grad": grads, "value_fn": loss}
            updates, state = optimizer.update(grads, state, params, **extra)
            return (optax.apply_updates(params, updates), state), None

        params = {"w": w, "b": jnp.float32(0.5)}
        return jax.lax.scan(step, (params, optimizer.init(params)), length=3)[0]

    with jax.numpy_rank_promotion("allow"):
        got, state = train(sparse.values_only(OPTIMIZERS[name]), tensor, lambda a: a.values)
        want, _ = train(optax.with_extra_args_support(OPTIMIZERS[name]), tensor.values, jnp.asarray)
        assert_close(got["w"].values, want["w"])
        np.testing.assert_array_equal(got["w"].indices, tensor.indices)
        assert_close(sparse.remap_state(state, got, got), state)
        with pytest.raises(Exception, match=r"float0|void"):
            train(optax.with_extra_args_support(OPTIMIZERS[name]), tensor, lambda a: a.values)


def test_lookahead_moves_the_values_of_both_copies():
    tensor = sparse.DynamicTensor([[100], [7]], [1.0, -2.0], (200,))
    ahead = optax.lookahead(optax.sgd(0.1), 1, 0.5)
    optimizer, params = sparse.values_only(ahead), optax.LookaheadParams.init_synced(tensor)
    grads = jax.grad(lambda a: a.values.sum(), allow_int=True)(params.fast)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    for copy in optax.apply_updates(params, updates):
        assert_close(copy.values, tensor.values - 0.05)
        np.testing.assert_array_equal(copy.indices, tensor.indices)


def test_an_nnx_model_trains_a_tensor_as_optax_trains_its_values():
    nnx = pytest.importorskip("flax.nnx")
    tensor, x, adam = sparse.prune(normal(rng, 6, 5), 10), normal(rng, 4, 6), optax.adam(0.1)

    def loss(w):
        return ((x @ w - 1) ** 2).mean()

    want, state = tensor.values, adam.init(tensor.values)
    for _ in range(3):
        grads = jax.grad(lambda v: loss(tensor.with_values(v).todense()))(want)
        updates, state = adam.update(grads, state)
        want += updates

    class Parts(nnx.Module):
        def __init__(self):
            self.indices, self.values = nnx.Variable(tensor.indices), nnx.Param(tensor.values)

        def __call__(self):
            return loss(sparse.DynamicTensor(self.indices[...], self.values[...], tensor.shape))

    model = Parts()
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    step = nnx.jit(lambda model, own: own.update(model, nnx.grad(lambda m: m())(model)))
    for _ in range(3):
        step(model, optimizer)
    assert_close(model.values[...], want)
    np.testing.assert_array_equal(model.indices[...], tensor.indices)

    class Whole(nnx.Module):
        def __init__(self, w):
            self.w = nnx.Param(w)

    run = gk.fit(lambda m, _: loss(m.w.get_value()), Whole(tensor), adam, [x] * 3, progress=False)
    trained = run.params.w.get_value()
    assert_close(trained.values, want)
    pruned = sparse.prune(trained, 7)
    moved = sparse.remap_state(run.opt_state, run.params, Whole(pruned))
    (before,), (after,) = (jax.tree.leaves(s[0].mu) for s in (run.opt_state, moved))
    by_position = dict(zip(map(tuple, trained.indices.tolist()), before.tolist(), strict=True))
    assert after.tolist() == [by_position.get(tuple(i), 0) for i in pruned.indices.tolist()]


def test_the_state_follows_each_tensors_own_entries():
    def tensor(*positions):
        return sparse.DynamicTensor(np.array(positions)[:, None], np.zeros(3), (9,))

    def params(outer, inner):
        return {"w": outer, "layer": {"w": inner}, "b": jnp.zeros(3)}

    old, new = params(tensor(0, 1, 2), tensor(4, 5, 6)), params(tensor(0, 8, 2), tensor(6, 4, 9))
    state = sparse.values_only(optax.adam(0.1)).init(old)
    state = jax.tree.map(lambda x: x + np.arange(1, 1 + x.size).reshape(x.shape), state)
    adam = jax.jit(sparse.remap_state)(state, old, new)[0]
    for moment in (adam.mu, adam.nu):
        assert [x.tolist() for x in jax.tree.leaves(moment)] == [[1, 2, 3], [3, 1, 0], [1, 0, 3]]
    assert adam.count == 1
    rprop = sparse.remap_state(sparse.values_only(optax.rprop(0.5)).init(old), old, new)[0]
    assert all((x == 0.5).all() for x in jax.tree.leaves(rprop.step_sizes))
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        sparse.remap_state(sparse.values_only(optax.flatten(optax.adam(0.1))).init(old), old, new)
    with pytest.raises(ValueError, match="belongs to none"):
        sparse.remap_state(state, old["w"], new["w"])
    with pytest.raises(ValueError, match="values_only"):
        sparse.remap_state(optax.adam(0.1).init(old), old, new)


@pytest.mark.long
def test_fit_rewires_with_one_compilation_and_saves_the_indices(tmp_path):
    target, optimizer, counts = normal(rng, 6, 5), optax.adamw(0.1), []

    def loss(params, x):
        return ((x @ params["w"] - x @ target) ** 2).mean()

    def rewire(run):
        with compilations() as compiled:
            key = jax.random.key(run.step)
            params = {"w": sparse.grow_random(key, sparse.prune(run.params["w"], 7))}
            state = sparse.remap_state(run.opt_state, run.params, params)
        counts.append(len(compiled))
        return dataclasses.replace(run, params=params, opt_state=state)

    first, batches = {"w": sparse.prune(normal(rng, 6, 5), 10)}, list(normal(rng, 12, 4, 6))
    fit = partial(gk.fit, loss, first, optimizer, batches, progress=False)
    fit = partial(fit, callback=rewire, callback_every=3)
    whole = fit()
    assert counts[0] and not any(counts[1:]) and stored(whole.params["w"]) != stored(first["w"])
    for steps in (6, 8, 12):
        resumed = fit(steps=steps, checkpoint_dir=tmp_path)
    for result in (resumed, gk.load_checkpoint(tmp_path)):
        assert_close(result.params, whole.params, 0)


@pytest.mark.slow
def test_rigl_on_mnist_resumes_after_a_kill(data, tmp_path):
    command = [sys.executable, rigl.__file__, data / "mnist_5k.npz", tmp_path]
    assert subprocess.run(command, check=False).returncode == -9
    assert 0 < gk.load_checkpoint(tmp_path).step < rigl.STEPS
    resumed, _, _ = rigl.train(data / "mnist_5k.npz", folder=tmp_path)
    whole, accuracy, traces = rigl.train(data / "mnist_5k.npz")
    dense = rigl.train(data / "mnist_5k.npz", density=None)[1]
    print(f"RigL {accuracy:.1%}, dense {dense:.1%}")
    assert accuracy > dense - 0.02 and traces == {"step": 1, "rewire": 1}
    assert_close(resumed, whole, 0)

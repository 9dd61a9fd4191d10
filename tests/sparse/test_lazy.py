"""Lazy optimisers against PyTorch's sparse ones, and against optax on dense gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal
from tests.train.steps import step_and_state

RNG = np.random.default_rng(0)
# A dense parameter with the table's shape must not be taken for it.
PARAMS = {"table": normal(RNG, 9, 3), "w": normal(RNG, 9, 3)}
BATCHES = RNG.integers(8, size=(6, 5))

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures are the CPU's")


def loss(params, ids):
    return jnp.sin(params["table"][ids] @ params["w"].T).sum()


def step(optimizer, params, state, ids, grad=sparse.value_and_row_grad):
    updates, state = optimizer.update(grad(loss)(params, ids)[1], state, params)
    return optax.apply_updates(params, updates), state


def train(optimizer, batches=BATCHES, params=PARAMS, **options):
    run, state = jax.jit(partial(step, optimizer, **options)), optimizer.init(params)
    for ids in batches:
        params, state = run(params, state, ids)
    return params


def adam_with_pytorchs_epsilon(eps):
    def adam(eps):
        return optax.adam(0.1, eps=eps)

    return optax.inject_hyperparams(adam)(lambda t: eps / jnp.sqrt(1 - 0.999 ** (t + 1)))


PEERS = {
    "SGD": (optax.sgd(0.1), "SGD", {}),
    "Adagrad": (optax.adagrad(0.1, eps=0), "Adagrad", {"initial_accumulator_value": 0.1}),
    "Adam": (optax.adam(0.1), "SparseAdam", {}),
    "Adam, large epsilon": (adam_with_pytorchs_epsilon(0.01), "SparseAdam", {"eps": 0.01}),
}


@pytest.mark.parametrize(("optimizer", "name", "options"), PEERS.values(), ids=PEERS.keys())
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_against_pytorch(optimizer, name, options):
    torch = pytest.importorskip("torch")
    table, w = (torch.tensor(np.array(PARAMS[key]), requires_grad=True) for key in ("table", "w"))
    theirs = getattr(torch.optim, name)([table], 0.1, **options)
    for ids in torch.tensor(BATCHES):
        theirs.zero_grad()
        (torch.nn.functional.embedding(ids, table, sparse=True) @ w.T).sin().sum().backward()
        theirs.step()
    parts = {"table": sparse.lazy(optimizer), "w": optax.set_to_zero()}
    got = train(optax.partition(parts, {"table": "table", "w": "w"}))
    assert_close(got["table"], table.detach().numpy(), 2e-5)


def only_where_looked_up(optimizer):
    """The dense optimiser, with its work on the table's other rows undone."""

    def update(grads, state, params):
        used = grads["table"].any(1, keepdims=True)

        def kept(path, new, old):
            return jnp.where(used, new, old) if "'table'" in jax.tree_util.keystr(path) else new

        zeros = jax.tree.map(jnp.zeros_like, grads)
        return jax.tree.map_with_path(kept, optimizer.update(grads, state, params), (zeros, state))

    return optax.GradientTransformation(optimizer.init, update)


OPTIMIZERS = {
    "momentum": optax.sgd(optax.linear_schedule(0.1, 0.01, 5), 0.9, nesterov=True),
    "adagrad": optax.adagrad(0.1),
    "a chain": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1)),
    "partition": optax.partition(
        {"a": optax.rmsprop(0.1), "b": optax.adam(0.1)}, {"table": "a", "w": "b"}
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS.keys())
def test_against_the_dense_optimiser(optimizer):
    got = train(sparse.lazy(optimizer))
    assert_close(got, train(only_where_looked_up(optimizer), grad=jax.value_and_grad))
    np.testing.assert_array_equal(got["table"][8], PARAMS["table"][8])


def test_dense_gradients_pass_through():
    pair = sparse.lazy(optax.adam(0.1)), optax.adam(0.1)
    assert_close(*(train(optimizer, grad=jax.value_and_grad) for optimizer in pair))


def test_a_bfloat16_table():
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), PARAMS)
    got, want = (train(sparse.lazy(optax.sgd(0.1, 0.9)), BATCHES[:2], p) for p in (narrow, PARAMS))
    assert_close(got["table"], want["table"].astype(jnp.bfloat16), 3e-2)
    np.testing.assert_array_equal(got["table"][8], narrow["table"][8])


UNFIT = {
    "sgd": optax.sgd(0.1),
    "adam": optax.adam(0.1),
    "adagrad": optax.adagrad(0.1),
    "clipping before": optax.chain(optax.clip_by_global_norm(1), sparse.lazy(optax.sgd(0.1))),
    "scaling after": optax.chain(sparse.lazy(optax.scale_by_adam()), optax.scale(-0.1)),
    "accumulation inside": sparse.lazy(optax.MultiSteps(optax.sgd(0.1), 2)),
    "accumulation outside": optax.MultiSteps(sparse.lazy(optax.sgd(0.1)), 2),
    "factored": sparse.lazy(optax.adafactor(0.1, min_dim_size_to_factor=2)),
    "a history": sparse.lazy(optax.scale_by_lbfgs()),
}


@pytest.mark.parametrize("optimizer", UNFIT.values(), ids=UNFIT.keys())
def test_what_cannot_take_rows_is_loud(optimizer):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=r"RowTensor|lazy"):
        train(optimizer)


def test_fit():
    optimizer, grad = sparse.lazy(optax.adam(0.1)), sparse.value_and_row_grad(loss)
    fit = partial(gk.fit, returns_grads=True, progress=False)
    assert_close(fit(grad, PARAMS, optimizer, BATCHES).params, train(optimizer))
    with pytest.raises((TypeError, ValueError), match=r"gk\.sparse\.lazy"):
        fit(grad, PARAMS, optax.adam(0.1), BATCHES)

    def spoilt(params, batch):
        value, grads = grad(params, batch[0])
        return value, grads | {"table": grads["table"] * batch[1]}

    with pytest.raises(gk.NonFiniteError, match=r"step 2.*params\['table'\]") as caught:
        fit(spoilt, PARAMS, optimizer, zip(BATCHES, [1.0, 1.0, np.nan, 1.0], strict=False))
    assert_close(caught.value.params, train(optimizer, BATCHES[:2]))


@on_cpu
@pytest.mark.parametrize(
    ("dtype", "through_fit"), [("float32", False), ("bfloat16", False), ("float32", True)]
)
def test_a_steps_temporaries_do_not_depend_on_the_table(dtype, through_fit):
    optimizer, ids = sparse.lazy(optax.adam(0.1)), BATCHES[0]
    params = {"table": jax.ShapeDtypeStruct((10**6, 3), dtype), "w": PARAMS["w"].astype(dtype)}
    state = jax.eval_shape(optimizer.init, params)
    if through_fit:
        run, state = step_and_state(sparse.value_and_row_grad(loss), optimizer, params, state)
        lowered = jax.jit(run, donate_argnums=0).lower(state, ids, None)
    else:
        lowered = jax.jit(partial(step, optimizer), donate_argnums=(0, 1)).lower(params, state, ids)
    program = lowered.compile()
    assert program.memory_analysis().temp_size_in_bytes < 20_000
    assert not [x for x in program.as_text().splitlines() if "1000000,3" in x and " copy(" in x]


def test_a_step_exports():
    optimizer = sparse.lazy(optax.adam(0.1))
    run, args = jax.jit(partial(step, optimizer)), (PARAMS, optimizer.init(PARAMS), BATCHES[0])
    exported = export.export(run, platforms=["cpu", "cuda", "tpu"])(*args)
    assert_close(exported.call(*args), run(*args))

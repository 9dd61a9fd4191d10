"""Whole Flax NNX and Equinox models, against each library's own training loop."""

import shutil
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from tests.train.runs import assert_same

eqx, nnx = pytest.importorskip("equinox"), pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.rank_promotion

fit = partial(gk.fit, progress=False)
X = np.random.default_rng(0).normal(3, 2, (41, 16, 4)).astype("f")
BATCHES = [(x, (x[:, 0] > x[:, 1]).astype("i")) for x in X[1:]]
# Some labels are wrong, so the loss on them rises as a model becomes sure.
HELD_OUT = X[0], (X[0, :, 0] > X[0, :, 1]) ^ (np.arange(16) % 4 == 0).astype("i")
OPTIMIZER, KEY, EVERY = optax.adamw(0.03), jax.random.key(1), 4
entropy = optax.softmax_cross_entropy_with_integer_labels


def numbers(tree):
    leaves = filter(eqx.is_array, jax.tree.leaves(tree))
    return [jax.random.key_data(x) if x.dtype == KEY.dtype else x for x in leaves]


def assert_close(got, want, tolerance=1e-5):
    for a, b in zip(numbers(got), numbers(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.inner = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.outer, self.act = nnx.Linear(8, 2, rngs=rngs), jax.nn.relu
        self.norm = nnx.BatchNorm(8, momentum=0.8, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.outer(self.drop(self.act(self.norm(self.inner(x)))))


class NoPytree(Net, pytree=False):
    pass


def nnx_loss(model, batch):
    return entropy(model(batch[0]), batch[1]).mean()


def nnx_loop(model, batches, loss=nnx_loss):
    """Yields the model after each step."""
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    step = nnx.jit(lambda m, o, batch: o.update(m, nnx.grad(loss)(m, batch)))
    for batch in batches:
        step(model, optimizer, batch)
        yield model


def nnx_validation(model):
    model = nnx.clone(model)
    model.eval()
    return float(nnx_loss(model, HELD_OUT))


class EarlyStopping:
    def __init__(self, validate):
        self.validate, self.losses, self.best = validate, [], None

    def __call__(self, run):
        self.losses.append(self.validate(run))
        if self.losses[-1] > min(self.losses):
            raise StopIteration
        self.best = run


def stopped_by_hand(states, validate):
    stopping = EarlyStopping(validate)
    for step, state in enumerate(states, 1):
        try:
            step % EVERY or stopping(state)
        except StopIteration:
            return step, state, stopping.losses
    raise AssertionError("The loop did not stop early.")


@pytest.mark.parametrize("kind", [Net, NoPytree])
def test_nnx_with_early_stopping_equals_its_own_loop(kind):
    model, stopping = kind(), EarlyStopping(lambda run: nnx_validation(run.params))
    result = fit(nnx_loss, model, OPTIMIZER, BATCHES, callback=stopping, callback_every=EVERY)
    assert_close(nnx.state(model), nnx.state(kind()), 0)
    step, want, losses = stopped_by_hand(nnx_loop(model, BATCHES), nnx_validation)
    assert (type(result.params), result.step, stopping.best.step) == (kind, step, step - EVERY)
    assert_close(nnx.state(result.params), nnx.state(want))
    np.testing.assert_allclose(stopping.losses, losses, rtol=1e-4)
    assert result.params.drop.rngs.count[...] == step


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.second.kernel, self.calls = self.first.kernel, nnx.Variable(0)

    def __call__(self, x):
        self.calls.set_value(self.calls.get_value() + 1)
        self.first.bias[...] = self.first.bias[...] / 2
        return self.second(jnp.tanh(self.first(x)))


@pytest.mark.parametrize("own_gradient", [False, True])
def test_tied_weights_and_variables_that_the_loss_writes(own_gradient):
    loss = nnx.value_and_grad(nnx_loss) if own_gradient else nnx_loss
    got = fit(loss, Tied(), OPTIMIZER, BATCHES[:3], returns_grads=own_gradient).params
    *_, want = nnx_loop(Tied(), BATCHES[:3])
    assert got.first.kernel is got.second.kernel and got.calls[...] == 3
    assert_close(nnx.state(got), nnx.state(want))


def test_the_parts_of_a_tied_weights_gradient_add_up():
    def step(model, h, x):
        return h, (model.second(model.first(x)) ** 2).mean()

    got = fit(gk.tbptt(step, 2), Tied(), OPTIMIZER, [X[:2]] * 2, carry=0.0, returns_grads=True)
    *_, want = nnx_loop(Tied(), [X[:2]] * 2, lambda model, x: step(model, 0, x)[1])
    assert_close(nnx.state(got.params), nnx.state(want))


def in_bfloat16(model, batch):
    half = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "f" else x, model)
    return nnx_loss(half, batch)


@pytest.mark.parametrize("layer", ["norm", "drop"])
@pytest.mark.parametrize("loss", [jax.jit(nnx_loss), jax.checkpoint(nnx_loss), in_bfloat16])
def test_a_loss_that_changes_a_copy_of_the_model_warns(loss, layer):
    model = Net()
    model.eval()
    getattr(model, layer).train()
    with pytest.warns(UserWarning, match=rf"params\.{layer}\..* does not change"):
        fit(loss, model, OPTIMIZER, BATCHES[:1])


@pytest.mark.filterwarnings("error::UserWarning")
def test_layers_that_are_unused_or_in_evaluation_mode_do_not_warn():
    model = Net()
    fit(lambda model, batch: model.inner(batch[0]).sum(), model, OPTIMIZER, BATCHES[:1])
    fit(nnx.jit(nnx_loss), model, OPTIMIZER, BATCHES[:1])
    model.eval()
    fit(jax.jit(nnx_loss), model, OPTIMIZER, BATCHES[:1])


def test_what_a_callback_returns_of_an_nnx_model():
    run = partial(fit, nnx_loss, Net(), OPTIMIZER, BATCHES[:1], callback_every=1)
    with pytest.raises(TypeError, match="but gave a Net"):
        run(callback=lambda run: run.params)
    with pytest.warns(UserWarning, match="attributes the callback has changed"):
        run(callback=lambda run: run.params.eval() or run)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(callback=lambda run: run)


def test_an_nnx_object_as_the_carry():
    def loss(w, mean, x):
        mean.update(values=x)
        return w * x, mean

    assert fit(loss, 1.0, OPTIMIZER, [1.0, 2.0], carry=nnx.metrics.Average()).carry.compute() == 1.5


def test_an_overflow_is_seen_although_the_loss_clips_it_away():
    def loss(layer, slope):
        layer.bias[...] = jnp.clip(layer.bias[...], -1, 1)
        return slope * layer.bias[...].sum()

    with pytest.raises(gk.NonFiniteError, match="step 30"):
        fit(loss, Net().outer, optax.sgd(1e30), [0.0] * 30 + [1e20] + [0.0] * 30)


def test_filters_and_labels_of_another_form_get_advice():
    model, run = Net(), partial(fit, nnx_loss, batches=BATCHES[:1])
    labels = jax.tree.map(lambda _: "all", nnx.state(model, nnx.Param))
    with pytest.raises(ValueError, match="labels as functions"):
        run(model, optax.multi_transform({"all": OPTIMIZER}, labels))
    for trainable in (nnx.PathContains("inner"), eqx.is_inexact_array):
        with pytest.raises(TypeError, match="gets the whole model"):
            run(model, OPTIMIZER, trainable=trainable)


def test_changes_that_would_be_lost_are_loud():
    with pytest.warns(UserWarning, match="nnx.value_and_grad"):
        own = jax.value_and_grad(nnx_loss, allow_int=True)
        fit(own, Net(), OPTIMIZER, BATCHES[:1], returns_grads=True)
    with pytest.raises(Exception, match="Keep such variables in the carry"):
        gk.tbptt(lambda model, h, x: (h, model(x).sum()), 2)(Net(), 0.0, X[:4])
    with pytest.raises(ValueError, match="changed a variable of an NNX model"):
        gk.op(nnx_loss)(Net(), BATCHES[0])

    def grows(model, batch):
        model.cache = nnx.Variable(batch[0])
        return nnx_loss(model, batch)

    with pytest.raises(ValueError, match=r"added params\.cache"):
        fit(grows, Net(), OPTIMIZER, BATCHES[:1])


@pytest.mark.parametrize("form", [lambda model: model, partial(nnx.state)], ids=["model", "state"])
def test_a_frozen_nnx_layer_still_keeps_its_statistics(form):
    def mask(model):
        return jax.tree.map_with_path(lambda path, _: "outer" in str(path), form(model))

    got, start = fit(nnx_loss, Net(), OPTIMIZER, BATCHES[:2], trainable=mask).params, Net()
    assert_close((got.inner, got.norm.scale), (start.inner, start.norm.scale), 0)
    assert got.norm.mean[...].all() and (got.outer.kernel[...] != start.outer.kernel[...]).any()


def test_nnx_resumes_and_loads(tmp_path):
    def run(batches, seed=0, **options):
        return fit(nnx_loss, Net(seed), OPTIMIZER, batches, **options)

    want, first = run(BATCHES[:6]), run(BATCHES[:3], checkpoint_dir=tmp_path)
    first.params.eval()
    loaded = gk.load_checkpoint(tmp_path)
    assert_close(loaded.params["norm"]["mean"], first.params.norm.mean[...], 0)
    assert_close(gk.load_checkpoint(tmp_path, like=nnx.eval_shape(Net)).params, first.params, 0)
    for result in (
        run(BATCHES[3:6], 5, resume=first),
        run(BATCHES[3:6], 5, resume=loaded),
        run(BATCHES[:6], 5, checkpoint_dir=tmp_path),
    ):
        assert_close((result.params, result.opt_state), (want.params, want.opt_state), 0)


class Module(eqx.Module):
    layers: list
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    dt: float

    def __init__(self):
        inner, outer = jax.random.split(jax.random.key(0))
        inner = eqx.nn.Linear(4, 8, use_bias=False, key=inner)
        self.layers = [inner, jax.nn.relu, eqx.nn.Linear(8, 2, key=outer)]
        self.norm = eqx.nn.BatchNorm(8, "batch", momentum=0.8, mode="batch")
        self.drop, self.dt = eqx.nn.Dropout(0.2), 0.7

    def __call__(self, x, state, key):
        x, state = self.norm(self.layers[0](x), state)
        return self.layers[2](self.dt * self.drop(self.layers[1](x), key=key)), state


def eqx_loss(model, state, batch, key):
    apply = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
    logits, state = apply(batch[0], state, jax.random.split(key, len(batch[0])))
    return entropy(logits, batch[1]).mean(), state


def eqx_loop(model, state):
    @eqx.filter_jit
    def step(model, state, opt_state, batch, key):
        grads, state = eqx.filter_grad(eqx_loss, has_aux=True)(model, state, batch, key)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, opt_state

    opt_state = OPTIMIZER.init(eqx.filter(model, eqx.is_array))
    for count, batch in enumerate(BATCHES):
        key = jax.random.fold_in(KEY, count)
        model, state, opt_state = step(model, state, opt_state, batch, key)
        yield model, state, opt_state


def eqx_validation(model, state, *_):
    return float(eqx_loss(eqx.nn.inference_mode(model), state, HELD_OUT, KEY)[0])


def test_equinox_with_early_stopping_equals_its_own_loop_and_loads(tmp_path):
    model, state = eqx.nn.make_with_state(Module)()
    stopping = EarlyStopping(lambda run: eqx_validation(run.params, run.carry))
    options = {"callback": stopping, "callback_every": EVERY, "checkpoint_dir": tmp_path}
    result = fit(eqx_loss, model, OPTIMIZER, BATCHES, carry=state, key=KEY, **options)
    step, want, losses = stopped_by_hand(eqx_loop(model, state), lambda s: eqx_validation(*s))
    assert (result.step, result.params.dt, type(result.params.dt)) == (step, 0.7, float)
    assert_close((result.params, result.carry, result.opt_state), want)
    np.testing.assert_allclose(stopping.losses, losses, rtol=1e-4)

    loaded = gk.load_checkpoint(tmp_path, like=eqx.nn.inference_mode(model), carry_like=state)
    assert loaded.params.drop.inference
    assert eqx_validation(loaded.params, loaded.carry) == stopping.losses[-1]
    with pytest.raises(ValueError, match="does not fit carry_like"):
        gk.load_checkpoint(tmp_path, carry_like=model)
    with pytest.raises(ValueError, match=r"dt: the constant 0\.7 there, the constant 0\.5 here"):
        other = eqx.tree_at(lambda m: m.dt, model, 0.5)
        fit(eqx_loss, other, OPTIMIZER, BATCHES, carry=state, key=KEY, **options)


class Euler(eqx.Module):
    w: jax.Array
    dt: float = 0.1


def euler(model, h, x):
    h = h + model.dt * (model.w * h + x)
    return h, h**2


def test_a_float_of_an_equinox_module_is_a_constant_in_tbptt_and_in_an_op():
    model = Euler(jnp.array(0.5))
    _, grads = gk.tbptt(euler, 4)(model, 1.0, jnp.ones(4))
    scanned = eqx.filter_grad(lambda m: jax.lax.scan(partial(euler, m), 1.0, jnp.ones(4))[1].mean())
    assert grads.dt is None
    assert_close(grads, scanned(model))

    scale = gk.op(lambda model, x: model.w * x if model.dt < 1 else x, name="scale")
    scale.def_bprop(lambda model, x, out, dout: (Euler(dout * x, None), dout * model.w))
    assert eqx.filter_jit(eqx.filter_grad(scale))(model, 3.0).w == 3


def test_a_checkpoint_in_which_an_equinox_float_was_trained(tmp_path):
    """The folder holds the first 2 of these steps, as format version 2 took and saved them."""
    shutil.copytree(Path(__file__).parent / "checkpoints/equinox_2", tmp_path, dirs_exist_ok=True)
    model, saved = Euler(jnp.array(0.5)), gk.load_checkpoint(tmp_path).params
    loaded = gk.load_checkpoint(tmp_path, like=model).params
    assert loaded.dt == saved["dt"] != 0.1 and type(loaded.dt) is float

    def run(steps, **options):
        loss = lambda model, x: euler(model, 1.0, x)[1]  # noqa: E731
        return fit(loss, model, optax.adam(0.01), [1.0] * steps, **options)

    want = run(2, resume=gk.load_checkpoint(tmp_path))
    run(3, checkpoint_dir=tmp_path)
    resumed = run(4, checkpoint_dir=tmp_path)
    assert resumed.params.dt == loaded.dt and resumed.opt_state[0].count == 4
    assert_same(resumed, want)


def test_grain_is_not_read_again(tmp_path):
    grain, read = pytest.importorskip("grain"), []

    def run(steps, **options):
        data = grain.MapDataset.range(9).shuffle(seed=1).map(lambda x: read.append(x) or float(x))
        batches = data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        return fit(lambda w, x: (w - x) ** 2, 0.0, OPTIMIZER, batches, steps=steps, **options)

    run(5, checkpoint_dir=tmp_path)
    resumed = run(9, checkpoint_dir=tmp_path)
    assert sorted(read) == list(range(9))
    assert_same(resumed, run(9))

"""The whole library on other platforms, on several devices, and in other dtypes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import analog, nn, recurrence, sparse, surrogate
from gradkit._jaxpr import differentiated
from gradkit.rules._attach import rules_of
from tests.helpers import assert_close, normal
from tests.sparse.op_examples import EXAMPLES
from tests.train.steps import step_and_state

rng = np.random.default_rng(0)
W, XS = normal(rng, 32, 32, scale=0.1), normal(rng, 12, 4, 32)  # XS is time-major
KEY = jax.random.key(0)
EDGES = np.stack([np.arange(64) % 32, np.arange(64) * 7 % 31], 1)


def step(w, h, x):
    h = jnp.tanh(x @ w.T + h @ w + lax.broadcast_to_rank(w[0], h.ndim))
    return h, jnp.sin(h @ w)


def scanned(**options):
    def run(w, xs):
        flags = {name: xs[..., 0] > -1 for name in ("mask", "reset") if name in options}
        return gk.scan(partial(step, w), xs[0], xs, **options | flags)[1]

    return run


def cell(name):
    def run(w, xs):
        params = getattr(nn, f"{name}_init")(KEY, *w.shape, dtype=jnp.float32)
        params = jax.tree.map(lambda p: p.astype(w.dtype) + w[0, 0], params)
        carry = (xs[0], xs[0]) if name == "lstm" else xs[0]
        return gk.scan(partial(getattr(nn, name), params), carry, xs)[1]

    return run


def after_product(fn):
    return lambda w, xs: fn(xs @ w)


def labels(xs):
    return (xs[..., 0] > 0).astype(int)


def truncated(w, xs):
    def with_loss(w, h, x):
        h, y = step(w, h, x)
        return h, y.mean(-1)

    (loss, h), grad = gk.tbptt(with_loss, 5)(w, xs[0], xs, mask=xs[..., 0] > -1)
    return h, loss, grad


def helpers(w, xs):
    steps = recurrence.stack(partial(step, w), recurrence.stateless(jnp.cos))
    both = recurrence.bidirectional(steps, partial(step, w))
    twice = gk.scan(recurrence.repeat(partial(step, w), 2), xs[0], xs)[1]
    return both(((xs[0], None), xs[0]), xs)[1], twice


def tensor(w, kind=sparse.SparseTensor):
    return kind(EDGES, w.ravel()[:64], (32, 32))


def until_small(loop):
    def run(w, xs):
        return loop(lambda h: (h**2).mean() > 0.1, lambda h: jnp.tanh(h @ w), xs)

    return run


# Functions of (w, xs), whose rows do not depend on each other.
BY_ROW = {
    "scan": scanned(),
    "truncate": scanned(truncate=5, checkpoint=5, param_scales=np.linspace(0, 1, 12, dtype="f")),
    "Last": scanned(truncate=gk.Last(5), reverse=True),
    "Sliding": scanned(truncate=gk.Sliding(3, 5)),
    "mask and reset": scanned(mask=True, reset=True),
    "lstm": cell("lstm"),
    "gru": cell("gru"),
    "rnn": cell("rnn"),
    "layers": lambda w, xs: nn.relu(nn.sigmoid(nn.affine({"w": w, "b": w[0]}, xs))),
    "losses": lambda w, xs: (
        nn.log_loss(nn.softmax(xs @ w), labels(xs)) + nn.cross_entropy(xs @ w, labels(xs))
    ),
    "embedding": lambda w, xs: nn.embedding(w, labels(xs)),
    "override": gk.override(after_product(jnp.tanh), {jnp.tanh: lambda x, out, dout: (dout,)}),
    "forward_mode": lambda w, xs: jax.jvp(gk.forward_mode(nn.sigmoid), (xs @ w,), (xs,))[1],
    "tap": after_product(partial(gk.tap, name="h")),
    "surrogates": lambda w, xs: surrogate.scale_gradient(
        surrogate.clip_gradient(surrogate.feedback_matmul(xs, w, w.T), 10.0), 0.5
    ),
    "using_forward": after_product(surrogate.using_forward(jnp.sin)),
    "clamp": after_product(lambda x: jax.vmap(analog.normalize)(analog.clamp(x, -9, 9))),
    "sparse product": lambda w, xs: xs @ tensor(w),
}
# These draw random numbers or jump, so two dtypes or layouts need not agree.
ROUGH = {
    "spike": after_product(surrogate.spike),
    "straight_through": after_product(surrogate.straight_through(jnp.sign)),
    "dropout": after_product(lambda x: nn.dropout(KEY, x, 0.5)),
    "precision": after_product(
        lambda x: analog.reduce_precision(x, 4) + analog.stochastic_reduce_precision(KEY, x, 4)
    ),
    "noise": after_product(
        lambda x: sum(
            getattr(analog, f"{kind}_noise")(KEY, x, leakage=0.1, precision=4)
            for kind in ("gaussian", "laplace", "uniform", "poisson")
        )
    ),
    "pseudo_parameters": lambda w, xs: xs @ analog.pseudo_parameters(jnp.sign)(w),
}
TRANSFORMS = {
    "tbptt": truncated,
    "helpers": helpers,
    "grad_flow": lambda w, xs: gk.grad_flow(lambda w: gk.tap(xs @ w, "h").sum())(w)["h"],
    "dynamic product": lambda w, xs: xs @ tensor(w, sparse.DynamicTensor),
    "maximum": lambda w, xs: sparse.aggregate(tensor(w, sparse.DynamicTensor), xs[0].T),
    # Raising calls the host, which cannot be lowered for a GPU that is not there.
    "solve": lambda w, xs: sparse.solve(
        tensor(w) + sparse.eye(32, dtype=w.dtype), xs[0].T, method="bicgstab", throw=False
    ),
}
LOOPS = {
    "Snapshots": scanned(checkpoint=gk.Snapshots(2)),
    "while_loop": until_small(gk.while_loop),
    "reverse_mode": gk.reverse_mode(until_small(lax.while_loop), truncate=gk.Last(2)),
    "replace_scans": gk.replace_scans(lambda w, xs: lax.scan(partial(step, w), xs[0], xs)[1]),
}
CALLS = BY_ROW | ROUGH | TRANSFORMS | LOOPS


def with_gradient(fn):
    def run(*args):
        out, pullback = jax.vjp(fn, *args)
        return out, pullback(jax.tree.map(jnp.cos, out))

    return run


def examples():
    yield from ((name, (fn, (W, XS))) for name, fn in CALLS.items())
    yield from ((name, make()) for name, make in EXAMPLES.items())


def assert_lowers(fn, *args):
    # Sparse tensors and other pytrees stay inside, since an export cannot name their types.
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(fn(*jax.tree.unflatten(structure, leaves))))
    text = export.export(flat, platforms=["tpu", "cuda"])(*leaves).mlir_module()
    assert "custom_call @gradkit" not in text and "callback" not in text


@pytest.mark.parametrize("name", [*CALLS, *EXAMPLES])
def test_lowers_for_tpu_and_cuda(name):
    fn, args = (CALLS[name], (W, XS)) if name in CALLS else EXAMPLES[name]()
    assert_lowers(with_gradient(fn), *args)


@pytest.mark.parametrize("method", ["auto", "parallel", "newton"])
def test_loops_that_run_in_parallel_lower(method):
    def run(w, xs):
        return gk.scan(lambda h, x: (jnp.cos(x @ w) * h + x, h), xs[0], xs, method=method)[1]

    assert_lowers(with_gradient(run), W, XS.repeat(100, 0))


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_step_of_fit_lowers(by_rows):
    optimizer = sparse.lazy(optax.adam(0.1)) if by_rows else optax.adam(0.1)
    loss = (sparse.value_and_row_grad if by_rows else jax.value_and_grad)(lambda w, i: w[i].sum())
    assert_lowers(*step_and_state(loss, optimizer, W, optimizer.init(W)), np.arange(3), None)


def test_no_op_is_left_out():
    eqns = [eqn for _, (fn, args) in examples() for eqn in jax.make_jaxpr(fn)(*args).eqns]
    called = {rules.name for eqn in differentiated(eqns) if (rules := rules_of(eqn))}
    assert not set(gk.registry()) - called


def test_no_traced_value_outlives_its_trace():
    for _, (fn, args) in examples():
        with jax.checking_leaks():
            program = jax.jit(with_gradient(fn)).trace(*args).jaxpr
        assert not any(isinstance(x, jax.core.Tracer) for x in program.consts)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_dtypes_are_kept(dtype, x64):
    for name, (fn, args) in examples():
        args = jax.tree.map(lambda x: x.astype(dtype), args)
        shapes = jax.eval_shape(with_gradient(fn), *args)
        if name == "tbptt":  # its mean loss is in at least float32
            shapes = shapes[0][0], shapes[0][2], shapes[1]
        assert {x.dtype.name for x in jax.tree.leaves(shapes)} == {dtype}, name


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float64", 1e-4)])
def test_other_dtypes_give_the_same_numbers(dtype, tolerance, x64):
    def everything(w, xs):
        names = ("lstm", "layers", "losses", "surrogates", "sparse product")
        return {name: with_gradient(CALLS[name])(w, xs) for name in names}

    args = [x.astype("bfloat16").astype("float32") for x in (W, XS)]
    got = jax.jit(everything)(*(x.astype(dtype) for x in args))
    assert_close(jax.tree.map(jnp.float32, got), jax.jit(everything)(*args), tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"checkpoint": 1},
        {"truncate": 2},
        {"truncate": gk.Sliding(1, 2)},
        {"mask": np.ones(1000, bool)},
    ],
    ids=str,
)
def test_bfloat16_sums_over_time_do_not_stall(options):
    """A bfloat16 sum of ones stops growing at 256."""

    def loss(w, b):
        xs = jnp.ones((1000, 1, 1), jnp.bfloat16)
        return gk.scan(lambda _, x: (None, x @ w + b), None, xs, **options)[1].astype("f").sum()

    grads = jax.jit(jax.grad(loss, (0, 1)))(jnp.ones((1, 1), "bfloat16"), jnp.bfloat16(0))
    assert [g.item() for g in grads] == [1000, 1000]


MESH = Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
ROWS = P(None, "rows")


@pytest.mark.parametrize(
    "name", ["scan", "truncate", "Sliding", "mask and reset", "lstm", "losses", "tbptt"]
)
@pytest.mark.long
def test_a_sharded_batch_is_never_gathered(name, monkeypatch):
    """The weight is wide enough for the loops to be split, and 12 steps take several blocks."""
    args = normal(rng, 384, 384, scale=0.03), normal(rng, 12, 64, 384)
    fn = CALLS[name] if name == "tbptt" else with_gradient(CALLS[name])
    if name != "losses":  # which has no loop
        with monkeypatch.context() as patch:
            patch.setenv("GRADKIT_NATIVE", "0")  # a sharded program is planned without the kernels
            plan = recurrence.explain(fn, *args, platform="cpu")
        assert re.search(r"steps, in blocks of", plan), plan
        assert re.search(r"steps, in reverse, in blocks of", plan), plan
        assert "12 steps, in blocks of 12" not in plan
    run = jax.jit(fn)
    sharded = jax.device_put(args, (NamedSharding(MESH, P()), NamedSharding(MESH, ROWS)))
    program = run.lower(*sharded).compile()
    text = program.as_text()
    assert "all-reduce" in text
    assert not [word for word in ("all-gather", "all-to-all", "collective-permute") if word in text]
    assert_close(jax.device_get(program(*sharded)), run(*args))


@pytest.mark.parametrize("how", ["jit", "shard_map"])
@pytest.mark.long
def test_ops_and_products_on_two_devices(how):
    def everything(w, xs):
        names = [*list(BY_ROW)[list(BY_ROW).index("layers") :], "dynamic product", "mask and reset"]
        return {name: CALLS[name](w, xs) for name in names}

    mapped = jax.shard_map(everything, mesh=MESH, in_specs=(P(), ROWS), out_specs=ROWS)
    run = jax.jit(with_gradient(mapped if how == "shard_map" else everything))
    got = run(np.asarray(W), jax.device_put(XS, NamedSharding(MESH, ROWS)))
    assert_close(jax.device_get(got), jax.jit(with_gradient(everything))(W, XS))


@pytest.mark.parametrize("total", [lambda x: x, partial(lax.psum, axis_name="rows")])
def test_a_shared_weight_gets_its_gradient_once_whether_or_not_the_rule_sums_it(total):
    product = gk.op(lambda w, xs: xs @ w, name="Product")
    product.def_bprop(lambda w, xs, out, d: (total(jnp.einsum("tbi,tbj->ij", xs, d)), d @ w.T))
    mapped = jax.shard_map(product, mesh=MESH, in_specs=(P(), ROWS), out_specs=ROWS)
    got = jax.jit(with_gradient(mapped))(np.asarray(W), np.asarray(XS))
    assert_close(jax.device_get(got), with_gradient(lambda w, xs: xs @ w)(W, XS))


def test_a_device_that_holds_only_padding_under_shard_map():
    """The count, the keys and the first carry are the same on all devices."""
    mask = np.arange(12)[:, None] < np.array([0, 0, 7, 12])
    padded = np.where(mask[..., None], XS, np.nan)

    def run(w, xs, mask):
        def counting(carry, inputs):
            h, y = step(w, carry[0], inputs[0] * jax.random.normal(inputs[1]))
            return (h, carry[1] + 1), y

        init, keys = (jnp.zeros(xs.shape[1:]), 0), jax.random.split(KEY, 12)
        return gk.scan(counting, init, (xs, keys), mask=mask)[1]

    def gradient(run):
        return jax.device_get(
            jax.jit(jax.grad(lambda w: run(w, padded, mask).sum()))(np.asarray(W))
        )

    mapped = jax.shard_map(run, mesh=MESH, in_specs=(P(), ROWS, ROWS), out_specs=ROWS)
    assert_close(gradient(mapped), gradient(run))


@pytest.mark.parametrize("check_vma", [True, False])
def test_tbptt_under_shard_map_is_the_gradient_of_each_devices_mean(check_vma):
    def with_loss(w, h, x):
        return step(w, h, x)[0], h.mean(-1)

    def ours(w, xs, mask):
        (loss, _), grad = gk.tbptt(with_loss, 5)(w, jnp.ones(xs.shape[1:]), xs, mask)
        return loss[None], grad[None]

    def by_hand(w, xs, mask):
        def mean(w):
            losses = gk.scan(
                partial(with_loss, w), jnp.ones(xs.shape[1:]), xs, truncate=5, mask=mask
            )
            return losses[1].sum() / mask.sum()

        return jax.tree.map(lambda x: x[None], jax.value_and_grad(mean)(w))

    specs = {"in_specs": (P(), ROWS, ROWS), "out_specs": P("rows"), "check_vma": check_vma}
    args = np.asarray(W), np.asarray(XS), np.arange(12)[:, None] < np.array([2, 3, 7, 12])
    got, want = (jax.jit(jax.shard_map(f, mesh=MESH, **specs))(*args) for f in (ours, by_hand))
    assert_close(*jax.device_get((got, want)))

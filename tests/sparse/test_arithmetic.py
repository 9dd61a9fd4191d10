"""Elementwise ops, sums, softmax and rearrangements against dense arithmetic."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit import sparse
from tests.helpers import assert_close, normal, score, x64
from tests.sparse.cases import KINDS, dense, densified, one_hot, random_indices


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


class Case:
    """Two random patterns of one shape. The arguments are their values and a dense array."""

    def __init__(self, shape, nnz, seed=0):
        rng, self.shape = np.random.default_rng(seed), shape
        self.first, self.second = (random_indices(rng, shape, n) for n in (nnz, nnz * 2 // 3))
        self.args = (
            normal(rng, nnz),
            normal(rng, len(self.second)),
            jnp.exp(normal(rng, *shape) / 3),
        )
        self.axis = seed % len(shape) if shape else None

    def shared(self, a, b, x):
        """What is written in the same way for sparse tensors and for dense arrays."""
        column, row = x.sum(self.axis, keepdims=True) + 1, x.sum(0 if x.ndim else None) + 1
        out = {
            "add": [b - a, sum([a, a, b])],
            "add dense": [a + x, row - a, a - column],
            "multiply": [a * x, 2 * (column * a), a * b, a * a],
            "divide": [a / x, a / row / (x.sum() + 1)],
            "sum": [a.sum(), a.sum(self.axis), a.sum(tuple(range(-x.ndim, 0, 2)), keepdims=True)],
            "transpose": a.T.transpose(np.roll(range(x.ndim), 1).tolist()),
        }
        return out | ({"slice": [a[1:][..., ::-2]]} if x.ndim else {})

    def ours(self, make, v, w, x):
        a, b = make(self.first, v, self.shape), make(self.second, w, self.shape)
        out = self.shared(a, b, x) | {"same": [a.coalesce(), a.reorder()]}
        out["gather"] = sparse.gather(a, x).values[a.nnz - len(v) :]
        if x.ndim:
            out["softmax"] = sparse.softmax(a, self.axis)
        if x.ndim == 2 and x.shape[1]:
            out["fill"] = sparse.fill_empty_rows(a, x.sum())
        return densified(out)

    def theirs(self, v, w, x):
        a, hot = dense(self.first, v, self.shape), one_hot(self.first, self.shape)
        with jax.numpy_rank_promotion("allow"):  # a sparse tensor takes an array of lower rank
            out = self.shared(a, dense(self.second, w, self.shape), x) | {"same": [a, a]}
        out["gather"] = jnp.tensordot(hot.astype(x.dtype), x, x.ndim)
        if x.ndim:
            terms = dense(self.first, jnp.exp(v), self.shape)
            totals = terms.sum(self.axis, keepdims=True)
            out["softmax"] = terms / jnp.where(totals > 0, totals, 1)
        if x.ndim == 2 and x.shape[1]:
            out["fill"] = a.at[:, 0].add(jnp.where(hot.any((0, 2)), 0, x.sum()))
        return out


def with_grad(f):
    def total(*args):
        out = f(*args)  # scored as one array, which compiles faster
        return score(jnp.concatenate([y.ravel() for y in jax.tree.leaves(out)])), out

    return jax.grad(total, (0, 1, 2), has_aux=True)


SIZES = [((9,), 7), ((30, 8, 1), 3), ((3, 4, 2), 17), ((4, 5), 0), ((0, 3), 0), ((), 3)]


@cache
def sized(number):
    case = Case(*SIZES[number], seed=number)
    return case, jax.jit(with_grad(case.theirs))(*case.args)


@pytest.mark.parametrize("number", range(len(SIZES)), ids=map(str, SIZES))
@pytest.mark.long
def test_any_rank_and_size(number, make):
    case, want = sized(number)
    assert_close(jax.jit(with_grad(partial(case.ours, make)))(*case.args), want)


CASE = Case((5, 6), 12, seed=1)


def stacked(f, axes):
    def run(*args):
        pairs = zip(args, axes, strict=True)
        return jax.vmap(f, axes)(*(x if a is None else jnp.stack([x, x**2], a) for x, a in pairs))

    return run


MODES = {
    "jvp of grad": lambda f: lambda *args: jax.jvp(with_grad(f), args, args),
    "grad of vmap": lambda f: with_grad(stacked(f, (1, None, None))),
    "vmap of grad": lambda f: stacked(with_grad(jax.checkpoint(f)), (None, 0, 0)),
}


@cache
def expected(mode):
    return jax.jit(mode(CASE.theirs))(*CASE.args)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES.keys())
@pytest.mark.long
def test_every_mode(mode, make):
    assert_close(jax.jit(mode(partial(CASE.ours, make)))(*CASE.args), expected(mode))


def with_bad_entries(indices, values, shape):
    bad = [[-1, 0], [0, -1], [shape[0], 0], [0, shape[1]], [2**31 - 1, 1], list(shape)]
    indices = jnp.concatenate([jnp.array(bad), jnp.asarray(indices)])
    return sparse.DynamicTensor(indices, jnp.concatenate([values[:6] * jnp.nan, values]), shape)


@pytest.mark.parametrize("rules", ["jvp", "bprop"])
def test_padding_and_bad_indices_are_left_out(rules):
    def make(indices, values, shape):
        a = with_bad_entries(indices, jax.lax.stop_gradient(values), shape)
        return a.with_values(a.values.at[6:].set(values))

    run = partial(CASE.ours, make)
    if rules == "bprop":
        others = "sparse.matmul", "sparse.sampled", "sparse.segment"
        ops = [
            op for n, op in gk.registry().items() if n[:7] == "sparse." and not n.startswith(others)
        ]
        run = gk.override(run, {op: op.bprop for op in ops})
    assert_close(jax.jit(with_grad(run))(*CASE.args), expected(with_grad))


def test_padding_gives_zeros_and_gets_no_gradient():
    (v, w, x), b = CASE.args, sparse.SparseTensor(CASE.second, CASE.args[1], CASE.shape)

    def run(values, x):
        a = with_bad_entries(CASE.first, v, CASE.shape).with_values(values)
        results = [a + a, a + b, a * b, a * x, a / x, a * jnp.inf, a.coalesce(), a.reorder(), a[1:]]
        results += [sparse.softmax(a), sparse.gather(a, x), sparse.fill_empty_rows(a, x[0, 0])]
        outside = [((r.indices < 0) | (r.indices >= np.array([r.shape]))).any(1) for r in results]
        return jnp.concatenate([r.values for r in results]), jnp.concatenate(outside)

    @jax.jit
    def check(values):
        out, pullback, padding = jax.vjp(run, values, x, has_aux=True)
        return jnp.where(padding, out, 0), *pullback(jnp.where(padding, jnp.nan, 0.0))

    out, d_values, dx = check(jnp.concatenate([w[:6] * jnp.nan, v]))
    assert not (out.any() or d_values[:6].any() or dx.any())


def test_a_stack_of_different_patterns():
    cases = [Case(CASE.shape, 12, seed) for seed in (1, 3)]

    def one(first, second, *args):
        def make(indices, values, shape):
            return sparse.DynamicTensor(first if indices is CASE.first else second, values, shape)

        return CASE.ours(make, *args)

    stack = jax.tree.map(lambda *x: np.stack(x), *((c.first, c.second, *c.args) for c in cases))
    got = jax.jit(jax.vmap(one))(*stack)
    for k, case in enumerate(cases):
        assert_close(
            jax.tree.map(lambda y, k=k: np.asarray(y)[k], got), jax.jit(case.theirs)(*case.args)
        )


def test_float64(make):
    with x64():
        args = [np.asarray(arg, float) / 3 for arg in CASE.args]
        got, want = (jax.jit(f)(*args) for f in (partial(CASE.ours, make), CASE.theirs))
        assert_close(got, want, 1e-13)


def test_bfloat16_keeps_its_dtype(make):
    args = [arg.astype(jnp.bfloat16) for arg in CASE.args]
    shapes = jax.eval_shape(with_grad(partial(CASE.ours, make)), *args)
    chex.assert_type(jax.tree.leaves(shapes), jnp.bfloat16)


def test_bfloat16_sums_do_not_stall(make):
    @jax.jit
    def sums(ones):
        a, one = make(np.zeros((1024, 2), int), ones, (2, 2)), ones[:4].reshape(2, 2)
        b = make([[1, 1]], ones[:1], (2, 2))

        def pulled(f, x):
            return jax.grad(lambda x: f(x).sum())(x).ravel()[0]

        single = sparse.SparseTensor([[0]], ones[:1], (1,))
        return [
            *(
                a.sum(),
                a.sum(1)[0],
                a[0, 0],
                a.coalesce().values[0],
                (a + b).values[0],
                (a + 0 * one)[0, 0],
            ),
            *(pulled(lambda x: a * x, one), pulled(lambda x: sparse.gather(a, x), one[0])),
            pulled(lambda v: single.with_values(v)[np.zeros(1024, int)], ones[:1]),
            1 / sparse.softmax(a).values[0],
        ]

    assert list(map(float, sums(jnp.ones(1024, jnp.bfloat16)))) == [1024] * 10


@pytest.mark.parametrize("dtypes", [("uint8", "int32"), ("bool", "bool"), ("float32", "complex64")])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_other_dtypes(dtypes, make):
    def cast(x, dtype):
        return (x * (1 + 2j) if dtype == "complex64" else jnp.ceil(jnp.abs(x) * 2)).astype(dtype)

    def run(make, v, w, x):
        a, b = make(CASE.first, v, CASE.shape), make(CASE.second, w, CASE.shape)
        signed = [] if "bool" in dtypes else [b - a, x - a, a.sum(0), a / x]
        return densified([a + b, a + x, a * x, a * b, a[1:], *signed])

    args = list(map(cast, CASE.args, (*dtypes, dtypes[1])))
    mode = with_grad if "complex64" in dtypes else lambda f: f
    assert_close(*(jax.jit(mode(partial(run, f)))(*args) for f in (make, dense)))


def test_exports(make):
    run = jax.jit(with_grad(partial(CASE.ours, make)))
    text = export.export(run, platforms=["tpu", "cuda"])(*CASE.args).mlir_module()
    assert "stablehlo.scatter" in text and "callback" not in text


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("auto", "static"),
        ("explicit", "dynamic"),
        ("explicit vmap", "static"),
        ("shard_map", "static"),
        ("shard_map", "dynamic"),
    ],
)
@pytest.mark.long
def test_on_a_mesh(how, name):
    kind = jax.sharding.AxisType.Explicit if "explicit" in how else jax.sharding.AxisType.Auto
    mesh, case = jax.make_mesh((2,), ("d",), axis_types=(kind,)), Case((5, 6), 12, seed=len(how))

    def run(v, w, x):
        a, b = KINDS[name](case.first, v, case.shape), KINDS[name](case.second, w, case.shape)
        a = sparse.softmax(a.T.reorder().T * x + sparse.gather(a, x)) / x + a * b
        a = sparse.fill_empty_rows(a[:, 1:], w.sum()).coalesce()
        bags = sparse.segment_reduce(v * x.sum(), *case.first.T, mode="mean")
        square = a @ a.T if name == "static" else a
        return sum(jnp.sin(y).sum() for y in (square.sum(1), b - x, bags))

    args, specs = case.args, (P("d"), P("d"), P(None, "d"))
    if how in ("explicit vmap", "shard_map"):
        run, args = jax.vmap(run, (0, None, None)), (jnp.stack([args[0], -args[0]]), *args[1:])
        specs = P("d"), P(), P()
    mapped = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=P("d")) if "_" in how else run
    with jax.set_mesh(mesh):
        split = [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)
        ]
        got = jax.jit(jax.grad(lambda *args: mapped(*args).sum(), (0, 1, 2)))(*split)
    assert_close(got, jax.jit(jax.grad(lambda *args: run(*args).sum(), (0, 1, 2)))(*args))


def test_softmax_of_extreme_scores(make):
    indices, scores = [[0, 0], [0, 1], [1, 0], [1, 2], [3, 1], [3, 2]], [1e4, 1e4, 0, -np.inf]
    a = make(indices, [*scores, -np.inf, -np.inf], (5, 3))
    out, pullback = jax.vjp(lambda v: sparse.softmax(a.with_values(v)).values, a.values)
    assert out.tolist() == [0.5, 0.5, 1, 0, 0, 0]
    assert pullback(jnp.arange(6.0))[0].tolist() == [-0.25, 0.25, 0, 0, 0, 0]
    assert sparse.softmax(make([[0], [1]], [7, 7], (3,))).values.tolist() == [0.5, 0.5]


def test_a_sum_on_one_pattern_keeps_its_repeats_and_order(make):
    a = make(CASE.first, CASE.args[0], CASE.shape)
    assert jax.tree.structure(a + a * 2) == jax.tree.structure(a)
    for twice in (a + a, jax.jit(lambda a, b: a + b)(a, a)):
        assert twice.indices[:12].tolist() == CASE.first.tolist()
        assert_close(twice.values[:12], 2 * a.values)


def test_the_order_of_entries(make):
    a = make([[2, 1], [0, 2], [2, 0], [0, 2]], [1, 2, 3, 4], (3, 3))

    def entries(tensor):
        matrix = tensor.to_scipy()
        return np.stack([*matrix.coords, matrix.data], 1).tolist()

    assert entries(a.reorder()) == [[0, 2, 2], [0, 2, 4], [2, 0, 3], [2, 1, 1]]
    assert entries(a.coalesce()) == [[0, 2, 6], [2, 0, 3], [2, 1, 1]]
    assert entries(a + a[::-1] * 0)[:3] == [[0, 0, 0], [0, 1, 0], [0, 2, 6]]
    assert entries(a[::2, :2]) == [[1, 1, 1], [1, 0, 3]]
    filled = sparse.fill_empty_rows(a, 9)
    assert entries(filled) == [[0, 2, 2], [0, 2, 4], [1, 0, 9], [2, 1, 1], [2, 0, 3]]


KEYS = [
    np.s_[1],
    np.s_[-1, 2, 0],
    np.s_[..., 1],
    np.s_[3:0:-2, -100:100, :: 2**40],
    np.s_[2:2],
    np.s_[[3, 0, 3, -1]],
    np.s_[:, np.array([True, False, True, False, True])],
    np.s_[1, :, jnp.array([2, 0])],
    np.s_[:, 1, ..., [2, 0]],
    np.s_[:, 1, [2, 0]],
    np.s_[[]],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_slices_are_numpys(key, make):
    case = Case((4, 5, 3), 60)
    full, a = np.zeros(case.shape, "f"), make(case.first, case.args[0], case.shape)
    np.add.at(full, tuple(case.first.T), case.args[0])
    if make is KINDS["dynamic"] and "[" in str(key):
        with pytest.raises(TypeError, match="DynamicTensor takes integers and slices"):
            a[key]
    else:
        assert_close(jax.jit(lambda a: densified(a[key]))(a), full[key])


def test_nothing_has_the_size_of_the_shape(make):
    n = 2**31 - 1
    a = make([[n - 1, 0, 5], [3, n - 1, 5], [n - 1, 0, 2], [3, n - 1, 5]], [0.0, 1, 0, 2], (n,) * 3)

    @jax.jit
    def run(a):
        b = sparse.softmax((a + a.T.T * 2).coalesce()) * a / 2
        return (b + a.reorder())[3:, ::-1, 5].sum()

    assert run(a) == 4.5


def test_in_a_loop_of_gradkits(make):
    def run(scan, v):
        a = make(CASE.first, v, CASE.shape)

        def step(h, scale):
            return sparse.softmax(a * h + a * scale).coalesce().sum(0), h

        return score(scan(step, jnp.ones(6), jnp.arange(3.0)))

    assert_close(
        *(jax.jit(jax.grad(partial(run, s)))(CASE.args[0]) for s in (gk.scan, jax.lax.scan))
    )

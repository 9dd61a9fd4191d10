"""Second derivatives, array keywords and batches through PyTorch, against JAX and `torch.func`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg

from gradkit import external
from tests.external.engines import FAILURE
from tests.external.second_order import HVPS
from tests.helpers import assert_close, normal, score

torch = pytest.importorskip("torch")
F = torch.nn.functional

RNG = np.random.default_rng(0)
X, V = normal(RNG, 4, 4), normal(RNG, 4, 4)
MASK = np.triu(np.ones((4, 4), bool), 1)


def tensor(x):
    return torch.tensor(np.asarray(x))


@pytest.mark.parametrize("how", HVPS)
def test_second_derivatives_in_a_checkpointed_scan(how):
    def product(lib, wrap):
        cell = wrap(lambda w, h, i: (lib.tanh(w @ h) * abs(h[i] + 1j * w[0]), i + 1))

        def loss(w):
            step = jax.checkpoint(lambda h, i: (cell(w, h, i)[0],) * 2)
            return score(lax.scan(step, V[0], jnp.array([1, 3]))[1])

        return jax.jit(lambda w: HVPS[how](loss, w, V))(X / 2)

    assert_close(product(torch, external.from_torch), product(jnp, lambda f: f))


def test_a_third_derivative_with_complex_numbers():
    def third(f):
        return jax.jit(jax.jacfwd(jax.jacrev(jax.jacfwd(lambda x: score(f(x * (1 + 0.5j)))))))(
            X[0, :2]
        )

    got = third(external.from_torch(lambda z: torch.sin(z) * z.conj()))
    assert_close(got, third(lambda z: jnp.sin(z) * z.conj()))


MODULES = {
    "attention": lambda: (torch.nn.TransformerEncoderLayer(4, 2, 8, 0, "gelu"), {"src_mask": MASK}),
    "lstm": lambda: (torch.nn.LSTM(4, 3), {}),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_hessian_is_the_slope_of_pytorchs_gradient(name):
    torch.manual_seed(0)
    module, keywords = MODULES[name]()
    f, x = external.from_torch(module), jnp.stack([X, V], 1)
    params, move = f.params, jax.tree.map(lambda p: normal(RNG, *p.shape), f.params)

    def product(how, keywords):
        return HVPS[how](
            lambda p: jnp.sin(jax.tree.leaves(f(p, x, **keywords))[0]).sum(), params, move
        )

    got = [
        jax.jit(product, static_argnums=0)(how, keywords) for how in ("jvp of grad", "grad of grad")
    ]

    def gradient(step):
        moved = {
            k: (tensor(p).double() + step * tensor(move[k]).double()).requires_grad_()
            for k, p in params.items()
        }
        out = torch.func.functional_call(
            module, moved, tensor(x).double(), jax.tree.map(tensor, keywords)
        )
        grads = torch.autograd.grad(jax.tree.leaves(out)[0].sin().sum(), list(moved.values()))
        return np.concatenate(grads, axis=None)

    want = (gradient(1e-5) - gradient(-1e-5)) / 2e-5
    for found in got:
        assert_close(np.concatenate([found[k] for k in params], axis=None), want)


def custom(backward, saved=lambda x: x, forward=torch.sin):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved(x))
            return forward(x)

    Custom.backward = staticmethod(backward)
    op = external.from_torch(Custom.apply)
    return lambda x: (op(x) ** 2).sum()


def exact(ctx, d):
    return d * ctx.saved_tensors[0].cos()


def times_saved(ctx, d):
    return d * ctx.saved_tensors[0]


@pytest.mark.parametrize("how", ["grad of grad", "jvp of grad"])
def test_a_custom_function_is_right_or_refused(how):
    assert_close(HVPS[how](custom(exact), X, V), 2 * jnp.cos(2 * X) * V)
    relu = custom(times_saved, lambda x: (x > 0).float(), torch.relu)
    assert_close(HVPS[how](relu, X, V), 2 * (X > 0) * V)
    assert_close(HVPS[how](custom(lambda ctx, d: d, forward=torch.sign), X, V), 2 * V)
    faults = [
        (
            custom(torch.autograd.function.once_differentiable(exact)),
            "Custom is not differentiable",
        ),
        (custom(lambda ctx, d: exact(ctx, d).detach()), "Custom is not differentiable"),
        (custom(times_saved, torch.cos), "Custom seems to use values that autograd did not"),
    ]
    for loss, message in faults:
        assert_close(jax.grad(loss)(X), jnp.sin(2 * X))
        with pytest.raises(FAILURE, match=message):
            HVPS[how](loss, X, V)


def test_a_reentrant_checkpoint_is_refused_at_second_order():
    from torch.utils.checkpoint import checkpoint

    def loss(reentrant):
        f = external.from_torch(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant))
        return lambda x: f(x).sum()

    assert_close(HVPS["jvp of grad"](loss(False), X, V), -jnp.sin(X) * V)
    with pytest.raises(FAILURE, match="use_reentrant=False"):
        HVPS["grad of grad"](loss(True), X, V)


def test_array_keywords_are_tensors_and_have_gradients():
    def attention(q, attn_mask, scale):
        scores = q @ q.T * scale
        scores = (
            jnp.where(attn_mask, scores, -jnp.inf)
            if attn_mask.dtype == bool
            else scores + attn_mask
        )
        return jax.nn.softmax(scores) @ q

    def results(f):
        def loss(q, mask):
            return score(f(q, attn_mask=mask, scale=0.5))

        both = jax.grad(loss, (0, 1))
        return (
            [jax.grad(loss)(X, mask) for mask in (~MASK, jnp.where(MASK, -jnp.inf, 0))],
            jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(X, jnp.stack([~MASK, ~MASK.T])),
            jax.jit(lambda *xs: jax.jvp(both, xs, xs))(X, V),
        )

    f = external.from_torch(
        lambda q, **options: F.scaled_dot_product_attention(*[q[None, None]] * 3, **options)[0, 0],
        out_like=lambda q, *, attn_mask, scale: q,
    )
    assert_close(results(f), results(attention))


def test_keywords_that_refuse_gradients_or_hold_other_things():
    labels, weight = jnp.array([0, 2, 1, 1]), jnp.abs(V[0])
    loss = external.from_torch(F.cross_entropy)
    got = jax.jit(jax.grad(lambda x, w: loss(x, labels, weight=w, reduction="sum")))(X, weight)
    assert_close(got, (jax.nn.softmax(X) - jnp.eye(4)[labels]) * weight[labels, None])

    def fn(x, *, a, parts):
        assert parts["how"] == ("scale", 2) and parts["own"] is own
        return x * a.exp() * parts["by"].sin()

    f, own = external.from_torch(fn), torch.ones(1)
    got = jax.grad(
        lambda b: f(X, a=np.asarray(V), parts={"by": b, "how": ("scale", 2), "own": own}).sum()
    )(X)
    assert_close(got, X * jnp.exp(V) * jnp.cos(X))


def test_a_concrete_keyword_where_pytorch_has_no_forward_rule():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, dout):
            return dout * ctx.saved_tensors[0].cos()

    for convert in (torch.from_numpy, torch.clone):
        f = external.from_torch(lambda x, *, w, convert=convert: Sine.apply(convert(w) * x))
        got = jax.jvp(partial(f, w=np.array(V)), (X,), (X,))[1]
        assert_close(got, jnp.cos(V * X) * V * X)


def test_code_that_converts_its_keywords_itself():
    class Masked(torch.nn.Module):
        def forward(self, x, *, mask):
            return x[torch.from_numpy(mask)] ** 2

    def check(f):
        for mask in np.array([[True, False, True, False], [False, True, False, False]]):
            got = jax.jit(jax.grad(lambda x, mask=mask: f(x, mask=mask).sum()))(X[0])
            assert_close(got, 2 * X[0] * mask)

    check(external.from_torch(Masked().forward))
    check(partial(external.from_torch(Masked()), {}))
    check(external.from_torch(lambda x, *, mask: x.masked_select(mask) ** 2))
    with pytest.raises(RuntimeError, match=r"tensors.*got Tensor.*given.*shape of the mask"):
        external.from_torch(Masked().forward)(X[0], mask=np.ones(3, bool))


W = np.array([[3, 1], [0, 2]], np.float32)
FOR_ARRAYS = {
    "std": (lambda w: float(w.std()), W),
    "var of a result": (lambda w: float((2 * w[0]).var()), W),
    "transpose": (lambda w: float(w.transpose(0, 1)[0, 1]), W),
    "repeat": (lambda w: float(w[0].repeat(2)[1]), W),
    "max": (lambda w: float(w.max(0)[1].sum()), W),
    "nonzero": (lambda w: len(w.nonzero()), W),
    "sort": (lambda w: float((w.sort(), w[0, 0])[1]), W),
    "set": (lambda w: len(set(w)), np.array([True, True, False])),
    "lookup": (lambda w: {1: 3.0}.get(w[0], 0.0), np.array([1])),
    "timestamps": (lambda w: float(w[2] - w[1]), np.array([0, 1.7e9, 1.7e9 + 1])),
    "converted": (lambda w: float(torch.as_tensor(w) - 1.7e9), np.array(1.7e9 + 5)),
    "logarithm": (lambda w: float(torch.log(torch.as_tensor(w))), np.array(1e-60)),
    "masked": (lambda w: float(w.mean()), np.ma.array(W, mask=W == 0)),
}


@pytest.mark.parametrize("name", FOR_ARRAYS)
@pytest.mark.filterwarnings("ignore:from_torch. the code calls")
def test_code_that_runs_with_a_numpy_keyword_computes_what_it_does_when_called_directly(name):
    factor, w = FOR_ARRAYS[name]
    want, before = factor(w.copy()), w.copy()
    assert factor(torch.tensor(w, dtype=torch.float32)) != pytest.approx(want)
    f = partial(external.from_torch(lambda x, *, w: factor(w) * x.sin()), w=w)
    out, tangent = jax.jvp(f, (X,), (V,))
    assert_close((out, tangent), (want * jnp.sin(X), want * jnp.cos(X) * V))
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(X), want * jnp.cos(X))
    np.testing.assert_array_equal(w, before)


def test_a_method_with_two_meanings_warns_and_both_remedies_work(recwarn):
    def fn(x, *, w):
        return x * w.max(0)[0]

    x = X[0, :2]
    assert_close(external.from_torch(fn)(x, w=jnp.asarray(W)), x * W.max(0))
    assert_close(external.from_torch(lambda x: fn(x, w=W))(x), 3 * x)
    assert_close(external.from_torch(lambda x, *, w: x * w.max())(x, w=W), 3 * x)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"\.max\(\) on a NumPy keyword"):
        assert_close(external.from_torch(fn)(x, w=W), 3 * x)


def test_code_for_tensors_gets_tensors_whatever_methods_it_calls():
    class Masked(torch.nn.Module):
        def forward(self, x, *, mask):
            mask = mask.transpose(0, 1)
            mask[0, 0] = True
            return x.masked_fill(mask, 0) ** 2

    f, mask = external.from_torch(Masked()), MASK.copy()
    got = jax.jit(jax.grad(lambda x: f({}, x, mask=mask).sum()))(X)
    assert_close(got, (2 * X * ~MASK.T).at[0, 0].set(0))
    np.testing.assert_array_equal(mask, MASK)

    kinds = set()
    g = external.from_torch(lambda x, *, w: kinds.add(type(w)) or (x * w).transpose(0, 1).std())
    jax.grad(partial(g, w=RNG.normal(size=(4, 4))))(X)
    assert kinds == {torch.Tensor}


def test_compiled_code_with_a_numpy_keyword_is_not_compiled_anew_for_each_call():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    fn = torch.compile(lambda x, w: x.sin() * w.view(1, 4), backend=backend, fullgraph=True)
    f, counts = external.from_torch(fn), []
    for w in np.asarray(V):
        assert_close(jax.grad(lambda x, w=w: f(x, w=w).sum())(X), jnp.cos(X) * w[None])
        counts.append(len(graphs))
    assert counts[-1] == counts[0] > 0


def test_a_batched_function_and_a_linear_one():
    sizes = []
    f = external.from_torch(lambda x: sizes.append(len(x)) or x.softmax(1), batched=True)

    def product(f):
        return HVPS["jvp of grad"](lambda x: score(jax.vmap(f)(x)), X, V)

    assert_close(product(f), product(jax.nn.softmax))
    assert set(sizes[1:]) == {4}
    with pytest.raises(ValueError, match="without vmap"):
        external.from_torch(torch.nn.Linear(1, 1), batched=True)

    matrix, mv = X @ X.T + jnp.eye(4), external.from_torch(torch.mv, linear=True)
    got = jax.jit(jax.grad(lambda b, a: score(cg(lambda x: mv(a, x), b, tol=1e-7)[0])))(
        V[0], matrix
    )
    assert_close(got, jax.grad(lambda b: score(jnp.linalg.solve(matrix, b)))(V[0]))

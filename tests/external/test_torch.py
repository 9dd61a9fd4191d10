"""PyTorch functions and modules, against JAX and against PyTorch's own gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradkit import external
from tests.external.engines import pending
from tests.helpers import assert_close, normal, score

torch = pytest.importorskip("torch")

RNG = np.random.default_rng(0)
X = normal(RNG, 5, 3)


def tensor(x):
    return torch.tensor(np.asarray(x))


def test_a_function_in_both_modes():
    def fn(data, index, *, power):
        top = torch.max(data["a"][index] ** power, 0)
        return {"top": top, "sum": data["a"].mul_(data["b"]).sum(), "constant": torch.ones(2)}

    def twin(data, index, *, power):
        rows = data["a"][index] ** power
        top = (rows.max(0), rows.argmax(0))
        return {"top": top, "sum": (data["a"] * data["b"]).sum(), "constant": jnp.ones(2)}

    def results(f):
        def loss(data):
            return score(lax.map(lambda i: f(data, i, power=3), jnp.array([[0, 4], [1, 2]])))

        data = {"a": X, "b": 1.5, "unused": X[0]}
        out = f(data, jnp.array([3, 1]), power=2)
        return out, jax.jit(jax.grad(loss))(data), jax.jit(jax.jacfwd(loss))(data)

    with torch.inference_mode():
        assert_close(results(external.from_torch(fn)), results(twin))


@pytest.mark.parametrize(
    ("name", "x"), [("sin", X + 1j * X[::-1]), ("abs", X + 1j), ("tanh", X.astype(jnp.bfloat16))]
)
def test_complex_numbers_and_bfloat16(name, x):
    def derivatives(f):
        out, pullback = jax.vjp(f, x)
        return out, pullback(out), jax.jvp(f, (x,), (x[::-1],))

    got, want = (
        derivatives(external.from_torch(getattr(torch, name))),
        derivatives(getattr(jnp, name)),
    )
    assert_close(got, want, 8 * float(jnp.finfo(x.dtype).eps))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_module_has_its_own_gradients_and_is_left_alone(dtype):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.ReLU(inplace=True)]
    module = torch.nn.Sequential(*layers, torch.nn.Linear(3, 3)).to(getattr(torch, dtype))
    module[3].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    before = {name: x.clone() for name, x in module.state_dict().items()}
    f = external.from_torch(module)
    assert sorted(f.params) == ["0.weight", "1.bias", "1.weight", "3.bias"]
    params, batch = jax.tree.map(lambda p: p + 0.1, f.params), jnp.stack([X, X**2])
    got = jax.jit(jax.grad(lambda p, x: (jax.vmap(f, (None, 0))(p, x) ** 2).sum()))(
        params, pending(batch)
    )
    assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())
    assert all(p.grad is None for p in module.parameters())

    module.load_state_dict(
        {name: tensor(p) for name, p in params.items()} | {"3.weight": tensor(params["0.weight"])},
        strict=False,
    )
    sum((module(tensor(x).to(module[0].weight)) ** 2).sum() for x in batch).backward()
    assert_close(got, {name: module.get_parameter(name).grad.numpy() for name in params})


def test_a_recurrent_module():
    torch.manual_seed(0)
    module = torch.nn.LSTM(3, 2)
    f = external.from_torch(module)
    got = jax.jit(jax.grad(lambda p: f(p, X)[1][1].sum()))(f.params)
    module(tensor(X))[1][1].sum().backward()
    assert_close(got, {name: p.grad.numpy() for name, p in module.named_parameters()})


def test_integers_arrive_as_pytorch_wants_them():
    labels, loss = (
        jnp.array([0, 2, 1, 1, 0]),
        external.from_torch(torch.nn.functional.cross_entropy),
    )
    assert_close(jax.grad(loss)(X, labels), (jax.nn.softmax(X) - jnp.eye(3)[labels]) / 5)


def test_errors():
    module = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Dropout())
    f = external.from_torch(module)
    gradient = jax.grad(lambda params: f(params, X).sum())
    with pytest.raises(RuntimeError, match=r"'Sequential'.*another result.*module.eval"):
        gradient(f.params)
    module.eval()
    assert_close(gradient(f.params)["0.bias"], jnp.full(9, 5.0))
    with pytest.raises(RuntimeError, match="takes its parameters first"):
        f(X)
    with pytest.raises(RuntimeError, match="has no parameter 'bias'"):
        f({"bias": X}, X)
    with pytest.raises(RuntimeError, match=r"has shape \(9,\), but was given \(1,\)"):
        f({"0.bias": jnp.ones(1)}, X)
    with pytest.raises(RuntimeError, match="No result has a gradient"):
        jax.grad(external.from_torch(lambda x: x.detach() * 2))(1.0)
    assert not hasattr(external.from_torch(torch.sin), "params")

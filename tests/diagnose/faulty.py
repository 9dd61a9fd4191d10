"""Faulty programs. Each takes `eps`, which mends it unless it is 0, and returns (loss, *args).

The line to blame ends with `# blame`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradkit as gk

PROGRAMS = {}


def blamed(phase, operation, **expected):
    def register(make):
        PROGRAMS[make.__name__] = make, {"phase": phase, "operation": operation, **expected}
        return make

    return register


def ones_but(shape, index, value):
    return jnp.ones(shape).at[index].set(value)


@blamed("backward", "sqrt", index=(1, 2), operands=(0.0,), hint="sqrt(x + eps)")
def sqrt_at_zero(eps):
    def loss(x):
        y = jnp.sqrt(x + eps)  # blame
        return jnp.sin(y).sum()

    return loss, ones_but((2, 3), (1, 2), 0)


@blamed("backward", "sqrt", index=(2,), hint="safe_norm")
def norm_at_zero(eps):
    def loss(x):
        harmless = jnp.linalg.norm(x + 1, axis=1)
        return (harmless + jnp.linalg.norm(x + eps, axis=1)).sum()  # blame

    return loss, ones_but((4, 3), 2, 0)


@blamed("forward", "log", index=(1,), operands=(0.0,), hint="xlogy")
def entropy_at_zero(eps):
    def loss(p):
        logs = jnp.log(p + eps)  # blame
        return -(p * logs).sum()

    return loss, jnp.array([0.5, 0.0, 0.5])


@blamed("backward", "log", index=(1,), hint="Mask the operand too")
def log_behind_where(eps):
    def loss(x):
        logs = jnp.log(jnp.where(x > 0, x, eps + x))  # blame
        return jnp.where(x > 0, logs, 0).sum()

    return loss, jnp.array([0.5, 0.0])


@blamed("forward", "exp", index=(1,), operands=(100.0,), hint="Mask the operand")
def exp_behind_where(eps):
    def loss(x):
        small = jnp.exp(jnp.minimum(x, 1) if eps else x)  # blame
        return jnp.where(x > 1, x, small).sum()

    return loss, jnp.array([0.5, 100.0])


@blamed("forward", "exp", index=(0, 1), hint="Subtract the maximum")
def overflow_that_turns_into_nan(eps):
    def loss(x):
        e = jnp.exp(x - x.max(1, keepdims=True) * bool(eps))  # blame
        p = e / e.sum(1, keepdims=True)
        return (p**2).sum()

    return loss, ones_but((2, 3), (0, 1), 200)


@blamed("forward", "log", index=(3,))
def beside_a_masked_nan_on_the_same_line(eps):
    def loss(w, x, keep):
        logs = jnp.log(x)  # blame
        return w * jnp.where(keep, logs, 0).sum()

    return loss, 1.0, jnp.array([1, -1, 2, 10 * eps - 0.05]), jnp.array([1, 0, 1, 1], bool)


@blamed("forward", "div", index=(1,), operands=(0.0, 0.0), hint="divisor")
def after_a_masked_nan_and_an_attention_mask(eps):
    def loss(scores, count):
        unused = jnp.where(count > 5, jnp.sqrt(count - 5), 0)
        weights = jax.nn.softmax(jnp.where(jnp.tri(3, dtype=bool), scores, -jnp.inf))
        return (weights @ (count / (count + eps)) + unused).sum()  # blame

    return loss, jnp.ones((3, 3)), jnp.array([1.0, 0.0, 2.0])


@blamed("forward", "sub", index=(1, 0), hint="every entry of this row is masked")
def fully_masked_row(eps):
    def loss(scores, mask):
        masked = jnp.where(mask, scores, -1e9 if eps else -jnp.inf)
        return (jax.nn.softmax(masked) ** 2).sum()  # blame

    return loss, jnp.ones((2, 3)), jnp.array([[1, 1, 0], [0, 0, 0]], bool)


@blamed("forward", "argument", argument="batch['x']", index=(1, 0))
def nan_in_the_data(eps):
    def loss(w, batch):  # blame
        return (batch["x"] @ w).sum() + jnp.nan_to_num(batch["a"]).sum()

    x = ones_but((3, 2), (1, 0), eps or jnp.nan)
    return loss, jnp.ones(2), {"a": jnp.array([jnp.nan]), "x": x}


@blamed("forward", "argument", argument="x", index=(2,), reaches="the gradient of w")
def nan_padding_masked_too_late(eps):
    def loss(w, x):  # blame
        return jnp.where(jnp.arange(3) < 2, w * x, 0).sum()

    return loss, 1.0, np.array([1, 2, eps or np.nan], np.float32)


@blamed("forward", "mul", index=(1,), hint="closed over")
def nan_that_is_closed_over(eps):
    table = np.array([1, eps or np.nan], np.float32)

    def loss(w):
        flipped = jnp.reshape(table, (2,))
        return (w * flipped).sum()  # blame

    return loss, jnp.ones(2)


def log_in_a_loop(eps, run, length=12, at=7):
    def loss(w, xs):
        def step(h, x):
            h = jnp.tanh(w * h + jnp.log(x + eps))  # blame
            return h, h

        return run(step, jnp.zeros(3), xs)[1].sum()

    return loss, 0.5, ones_but((length, 3), (at, 1), -eps / 2 if eps else -1e-3)


def sqrt_in_a_loop(eps, run, length=12, at=7):
    def loss(w, xs):
        def step(h, x):
            h = jnp.tanh(h + jnp.sqrt(w * x + eps))  # blame
            return h, h

        return run(step, jnp.zeros(3), xs)[1].sum()

    return loss, 0.5, ones_but((length, 3), (at, 1), 0)


def _in_loops(name, run, step=7, **where):
    for make, phase, operation in (
        (log_in_a_loop, "forward", "log"),
        (sqrt_in_a_loop, "backward", "sqrt"),
    ):
        expected = {"phase": phase, "operation": operation, "steps": (step,), "index": (1,)}
        program = lambda eps, make=make: make(eps, run, **where)  # noqa: E731
        program.__wrapped__ = make
        PROGRAMS[f"{operation}_in_{name}"] = program, expected


_in_loops("scan", lax.scan)
_in_loops("reversed_scan", lambda *a: lax.scan(*a, reverse=True), step=4)
_in_loops("segments", lambda *a: gk.scan(*a, checkpoint=3, mask=jnp.arange(12) != 2))
_in_loops("the_last_segment", lambda *a: gk.scan(*a, checkpoint=5, reverse=True), step=11, at=0)
_in_loops("the_last_steps", lambda *a: gk.scan(*a, truncate=gk.Last(7), checkpoint=2))
_in_loops(
    "sliding_windows", lambda *a: gk.scan(*a, truncate=gk.Sliding(3, 4)), 12, length=13, at=12
)


@blamed("backward", "sqrt", steps=(2, 1), index=(0,))
def nested_loops_under_jit_and_checkpoint(eps):
    def loss(w, xs):
        def inner(h, x):
            return h + jnp.sqrt(w * x + eps), None  # blame

        outer = jax.checkpoint(lambda h, x: gk.scan(inner, h, x))
        return lax.scan(outer, jnp.zeros(2), xs)[0].sum()

    return jax.jit(loss), 1.0, ones_but((4, 5, 2), (2, 1, 0), 0)


@blamed("forward", "mul", steps=(12,), hint="grows from step to step")
def growth_in_a_while_loop(eps):
    def loss(w, rate):
        def body(state):
            return state[0] + 1, state[1] * rate  # blame

        _, h = lax.while_loop(lambda state: state[0] < 20, body, (0, 1.0))
        return w * (h - h)

    return loss, 1.0, jnp.float32(1 if eps else 1e3)


@blamed("forward", "div", steps=(3,), index=(1,))
def while_loop_under_vmap(eps):
    def run(x, count):
        def body(state):
            return state[0] + 1, state[1] + 1 / (x - state[0] + eps)  # blame

        return lax.while_loop(lambda state: state[0] < count, body, (0, 0.0))[1]

    # The first row would divide by zero at step 2, but has finished by then.
    return lambda w, x: w * jax.vmap(run)(x, jnp.array([2, 5])).sum(), 1.0, jnp.array([2.0, 3.0])


@blamed("backward", "acos", steps=(2,), hint="jnp.clip")
def cond_in_a_fori_loop(eps):
    def angle(x):
        return jnp.arccos(x * (1 - eps))  # blame

    def loss(x):
        body = lambda i, total: total + lax.cond(i > 1, angle, jnp.sin, x[i])  # noqa: E731
        return lax.fori_loop(0, 4, body, 0.0)

    return loss, jnp.array([1.0, 3.0, 1.0, 0.5])


@blamed("backward", "mul", steps=(7,), hint="explodes")
def exploding_gradient(eps):
    def loss(h, w):
        def step(h, _):
            z = w * h  # blame
            return jnp.tanh(z), None

        return gk.scan(step, h, length=20, truncate=4 if eps else None)[0]

    return loss, 0.0, 1e3


@blamed("backward", "sqrt", steps=(0,))
def the_same_at_every_step(eps):
    def loss(w):
        def step(h, _):
            return h + jnp.sqrt(w + eps), None  # blame

        return lax.scan(step, 0.0, length=1)[0]

    return loss, 0.0


@blamed("backward", "div", steps=(1,))
def custom_vjp_rule(eps):
    @jax.custom_vjp
    def magnitude(x):
        return jnp.abs(x)

    def backward(x, dout):
        return (dout * x / (jnp.abs(x) + eps),)  # blame

    magnitude.defvjp(lambda x: (jnp.abs(x), x), backward)
    return lambda xs: lax.scan(lambda h, x: (h + magnitude(x), None), 0.0, xs)[0], jnp.arange(
        -1.0, 2
    )


@blamed("backward", "div", index=(1,))
def custom_jvp_rule(eps):
    magnitude = jax.custom_jvp(lambda x: jnp.abs(x))

    @magnitude.defjvp
    def forward(primals, tangents):
        slope = primals[0] / (jnp.abs(primals[0]) + eps)  # blame
        return magnitude(*primals), slope * tangents[0]

    return lambda x: magnitude(x).sum(), jnp.arange(-1.0, 2)


def _bprop_of_an_op(eps, both):
    magnitude = gk.op(lambda x: jnp.abs(x), name="Magnitude")

    @magnitude.def_bprop
    def backward(x, out, dout):
        return (dout * x / (out + eps),)  # blame

    if both:
        magnitude.def_jvp(lambda inputs, tangents, out: jnp.sign(inputs[0]) * tangents[0])
    return lambda x: jax.vmap(magnitude)(x).sum(), jnp.arange(-1.0, 2)


for _both in (False, True):
    _program = lambda eps, both=_both: _bprop_of_an_op(eps, both)  # noqa: E731
    _program.__wrapped__ = _bprop_of_an_op
    _expected = {"phase": "backward", "operation": "div", "index": (1,)}
    PROGRAMS["bprop_of_an_op" + "_with_a_jvp" * _both] = _program, _expected


@blamed("forward", "log", index=(0, 0, 5, 5))
def through_convolution_pooling_and_sorting(eps):
    def loss(kernel, image):
        logs = jnp.log(image + eps)  # blame
        features = lax.conv(logs, kernel, (1, 1), "VALID")
        pooled = lax.reduce_window(features, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return lax.stop_gradient(jnp.sort(pooled[..., 1, :])).sum()

    image = ones_but((1, 1, 6, 6), (0, 0, 5, 5), 0).at[0, 0, 0, 0].set(0)
    return loss, jnp.ones((1, 1, 3, 3)), image


@blamed("forward", "cholesky", hint="positive definite")
def cholesky_of_an_indefinite_matrix(eps):
    def loss(a):
        factor = jnp.linalg.cholesky(a + 100 * eps * jnp.eye(2))  # blame
        return jnp.linalg.solve(factor, jnp.ones(2)).sum()

    return loss, jnp.array([[1.0, 1.5], [1.5, 1.0]])


@blamed("forward", "gather", index=(1, 0), hint="out of range")
def id_out_of_range(eps):
    def loss(table, ids):
        return jnp.take(table, ids, axis=0).sum()  # blame

    return loss, jnp.ones((4, 2)), jnp.array([1, 3 if eps else 4])


@blamed("forward", "convert_element_type", hint="float16")
def float16_overflow(eps):
    def loss(x):
        low = x.astype(jnp.bfloat16 if eps else jnp.float16)  # blame
        return (low - low.mean()).sum()

    return loss, jnp.array([1.0, 1e5])


@blamed("forward", "rsqrt", index=(2,))
def sparse_product_with_an_isolated_node(eps):
    edges = gk.sparse.make_sparse_tensor(np.array([[0, 1], [1, 0], [0, 2]]), jnp.ones(3), (3, 3))

    def loss(edges, x):
        scale = lax.rsqrt(edges @ jnp.ones(3) + eps)  # blame
        return (edges @ (scale[:, None] * x)).sum()

    return loss, edges, jnp.ones((3, 2))


@blamed("backward", "sqrt", index=(1, 0))
def flax_model(eps):
    linen = pytest.importorskip("flax.linen")

    class Embed(linen.Module):
        @linen.compact
        def __call__(self, x):
            h = linen.tanh(linen.Dense(4)(x))
            length = jnp.linalg.norm(h + eps, axis=1, keepdims=True)  # blame
            return linen.Dense(1)(linen.LayerNorm()(h) * length)

    x = ones_but((3, 2), 1, 0)
    return lambda p, x: Embed().apply(p, x).sum(), Embed().init(jax.random.key(0), x), x


@blamed("forward", "rsqrt", index=(1, 0))
def flax_layer_norm_without_epsilon(eps):
    nnx = pytest.importorskip("flax.nnx")
    graph, state = nnx.split(nnx.LayerNorm(2, epsilon=eps, rngs=nnx.Rngs(0)))

    def loss(state, x):
        model = nnx.merge(graph, state)
        return model(x).sum()  # blame

    return loss, state, jnp.array([[0.0, 1.0], [2.0, 2.0]])


@blamed("backward", "sqrt", steps=(3,))
def equinox_recurrent_model(eps):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        embed: eqx.nn.MLP
        cell: eqx.nn.GRUCell

        def __call__(self, xs, key):
            def step(h, x):
                spread = jnp.std(self.embed(x) * x[0] + eps * jnp.arange(3))  # blame
                return self.cell(x * spread, h), None

            return eqx.nn.Dropout()(lax.scan(step, jnp.zeros(3), xs)[0], key=key)

    key = jax.random.key(0)
    model = Model(eqx.nn.MLP(2, 3, 8, 1, key=key), eqx.nn.GRUCell(2, 3, key=key))
    loss = eqx.filter_jit(lambda model, xs, key: model(xs, key).sum())
    return loss, model, ones_but((5, 2), 3, 0), key

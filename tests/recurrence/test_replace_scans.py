"""`gk.replace_scans`, and the list of loops that `explain` gives for it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit.recurrence import explain
from tests.helpers import assert_close, normal, score

RNG = np.random.default_rng(0)
W, XS = normal(RNG, 3, 3), normal(RNG, 7, 4, 3)


def rnn(w, xs, scan=lax.scan, **options):
    return scan(lambda h, x: (jnp.tanh(x @ w + h @ w),) * 2, xs[0], xs, **options)


def deep(w, xs, outer=lax.scan, inner=lax.scan):
    def step(h, x):
        h = jax.jit(partial(rnn, scan=inner, reverse=True))(w, x + h)[1]
        return h, h.sum()

    return score(outer(step, xs[0], xs))


def gradients(fn):
    return jax.jit(jax.value_and_grad(fn, (0, 1)))(W, XS)


def count_scans(fn):
    text = str(jax.make_jaxpr(fn)(W, XS))
    return text.count("= gradkit_scan["), text.count("= scan[")


def test_every_scan_is_replaced_and_split(split_everything):
    replaced = gk.replace_scans(deep)
    assert (count_scans(deep), count_scans(replaced)) == ((0, 2), (2, 0))
    assert_close(gradients(replaced), gradients(deep))
    assert split_everything


@pytest.mark.parametrize(
    "options",
    [{"truncate": 3}, {"truncate": gk.Last(2), "checkpoint": gk.Snapshots(2)}],
    ids=str,
)
def test_options_go_to_the_outermost_scan(options):
    want = gradients(partial(deep, outer=partial(gk.scan, **options)))
    assert_close(gradients(gk.replace_scans(deep, **options)), want)


def test_where_chooses_the_loops_and_sees_what_explain_lists():
    seen = []

    def where(loop):
        seen.append(loop)
        return loop.depth == 1

    replaced = gk.replace_scans(deep, where=where, truncate=2)
    assert_close(gradients(replaced), gradients(partial(deep, inner=partial(gk.scan, truncate=2))))
    outer, inner = seen[:2]
    lines = deep.__code__.co_firstlineno + 5, rnn.__code__.co_firstlineno + 1
    assert (outer.length, outer.depth, outer.file, outer.line) == (7, 0, __file__, lines[0])
    assert (inner.length, inner.depth, inner.file, inner.line) == (4, 1, __file__, lines[1])
    assert count_scans(replaced)[1] == 1
    assert explain(deep, W, XS).splitlines() == [f"lax.scan of {loop}" for loop in seen[:2]]


def test_a_map_around_a_recurrence_is_passed_over_for_truncation():
    def mapped(w, xs, scan=lax.scan):
        return score(lax.map(lambda xs: rnn(w, xs, scan), xs))

    want = gradients(partial(mapped, scan=partial(gk.scan, truncate=2)))
    assert_close(gradients(gk.replace_scans(mapped, truncate=2)), want)


@jax.custom_vjp
def ruled(w, xs):
    return score(rnn(w, xs))


ruled.defvjp(lambda w, xs: (ruled(w, xs), None), lambda _, dout: (dout * W, dout * XS))


def sharded(w, xs):
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P(None, "rows")), "out_specs": P("rows")}
    return jax.shard_map(lambda *args: rnn(*args)[0], mesh=mesh, **specs)(w, xs).sum()


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda w, xs: xs @ w, {"truncate": 2}, ValueError, "no lax.scan for truncate.* has none"),
        (rnn, {"where": lambda loop: loop.depth == 1}, ValueError, "length 7, depth 0, at"),
        (ruled, {"checkpoint": 2}, ValueError, "no lax.scan for checkpoint.* is inside"),
        (jax.grad(deep), {"truncate": 2}, ValueError, r"jax\.grad\(gk\.replace_scans\(fn\)\)"),
        (sharded, {"truncate": 2}, NotImplementedError, "inside shard_map"),
        (rnn, {"where": lambda loop: loop.length}, TypeError, "True or False"),
        (rnn, {"where": True}, TypeError, "where must be a function"),
        (rnn, {"truncate": 0}, ValueError, "truncate"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(fn, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(gk.replace_scans(fn, **options), W, XS)


def test_a_scan_that_cannot_be_reached_is_left_as_it_is():
    assert_close(gradients(gk.replace_scans(ruled))[1], (W, XS))
    with pytest.warns(UserWarning, match="inside shard_map"):
        assert count_scans(gk.replace_scans(sharded)) == (0, 1)


def test_explain_tells_two_calls_of_one_loop_apart():
    def twice(w, xs):
        xs = rnn(w, xs)[1]
        return rnn(w, xs)

    first, lines = twice.__code__.co_firstlineno + 1, explain(twice, W, XS).splitlines()
    assert [line.rpartition("called from ")[2] for line in lines] == [
        f"{__file__}:{number}" for number in (first, first + 1)
    ]


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_truncation_does_not_cut_off_weights_that_travel_in_the_carry(wrap):
    def carried(w, xs):
        def step(carry, x):
            w, h = carry
            return (w, jnp.tanh(x @ w + h @ w)), None

        return score(lax.scan(wrap(step), (w, xs[0]), xs)[0][1])

    want = gradients(lambda w, xs: score(rnn(w, xs, gk.scan, truncate=2)[0]))
    assert_close(gradients(gk.replace_scans(carried, truncate=2)), want)

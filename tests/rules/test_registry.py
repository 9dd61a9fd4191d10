"""The registry, and running a notebook's cell again."""

import jax
import pytest

import gradkit as gk

OP_CELL = """
@gk.op
def double(x):
    return 2 * x
"""
RULE_CELL = """
@double.def_bprop(surrogate=True)
def double_bprop(x, out, dout):
    return ({} * dout,)
"""
USERS = {
    "jit of grad": "gradient = jax.jit(jax.grad(lambda x: double(x)))",
    "grad of jit": "gradient = jax.grad(jax.jit(lambda x: double(x)))",
    "scan": """
def step(h, _):
    return double(h), None
gradient = jax.grad(lambda x: gk.scan(step, x, length=1)[0])
""",
    "checkpoint": "gradient = jax.grad(jax.checkpoint(lambda x: double(x)))",
}


@pytest.mark.parametrize("user", USERS.values(), ids=USERS.keys())
@pytest.mark.parametrize("again", [RULE_CELL, OP_CELL + RULE_CELL], ids=["rule", "op and rule"])
def test_running_a_cell_again_leaves_no_stale_gradient(user, again):
    notebook = {"__name__": "__main__", "gk": gk, "jax": jax}
    exec(OP_CELL + RULE_CELL.format(3) + user, notebook)
    assert notebook["gradient"](1.0) == 3
    exec(again.format(5), notebook)
    assert notebook["gradient"](1.0) == 5
    assert gk.registry()["double"] is notebook["double"]


def test_a_pullback_keeps_the_rule_that_it_was_made_with():
    @gk.op
    def same(x):
        return x

    same.def_bprop(lambda x, out, dout: (3 * dout,))
    _, pullback = jax.vjp(same, 1.0)
    same.def_bprop(lambda x, out, dout: (5 * dout,))
    assert (pullback(1.0), jax.grad(same)(1.0)) == ((3,), 5)


def test_the_registry_is_read_only():
    with pytest.raises(TypeError):
        gk.registry()["nn.relu"] = None


def test_a_name_has_one_owner():
    @gk.op(name="Mine")
    def first(x):
        return x

    def second(x):
        return x

    with pytest.raises(ValueError, match=r"'Mine' is already registered by .*first"):
        gk.op(second, name="Mine")
    assert gk.registry()["Mine"] is first


@pytest.mark.parametrize("name", ["nn.relu", "nn.not_yet", "SparseToDense"])
def test_built_in_names_are_reserved(name):
    with pytest.raises(ValueError, match="reserved"):
        gk.op(lambda x: x, name=name)


def test_built_in_rules_cannot_be_changed():
    with pytest.raises(ValueError, match="Use its with_bprop"):
        gk.nn.relu.def_bprop(lambda x, out, dout: (dout,))
    assert jax.grad(gk.nn.relu)(-1.0) == 0

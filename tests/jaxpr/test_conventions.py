"""What gradkit reads from JAX without a promise. A failure here means that JAX has changed."""

import functools
import gc
import inspect
import operator
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.extend.core import Primitive

import gradkit  # noqa: F401  (defines gradkit's primitives)
from gradkit._jaxpr import bind, kinds, nested
from gradkit._jaxpr._compat import conventions, frames
from gradkit._jaxpr._compat.conventions import Scope

X = jnp.arange(6.0).reshape(2, 3)


def paths(kind, fn, *args):
    found = [path for path in nested(jax.make_jaxpr(fn)(*args).eqns) if path[-1] in kind]
    assert found
    return found


def first(kind, fn, *args):
    return paths(kind, fn, *args)[0][-1]


def marked_product(x):
    with Scope.BLOCKS.enter(4, 12), Scope.RULED.enter(), Scope.RULED.enter():
        return (x * x).sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.grad, jax.checkpoint])
def test_a_scope_stays_on_an_equation_and_its_derivatives(transform):
    for *_, eqn in paths(kinds.MUL, transform(marked_product), X):
        assert Scope.RULED.count(eqn) == 2
        assert Scope.BLOCKS.numbers(eqn) == [(4, 12)]
        assert Scope.BLOCKS.is_on(eqn)
        assert not Scope.SEGMENT.is_on(eqn)


def test_scopes_count_the_transforms():
    def counts(fn):
        eqn = paths(kinds.MUL, fn, X)[-1][-1]
        return [conventions.count_transforms([eqn], name) for name in ("vmap", "jvp", "transpose")]

    def square(x):
        return lax.mul(x, x).sum()

    assert counts(square) == [0, 0, 0]
    assert counts(jax.vmap(jax.vmap(square))) == [2, 0, 0]
    assert counts(lambda x: jax.jvp(square, (x,), (x,))) == [0, 1, 0]
    assert counts(jax.grad(square)) == [0, 1, 1]


def test_scopes_tell_the_backward_pass_from_what_a_checkpoint_recomputes():
    gradient = jax.grad(jax.checkpoint(lambda x: lax.sqrt(lax.exp(x)).sum()))
    exps = paths(kinds.EXPS, gradient, X)
    assert len(exps) == 2
    assert not any(map(conventions.runs_backward, exps))
    assert conventions.runs_backward(paths(kinds.MUL, gradient, X)[-1])


def test_a_reference_is_known_by_its_class():
    eqn = first(kinds.REFERENCE_ACCESSES, lambda x: jax.new_ref(x)[0], X)
    assert conventions.is_reference(eqn.invars[0].aval)
    assert not conventions.is_reference(eqn.outvars[0].aval)


EFFECTS = {
    "print": (True, lambda x: jax.debug.print("{}", x)),
    "ordered print": (True, lambda x: jax.debug.print("{}", x, ordered=True)),
    "callback": (True, lambda x: io_callback(print, None, x)),
    "ordered callback": (True, lambda x: io_callback(print, None, x, ordered=True)),
    "named axis": (True, lambda x: lax.axis_index("i")),
    "check": (False, lambda x: checkify.check(x[0, 0] > 0, "negative")),
    "write": (False, lambda x: operator.setitem(jax.new_ref(x), 0, x[1])),
}


@pytest.mark.parametrize(("plain", "fn"), EFFECTS.values(), ids=EFFECTS)
def test_effects_are_known_by_their_classes(plain, fn):
    eqn = [eqn for eqn in jax.make_jaxpr(fn, axis_env=[("i", 2)])(X).eqns if eqn.effects][-1]
    assert conventions.has_plain_effects(eqn) is plain


@pytest.mark.parametrize("name", EFFECTS)
def test_prints_and_collectives_are_told_from_other_effects(name):
    program = jax.make_jaxpr(EFFECTS[name][1], axis_env=[("i", 2)])(X)
    observable = any(map(conventions.is_observable, program.effects))
    assert observable is ("print" in name or "callback" in name)
    assert conventions.collective_axes(program) == ({"i"} if name == "named axis" else set())


def test_a_collective_is_known_by_its_file_once_vmap_has_made_it_arithmetic():
    program = jax.make_jaxpr(jax.vmap(lambda x: jnp.sin(lax.psum(x, "i")), axis_name="i"))(X)
    assert [frames.is_from_collective(eqn) for eqn in program.eqns[:2]] == [True, False]


def test_the_refusal_of_a_while_loop_is_known_by_its_words():
    with pytest.raises(ValueError) as caught:
        jax.grad(partial(lax.while_loop, lambda x: x < 2, jnp.exp))(1.0)
    assert conventions.refuses_while_loop(caught.value)


def test_a_threefry_key_is_known_by_the_name_of_its_dtype():
    assert conventions.is_threefry_key(jax.typeof(jax.random.key(0, impl="threefry2x32")))
    assert not conventions.is_threefry_key(jax.typeof(jax.random.key(0, impl="rbg")))


def with_jvp(scale):
    def rule(primals, tangents):
        return scale * primals[0], 3 * tangents[0]

    fn = jax.custom_jvp(lambda x: scale * x)
    fn.defjvp(rule)
    return fn, rule


def with_vjp(scale):
    def rule(_, dout):
        return (3 * dout,)

    fn = jax.custom_vjp(lambda x: scale * x)
    fn.defvjp(lambda x: (scale * x, None), rule)
    return fn, rule


CUSTOM = pytest.mark.parametrize("make", [with_jvp, with_vjp])


@CUSTOM
def test_a_custom_call_has_one_name_and_one_form_under_every_flag(make):
    eqn = first(kinds.CUSTOM_CALLS, lambda scale, x: make(scale)[0](x), X, X)
    assert conventions.name_of(eqn) == f"custom_{make.__name__[-3:]}_call"
    params = conventions.params_of(eqn)
    assert (params["num_consts"], len(params["call_jaxpr"].in_avals)) == (1, 2)


@CUSTOM
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap, jax.jit])
def test_a_rule_can_be_found_inside_its_wrappers(make, transform):
    (fn, rule), (_, other) = make(2.0), make(2.0)
    held = list(conventions.wrapped_functions(first(kinds.CUSTOM_CALLS, transform(fn), X)))
    assert any(x is rule for x in held)
    assert not any(x is other for x in held)


@CUSTOM
def test_rules_can_be_wrapped(make):
    calls = []

    def counted(rule):
        return lambda *args: (calls.append(rule), rule(*args))[1]

    eqn = conventions.map_rules(first(kinds.CUSTOM_CALLS, make(2.0)[0], 1.0), counted)
    assert jax.grad(lambda x: bind(eqn, [x])[0])(1.0) == 3
    assert len(set(calls)) == (1 if make is with_jvp else 2)


def test_defjvps_keeps_its_rules_in_a_closure():
    fn, rule = jax.custom_jvp(jnp.sin), lambda tangent, out, x: tangent
    fn.defjvps(rule)
    assert conventions.partial_jvps(fn.jvp) == (rule,)
    assert conventions.partial_jvps(rule) is None


def test_a_function_of_jax_is_known_by_its_globals():
    assert conventions.is_jax_function(jax.grad)
    assert not conventions.is_jax_function(functools.wraps(jax.grad)(lambda: None))


@CUSTOM
def test_a_custom_call_keeps_the_axes_of_its_vmaps(make):
    fn = jax.vmap(jax.vmap(make(2.0)[0], axis_name="inner"), 1, axis_name="outer")
    records = conventions.batch_records(first(kinds.CUSTOM_CALLS, fn, jnp.ones((2, 3, 4))))
    assert [(x.name, x.size, x.in_axes[-1]) for x in records] == [("outer", 3, 1), ("inner", 2, 0)]
    assert records[1].out_axes()[-1] == 0
    assert conventions.batch_records(first(kinds.CUSTOM_CALLS, make(2.0)[0], X)) == []


def root(x):
    return lax.sqrt(x)


def test_a_program_and_an_equation_record_their_source():
    line = inspect.getsourcelines(root)[1]
    program = jax.make_jaxpr(root)(X)
    assert frames.origin_of(program) == ("root", f"{__file__}:{line}")
    assert (__file__, line + 1, "root") in frames.stack_of(program.eqns[0])
    assert f"{__file__}:{line}" in frames.enclosing_definitions(program.eqns[0])


def test_an_equations_own_stack_ends_where_its_trace_began():
    own = frames.own_stack_of(first(kinds.SQRT, jax.jit(partial(root)), X))
    assert [line.function for line in own if line.file == __file__] == ["root"]


@CUSTOM
def test_a_rule_in_a_traced_program_gets_the_stack_of_its_call(make):
    fn, _ = make(2.0)

    def call(x):
        return fn(x)

    eqn = first(kinds.MUL, lambda x: jax.vjp(jax.jit(call), x)[0], X)
    kind, line = frames.custom_call_of(eqn)
    assert isinstance(fn, kind)
    assert line[:2] == (__file__, call.__code__.co_firstlineno + 1)
    assert frames.custom_call_of(first(kinds.SQRT, root, X)) is None


def test_jax_own_calls_are_told_from_the_users_by_file():
    assert frames.is_for_jax_itself(first(kinds.SQRT, jnp.linalg.norm, X))
    assert not frames.is_for_jax_itself(first(kinds.SQRT, root, X))
    assert not frames.is_for_jax_itself(first(kinds.SQRT, jnp.vectorize(root), X))


# Primitives that only some of the supported versions of JAX have.
IN_SOME_VERSIONS = set("Scan3 closed_call eval_jaxpr fmuladd log2 one_minus_square".split())
IN_SOME_VERSIONS |= {"polynomial", "stack", "tile", "unstack"}


def test_every_name_in_kinds_is_that_of_a_primitive():
    import jax.experimental.buffer_callback  # noqa: F401

    gc.unfreeze()  # conftest.py froze what was imported, which hides it from get_objects
    real = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    gc.freeze()
    tables = [kind for kind in vars(kinds).values() if isinstance(kind, kinds.Kind)]
    assert {name for kind in tables for name in kind.names} - real <= IN_SOME_VERSIONS

"""`gk.check_grad` and `gk.assert_grad`.

The function becomes an `Objective`, and each input gets a verdict of its own. Three faults that
the gradient alone does not show are looked for too: an op that is declared linear and is not, a
custom rule whose forward half returns another value than its function, and an op whose jvp
disagrees with its bprop.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._core import Aval, PyTree, Value, in_double, is_inexact, merge, select
from gradkit._jaxpr import differentiated, kinds, trace
from gradkit.diagnose._arguments import Arguments
from gradkit.diagnose._check._judge import Tolerances, Verdict, judge
from gradkit.diagnose._check._linear import false_claim
from gradkit.diagnose._check._objective import FlatFunction, Objective, random_direction, rms
from gradkit.diagnose._check._report import GradReport
from gradkit.diagnose._check._widen import CannotWidenError, is_narrow
from gradkit.rules import _label, _rules_of


def check_grad(
    fn: Callable[..., PyTree],
    *args: PyTree,
    argnums: int | Sequence[int] | None = None,
    order: int = 1,
    rtol: float | None = None,
    max_step: float | None = None,
    seed: int = 0,
) -> GradReport:
    """Compares the gradient of `fn` with finite differences. It needs no float64.

    The step lengths and the error bars are chosen from the measured scale and rounding noise of
    the function. Where differences cannot decide, as at a kink or where rounding hides the slope,
    the status is "inconclusive". Call it outside `jit`, `grad` and `vmap`; `fn` may use them.

    Args:
        fn: The function to check. It may take and return any pytrees.
        *args: The arguments at which to check it. Every float and complex array in them is checked.
        argnums: The positions of the arguments to check. By default all are checked.
        order: 1 checks the gradient, and 2 checks the derivative of the gradient too.
        rtol: The relative error to accept. By default a pass means that the error is below 5e-3,
            and an error that is shown to be above 3e-4 fails. In float64 these bounds are 1e-5
            and 1e-6.
        max_step: The farthest that any element may be moved. Without it, the steps reach a few
            percent of an array's size, and grow only if those decide nothing.
        seed: The seed of the random directions along which the differences are taken.

    Returns:
        A `GradReport`, which is true only if the check passed.

    Example:
        >>> sine = jax.custom_vjp(jnp.sin)
        >>> sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, dout: (1.01 * dout * jnp.cos(x),))
        >>> print(gk.check_grad(jnp.sin, 0.5).status, gk.check_grad(sine, 0.5).status)
        pass fail
    """
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but is {order!r}.")
    if rtol is not None and not rtol > 0:
        raise ValueError(f"rtol must be positive, but is {rtol!r}.")
    if max_step is not None and not max_step > 0:
        raise ValueError(f"max_step must be positive, but is {max_step!r}.")
    chosen = _chosen(argnums, len(args))
    arguments = Arguments(fn, args, chosen)
    arguments.require_concrete("check_grad")
    pairs = zip(arguments.belong_to(chosen), arguments.values, strict=True)
    checked = [flag and value.size > 0 for flag, value in pairs]
    if not any(checked):
        raise ValueError(
            "There is nothing to check: the arguments hold no float or complex number."
        )
    point, constants = select(arguments.values, checked), select(arguments.values, checked, False)
    names = [leaf.name for leaf in select(arguments.leaves, checked)]

    def flat(*point: Value) -> list[Value]:
        result = fn(*arguments.filled(merge(checked, point, constants)))
        outputs = [jnp.asarray(y) for y in jax.tree.leaves(result) if _is_number(y)]
        if not outputs:
            raise TypeError("There is nothing to check: fn returns no float or complex number.")
        return outputs

    with (
        jax.default_matmul_precision("highest"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        eqns = _equations(flat, point)
        rng = np.random.default_rng(seed)
        report = _check(flat, point, names, eqns, order, rtol, max_step or np.inf, rng)
    ops = [rules for eqn in eqns or () if (rules := _rules_of(eqn)) is not None]
    custom = [_label(eqn) for eqn in eqns or () if _rules_of(eqn) or eqn in kinds.CUSTOM_CALLS]
    return replace(
        report,
        surrogates=tuple(dict.fromkeys(rules.name for rules in ops if rules.surrogate)),
        _rules=tuple(dict.fromkeys(filter(None, custom))),
    )


def assert_grad(fn: Callable[..., PyTree], *args: PyTree, **options: Any) -> None:
    """Raises an `AssertionError` unless `gk.check_grad(fn, *args, **options)` passes.

    An inconclusive check raises too. The error's message is the report.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not (report := check_grad(fn, *args, **options)):
        raise AssertionError(str(report))


def _is_number(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, float, complex)) and is_inexact(
        leaf
    )


def _chosen(argnums: int | Sequence[int] | None, count: int) -> list[int]:
    if argnums is None:
        return list(range(count))
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(i, int) and -count <= i < count for i in numbers):
        raise ValueError(f"argnums is {argnums!r}, but there are {count} arguments.")
    return [i % count for i in numbers]


def _equations(fn: FlatFunction, point: Sequence[Value]) -> list[JaxprEqn] | None:
    """The equations that `grad` differentiates, or None if `fn` cannot be traced."""
    try:
        return list(differentiated(trace(fn, map(jax.typeof, point)).jaxpr.eqns))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None


def _tolerances(eps: float, rtol: float | None) -> Tolerances:
    if rtol is not None:
        # The constants in a rule are rounded to its dtype, and that is no fault.
        return Tolerances(max(rtol, 2 * eps if eps > 1e-4 else 0), rtol)
    return Tolerances(1e-6, 1e-5) if eps < 1e-10 else Tolerances(max(3e-4, 4 * eps), 5e-3)


def _check(
    fn: FlatFunction,
    point: Sequence[Value],
    names: Sequence[str],
    eqns: Sequence[JaxprEqn] | None,
    order: int,
    rtol: float | None,
    max_step: float,
    rng: np.random.Generator,
) -> GradReport:
    types: list[Value | Aval] = [*point, *(var.aval for eqn in eqns or () for var in eqn.outvars)]
    eps = max(float(jnp.finfo(x.dtype).eps) for x in types if is_inexact(x))
    jit, tolerances = eqns is not None, _tolerances(eps, rtol)

    def objective_of(fn: FlatFunction) -> Objective:
        if jit and any(map(is_narrow, types)):
            with suppress(CannotWidenError):
                return Objective(fn, point, rng, jit, eps, max_step, widen=True)
        return Objective(fn, point, rng, jit, eps, max_step)

    objective = objective_of(fn)
    if not all(np.isfinite(y).all() for y in objective.outputs):
        reason = "The function's value is not finite here. gk.find_nan names the line."
        return GradReport(status="inconclusive", error=np.inf, reason=reason)
    report = false_claim(fn, objective.given, rtol, max_step, rng) if jit else None
    if report is None:
        report = _wrong_forward(objective, tolerances)
    if report is None:
        report = _summary(objective, names, tolerances, rng)
    if report and any(map(_has_two_rules, eqns or ())):
        wrong = _wrong_jvp(objective, names, tolerances, rng)
        report = report if wrong is None else wrong
    if not report or order == 1:
        return report
    second = _summary(objective_of(_gradient(objective)), names, tolerances, rng)
    return replace(second, order=2, error=max(report.error, second.error))


def _summary(
    objective: Objective, names: Sequence[str], tolerances: Tolerances, rng: np.random.Generator
) -> GradReport:
    """Judges every input, and reports the worst."""
    verdicts = [judge(objective, leaf, tolerances, rng) for leaf in range(len(names))]

    def severity(pair: tuple[str, Verdict]) -> tuple[int, float]:
        return ("pass", "inconclusive", "fail").index(pair[1].status), pair[1].error

    (name, worst), *rest = sorted(zip(names, verdicts, strict=True), key=severity, reverse=True)
    if worst.status == "pass":
        return GradReport(status="pass", error=worst.error)
    # For a single real result, take the random weight out again.
    single = sum(w.size for w in objective.weights) == 1 and np.isrealobj(objective.weights[0])
    weight = sum(w.sum() for w in objective.weights) if single else 1
    analytic, numeric = (
        None if x is None else np.asarray(x / weight + 0).item()
        for x in (worst.analytic, worst.numeric)
    )
    return GradReport(
        status=worst.status,
        argument=name,
        index=worst.index,
        analytic=analytic,
        numeric=numeric,
        error=worst.error,
        reason=worst.reason,
        _others=tuple(other for other, verdict in rest if verdict.status == worst.status),
    )


def _wrong_forward(objective: Objective, tolerances: Tolerances) -> GradReport | None:
    """A failing report if the function returns another value when it is differentiated."""
    for plain, in_vjp, noise in zip(
        objective.outputs, objective.outputs_in_vjp, objective.outputs_noise, strict=True
    ):
        gaps, size = np.nan_to_num(np.abs(in_vjp - plain), nan=np.inf), np.abs(plain).max(initial=0)
        if (gaps > tolerances.allowed * size + 20 * np.nan_to_num(noise).max(initial=0)).any():
            worst = np.argmax(gaps)
            reason = (
                "The fwd of a custom rule, or an op's def_forward, disagrees with its function: "
                f"the result holds {plain.flat[worst]:.6g} when called, and "
                f"{in_vjp.flat[worst]:.6g} under grad."
            )
            return GradReport(status="fail", error=gaps.max() / (size or 1), reason=reason)
    return None


def _has_two_rules(eqn: JaxprEqn) -> bool:
    rules = None if eqn in kinds.CUSTOM_CALLS else _rules_of(eqn)
    return rules is not None and rules.bprop is not None and not rules.reverse_only


def _wrong_jvp(
    objective: Objective, names: Sequence[str], tolerances: Tolerances, rng: np.random.Generator
) -> GradReport | None:
    """A failing report if an op's jvp disagrees with the gradient, which has already passed."""

    def pushforward(point: list[Value], tangents: list[Value]) -> list[Value]:
        return jax.jvp(objective.fn, point, tangents)[1]

    try:
        forward = objective.compiled(pushforward, objective.given, objective.given)
    except (TypeError, NotImplementedError):  # something else has no forward mode
        return None
    for leaf, name in enumerate(names):
        for sign in (
            random_direction(rng, objective.point[leaf]),
            np.conj(np.sign(objective.grads[leaf])),
        ):
            tangents = list(map(jnp.zeros_like, objective.arrays))
            tangents[leaf] = jnp.asarray(sign, objective.inputs[leaf].dtype)
            try:
                changes = forward(objective.arrays, tangents)
            except (TypeError, NotImplementedError, CannotWidenError):
                return None
            pairs = zip(objective.weights, changes, strict=True)
            by_jvp = np.concatenate([(w * in_double(change)).ravel() for w, change in pairs])
            by_vjp = np.ravel(objective.grads[leaf] * in_double(tangents[leaf]))
            gap = abs(by_jvp.sum().real - by_vjp.sum().real)
            size = max(np.linalg.norm(by_jvp), np.linalg.norm(by_vjp), abs(by_vjp.sum().real))
            noise = 10 * (np.linalg.norm(objective.grads_noise[leaf].ravel()) + objective.rounding)
            if not gap <= tolerances.proven * size + noise:
                reason = "The backward rules are right, but an op's forward rule (def_jvp) is not."
                return GradReport(status="fail", argument=name, error=gap / size, reason=reason)
    return None


def _gradient(objective: Objective) -> FlatFunction:
    """The gradient of a loss that is not linear in the results, so that `dout` varies too."""

    def gradient(*point: Value) -> list[Value]:
        outputs, pullback = jax.vjp(objective.fn, *point)
        triples = zip(objective.cotangents, outputs, objective.outputs, strict=True)
        return list(
            pullback(
                [w * (1 + (y - y0.astype(y.dtype)) / (4 * rms(y0) or 1)) for w, y, y0 in triples]
            )
        )

    return gradient

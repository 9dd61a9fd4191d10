"""Ops with registered, replaceable backward rules."""

# ruff: noqa: F401

# The names with an underscore are for gradkit's other packages, and may change.
from gradkit.rules._attach import rules_of as _rules_of
from gradkit.rules._call import call as _call_op
from gradkit.rules._definition import Definition as _Definition
from gradkit.rules._definition import Selective as _Selective
from gradkit.rules._forward import forward_mode
from gradkit.rules._op import Op, op, registry
from gradkit.rules._op import checked_by as _checked_by
from gradkit.rules._op import transposes_jvp as _transposes_jvp
from gradkit.rules._op import with_jvp as _with_jvp
from gradkit.rules._override import override
from gradkit.rules._plain import plain_jax
from gradkit.rules._targets import label as _label

__all__ = ["Op", "forward_mode", "op", "override", "plain_jax", "registry"]

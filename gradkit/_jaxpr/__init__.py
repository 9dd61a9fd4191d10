"""Trace, walk and rewrite JAX programs. The only code that tells JAX's versions apart."""

from gradkit._jaxpr._graph import Graph, nbytes, variables
from gradkit._jaxpr._linearity import AffineError, NotLinearError, check_linear
from gradkit._jaxpr._lines import rules_with_own_lines, with_own_lines
from gradkit._jaxpr._loop import LOOPS, SCANS, Loop
from gradkit._jaxpr._meshes import (
    alike_on_mesh,
    is_partitioned,
    sharded_like_batch,
    unsharded,
    varying,
    varying_axes,
)
from gradkit._jaxpr._partial import merge, partial_eval, select
from gradkit._jaxpr._rebuild import can_rebuild, rebuilt
from gradkit._jaxpr._rewrite import (
    CUSTOM_CALLS,
    RULED_SCOPE,
    Rewrite,
    bodies,
    computes_first_output,
    differentiated,
    traced_call,
)
from gradkit._jaxpr._steps import UserLoop, in_blocks, steps_from, user_loops
from gradkit._jaxpr._trees import same_structure, tree_like
from gradkit._jaxpr._walk import (
    Apply,
    Atom,
    bind,
    called,
    closed,
    declare_composite,
    evaluate,
    inline,
    is_tracing,
    linear_solver,
    read,
    row_type,
    trace,
)

__all__ = [
    "CUSTOM_CALLS",
    "LOOPS",
    "RULED_SCOPE",
    "SCANS",
    "AffineError",
    "Apply",
    "Atom",
    "Graph",
    "Loop",
    "NotLinearError",
    "Rewrite",
    "UserLoop",
    "alike_on_mesh",
    "bind",
    "bodies",
    "called",
    "can_rebuild",
    "check_linear",
    "closed",
    "computes_first_output",
    "declare_composite",
    "differentiated",
    "evaluate",
    "in_blocks",
    "inline",
    "is_partitioned",
    "is_tracing",
    "linear_solver",
    "merge",
    "nbytes",
    "partial_eval",
    "read",
    "rebuilt",
    "row_type",
    "rules_with_own_lines",
    "same_structure",
    "select",
    "sharded_like_batch",
    "steps_from",
    "trace",
    "traced_call",
    "tree_like",
    "unsharded",
    "user_loops",
    "variables",
    "varying",
    "varying_axes",
    "with_own_lines",
]

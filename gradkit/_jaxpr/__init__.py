"""Trace, walk and rewrite JAX programs. The only code that tells JAX's versions apart."""

from gradkit._jaxpr._graph import Graph, nbytes, variables
from gradkit._jaxpr._linearity import NotLinearError, check_linear
from gradkit._jaxpr._loop import Loop
from gradkit._jaxpr._meshes import alike_on_mesh, sharded_like_batch, unsharded
from gradkit._jaxpr._partial import merge, partial_eval, select
from gradkit._jaxpr._rewrite import (
    CUSTOM_CALLS,
    RULED_SCOPE,
    Rewrite,
    closed,
    differentiated,
    traced_call,
)
from gradkit._jaxpr._trees import same_structure, tree_like
from gradkit._jaxpr._walk import (
    Apply,
    Atom,
    bind,
    declare_composite,
    evaluate,
    inline,
    is_tracing,
    read,
    row_type,
    trace,
)

__all__ = [
    "CUSTOM_CALLS",
    "RULED_SCOPE",
    "Apply",
    "Atom",
    "Graph",
    "Loop",
    "NotLinearError",
    "Rewrite",
    "alike_on_mesh",
    "bind",
    "check_linear",
    "closed",
    "declare_composite",
    "differentiated",
    "evaluate",
    "inline",
    "is_tracing",
    "merge",
    "nbytes",
    "partial_eval",
    "read",
    "row_type",
    "same_structure",
    "select",
    "sharded_like_batch",
    "trace",
    "traced_call",
    "tree_like",
    "unsharded",
    "variables",
]

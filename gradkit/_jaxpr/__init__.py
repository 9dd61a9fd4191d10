"""Trace, walk and rewrite JAX programs. The only code that tells JAX's versions apart."""

from gradkit._jaxpr._graph import Graph, nbytes, variables
from gradkit._jaxpr._loop import Loop
from gradkit._jaxpr._meshes import alike_on_mesh
from gradkit._jaxpr._partial import merge, partial_eval, select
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
    "Apply",
    "Atom",
    "Graph",
    "Loop",
    "alike_on_mesh",
    "bind",
    "declare_composite",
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
    "trace",
    "tree_like",
    "variables",
]

"""The two bilinear primitives behind every product of a sparse and a dense matrix.

    SpMM:  out[row]          = sum of values[value_index] * x[column]
    SDDMM: dots[value_index] = left[row] . x[column]

SpMM multiplies a sparse matrix by a dense one. SDDMM samples the product of two dense matrices at a
sparse matrix's entries. The transpose of either is again an SpMM or an SDDMM, so derivatives of
every order stay sparse. Whether the native or the portable kernel runs is decided when lowering.

Every operand has a first axis for `vmap`, of size 1 if the whole batch shares it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from gradkit._core import Aval, Leaves, PyTree, Value, unsharded
from gradkit._jaxpr import (
    Dims,
    Lowering,
    MappedAxis,
    Params,
    alike_on_mesh,
    define,
    is_linear_input,
    is_zero,
    type_of,
    zero_tangent,
)
from gradkit.sparse._checks import Shape
from gradkit.sparse._matmul._kernels import kernels_accept, native_spmm_sddmm
from gradkit.sparse._matmul._portable import over_batch, plain_spmm_sddmm, portable_spmm_sddmm
from gradkit.sparse._pattern import Pattern


class Entries(NamedTuple):
    """The positions of a matrix's entries, in the form that the primitives take.

    Attributes:
        row: (batch, nnz). With a `pattern`, the entries are in range and sorted by row.
        column: (batch, nnz).
        value_index: (1, nnz), where in the values each entry's value is. It is (1, 0) if the values
            are in the order of the entries.
        shape: The shape of the matrix.
        pattern: The static pattern, or None if the positions are traced.
    """

    row: Value
    column: Value
    value_index: Value
    shape: Shape
    pattern: Pattern | None

    @classmethod
    def of(cls, pattern: Pattern) -> "Entries":
        """The entries of a static pattern."""
        row, column, value_index = pattern.sorted_entries
        return cls(row, column, value_index, pattern.shape, pattern)

    @classmethod
    def traced(cls, row: Array, column: Array, shape: Shape) -> "Entries":
        """The entries at int32 `row` and `column` (nnz,). Any out of range are ignored."""
        return cls(row[None], column[None], jnp.zeros((1, 0), jnp.int32), shape, None)

    @property
    def transposed(self) -> "Entries":
        """The same entries, with rows and columns swapped."""
        if self.pattern is not None:
            return Entries.of(self.pattern.transposed)
        return Entries(self.column, self.row, self.value_index, self.shape[::-1], None)

    def alike(self, array: Array) -> "Entries":
        """The entries, varying over the `shard_map` axes of `array`, as a linear solve needs."""
        row, column, value_index, _ = alike_on_mesh(*self[:3], array)
        return self._replace(row=row, column=column, value_index=value_index)

    def bind(self, primitive: Primitive, *arrays: Value) -> Any:
        """Applies a primitive whose first three operands are these entries."""
        operands = alike_on_mesh(self.row, self.column, self.value_index, *arrays)
        is_sorted = self.pattern is not None
        return primitive.bind(
            *operands, shape=self.shape, pattern=self.pattern, is_sorted=is_sorted
        )


def unpack(args: Leaves, params: Params) -> tuple[Entries, Leaves]:
    """The entries and the other operands of an equation that `Entries.bind` made."""
    return Entries(args[0], args[1], args[2], params["shape"], params["pattern"]), args[3:]


def spmm(entries: Entries, values: Array, x: Array) -> Array:
    """The product (batch, m, k) of a matrix with `values` (batch, nnz) and `x` (batch, n, k)."""
    return entries.bind(_spmm_p, values, x)


def sddmm(entries: Entries, left: Array, x: Array) -> Array:
    """For each entry, its row of `left` (batch, m, k) dot its column's row of `x` (batch, n, k)."""
    return entries.bind(_sddmm_p, left, x)


def batch_size(args: Leaves) -> int:
    """The size of the first axis of the result of these operands."""
    return next((arg.shape[0] for arg in args if arg.shape[0] != 1), 1)


def summed_like(cotangent: Array, operand: Value) -> Array:
    """Sums over the batch for an operand that the batch shares."""
    is_shared = len(cotangent) != type_of(operand).shape[0]
    return cotangent.sum(0, keepdims=True) if is_shared else cotangent


def result_type(operand: Aval, shape: Shape) -> Aval:
    """The type of an unsharded result that is like `operand` but for its shape."""
    whole = operand.sharding.update(spec=jax.sharding.PartitionSpec())
    return operand.update(shape=shape, sharding=whole, weak_type=False)


def product_rule(
    primitive: Primitive, args: Leaves, tangents: Leaves, out: Value, **params: Any
) -> Value:
    """The tangent of `out`, for a primitive that is linear in each of its last two operands."""
    *indices, a, b = args
    pairs = [pair for pair in ((tangents[0], b), (a, tangents[1])) if not any(map(is_zero, pair))]
    terms = [primitive.bind(*alike_on_mesh(*indices, *pair), **params) for pair in pairs]
    return sum(terms[1:], terms[0]) if terms else zero_tangent(out)


def kernel_primitive(
    name: str, operands: Callable[..., Leaves], pick: Callable[..., PyTree], **rules: Any
) -> Primitive:
    """Defines a primitive that runs as one call of the SpMM and SDDMM kernel.

    Args:
        name: The primitive's name.
        operands: Maps its dense operands to the kernel's (values, left, x), with None where unused.
        pick: Maps the kernel's (out, dots) to the primitive's result.
        rules: Its other rules, as `define` takes them.
    """

    def shapes(*avals: Aval, shape: Shape, **_: object) -> Aval:
        batch, x = batch_size(avals), avals[-1]
        out, dots = (batch, shape[0], x.shape[2]), (batch, avals[0].shape[1])
        return pick(result_type(x, out), result_type(x, dots))

    def lower(
        lowering: Lowering, *args: Array, shape: Shape, is_sorted: bool, pattern: Pattern | None
    ) -> Value:
        kernel: Callable[..., Leaves] = partial(
            portable_spmm_sddmm, platforms=lowering.platforms, pattern=pattern
        )
        if kernels_accept(lowering, lowering.avals[0], *lowering.avals[3:]):
            kernel = native_spmm_sddmm
        batch = batch_size(args)
        return pick(*kernel(*args[:3], *operands(*args[3:]), batch, shape[0], is_sorted))

    def run_eagerly(*args: Value, pattern: Pattern | None, **params: object) -> Value:
        with jax.disable_jit(False):
            if pattern is None or jax.default_backend() == "cpu":
                # A CPU's kernels do not read the pattern, so patterns of one size share a program.
                return compiled(*args, pattern=None, **params)
            # The pattern holds its own programs, so that they are freed with it.
            own = partial(primitive.bind, pattern=pattern, **params)
            return pattern.derived(name, lambda: jax.jit(own))(*args)

    def plain(*args: Array, shape: Shape, **_: object) -> Value:
        kernel = partial(plain_spmm_sddmm, shape)
        return pick(*over_batch(kernel, *args[:3], *operands(*args[3:])))

    primitive = define(
        name, impl=run_eagerly, abstract_eval=shapes, lower=lower, plain=plain, **rules
    )
    compiled = jax.jit(primitive.bind, static_argnames=("shape", "is_sorted", "pattern"))
    return primitive


def _jvp(is_spmm: bool, primals: Leaves, tangents: Leaves, **params: Any) -> tuple[Value, Value]:
    primitive = _spmm_p if is_spmm else _sddmm_p
    out = primitive.bind(*primals, **params)
    return out, product_rule(primitive, primals, tangents[3:], out, **params)


def _transpose(is_spmm: bool, cotangent: Value, *args: Value, **params: Any) -> list[Value]:
    entries, (a, x) = unpack(args, params)
    if is_zero(cotangent):
        return [None] * 5
    if is_linear_input(a):
        other = sddmm if is_spmm else spmm
        return [None, None, None, summed_like(other(entries, cotangent, x), a), None]
    values, dense = (a, cotangent) if is_spmm else (cotangent, a)
    return [None] * 4 + [summed_like(spmm(entries.transposed, values, dense), x)]


def _batch(
    is_spmm: bool, axis: MappedAxis, args: Leaves, dims: Dims, **params: Any
) -> tuple[Array, int]:
    primitive, size = _spmm_p if is_spmm else _sddmm_p, axis.size
    args = list(map(unsharded, args))
    if is_spmm and all(dim is None for dim in dims[:4]):
        # Folding the batch into x's columns lets the SDDMM for the values' gradient sum over it.
        x = jnp.moveaxis(args[4], cast(int, dims[4]), 2)
        out = primitive.bind(*args[:4], x.reshape(*x.shape[:2], size * x.shape[3]), **params)
        return out.reshape(*out.shape[:2], *x.shape[2:]), 2
    return bind_batched(primitive, axis, args, dims, **params)


def bind_batched(
    primitive: Primitive, axis: MappedAxis, args: Leaves, dims: Dims, **params: Any
) -> tuple[Any, Any]:
    """The batching rule that merges the mapped axis into the first axis of every operand."""
    size = axis.size
    args = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(map(unsharded, args), dims, strict=True)
    ]
    inner = next((x.shape[1] for x in args if x.shape[1] != 1), 1)

    def merged(x: Array) -> Array:
        if x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (size, inner, *x.shape[2:])).reshape(size * inner, *x.shape[2:])

    out = primitive.bind(*map(merged, args), **params)
    split = jax.tree.map(lambda y: y.reshape(size, inner, *y.shape[1:]), out)
    return split, jax.tree.map(lambda _: 0, out)


def _bilinear_rules(is_spmm: bool) -> dict[str, object]:
    rules: dict[str, Callable[..., object]] = {
        "jvp": _jvp,
        "transpose": _transpose,
        "batch": _batch,
    }
    return {name: partial(rule, is_spmm) for name, rule in rules.items()} | {
        "multiple_results": False
    }


_spmm_p = kernel_primitive(
    "gradkit_product", lambda v, x: (v, None, x), lambda out, _: out, **_bilinear_rules(True)
)
_sddmm_p = kernel_primitive(
    "gradkit_sample", lambda a, x: (None, a, x), lambda _, dots: dots, **_bilinear_rules(False)
)

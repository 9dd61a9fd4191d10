"""Lower the equations that only move entries. Each takes one plane of a complex array at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from jax.extend.core import JaxprEqn

from gradkit._jaxpr import aval_of, kinds
from gradkit.recurrence._kernel._ir import Access, Constant, Index, Tensor
from gradkit.recurrence._kernel._tape import Shape, Tape, View

Move = Callable[[Tape, JaxprEqn, list[View]], list[View]]


def move_for(eqn: JaxprEqn) -> Move | None:
    """The function that lowers `eqn`, if it only moves entries."""
    return next((move for kind, move in _MOVES.items() if eqn in kind), None)


def stacked(tape: Tape, values: Sequence[View], axis: int) -> View:
    """`values`, joined along a new axis."""
    shape = values[0].shape
    out = View.of(Tensor((*shape[:axis], len(values), *shape[axis:]), values[0].dtype))
    for position, value in enumerate(values):
        tape.write(out.at(axis, position), value)
    return out


def selected(tape: Tape, which: View, cases: Sequence[View]) -> View:
    """`lax.select_n`."""
    if which.dtype == bool and len(cases) == 2:
        return tape.map("select", which, cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        reached = tape.map("ge", which, View.full(number, which.dtype), dtype=np.dtype(bool))
        result = tape.map("select", reached, case, result)
    return result


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return aval_of(eqn.outvars[0]).shape


def _along(axis: int, start: int, rank: int) -> list[int]:
    return [start if own == axis else 0 for own in range(rank)]


def _identity(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    # A copy keeps constants on the two sides of a barrier from being joined.
    return list(map(tape.copy, args)) if eqn in kinds.BARRIER else args


def _broadcast(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [args[0].placed(_shape(eqn), eqn.params["broadcast_dimensions"])]


def _transposed(value: View, permutation: Sequence[int]) -> View:
    return value.placed([value.shape[a] for a in permutation], np.argsort(permutation).tolist())


def _transpose(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [_transposed(args[0], eqn.params["permutation"])]


def _reshape(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    order = eqn.params["dimensions"] if eqn in kinds.RESHAPE else None
    return [tape.reshape(args[0] if order is None else _transposed(args[0], order), _shape(eqn))]


def _reverse(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    shape, axes = _shape(eqn), eqn.params["dimensions"]
    index = [Index.of(a, n - 1, -1) if a in axes else Index.of(a) for a, n in enumerate(shape)]
    return [args[0].indexed(shape, index)]


def _slice(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [args[0].window(eqn.params["start_indices"], _shape(eqn), eqn.params["strides"])]


def _split(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    starts, (value,) = accumulate(map(int, eqn.params["sizes"]), initial=0), args
    return [
        value.window(_along(eqn.params["axis"], start, len(value.shape)), aval_of(var).shape)
        for var, start in zip(eqn.outvars, starts, strict=False)
    ]


def _unstack(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [args[0].at(eqn.params["axis"], position) for position in range(len(eqn.outvars))]


def _stack(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [stacked(tape, args, eqn.params["axis"])]


def _concatenate(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    out, axis, start = View.of(Tensor(_shape(eqn), args[0].dtype)), eqn.params["dimension"], 0
    for piece in args:
        tape.write(out.window(_along(axis, start, len(out.shape)), piece.shape), piece)
        start += piece.shape[axis]
    return [out]


def _pad(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    (value, filler), out = args, View.of(Tensor(_shape(eqn), args[0].dtype))
    skipped, starts, counts, strides = [], [], [], []
    config = eqn.params["padding_config"]
    for (low, _, between), size, total in zip(config, value.shape, out.shape, strict=True):
        # Negative padding cuts entries off.
        low, stride = int(low), int(between) + 1
        first, last = max(0, -(low // stride)), min(size - 1, (total - 1 - low) // stride)
        skipped.append(first)
        starts.append(low + first * stride)
        counts.append(max(0, last + 1 - first))
        strides.append(stride)
    if 0 in counts or max(strides, default=1) > 1:
        tape.write(out, filler)
    else:
        _fill_around(tape, out, starts, counts, filler)
    if 0 not in counts:
        tape.write(out.window(starts, counts, strides), value.window(skipped, counts))
    return [out]


def _fill_around(tape: Tape, out: View, starts: Shape, counts: Shape, filler: View) -> None:
    """Fills all of `out` except one window."""
    for axis, total in enumerate(out.shape):
        for begin, end in (0, starts[axis]), (starts[axis] + counts[axis], total):
            if begin < end:
                corner = [*starts[:axis], begin, *[0] * (len(starts) - axis - 1)]
                shape = [*counts[:axis], end - begin, *out.shape[axis + 1 :]]
                tape.write(out.window(corner, shape), filler)


def _dynamic_window(tape: Tape, value: View, starts: Sequence[View], shape: Shape) -> View:
    """A window of a view of a whole tensor. Like XLA, it moves `starts` so that the window fits."""
    window = value.window([0] * len(shape), shape)
    assert isinstance(window.source, Access)
    index = list(window.source.index)
    for axis, start in enumerate(starts):
        room = value.shape[axis] - shape[axis]
        if isinstance(start.source, Constant):
            index[axis] = index[axis]._replace(offset=min(max(int(start.source.value), 0), room))
        elif room:
            most = View.full(min(room, np.iinfo(start.dtype).max), start.dtype)
            inside = tape.map("min", tape.map("max", start, View.full(0, start.dtype)), most)
            shift = tape.map("convert", inside, dtype=np.dtype(np.int64)).source
            assert isinstance(shift, Access)
            index[axis] = index[axis]._replace(shift=shift.tensor)
    return window._replace(source=Access(window.source.tensor, tuple(index)))


def _dynamic_slice(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    value, *starts = args
    if not isinstance(value.source, Access) or value != View.of(value.source.tensor):
        value = tape.copy(value)
    # The copy keeps the shifted index out of later views.
    return [tape.copy(_dynamic_window(tape, value, starts, _shape(eqn)))]


def _dynamic_update_slice(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    out, (update, *starts) = tape.copy(args[0]), args[1:]
    tape.write(_dynamic_window(tape, out, starts, update.shape), update)
    return [out]


def _select(tape: Tape, eqn: JaxprEqn, args: list[View]) -> list[View]:
    return [selected(tape, args[0], args[1:])]


_MOVES: dict[kinds.Kind, Move] = {
    kinds.IDENTITIES: _identity,
    kinds.BROADCAST: _broadcast,
    kinds.TRANSPOSE: _transpose,
    kinds.RESHAPE | kinds.SQUEEZE: _reshape,
    kinds.REVERSE: _reverse,
    kinds.SLICE: _slice,
    kinds.SPLIT: _split,
    kinds.UNSTACK: _unstack,
    kinds.STACK: _stack,
    kinds.CONCATENATE: _concatenate,
    kinds.PAD: _pad,
    kinds.DYNAMIC_SLICE: _dynamic_slice,
    kinds.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
    kinds.SELECT: _select,
}

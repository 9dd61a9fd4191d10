"""The Pallas call for each platform, in which every tile of the lanes runs all steps by itself.

Operands and results are in the kernel's layout, (vectors, lanes), and a stack has its steps before
that. Pallas is imported only when a kernel is made, since that takes a moment.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradkit._core import Aval, Leaves
from gradkit.recurrence._backends.pallas._vectors import STACKS, Slot, VectorProgram
from gradkit.recurrence._kernel import Role, Tensor

# A warpgroup has 128 threads, and a TPU's vector register has 8 rows of 128 entries.
_COLUMNS, _TPU_ROWS = 128, 8
TILES = {"gpu": _COLUMNS, "tpu": _TPU_ROWS * _COLUMNS}
# A TPU's stacks pass through its vector memory in pieces, two of each at a time.
_TPU_PIECE_BYTES = 2**22


def on_gpu(
    program: VectorProgram, args: Leaves, types: Sequence[Aval], size: int, reverse: bool
) -> Leaves:
    """Runs `size` steps with one thread for each lane, straight from the GPU's main memory."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    gpu_load: Any = plgpu.load  # which takes other arguments before jax 0.11

    def kernel(*refs: Any) -> None:
        by_tensor = dict(zip([*program.operands, *program.results], refs, strict=True))
        lanes = pl.ds(lax.axis_index("tile") * _COLUMNS, _COLUMNS)
        layout = plgpu.Layout.WG_STRIDED((_COLUMNS,), vec_size=1)

        def load(slot: Slot, *step: Array) -> Array:
            ref = by_tensor[slot[0]].at[*step, slot[1], lanes]
            # Under shard_map, only a result of arithmetic has the type that the loop's carry needs.
            return gpu_load(ref, layout=layout, optimized=False) * 1

        def store(slot: Slot, vector: Array, *step: Array) -> None:
            by_tensor[slot[0]][*step, slot[1], lanes] = plgpu.layout_cast(vector, layout)

        program.run(load, store, size, reverse, (_COLUMNS,))

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types]
    call = plgpu.kernel(kernel, out_type=shapes, grid=(program.layout.tiles,), grid_names=("tile",))
    return list(call(*args))


def on_tpu(
    program: VectorProgram, args: Leaves, types: Sequence[Aval], size: int, reverse: bool
) -> Leaves:
    """Runs `size` steps on a grid of tiles and pieces. Between pieces, a result holds the carry."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    step_bytes = 4 * TILES["tpu"] * max(len(program.slots(*STACKS)), 1)
    piece = min(size, max(_TPU_PIECE_BYTES // step_bytes, 1))
    pieces = -(-size // piece)

    def place(count: Array) -> Array:
        return pieces - 1 - count if reverse else count

    def spec(tensor: Tensor) -> Any:
        shape = (program.layout.shape(tensor)[0], _TPU_ROWS, _COLUMNS)
        if tensor.role in STACKS:
            return pl.BlockSpec((piece, *shape), lambda i, j: (place(j), 0 * i, i, 0 * i))
        return pl.BlockSpec(shape, lambda i, _: (0 * i, i, 0 * i))

    def kernel(*refs: Any) -> None:
        by_tensor = dict(zip([*program.operands, *program.results], refs, strict=True))
        lasts = {t.key: by_tensor[t] for t in program.results if t.role is Role.LAST}
        firsts = {t: lasts[t.key] for t in program.operands if t.role is Role.FIRST}

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            for tensor, last in firsts.items():
                last[...] = by_tensor[tensor][...]

        def load(slot: Slot, *step: Array) -> Array:
            return (by_tensor | firsts)[slot[0]][*step, slot[1]]

        def store(slot: Slot, vector: Array, *step: Array) -> None:
            by_tensor[slot[0]][*step, slot[1]] = vector

        left = size - place(pl.program_id(1)) * piece
        steps = jnp.minimum(left, piece) if size % piece else piece
        program.run(load, store, steps, reverse, (_TPU_ROWS, _COLUMNS))

    def in_rows(shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[:-1], shape[-1] // _COLUMNS, _COLUMNS

    results = pl.pallas_call(
        kernel,
        [aval.update(shape=in_rows(aval.shape)) for aval in types],
        grid=(program.layout.tiles, pieces),
        in_specs=list(map(spec, program.operands)),
        out_specs=list(map(spec, program.results)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(*(x.reshape(in_rows(x.shape)) for x in args))
    return [x.reshape(aval.shape) for x, aval in zip(results, types, strict=True)]

"""Find the places in a loss at which `gk.grad_flow` reads a cotangent, and add a zero at each.

A place is a tap, or a leaf of a loop's carry. The zeros for a place have one leading axis for each
loop around it. A while loop's length is measured by running the loss once.
"""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gradkit._core import NOWHERE, Aval, Leaves, TreeDef, Value, is_inexact
from gradkit._jaxpr import (
    Call,
    Cond,
    Opaque,
    Path,
    Rewriter,
    Scan,
    Scope,
    While,
    bind,
    bodies,
    control_flow,
    count_transforms,
    differentiated,
    is_for_jax_itself,
    is_tracing,
    kinds,
    name_of,
    rescan,
    rewhile,
    unchanged_carries,
    user_lines,
    user_loops,
)
from gradkit.diagnose._tap import is_dropped, tap_p


@dataclass(frozen=True, eq=False)
class Probe:
    """One array whose cotangent is read.

    Attributes:
        path: The tap's equation, or that of the loop whose carry it is.
        call: Probes with the same `call` are one call, run by different equations.
        tree, leaf: The structure of the named value, and the array's place in it.
        carry: The array's place in the loop's carry, or None for a tap.
    """

    path: Path
    call: Hashable
    name: str
    tree: TreeDef
    leaf: int
    aval: Aval
    carry: int | None = None

    def loops(self) -> list[Path]:
        """The loops that run it, outermost first."""
        return [self.path[: i + 1] for i, eqn in enumerate(self.path) if eqn in kinds.LOOPS]


def _has_tap(eqn: JaxprEqn) -> bool:
    """Whether an equation is or holds a tap that a gradient can reach."""
    return any(x.primitive is tap_p and not is_dropped((x,)) for x in differentiated([eqn]))


def find_probes(program: ClosedJaxpr, carries: bool) -> list[Probe]:
    """The taps in call order, and with `carries` the floating-point carries of the loops too."""
    return _Finder().find(program, (), (), Counter(), carries)


class _Finder:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[Hashable, int]] = {}

    def find(
        self,
        body: ClosedJaxpr,
        path: Path,
        loops: tuple[int, ...],
        seen: Counter[Hashable],
        carries: bool,
    ) -> list[Probe]:
        """`seen` counts the loops and the taps so far in one step."""
        probes = []
        for eqn in body.jaxpr.eqns:
            here, node = (*path, eqn), control_flow(eqn)
            enters = carries and _shows_carries(here)
            if not (enters or _has_tap(eqn)):
                continue
            if eqn.primitive is tap_p:
                name, tree, leaf = (eqn.params[key] for key in ("name", "tree", "leaf"))
                if not is_dropped(here):
                    seen[name, leaf] += 1
                    call = loops, seen[name, leaf]
                    probes.append(Probe(here, call, name, tree, leaf, eqn.outvars[0].aval))
            elif isinstance(node, (Scan, While)):
                loop = user_loops(here)[-1]
                begins = len(loop.pieces) == 1
                seen["loops"] += begins and not loop.continued
                inner = (*loops, seen["loops"]) if begins else loops
                probes += self._carry(here, node, inner) if enters and loop.has_steps else []
                probes += self.find(node.body, here, inner, Counter(), enters)
            else:
                # One branch of a cond runs, so the first tap of each is the same call.
                start = seen.copy()
                for branch in bodies(eqn):
                    own = start.copy()
                    probes += self.find(branch, here, loops, own, enters)
                    seen |= own
        return probes

    def _carry(self, path: Path, node: Scan | While, loops: tuple[int, ...]) -> list[Probe]:
        jaxpr = node.body.jaxpr
        copies = [var for eqn in jaxpr.eqns if Scope.SCHEDULE.is_on(eqn) for var in eqn.outvars]
        floats = [
            (index, node.body.out_avals[index])
            for index, same in enumerate(unchanged_carries(node))
            if is_inexact(node.body.out_avals[index])
            and not (same or any(var is jaxpr.outvars[index] for var in copies))
        ]
        if not floats:
            return []
        line = next(iter(user_lines(path)), NOWHERE)
        name = f"carry at {os.path.basename(line.file)}:{line.number}"
        numbers = self._numbers.setdefault(name, {})
        number = numbers.setdefault((loops, *(aval.shape for _, aval in floats)), len(numbers) + 1)
        name += f" ({number})" if number > 1 else ""
        tree = jax.tree.structure(0 if len(floats) == 1 else (0,) * len(floats))
        return [
            Probe(path, (), name, tree, i, aval, index) for i, (index, aval) in enumerate(floats)
        ]


def _shows_carries(path: Path) -> bool:
    """Whether the last equation is or holds a loop of the user's, whose carry can be read."""
    eqn = path[-1]
    if not any(x in kinds.LOOPS for x in differentiated([eqn])) or Scope.RULED.is_on(eqn):
        return False
    if count_transforms([eqn], "jvp") or is_for_jax_itself(eqn):
        return False
    match control_flow(eqn):
        case Call(has_rule=False) | Cond(platforms=None) | Scan():
            return True
        case While() as loop:
            return _obstacle(eqn, loop) is None
    return False


def _obstacle(eqn: JaxprEqn, loop: While) -> str | None:
    """The reason that nothing can be read inside a while loop, or None."""
    if eqn in kinds.LAX_WHILE:
        return "JAX has no reverse mode for it. Wrap the loss in gk.reverse_mode"
    if is_tracing():
        return "the number of its iterations is not known under jit or vmap. Call it outside them"
    if loop.rows and eqn.params["options"].last is not None:
        return "gk.Last takes different steps from each row of a vmap. Drop one of the two"
    return None


def lengths(program: ClosedJaxpr, args: Leaves, probes: Sequence[Probe]) -> dict[Path, int]:
    """The number of steps of each loop around a probe. A while loop has the most that it takes."""
    nodes = {path: control_flow(path[-1]) for probe in probes for path in probe.loops()}
    found = {path: node.length if isinstance(node, Scan) else 0 for path, node in nodes.items()}
    whiles = {path: node for path, node in nodes.items() if isinstance(node, While)}
    for path, loop in whiles.items():
        if reason := _obstacle(path[-1], loop):
            raise NotImplementedError(
                f"grad_flow cannot reach a tap inside while, since {reason}, or tap a value "
                "outside the loop."
            )
    if whiles:
        jax.block_until_ready(jax.jit(partial(_Counter(found, whiles).run, program))(args))
        jax.effects_barrier()
    return found


class _Entering(Rewriter):
    """Runs a program, and enters only the equations that lead to one of `paths`."""

    name = "grad_flow"

    def __init__(self, paths: Sequence[Path]) -> None:
        self._entered = {path[: i + 1] for path in paths for i in range(len(path))}

    def equation(self, args: list[Value]) -> Leaves:
        return super().equation(args) if self.path in self._entered else bind(self.eqn, args)

    def call(self, call: Call, args: list[Value]) -> Leaves:
        # The zeros are traced, and so cannot be brought into a jit that has shardings.
        return super().call(replace(call, has_shardings=False), args)

    def opaque(self, opaque: Opaque, args: list[Value]) -> Leaves:
        raise NotImplementedError(
            f"grad_flow cannot reach a tap inside {name_of(self.eqn)}. Tap a value outside it."
        )


class _Counter(_Entering):
    """Raises each entry of `most` to the number of iterations that its while loop takes."""

    def __init__(self, most: dict[Path, int], whiles: dict[Path, While]) -> None:
        super().__init__(list(whiles))
        self._most = most

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        path = self.path

        def note(count: Value) -> None:
            self._most[path] = max(self._most[path], int(count))

        outs, count = rewhile(self.eqn, loop, args, lambda inputs, _: self.run(loop.body, inputs))
        jax.debug.callback(note, count.max(initial=0))
        return outs


class Prober(_Entering):
    """Runs a program, adding zeros at each probe. Their gradients are the cotangents."""

    def __init__(self, zeros: dict[Probe, Array]) -> None:
        """Each array has a leading axis for each loop that runs its probe."""
        super().__init__([probe.path for probe in zeros])
        self._zeros = zeros

    def primitive(self, args: list[Value]) -> Leaves:
        return [sum((self._zeros[probe] for probe in self._inside()), args[0])]

    def call(self, call: Call, args: list[Value]) -> Leaves:
        return self.primitive(args) if self.eqn.primitive is tap_p else super().call(call, args)

    def scan(self, scan: Scan, args: list[Value]) -> Leaves:
        step = partial(self._step, scan.body, scan.num_consts)
        return rescan(self.eqn, scan, args, step, [self._zeros[probe] for probe in self._inside()])

    def while_loop(self, loop: While, args: list[Value]) -> Leaves:
        stacks = [self._zeros[probe] for probe in self._inside()]

        def step(inputs: list[Value], count: Array) -> Leaves:
            # Under vmap, every row that is still running has the highest count.
            rows = [stack[count.max()] if len(stack) else jnp.sum(stack, 0) for stack in stacks]
            return self._step(loop.body, loop.num_body_consts, inputs, rows)

        return rewhile(self.eqn, loop, args, step)[0]

    def _step(self, body: ClosedJaxpr, first: int, inputs: list[Value], rows: Leaves) -> Leaves:
        """One step of the current loop, whose carry begins at input `first`."""
        stacks, inputs = self._zeros, list(inputs)
        self._zeros = dict(zip(self._inside(), rows, strict=True))
        for probe, row in self._zeros.items():
            if probe.carry is not None and probe.path == self.path:
                inputs[first + probe.carry] += row
        outs, self._zeros = self.run(body, inputs), stacks
        return outs

    def _inside(self) -> list[Probe]:
        return [probe for probe in self._zeros if probe.path[: len(self.path)] == self.path]

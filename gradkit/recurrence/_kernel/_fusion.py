"""Join statements into loop nests, so that their results pass from one to the next in registers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from gradkit.recurrence._kernel._ir import Access, Statement, Tensor
from gradkit.recurrence._kernel._lanes import Lanes

# Statements with the same loops, which run one after another at each point of those loops.
Nest = list[Statement]


def fuse(statements: Sequence[Statement], lanes: Lanes) -> list[Nest]:
    """Nests that, run in order, do what `statements` do. A product has a nest to itself.

    A statement joins the first nest that has its loops and is late enough. It must come after each
    earlier statement that touches the same entries, unless both only read them. The two may share
    a nest only if they touch each entry at the same point of their loops.
    """
    nests: list[Nest] = []
    by_loops: dict[Hashable, list[int]] = defaultdict(list)
    reads: dict[Tensor, list[tuple[int, Statement, Access]]] = defaultdict(list)
    writes: dict[Tensor, list[tuple[int, Statement, Access]]] = defaultdict(list)
    for statement in statements:
        out, earliest = statement.out, 0
        pairs = [(out, earlier) for earlier in (*reads[out.tensor], *writes[out.tensor])]
        pairs += [(x, earlier) for x in statement.reads() for earlier in writes[x.tensor]]
        for access, (place, other, theirs) in pairs:
            unfinished = other.combine and theirs is other.out
            if access == theirs and other.extents == statement.extents and not unfinished:
                earliest = max(earliest, place + bool(statement.combine and access is out))
            elif not _are_apart(statement, access, other, theirs):
                earliest = max(earliest, place + 1)
        key = statement if statement.is_product else (statement.extents, lanes.loop_of(statement))
        place = next((place for place in by_loops[key] if place >= earliest), len(nests))
        if place == len(nests):
            by_loops[key].append(place)
            nests.append([])
        nests[place].append(statement)
        writes[out.tensor].append((place, statement, out))
        for access in statement.reads():
            reads[access.tensor].append((place, statement, access))
    return nests


def _are_apart(one: Statement, ours: Access, other: Statement, theirs: Access) -> bool:
    """Whether two accesses to a tensor are known to have no entry in common."""
    for a, b in zip(ours.index, theirs.index, strict=True):
        (low, high), (start, end) = a.bounds(one.extents), b.bounds(other.extents)
        if a.shift is None and b.shift is None and (high < start or end < low):
            return True
    return False

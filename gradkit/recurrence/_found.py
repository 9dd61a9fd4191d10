"""Find the scans in a program, and describe each as `where` and `explain` see it."""

from collections.abc import Iterator
from dataclasses import dataclass

from jax.extend.core import ClosedJaxpr

from gradkit._core import NOWHERE
from gradkit._jaxpr import Path, Site, calling_lines, is_for_jax_itself, kinds, sites, user_loops


@dataclass(frozen=True)
class ScanInfo:
    """What `where` in `gk.replace_scans` is told about one `lax.scan`.

    Attributes:
        length: The number of steps.
        depth: The number of scans and while loops that it is inside.
        file: The path of the source file that calls `lax.scan`, which may be a library's.
        line: The number of the line in that file.
        callers: The calls that lead to that line, innermost first, each as "path:number". They
            tell two uses of one library's loop apart.
    """

    length: int
    depth: int
    file: str
    line: int
    callers: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> "ScanInfo":
        """The description of the last equation of `path`."""
        own, *callers = calling_lines(path) or [NOWHERE]
        places = tuple(f"{line.file}:{line.number}" for line in callers)
        depth = max(len(user_loops(path)) - 1, 0)
        return cls(path[-1].params["length"], depth, own.file, own.number, places)

    def __str__(self) -> str:
        return f"length {self.length}, depth {self.depth}, at {self.file}:{self.line}"


def lax_scans(program: ClosedJaxpr) -> Iterator[Site]:
    """Each `lax.scan` at any depth, but for those inside JAX's own functions, such as `expm`."""
    for site in sites(program.jaxpr.eqns):
        if site.path[-1] in kinds.LAX_SCAN and not is_for_jax_itself(site.path[-1]):
            yield site

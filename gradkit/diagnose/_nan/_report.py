"""What `gk.find_nan` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gradkit.diagnose._display import Readable, Rows

_MOST_CALLERS = 3
_OWN_LOOP = " (a backward rule runs a while loop of its own here, whose iterations this counts)"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NanReport(Readable):
    """Where a NaN or an infinity that reaches the loss or its gradient was born.

    Attributes:
        file, line, source: The user's line, and its text. For an argument, the function's first.
        library_file, library_line, library_source: The line inside an installed library that the
            user's line led to, and its text. They are None if no library but JAX is in between.
        phase: "forward" if the function computed it, "backward" if a derivative did.
        operation: The primitive, such as "sqrt", or "argument".
        argument: The argument that holds it, such as `batch['x']`, or None.
        steps: The step of each enclosing loop, outermost first, counted as the forward pass runs.
        index: The element's index in the operation's result, or in the argument.
        value: That element when it was born.
        operands: An elementwise operation's numbers at `index`. Any other's whole arrays.
        reaches: "the loss", or the gradient that is not finite.
        hint: How to mend it, or "" if the cause is not a known one.
    """

    file: str
    line: int
    source: str
    library_file: str | None = None
    library_line: int | None = None
    library_source: str | None = None
    phase: Literal["forward", "backward"]
    operation: str
    argument: str | None = None
    steps: tuple[int, ...] = ()
    index: tuple[int, ...]
    value: Any
    operands: tuple[Any, ...] = ()
    reaches: str
    hint: str
    # The blamed line and its callers, and what happened there, as they are shown.
    _calls: tuple[str, ...] = field(default=())
    _library_call: str = ""
    _event: str = ""
    # Whether `steps` counts the iterations of a while loop that only a backward rule runs.
    _own_loop: bool = False

    def _layout(self) -> tuple[str, Rows]:
        what = "A NaN" if np.isnan(self.value) else "An infinity"
        if self.argument is not None:
            headline = f"{what} in the argument {self.argument} reaches {self.reaches}."
        else:
            headline = f"{what} born in the {self.phase} pass reaches {self.reaches}."
        rows = [
            ("at", f"{self._calls[0]}\n{self.source}"),
            ("called from", "\n".join(self._calls[1 : 1 + _MOST_CALLERS])),
            ("in a library", self._library_call and f"{self._library_call}\n{self.library_source}"),
            ("operation", self._event),
            ("loop step", ", then ".join(map(str, self.steps)) + _OWN_LOOP * self._own_loop),
            ("element", str(list(self.index)) if self.index else ""),
            ("to mend", self.hint),
        ]
        return headline, [row for row in rows if row[1]]


def show(operand: Any) -> str:
    """A number, or an array's type and range."""
    if np.ndim(operand) == 0:
        return f"{np.asarray(operand).item():.6g}"
    text = f"{operand.dtype}{list(operand.shape)}"
    if not operand.size or operand.dtype.kind in "cb":
        return text
    return f"{text} from {show(operand.min())} to {show(operand.max())}"

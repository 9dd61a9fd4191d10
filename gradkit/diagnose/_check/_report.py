"""What `gk.check_grad` returns."""

from dataclasses import dataclass
from typing import Any

from gradkit.diagnose._check._judge import Status
from gradkit.diagnose._display import Readable, Rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GradReport(Readable):
    """How a gradient compares with finite differences. It is true only if it is a pass.

    Attributes:
        status: "pass", "fail" or "inconclusive".
        order: The derivative that failed or was in doubt, or else the highest that passed.
        argument: The array that failed or was in doubt, such as `params['w']`, or None.
        index: Its worst element. In an array of over 128, the worst that a search found.
        analytic, numeric: The gradient there, from the rules and from differences. Unless the
            function returns one real number, it is that of a random sum of the results.
        error: The relative error that was found, or that could not be ruled out.
        reason: More about a result that is not a pass.
        surrogates: The ops in the function whose rules are not meant to be true derivatives.
    """

    status: Status
    order: int = 1
    argument: str | None = None
    index: tuple[int, ...] | None = None
    analytic: Any = None
    numeric: Any = None
    error: float
    reason: str = ""
    surrogates: tuple[str, ...] = ()
    _others: tuple[str, ...] = ()
    _rules: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.status == "pass"

    def _layout(self) -> tuple[str, Rows]:
        what = "the gradient" if self.order == 1 else "the second derivative"
        what += f" of {self.argument}" if self.argument else ""
        size = f" by {100 * self.error:.3g}% or more" if self.error < float("inf") else ""
        headline = {
            "pass": f"pass: {what} matches finite differences to within {self.error:.1e}.",
            "fail": f"fail: {what} is wrong{size}." if self.argument else "fail.",
            "inconclusive": f"inconclusive: {what} can be neither confirmed nor refuted.",
        }[self.status]
        surrogates = ", ".join(self.surrogates)
        rows = [
            ("why", self.reason),
            ("worst element", str(list(self.index)) if self.index else ""),
            ("the rules give", "" if self.analytic is None else f"{self.analytic:.6g}"),
            ("differences give", "" if self.numeric is None else f"{self.numeric:.6g}"),
            ("likewise", ", ".join(self._others)),
            ("custom rules", ", ".join(self._rules) if self.status == "fail" else ""),
            ("surrogates", surrogates and f"{surrogates}: not meant to match finite differences"),
        ]
        return headline, [row for row in rows if row[1]]

"""What an op consists of."""

import inspect
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from gradkit.rules._registry import is_reserved


@dataclass(frozen=True)
class Definition:
    """An op's function and rules at one moment."""

    name: str
    fn: Callable[..., Any]
    bprop: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    surrogate: bool = False
    check: Callable[..., None] | None = None
    transposes_jvp: bool = False
    # Equal for all of one op's rules, and for its copies, pickled ones too.
    owner: Hashable = field(default_factory=uuid.uuid4)
    linear: bool = False
    forward: Callable[..., Any] | None = None
    # What to advise when it is transposed, if the user cannot declare it linear.
    transpose_remedy: str | None = None

    def with_bprop(self, rule: Callable[..., Any], surrogate: bool) -> "Definition":
        """The same function with this backward rule, and without the rules that would disagree."""
        plain = replace(self, jvp=None, transposes_jvp=False, linear=self.linear and not surrogate)
        return replace(plain, bprop=rule, surrogate=surrogate)

    @property
    def saves(self) -> bool:
        """Whether a derivative runs `forward` in the place of `fn`."""
        if self.forward is None:
            return False
        return not is_reserved(self.name) or self.takes_saved(self.bprop)

    def takes_saved(self, rule: Callable[..., Any] | None) -> bool:
        """Whether a rule of this op is given the keyword `saved`."""
        if rule is None or self.forward is None:
            return False
        parameters = inspect.signature(rule).parameters
        # The `**attributes` of a rule for a built-in op are the op's attributes and no more.
        is_open = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        return "saved" in parameters or (is_open and not is_reserved(self.name))


@dataclass(frozen=True)
class Selective:
    """A rule that is told which inputs are being differentiated, and may skip the others.

    `rule` gets one more argument first: a flag for each leaf of the inputs, or None for all.
    """

    rule: Callable[..., Any]
    perturbed: tuple[bool, ...] | None = None

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        return self.rule(self.perturbed, *args, **attributes)

"""Write functions in the text form of LLVM's IR, with arithmetic on vectors as Python's operators.

Every name in the text is generated here, and every number is formatted from a Python number, so no
text from a user's program gets in. No instruction has fast-math flags: LLVM may not reorder or fuse
the arithmetic, and a lane's result is the same in a vector of any width.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partialmethod

import numpy as np

BOOL, INT32, INT64 = map(np.dtype, (bool, np.int32, np.int64))
FLOAT32, FLOAT64 = map(np.dtype, (np.float32, np.float64))


def scalar_type(dtype: np.dtype) -> str:
    """LLVM's name for a dtype. A boolean is one bit here, and a byte in memory."""
    if dtype.kind == "f":
        return "float" if dtype == FLOAT32 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


class Function:
    """The body of one function, as it is being written.

    Attributes:
        declarations: Of the functions that it calls.
        weight: Roughly its time if each instruction ran once, in units of a vector addition.
    """

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.weight = 0.0
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._block, self._count = "entry", 0

    def __len__(self) -> int:
        return len(self._lines)

    def text(self, header: str, last: str = "ret void") -> str:
        """The whole definition."""
        return "\n".join([f"define {header} {{", "entry:", *self._entry, *self._lines, last, "}"])

    def value(self, instruction: str, weight: float = 1) -> str:
        """Adds an instruction, and returns the name of its result."""
        name = self.new_name()
        self._lines.append(f"{name} = {instruction}")
        self.weight += weight
        return name

    def do(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(instruction)

    def new_name(self) -> str:
        """A name for a value that is defined later."""
        return f"%{self._fresh()}"

    def at_entry(self, line: str) -> None:
        """Adds a line to the start of the function."""
        self._entry.append(line)

    def allocate(self, type_: str, name: str | None = None) -> str:
        """The pointer to a variable, which must be loaded and stored whole."""
        name = name or self.new_name()
        self.at_entry(f"{name} = alloca {type_}")
        return name

    @contextmanager
    def loop(self, count: int | str, step: int = 1) -> Iterator[str]:
        """A loop whose counter goes from 0 up to `count`, a positive multiple of `step`."""
        head, latch, end, before = self._fresh(), self._fresh(), self._fresh(), self._block
        self.do(f"br label %{head}")
        self._begin(head)
        counter = self.value(f"phi i64 [0, %{before}], [%{latch}.next, %{latch}]")
        yield counter
        self.do(f"br label %{latch}")
        self._begin(latch)
        self.do(f"%{latch}.next = add nuw nsw i64 {counter}, {step}")
        again = self.value(f"icmp ult i64 %{latch}.next, {count}")
        self.do(f"br i1 {again}, label %{head}, label %{end}")
        self._begin(end)

    def rarely(self, flags: "Vector", rare: Callable[[], "Vector"], usual: "Vector") -> "Vector":
        """`rare()` in the lanes that `flags` marks, and `usual` in the others.

        `rare` runs only if some lane needs it.
        """
        bits = self.value(f"bitcast {flags.typed} to i{flags.width}")
        needed = self.value(f"icmp ne i{flags.width} {bits}, 0")
        slow, end, before, weight = self._fresh(), self._fresh(), self._block, self.weight
        odds = '!prof !{!"branch_weights", i32 1, i32 2000}'
        self.do(f"br i1 {needed}, label %{slow}, label %{end}, {odds}")
        self._begin(slow)
        mended, after = select(flags, rare(), usual), self._block
        self.do(f"br label %{end}")
        self._begin(end)
        self.weight = weight
        return usual.derive(
            f"phi {usual.type} [{usual.name}, %{before}], [{mended.name}, %{after}]"
        )

    def constant(self, values: Sequence[float], dtype: np.dtype) -> "Vector":
        """A vector with these entries."""
        texts = {id(value): f"{scalar_type(dtype)} {_literal(value, dtype)}" for value in values}
        entries = ", ".join(texts[id(value)] for value in values)
        return Vector(self, f"<{entries}>", dtype, len(values))

    def splat(self, scalar: str, dtype: np.dtype, width: int) -> "Vector":
        """A vector with one value in every lane."""
        own = scalar_type(dtype)
        first = self.value(f"insertelement <1 x {own}> poison, {own} {scalar}, i32 0", 0)
        return Vector(self, first, dtype, 1).shuffled([0] * width)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block


def _literal(value: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(int(value))


# The instruction for floats, for signed integers, and for unsigned ones and booleans.
_BINARY = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_WEIGHTS = {"fdiv": 8, "sdiv": 80, "udiv": 80, "srem": 80, "urem": 80, "frem": 400}


@dataclass(frozen=True, eq=False)
class Vector:
    """A value in a function. A Python number beside it takes its dtype."""

    function: Function
    name: str
    dtype: np.dtype
    width: int

    @property
    def type(self) -> str:
        """LLVM's name for its type."""
        return f"<{self.width} x {scalar_type(self.dtype)}>"

    @property
    def typed(self) -> str:
        """Its type and its name, as an operand is written."""
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells its type."""
        floating = self.dtype.kind == "f"
        entry = f"f{8 * self.dtype.itemsize}" if floating else scalar_type(self.dtype)
        return f"v{self.width}{entry}"

    def like(self, value: "Vector | float") -> "Vector":
        """`value` as a vector of this type."""
        if isinstance(value, Vector):
            return value
        return self.function.constant([value] * self.width, self.dtype)

    def derive(
        self, instruction: str, dtype: np.dtype | None = None, weight: float = 1
    ) -> "Vector":
        """The result of an instruction, which has this width."""
        name = self.function.value(instruction, weight)
        return Vector(self.function, name, self.dtype if dtype is None else dtype, self.width)

    def call(self, intrinsic: str, *others: "Vector | float", weight: float = 1) -> "Vector":
        """One of LLVM's elementwise intrinsics, on this vector and `others`."""
        args = [self, *map(self.like, others)]
        name = f"@llvm.{intrinsic}.{self.suffix}"
        types = ", ".join(arg.type for arg in args)
        self.function.declarations[name] = f"declare {self.type} {name}({types})"
        return self.derive(f"call {self.type} {name}({_listed(args)})", weight=weight)

    def call_libm(self, name: str, *others: "Vector") -> "Vector":
        """A function of the C library, on one lane after another."""
        args, entry = [self, *others], scalar_type(self.dtype)
        scalar = f"@{name}f" if self.dtype == FLOAT32 else f"@{name}"
        helper = f"@lanewise.{name}.{self.suffix}"
        if helper not in self.function.declarations:
            body, result = Function(), "poison"
            own = [replace(arg, function=body, name=f"%arg{i}") for i, arg in enumerate(args)]
            for lane in range(self.width):
                operands = ", ".join(f"{entry} {arg.lane(lane)}" for arg in own)
                value = body.value(f"call {entry} {scalar}({operands})")
                result = body.value(
                    f"insertelement {self.type} {result}, {entry} {value}, i32 {lane}"
                )
            header = f"internal {self.type} {helper}({_listed(own)}) noinline #0"
            self.function.declarations |= {
                scalar: f"declare {entry} {scalar}({', '.join([entry] * len(args))})",
                helper: body.text(header, f"ret {self.type} {result}"),
            }
        return self.derive(f"call {self.type} {helper}({_listed(args)})", weight=60 * self.width)

    def lane(self, number: int) -> str:
        """The name of the scalar in one lane."""
        return self.function.value(f"extractelement {self.typed}, i32 {number}")

    def shuffled(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """These lanes, where those of `other` count on from this vector's."""
        mask = self.function.constant(lanes, INT32)
        second = other.typed if other else f"{self.type} poison"
        name = self.function.value(f"shufflevector {self.typed}, {second}, {mask.typed}")
        return Vector(self.function, name, self.dtype, len(lanes))

    def cast(self, instruction: str, dtype: np.dtype) -> "Vector":
        """The result of one of LLVM's conversions."""
        target = f"<{self.width} x {scalar_type(dtype)}>"
        return self.derive(f"{instruction} {self.typed} to {target}", dtype)

    def view(self, dtype: np.dtype) -> "Vector":
        """The same bits as another dtype."""
        same = scalar_type(dtype) == scalar_type(self.dtype)
        return replace(self, dtype=dtype) if same else self.cast("bitcast", dtype)

    def _apply(self, symbol: str, other: "Vector | float") -> "Vector":
        compares = symbol in _COMPARISONS
        choices = (_COMPARISONS if compares else _BINARY)[symbol]
        instruction = choices["fiub".index(self.dtype.kind) - (self.dtype == BOOL)]
        text = f"{instruction} {self.typed}, {self.like(other).name}"
        return self.derive(text, BOOL if compares else None, _WEIGHTS.get(instruction, 1))

    def _reflected(self, symbol: str, other: float) -> "Vector":
        return self.like(other)._apply(symbol, self)

    __add__ = partialmethod(_apply, "+")
    __sub__ = partialmethod(_apply, "-")
    __mul__ = partialmethod(_apply, "*")
    __truediv__ = partialmethod(_apply, "/")
    __mod__ = partialmethod(_apply, "%")
    __and__ = partialmethod(_apply, "&")
    __or__ = partialmethod(_apply, "|")
    __xor__ = partialmethod(_apply, "^")
    __lshift__ = partialmethod(_apply, "<<")
    __rshift__ = partialmethod(_apply, ">>")
    __lt__ = partialmethod(_apply, "<")
    __le__ = partialmethod(_apply, "<=")
    __gt__ = partialmethod(_apply, ">")
    __ge__ = partialmethod(_apply, ">=")
    eq = partialmethod(_apply, "==")
    ne = partialmethod(_apply, "!=")
    __rsub__ = partialmethod(_reflected, "-")
    __rtruediv__ = partialmethod(_reflected, "/")

    def __neg__(self) -> "Vector":
        return self.derive(f"fneg {self.typed}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Vector":
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> "Vector":
        return self.call("fabs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def fma(self, factor: "Vector | float", term: "Vector | float") -> "Vector":
        """`self * factor + term`, which rounds once if the processor has an instruction for it."""
        floating = self.dtype.kind == "f"
        return self.call("fmuladd", factor, term) if floating else self * factor + term


def select(flags: Vector, yes: Vector | float, no: Vector | float) -> Vector:
    """`yes` where `flags` is set and `no` elsewhere. At least one of them is a vector."""
    model = yes if isinstance(yes, Vector) else no
    assert isinstance(model, Vector)
    return model.derive(f"select {flags.typed}, {model.like(yes).typed}, {model.like(no).typed}")


def _listed(args: Sequence[Vector]) -> str:
    return ", ".join(arg.typed for arg in args)

"""The intermediate representation: one run's scalar program, in SSA form with nested blocks.

It knows nothing of lanes. Every operation is total and every access is in bounds, so a value may
be computed speculatively, or for a lane that is masked off.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from fmdp_jax.llvm_backend.builder import Builder

BOOL, INT32, UINT32, FLOAT32, FLOAT64 = (np.dtype(x) for x in ("?", "i4", "u4", "f4", "f8"))
# A Threefry key is one scalar, with its first word in the low half.
KEY = np.dtype(np.uint64)

type Shape = tuple[int, ...]
type Operand = Value | int | float
type Statement = Value | Store | Loop | Branch

ACTIVE_BUILDER: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")
get_builder = ACTIVE_BUILDER.get


class Block:
    """Statements that run in order. `owner` is the loop or the branch that runs them."""

    def __init__(self, parent: Block | None = None, owner: Loop | Branch | None = None) -> None:
        self.parent, self.owner = parent, owner
        self.depth: int = parent.depth + 1 if parent else 0
        self.loop_body: Block = parent.loop_body if parent and isinstance(owner, Branch) else self
        self.statements: list[Statement] = []
        self.is_open = parent is None


@dataclasses.dataclass(eq=False)
class Buffer:
    """A flat array in memory.

    Attributes:
        block: Its contents are dead outside this block.
        is_batched: Whether the caller sees it with a leading axis of runs.
        constant: The contents, if they are known at compile time.
        version: Counts the stores built so far, so that a stale load is never reused.
    """

    size: int
    dtype: np.dtype
    block: Block
    is_writable: bool = True
    is_batched: bool = False
    constant: np.ndarray | None = None
    value_range: tuple[int, int] | None = None
    version: int = 0

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def _define_operator(operation: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    if reflected:
        return lambda self, other: get_builder().apply(operation, other, self)
    return lambda self, other: get_builder().apply(operation, self, other)


class Value:
    """A scalar. Its operators append to the active builder's program.

    An integer or a Boolean lies in `[low, high]`, whatever the program's inputs. `attribute` is a
    constant's number, a load's buffer and version, or the owner of a carry or of a result.
    """

    __slots__ = ("attribute", "block", "dtype", "high", "low", "operands", "operation")
    __array_ufunc__ = None

    def __init__(
        self,
        operation: str,
        dtype: np.dtype,
        operands: tuple[Value, ...],
        block: Block,
        value_range: tuple[int, int],
        attribute: Any = None,
    ) -> None:
        self.operation, self.dtype, self.operands = operation, dtype, operands
        self.block, self.attribute = block, attribute
        self.low, self.high = value_range

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def split_constant(self) -> tuple[Value | None, int]:
        """An integer as a variable part plus a constant."""
        if self.operation == "constant":
            return None, self.attribute
        if self.operation == "add" and self.operands[1].operation == "constant":
            return self.operands[0], self.operands[1].attribute
        return self, 0

    def astype(self, dtype: np.dtype) -> Value:
        """A float that `dtype` cannot hold converts to an unspecified integer."""
        return self if dtype == self.dtype else get_builder().apply("convert", self, dtype=dtype)

    def view(self, dtype: np.dtype) -> Value:
        if "f" not in (self.dtype.kind, dtype.kind) or dtype == self.dtype:
            return self.astype(dtype)
        return get_builder().apply("bitcast", self, dtype=dtype)

    __add__, __radd__ = _define_operator("add"), _define_operator("add", True)
    __sub__, __rsub__ = _define_operator("sub"), _define_operator("sub", True)
    __mul__, __rmul__ = _define_operator("mul"), _define_operator("mul", True)
    __truediv__, __rtruediv__ = _define_operator("div"), _define_operator("div", True)
    # These truncate. The divisor must not be 0, nor -1 under the least integer.
    __floordiv__, __mod__ = _define_operator("div"), _define_operator("rem")
    __and__, __rand__ = _define_operator("and"), _define_operator("and", True)
    __or__, __ror__ = _define_operator("or"), _define_operator("or", True)
    __xor__, __rxor__ = _define_operator("xor"), _define_operator("xor", True)
    # The amount must be less than the width. A signed right shift is arithmetic.
    __lshift__, __rshift__ = _define_operator("shl"), _define_operator("shr")
    __lt__, __gt__ = _define_operator("lt"), _define_operator("lt", True)
    __le__, __ge__ = _define_operator("le"), _define_operator("le", True)

    def __neg__(self) -> Value:
        return get_builder().apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return get_builder().apply("abs", self)
        return get_builder().apply("max", self, -self) if self.low < 0 else self

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known at compile time")


@dataclasses.dataclass(eq=False)
class Store:
    """If `predicate`, write `value` to `count` consecutive elements from `offset`."""

    buffer: Buffer
    offset: Value
    value: Value
    predicate: Value | None
    block: Block
    count: int = 1


class Loop:
    """`do body while condition`. A carry's operands are its initial value and its next value.

    The operand of each result is the carry whose last next value it takes.
    """

    condition: Value

    def __init__(self, block: Block, trip_count: int | None) -> None:
        self.block, self.body, self.trip_count = block, Block(block, self), trip_count
        self.carries: list[Value] = []
        self.results: list[Value] = []


class Branch:
    """`if condition`. A result's operands are its values after the two blocks."""

    def __init__(self, block: Block, condition: Value) -> None:
        self.block, self.condition = block, condition
        self.blocks = Block(block, self), Block(block, self)
        self.results: list[Value] = []


@dataclasses.dataclass(eq=False)
class Function:
    """A whole program. A donated input's buffer can also be an output's."""

    body: Block
    inputs: list[Buffer]
    outputs: list[Buffer]


def apply_operation(operation: str, *operands: Operand) -> Value:
    return get_builder().apply(operation, *operands)


def create_constant(number: float, dtype: np.dtype = INT32) -> Value:
    return get_builder().create_constant(number, dtype)


def is_equal(left: Operand, right: Operand) -> Value:
    return get_builder().apply("eq", left, right)


def multiply_add(x: Value, factor: Operand, term: Operand) -> Value:
    return get_builder().multiply_add(x, factor, term)


def select_value(predicate: Value, if_true: Operand, if_false: Operand) -> Value:
    return get_builder().select(predicate, if_true, if_false)


def clamp_integer(value: Value, low: int, high: int) -> Value:
    return apply_operation("min", apply_operation("max", value, low), high)

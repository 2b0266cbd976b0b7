"""What is known of an operation at compile time: its value on constants, and its range."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fmdp_jax.llvm_backend.ir import Value

type Range = tuple[int, int]


def _divide_truncating(dividend: int, divisor: int) -> int:
    quotient = abs(dividend) // (abs(divisor) or 1)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
}
INTEGER_OPERATIONS: dict[str, Callable[..., int]] = COMPARISONS | {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide_truncating,
    "rem": lambda dividend, divisor: dividend - divisor * _divide_truncating(dividend, divisor),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "pack": lambda first, second: first | second << 32,
    "word": lambda key, index: key >> 32 * index,
}
FLOAT_OPERATIONS: dict[str, Callable[..., Any]] = COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "roundeven": np.rint,
}
# Over a box of operands, these take their extremes at its corners.
MONOTONE_OPERATIONS = {"add", "sub", "mul", "min", "max"}


@functools.cache
def get_dtype_range(dtype: np.dtype) -> Range:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return 0, 1


def cast_number(number: Any, dtype: np.dtype) -> Any:
    """The Python number that `dtype` holds for `number`. Integers wrap around."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(number))
    low, high = get_dtype_range(dtype)
    return (int(number) - low) % (high - low + 1) + low


def fold_constants(operation: str, operands: Sequence[Value], dtype: np.dtype) -> Any:
    """The result on constant operands, or None to leave the operation to LLVM."""
    source, numbers = operands[0].dtype, [operand.attribute for operand in operands]
    if operation == "bitcast":
        # A Python float does not keep the payload of a NaN.
        result = source.type(numbers[0]).view(dtype)
        return None if math.isnan(result) else result
    if source.kind != "f":
        function = int if operation == "convert" else INTEGER_OPERATIONS.get(operation)
        return function(*numbers) if function else None
    if operation in ("neg", "abs"):
        return getattr(operator, operation)(numbers[0])
    floats = [_flush_subnormal(source.type(number)) for number in numbers]
    with np.errstate(all="ignore"):
        if operation != "convert":
            return _flush_subnormal(FLOAT_OPERATIONS[operation](*floats))
        if dtype.kind == "f":
            return _flush_subnormal(dtype.type(floats[0]))
    return floats[0] if math.isfinite(floats[0]) else 0


def _flush_subnormal(number: Any) -> Any:
    is_subnormal = isinstance(number, np.floating) and abs(number) < np.finfo(number).tiny
    return number * 0 if is_subnormal else number


def infer_range(operation: str, operands: Sequence[Value], dtype: np.dtype) -> Range:
    """Bounds checks are omitted on the strength of this, so it must hold for all inputs."""
    limits = get_dtype_range(dtype)
    if dtype.kind == "f" or operands[0].dtype.kind == "f":
        return limits
    bounds = _compute_bounds(operation, operands)
    return bounds if bounds and limits[0] <= bounds[0] and bounds[1] <= limits[1] else limits


def _compute_bounds(operation: str, operands: Sequence[Value]) -> Range | None:
    """The range of the result before any wrap-around, or None if it is unknown."""
    left, right, bit_count = operands[0], operands[-1], 8 * operands[0].dtype.itemsize
    if (
        operation in MONOTONE_OPERATIONS
        or operation in ("lt", "le")
        or (operation == "div" and right.low > 0)
        or (operation in ("shl", "shr") and right.low >= 0 and right.high < bit_count)
    ):
        function = INTEGER_OPERATIONS[operation]
        corners = [function(x, y) for x in (left.low, left.high) for y in (right.low, right.high)]
        return int(min(corners)), int(max(corners))
    match operation:
        case "convert":
            return left.low, left.high
        case "select":
            return min(operands[1].low, right.low), max(operands[1].high, right.high)
        case "eq" if left.high < right.low or right.high < left.low:
            return 0, 0
        case "rem" if right.low > 0:
            return (0 if left.low >= 0 else 1 - right.high), right.high - 1
        case "and" if max(left.low, right.low) >= 0:
            return 0, min(operand.high for operand in operands if operand.low >= 0)
        case "or" | "xor" if min(left.low, right.low) >= 0:
            return 0, 2 ** max(left.high, right.high).bit_length() - 1
        case "ctpop" | "ctlz":
            return 0, bit_count
    return None

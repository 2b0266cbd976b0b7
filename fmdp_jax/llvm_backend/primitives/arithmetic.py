"""Scalar arithmetic with XLA's results in the cases that LLVM leaves undefined."""

import math

import numpy as np

from fmdp_jax.llvm_backend.folding import get_dtype_range
from fmdp_jax.llvm_backend.ir import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    UINT32,
    Value,
    apply_operation,
    create_constant,
    get_builder,
    is_equal,
    select_value,
)

SIGN_BIT = 0x8000_0000


def is_nan(x: Value) -> Value:
    return ~is_equal(x, x)


def copy_sign(magnitude: Value, x: Value) -> Value:
    """`magnitude` must not be negative."""
    return (magnitude.view(UINT32) | x.view(UINT32) & SIGN_BIT).view(FLOAT32)


def add_values(x: Value, y: Value) -> Value:
    return x | y if x.dtype == BOOL else x + y


def multiply_values(x: Value, y: Value) -> Value:
    return x & y if x.dtype == BOOL else x * y


def compute_minimum(x: Value, y: Value) -> Value:
    """A NaN propagates, and -0.0 is less than 0.0."""
    if x.dtype.kind != "f":
        return x & y if x.dtype == BOOL else apply_operation("min", x, y)
    x, y = (y, x) if x.is_constant else (x, y)
    if y.is_constant and not math.isnan(y.attribute):
        if y.attribute == math.inf:
            return x
        return select_value(y <= x if repr(y.attribute) == "-0.0" else y < x, y, x)
    # The two orders differ only for a NaN or for two zeros, where the union of their bits is right.
    first, second = select_value(x < y, x, y), select_value(y < x, y, x)
    return (first.view(UINT32) | second.view(UINT32)).view(FLOAT32)


def compute_maximum(x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        return x | y if x.dtype == BOOL else apply_operation("max", x, y)
    x, y = (y, x) if x.is_constant else (x, y)
    if y.is_constant and not math.isnan(y.attribute):
        if y.attribute == -math.inf:
            return x
        return select_value(x <= y if repr(y.attribute) == "0.0" else x < y, y, x)
    return -compute_minimum(-x, -y)


def divide_values(x: Value, y: Value) -> Value:
    """An integer divided by 0 is -1, and the least integer divided by -1 is itself."""
    if x.dtype.kind == "f":
        return x / y
    return select_value(is_equal(y, 0), -1, x // _make_divisor_safe(x, y))


def compute_remainder(x: Value, y: Value) -> Value:
    """It has the sign of `x`. An integer's remainder by 0 is itself."""
    if x.dtype.kind == "f":
        return _compute_float_remainder(x, y)
    return select_value(is_equal(y, 0), x, x % _make_divisor_safe(x, y))


def _compute_float_remainder(x: Value, y: Value) -> Value:
    """Long division in float64, 28 bits at a time, in which every step is exact."""

    def reduce_remainder(carries: list[Value]) -> tuple[list[Value], Value]:
        remainder, multiple = carries
        remainder = remainder - apply_operation("floor", remainder / multiple) * multiple
        remainder = select_value(remainder < 0, remainder + multiple, remainder)
        return [remainder, multiple * 2.0**-28], multiple > divisor

    dividend, divisor = abs(x).astype(FLOAT64), abs(y).astype(FLOAT64)
    multiple = divisor
    for bit_count in (224, 112, 56, 28):
        larger = multiple * 2.0**bit_count
        multiple = select_value(larger <= dividend, larger, multiple)
    remainder, _ = get_builder().build_loop([dividend, multiple], reduce_remainder)
    return select_value(abs(x) < abs(y), x, copy_sign(abs(remainder).astype(FLOAT32), x))


def _make_divisor_safe(x: Value, y: Value) -> Value:
    is_unsafe = is_equal(y, 0)
    if x.dtype.kind == "i":
        is_unsafe |= is_equal(x, get_dtype_range(x.dtype)[0]) & is_equal(y, -1)
    return select_value(is_unsafe, 1, y)


def shift_bits(x: Value, amount: Value, direction: str) -> Value:
    """An amount outside `range(width)` shifts every bit out."""
    unsigned, signed = (np.dtype(f"{kind}{x.dtype.itemsize}") for kind in "ui")
    last_bit, amount = 8 * x.dtype.itemsize - 1, amount.astype(unsigned)
    bounded_amount = apply_operation("min", amount, last_bit)
    if direction == "arithmetic":
        return (x.astype(signed) >> bounded_amount.astype(signed)).astype(x.dtype)
    if direction == "left":
        shifted = x << bounded_amount.astype(x.dtype)
    else:
        shifted = (x.astype(unsigned) >> bounded_amount).astype(x.dtype)
    return select_value(amount <= last_bit, shifted, 0)


def convert_value(x: Value, dtype: np.dtype) -> Value:
    """A float saturates at the limits of an integer dtype, and a NaN becomes 0."""
    if dtype == BOOL and x.dtype != BOOL:
        return ~is_equal(x, 0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.astype(dtype)
    low, high = get_dtype_range(dtype)
    bounded = select_value(is_nan(x), 0, select_value(x < low, low, x))
    return select_value(x >= high, high, bounded.astype(dtype))


def compute_sign(x: Value) -> Value:
    if x.dtype.kind == "f":
        return select_value(abs(x) > 0, copy_sign(create_constant(1, FLOAT32), x), x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def round_value(x: Value, ties_to_even: bool) -> Value:
    if ties_to_even:
        return apply_operation("roundeven", x)
    whole = apply_operation("floor", abs(x))
    return copy_sign(whole + (abs(x) - whole >= 0.5).astype(FLOAT32), x)


def compute_integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / compute_integer_power(x, -exponent)
    result = None
    for bit in range(exponent.bit_length()):
        if exponent >> bit & 1:
            result = x if result is None else result * x
        x = x * x
    return create_constant(1, x.dtype) if result is None else result


def compute_next_float(x: Value, target: Value) -> Value:
    bits, target_bits = x.view(INT32), target.view(INT32)
    magnitude, target_magnitude = bits & ~SIGN_BIT, target_bits & ~SIGN_BIT
    shrinks = (target_magnitude < magnitude) | ((bits ^ target_bits) < 0)
    result = select_value(
        is_equal(magnitude, 0), target_bits & SIGN_BIT | 1, bits + select_value(shrinks, -1, 1)
    )
    is_reached = is_equal(bits, target_bits) | is_equal(magnitude | target_magnitude, 0)
    result = select_value(is_reached, target, result.view(FLOAT32))
    return select_value(is_nan(x) | is_nan(target), math.nan, result)

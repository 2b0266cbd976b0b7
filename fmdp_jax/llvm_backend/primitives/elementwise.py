"""Primitives that apply a scalar function to each element."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np

from fmdp_jax.llvm_backend.arrays import Array, Index, Lazy, Splat, Stored
from fmdp_jax.llvm_backend.frames import Frame, count_reads_by_size, register_rule
from fmdp_jax.llvm_backend.graph import Equation, Variable
from fmdp_jax.llvm_backend.ir import (
    FLOAT32,
    Shape,
    Value,
    apply_operation,
    create_constant,
    is_equal,
    select_value,
)
from fmdp_jax.llvm_backend.primitives import arithmetic, transcendental


def _compute_cosine_of_arcsine(x: Value) -> Value:
    return apply_operation("sqrt", (1 - x) * (1 + x))


def _compute_cube_root(x: Value) -> Value:
    estimate = transcendental.compute_power(abs(x), create_constant(1 / 3, FLOAT32))
    refined = estimate - (estimate - abs(x) / estimate / estimate) / 3
    return arithmetic.copy_sign(select_value(arithmetic.is_nan(refined), estimate, refined), x)


CHEAP_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": arithmetic.add_values,
    "add_any": arithmetic.add_values,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "eq": is_equal,
    "ne": lambda x, y: ~is_equal(x, y),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt_to": lambda x, y: compute_order_key(x) < compute_order_key(y),
    "le_to": lambda x, y: compute_order_key(x) <= compute_order_key(y),
    "eq_to": lambda x, y: is_equal(compute_order_key(x), compute_order_key(y)),
    "min": arithmetic.compute_minimum,
    "max": arithmetic.compute_maximum,
    "clamp": lambda low, x, high: arithmetic.compute_minimum(
        arithmetic.compute_maximum(x, low), high
    ),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "sign": arithmetic.compute_sign,
    "is_finite": lambda x: abs(x) < math.inf,
    "floor": functools.partial(apply_operation, "floor"),
    "ceil": functools.partial(apply_operation, "ceil"),
    "population_count": functools.partial(apply_operation, "ctpop"),
    "clz": functools.partial(apply_operation, "ctlz"),
    "shift_left": functools.partial(arithmetic.shift_bits, direction="left"),
    "shift_right_logical": functools.partial(arithmetic.shift_bits, direction="logical"),
    "shift_right_arithmetic": functools.partial(arithmetic.shift_bits, direction="arithmetic"),
}
# Each with its cost, in cheap operations.
COSTLY_FUNCTIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "div": (arithmetic.divide_values, 4),
    "rem": (arithmetic.compute_remainder, 16),
    "sqrt": (functools.partial(apply_operation, "sqrt"), 6),
    "rsqrt": (lambda x: 1 / apply_operation("sqrt", x), 10),
    "nextafter": (arithmetic.compute_next_float, 20),
    "polynomial": (
        lambda x, *terms: functools.reduce(lambda total, term: total * x + term, terms[::-1]),
        10,
    ),
    "exp": (transcendental.compute_exp, 30),
    "exp2": (transcendental.compute_exp2, 30),
    "expm1": (transcendental.compute_expm1, 60),
    "logistic": (lambda x: 1 / (1 + transcendental.compute_exp(-x)), 35),
    "tanh": (transcendental.compute_tanh, 40),
    "sinh": (transcendental.compute_sinh, 70),
    "cosh": (transcendental.compute_cosh, 40),
    "log": (transcendental.compute_log, 35),
    "log2": (transcendental.compute_log2, 35),
    "log1p": (transcendental.compute_log1p, 45),
    "pow": (transcendental.compute_power, 120),
    "cbrt": (_compute_cube_root, 130),
    "sin": (transcendental.compute_sine, 100),
    "cos": (lambda x: transcendental.compute_sine(x, 1), 100),
    "tan": (lambda x: transcendental.compute_sine(x) / transcendental.compute_sine(x, 1), 110),
    "atan2": (transcendental.compute_atan2, 80),
    "atan": (lambda x: transcendental.compute_atan2(x, create_constant(1, FLOAT32)), 80),
    "asin": (lambda x: transcendental.compute_atan2(x, _compute_cosine_of_arcsine(x)), 90),
    "acos": (lambda x: transcendental.compute_atan2(_compute_cosine_of_arcsine(x), x), 90),
    "erf": (transcendental.compute_erf, 250),
    "erf_inv": (transcendental.compute_erf_inv, 100),
}


def compute_order_key(x: Value) -> Value:
    """An integer that sorts as `x` does in IEEE's total order."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(np.dtype(np.int32))
    return bits ^ (bits >> 31 & 0x7FFF_FFFF)


def map_elements(
    output: Variable, function: Callable[..., Value], operands: Sequence[Array], cost: int = 1
) -> Array:
    """Operands are scalars, or have the output's rank and are broadcast along axes of length 1."""
    shape = output.shape
    if all(isinstance(operand, Splat) for operand in operands):
        return Splat(function(*(operand.read(()) for operand in operands)), shape)

    def read_element(index: Index) -> Value:
        return function(*(x.read(_broadcast_index(index, shape, x.shape)) for x in operands))

    return Lazy(shape, output.dtype, read_element, operands, cost)


def _broadcast_index(index: Index, shape: Shape, operand_shape: Shape) -> Index:
    if operand_shape == shape:
        return index
    return tuple(x if length > 1 else 0 for x, length in zip(index, operand_shape, strict=False))


@register_rule(*CHEAP_FUNCTIONS, *COSTLY_FUNCTIONS, count_reads=count_reads_by_size)
def lower_function(frame: Frame, equation: Equation, *operands: Array) -> Array:
    name = equation.primitive
    function, cost = COSTLY_FUNCTIONS.get(name) or (CHEAP_FUNCTIONS[name], 1)
    return map_elements(equation.outputs[0], function, operands, cost)


@register_rule("mul", count_reads=count_reads_by_size)
def lower_multiply(frame: Frame, equation: Equation, *operands: Array) -> Array:
    (output,) = equation.outputs

    def multiply(*values: Value) -> Value:
        factors = (arithmetic.convert_value(value, output.dtype) for value in values)
        return arithmetic.multiply_values(*factors)

    return map_elements(output, multiply, operands)


@register_rule("integer_pow")
def lower_integer_power(frame: Frame, equation: Equation, operand: Array) -> Array:
    exponent = int(equation.parameters["y"])
    function = functools.partial(arithmetic.compute_integer_power, exponent=exponent)
    return map_elements(equation.outputs[0], function, [operand], exponent.bit_length())


@register_rule("round")
def lower_round(frame: Frame, equation: Equation, operand: Array) -> Array:
    to_even = equation.parameters["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    function = functools.partial(arithmetic.round_value, ties_to_even=to_even)
    return map_elements(equation.outputs[0], function, [operand])


@register_rule("convert_element_type")
def lower_convert(frame: Frame, equation: Equation, operand: Array) -> Array:
    (output,) = equation.outputs
    if output.dtype == operand.dtype:
        return operand
    return map_elements(output, lambda x: arithmetic.convert_value(x, output.dtype), [operand])


def _find_unsupported_bitcast(equation: Equation) -> str | None:
    widths = {variable.dtype.itemsize for variable in (*equation.inputs, *equation.outputs)}
    return "between dtypes of different widths" if len(widths) > 1 else None


@register_rule("bitcast_convert_type", find_unsupported=_find_unsupported_bitcast)
def lower_bitcast(frame: Frame, equation: Equation, operand: Array) -> Array:
    (output,) = equation.outputs
    return map_elements(output, lambda x: x.view(output.dtype), [operand])


@register_rule("select_n", count_reads=count_reads_by_size)
def lower_select(frame: Frame, equation: Equation, which: Array, *cases: Array) -> Array:
    if isinstance(which, Splat) and which.dtype == bool and len(cases) == 2:
        if which.value.is_constant:
            return cases[which.value.attribute]
        if_false, if_true = cases
        if (
            isinstance(if_true, Stored)
            and isinstance(if_false, Stored)
            and if_true.buffer is if_false.buffer
        ):
            return _select_writes(which.value, if_true, if_false)

    def select_case(which: Value, result: Value, *others: Value) -> Value:
        for number, other in enumerate(others, 1):
            result = select_value(which if which.dtype == bool else which >= number, other, result)
        return result

    return map_elements(equation.outputs[0], select_case, [which, *cases])


def _select_writes(predicate: Value, if_true: Stored, if_false: Stored) -> Stored:
    """A choice between two versions of a table is a choice of which writes take effect."""
    shared_count = 0
    for first, second in zip(if_true.writes, if_false.writes, strict=False):
        if first is not second:
            break
        shared_count += 1
    writes = (
        write._replace(predicate=write.predicate & condition)
        for version, condition in ((if_true, predicate), (if_false, ~predicate))
        for write in version.writes[shared_count:]
    )
    return Stored(if_true.buffer, if_true.shape, (*if_true.writes[:shared_count], *writes))

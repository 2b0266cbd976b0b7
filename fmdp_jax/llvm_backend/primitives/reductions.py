"""Reductions, matrix products, cumulative operations and sorts.

Terms are combined in index order. A result therefore depends neither on how a loop is unrolled nor
on trailing zeros.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fmdp_jax.llvm_backend.arrays import (
    MAX_REGISTERS,
    Array,
    Index,
    Stored,
    load_registers,
    pack_values,
    ravel_index,
    replace_axis,
)
from fmdp_jax.llvm_backend.folding import get_dtype_range
from fmdp_jax.llvm_backend.frames import Frame, register_rule
from fmdp_jax.llvm_backend.graph import Equation, Variable
from fmdp_jax.llvm_backend.ir import (
    INT32,
    Value,
    clamp_integer,
    create_constant,
    get_builder,
    is_equal,
    multiply_add,
    select_value,
)
from fmdp_jax.llvm_backend.loops import (
    choose_tile_size,
    iterate_tiles,
    reduce_elements,
    visit_elements,
)
from fmdp_jax.llvm_backend.primitives import arithmetic
from fmdp_jax.llvm_backend.primitives.elementwise import compute_order_key
from fmdp_jax.llvm_backend.primitives.shapes import slice_array, transpose_array

# Sorting compares every pair, which beats XLA up to about this length.
MAX_SORT_LENGTH = 1024

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "sum": arithmetic.add_values,
    "prod": arithmetic.multiply_values,
    "max": arithmetic.compute_maximum,
    "min": arithmetic.compute_minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def create_identity(operation: str, dtype: np.dtype) -> Value:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else get_dtype_range(dtype)
    return create_constant({"prod": 1, "max": low, "min": high, "and": -1}.get(operation, 0), dtype)


def _move_axes_last(array: Array, axes: Sequence[int], leading_axes: Sequence[int] = ()) -> Array:
    others = [axis for axis in range(len(array.shape)) if axis not in (*axes, *leading_axes)]
    return transpose_array(array, [*leading_axes, *others, *axes])


@register_rule(*(f"reduce_{name}" for name in COMBINERS))
def lower_reduce(frame: Frame, equation: Equation, array: Array) -> Array:
    name, shape = equation.primitive.removeprefix("reduce_"), equation.outputs[0].shape
    array = _move_axes_last(array, sorted(equation.parameters["axes"]))

    def accumulate(index: Index, reduced_index: Index, total: Value) -> list[Value]:
        return [COMBINERS[name](total, array.read(index + reduced_index))]

    identity = create_identity(name, array.dtype)
    return reduce_elements(
        equation.outputs[0], array.shape[len(shape) :], array.cost, lambda _: [identity], accumulate
    )


@register_rule("argmax", "argmin")
def lower_arg_reduce(frame: Frame, equation: Equation, array: Array) -> Array:
    """The first index of the extreme value, or of a NaN."""
    name, (output,) = equation.primitive.removeprefix("arg"), equation.outputs
    array = _move_axes_last(array, equation.parameters["axes"])

    def accumulate(index: Index, position: Index, best_index: Value, best: Value) -> list[Value]:
        value = array.read(index + position)
        is_better = ~(value <= best if name == "max" else best <= value) & is_equal(best, best)
        candidate = (create_constant(0) + position[0]).astype(output.dtype)
        return [
            select_value(is_better, candidate, best_index),
            select_value(is_better, value, best),
        ]

    state = [create_constant(0, output.dtype), create_identity(name, array.dtype)]
    return reduce_elements(output, array.shape[-1:], array.cost + 4, lambda _: state, accumulate)


def _count_product_reads(equation: Equation, position: int) -> float:
    contracted_axes = equation.parameters["dimension_numbers"][0][position]
    operand = equation.inputs[position]
    term_count = math.prod(operand.shape[axis] for axis in contracted_axes)
    return equation.outputs[0].size * term_count / max(operand.size, 1)


@register_rule("dot_general", count_reads=_count_product_reads)
def lower_dot(frame: Frame, equation: Equation, left: Array, right: Array) -> Array:
    (output,), (contracted, batched) = equation.outputs, equation.parameters["dimension_numbers"]
    left = _move_axes_last(left, contracted[0], batched[0])
    right = _move_axes_last(right, contracted[1], batched[1])
    batch_rank, left_rank = len(batched[0]), len(left.shape) - len(contracted[0])

    def accumulate(index: Index, term_index: Index, total: Value) -> list[Value]:
        factors = (
            left.read(index[:left_rank] + term_index),
            right.read(index[:batch_rank] + index[left_rank:] + term_index),
        )
        x, y = (arithmetic.convert_value(factor, output.dtype) for factor in factors)
        if output.dtype.kind == "f":
            return [multiply_add(x, y, total)]
        return [arithmetic.add_values(total, arithmetic.multiply_values(x, y))]

    zero, cost = create_constant(0, output.dtype), left.cost + right.cost + 1
    return reduce_elements(output, left.shape[left_rank:], cost, lambda _: [zero], accumulate)


class _ResultWriter:
    """Collects an array that is written element by element: in registers if it is small."""

    def __init__(self, output: Variable) -> None:
        self.output, self.values = output, dict[int, Value]()
        self.buffer = get_builder().allocate_buffer(output.size, output.dtype)

    def write(self, index: Index, value: Value) -> None:
        offset = ravel_index(index, self.output.shape)
        get_builder().store(self.buffer, offset, value)
        if isinstance(offset, int):
            self.values[offset] = value

    def finish(self) -> Array:
        shape, size = self.output.shape, self.output.size
        if len(self.values) == size <= MAX_REGISTERS:
            return pack_values([self.values[x] for x in range(size)], shape, self.output.dtype)
        return Stored(self.buffer, shape)


@register_rule("cumsum", "cumprod", "cummax", "cummin")
def lower_cumulative(frame: Frame, equation: Equation, array: Array) -> Array:
    name, axis = equation.primitive.removeprefix("cum"), equation.parameters["axis"]
    length, writer = array.shape[axis], _ResultWriter(equation.outputs[0])

    def scan_line(line_index: Index) -> None:
        def build_tile(positions: list[Index], totals: list[Value]) -> list[Value]:
            (total,) = totals
            for (position,) in positions:
                position = length - 1 - position if equation.parameters["reverse"] else position
                index = replace_axis(line_index, axis, position)
                total = COMBINERS[name](total, array.read(index))
                writer.write(index, total)
            return [total]

        tile_size = choose_tile_size(length, array.cost + 2)
        iterate_tiles((length,), tile_size, build_tile, [create_identity(name, array.dtype)])

    visit_elements(replace_axis(array.shape, axis, 1), length * (array.cost + 2), scan_line)
    return writer.finish()


def _find_unsupported_sort(equation: Equation) -> str | None:
    axis = equation.parameters["dimension" if equation.primitive == "sort" else "axis"]
    length = equation.inputs[0].shape[axis]
    return f"over {length:,} > {MAX_SORT_LENGTH:,} elements" if length > MAX_SORT_LENGTH else None


def _sort_arrays(
    arrays: Sequence[Callable[[Index], Value]],
    outputs: Sequence[Variable],
    axis: int,
    read_keys: Callable[[Index], list[Value]],
) -> list[Array]:
    """A stable sort: an element's rank is the number of elements that precede it."""
    shape = outputs[0].shape

    def count_preceding(index: Index, position: Index, rank: Value) -> list[Value]:
        precedes = create_constant(0) + position[0] < index[axis]
        other_keys = read_keys(replace_axis(index, axis, position[0]))
        for other, own in reversed(list(zip(other_keys, read_keys(index), strict=True))):
            precedes = (other < own) | is_equal(other, own) & precedes
        return [rank + precedes.astype(INT32)]

    ranks = reduce_elements(
        Variable(shape, INT32), (shape[axis],), 12, lambda _: [create_constant(0)], count_preceding
    )
    writers = list(map(_ResultWriter, outputs))

    def move_element(index: Index) -> None:
        target = replace_axis(index, axis, clamp_integer(ranks.read(index), 0, shape[axis] - 1))
        for writer, read in zip(writers, arrays, strict=True):
            writer.write(target, read(index))

    visit_elements(shape, 8 * len(arrays), move_element)
    return [writer.finish() for writer in writers]


SORT_OPTIONS: dict[str, Any] = {
    "count_reads": lambda equation, position: math.inf,
    "find_unsupported": _find_unsupported_sort,
}


@register_rule("sort", **SORT_OPTIONS)
def lower_sort(frame: Frame, equation: Equation, *arrays: Array) -> list[Array]:
    def read_key(array: Array, index: Index) -> Value:
        # JAX treats the two zeros as equal, and puts every NaN last.
        x = array.read(index)
        if x.dtype.kind != "f":
            return x
        key = select_value(is_equal(x, 0), 0, compute_order_key(x))
        return select_value(arithmetic.is_nan(x), get_dtype_range(INT32)[1], key)

    keys, axis = arrays[: equation.parameters["num_keys"]], equation.parameters["dimension"]
    readers = [array.read for array in arrays]
    return _sort_arrays(readers, equation.outputs, axis, lambda i: [read_key(x, i) for x in keys])


@register_rule("top_k", **SORT_OPTIONS)
def lower_top_k(frame: Frame, equation: Equation, array: Array) -> list[Array]:
    axis, origin = equation.parameters["axis"], (0,) * len(array.shape)
    ranked = _sort_arrays(
        [array.read, lambda index: create_constant(0) + index[axis]],
        [Variable(array.shape, output.dtype) for output in equation.outputs],
        axis,
        lambda index: [~compute_order_key(array.read(index))],
    )
    return [load_registers(slice_array(x, equation.outputs[0].shape, origin)) for x in ranked]

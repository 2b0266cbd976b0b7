"""Primitives that create or rearrange elements. Most only map indices, and cost nothing."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from fmdp_jax.llvm_backend.arrays import (
    MAX_REGISTERS,
    Array,
    Index,
    Lazy,
    Registers,
    Splat,
    Stored,
    pack_values,
    replace_axis,
)
from fmdp_jax.llvm_backend.frames import (
    Frame,
    alias_first_operand,
    count_reads_by_size,
    register_rule,
)
from fmdp_jax.llvm_backend.graph import Equation, Variable
from fmdp_jax.llvm_backend.ir import Shape, Value, create_constant, get_builder
from fmdp_jax.llvm_backend.loops import copy_array, write_region


def create_view(array: Array, shape: Shape, map_index: Callable[[Index], Index]) -> Array:
    if isinstance(array, Splat):
        return array.reshape(shape)
    return Lazy(shape, array.dtype, lambda index: array.read(map_index(index)), [array])


def slice_array(array: Array, shape: Shape, starts: Index, strides: Index | None = None) -> Array:
    if shape == array.shape:
        return array
    axes = list(zip(starts, strides or [1] * len(shape), strict=True))
    return create_view(
        array, shape, lambda index: tuple(s + x * k for x, (s, k) in zip(index, axes, strict=True))
    )


def take_row(array: Array, coordinate: Value | int, axis: int = 0) -> Array:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    return create_view(array, shape, lambda index: (*index[:axis], coordinate, *index[axis:]))


def transpose_array(array: Array, permutation: Sequence[int]) -> Array:
    inverse = np.argsort(permutation).tolist()
    if inverse == sorted(inverse):
        return array
    shape = tuple(array.shape[axis] for axis in permutation)
    return create_view(array, shape, lambda index: tuple(index[axis] for axis in inverse))


def concatenate_arrays(arrays: Sequence[Array], output: Variable, axis: int) -> Array:
    is_evaluated = all(x.size <= MAX_REGISTERS or isinstance(x, Registers) for x in arrays)
    if is_evaluated or output.size <= MAX_REGISTERS:
        parts = [np.array(array.read_all(), object).reshape(array.shape) for array in arrays]
        return pack_values(np.concatenate(parts, axis).ravel().tolist(), output.shape, output.dtype)
    result = Stored(get_builder().allocate_buffer(output.size, output.dtype), output.shape)
    starts = itertools.accumulate((array.shape[axis] for array in arrays), initial=0)
    for array, start in zip(arrays, starts, strict=False):
        write_region(result, array, functools.partial(_shift_index, axis, start))
    return result


def _shift_index(axis: int, distance: int, index: Index) -> Index:
    return replace_axis(index, axis, index[axis] + distance)


@register_rule("iota")
def lower_iota(frame: Frame, equation: Equation) -> Array:
    (output,), axis = equation.outputs, equation.parameters["dimension"]
    return Lazy(
        output.shape, output.dtype, lambda i: (create_constant(0) + i[axis]).astype(output.dtype)
    )


@register_rule("empty")
def lower_empty(frame: Frame, equation: Equation) -> Array:
    (output,) = equation.outputs
    return Splat(create_constant(0, output.dtype), output.shape)


@register_rule("reshape", "squeeze", aliases=alias_first_operand)
def lower_reshape(frame: Frame, equation: Equation, array: Array) -> Array:
    if equation.primitive == "reshape" and equation.parameters["dimensions"]:
        array = transpose_array(array, equation.parameters["dimensions"])
    return array.reshape(equation.outputs[0].shape)


@register_rule("broadcast_in_dim", count_reads=count_reads_by_size)
def lower_broadcast(frame: Frame, equation: Equation, array: Array) -> Array:
    (output,), axes = equation.outputs, equation.parameters["broadcast_dimensions"]
    if output.size == array.size and list(axes) == sorted(axes):
        return array.reshape(output.shape)
    pairs = list(zip(axes, array.shape, strict=True))
    return create_view(
        array, output.shape, lambda i: tuple(i[axis] if length > 1 else 0 for axis, length in pairs)
    )


@register_rule("tile", count_reads=count_reads_by_size)
def lower_tile(frame: Frame, equation: Equation, array: Array) -> Array:
    def map_index(index: Index) -> Index:
        return tuple(x % length for x, length in zip(index, array.shape, strict=True))

    return create_view(array, equation.outputs[0].shape, map_index)


@register_rule("transpose")
def lower_transpose(frame: Frame, equation: Equation, array: Array) -> Array:
    return transpose_array(array, equation.parameters["permutation"])


@register_rule("rev")
def lower_reverse(frame: Frame, equation: Equation, array: Array) -> Array:
    axes = equation.parameters["dimensions"]

    def map_index(index: Index) -> Index:
        return tuple(array.shape[a] - 1 - x if a in axes else x for a, x in enumerate(index))

    return create_view(array, array.shape, map_index)


@register_rule("slice", count_reads=count_reads_by_size)
def lower_slice(frame: Frame, equation: Equation, array: Array) -> Array:
    starts, strides = (equation.parameters[name] or () for name in ("start_indices", "strides"))
    shape = equation.outputs[0].shape
    return slice_array(array, shape, tuple(map(int, starts)), tuple(map(int, strides)))


@register_rule("split")
def lower_split(frame: Frame, equation: Equation, array: Array) -> list[Array]:
    axis, origin = equation.parameters["axis"], (0,) * len(array.shape)
    starts = itertools.accumulate((output.shape[axis] for output in equation.outputs), initial=0)
    return [
        slice_array(array, output.shape, replace_axis(origin, axis, start))
        for output, start in zip(equation.outputs, starts, strict=False)
    ]


@register_rule("unstack")
def lower_unstack(frame: Frame, equation: Equation, array: Array) -> list[Array]:
    axis = equation.parameters["axis"]
    return [take_row(array, coordinate, axis) for coordinate in range(array.shape[axis])]


@register_rule("concatenate")
def lower_concatenate(frame: Frame, equation: Equation, *arrays: Array) -> Array:
    return concatenate_arrays(arrays, equation.outputs[0], equation.parameters["dimension"])


@register_rule("stack")
def lower_stack(frame: Frame, equation: Equation, *arrays: Array) -> Array:
    (output,), axis = equation.outputs, equation.parameters["axis"]
    row_shape = replace_axis(output.shape, axis, 1)
    return concatenate_arrays([array.reshape(row_shape) for array in arrays], output, axis)


@register_rule("pad")
def lower_pad(frame: Frame, equation: Equation, array: Array, padding: Array) -> Array:
    (output,), value = equation.outputs, padding.read(())
    if not output.shape:
        return array
    # Along each axis, the coordinates that negative padding leaves, and where they go.
    sources, targets = [], []
    for length, new_length, (low, _, interior) in zip(
        array.shape, output.shape, equation.parameters["padding_config"], strict=True
    ):
        stride = int(interior) + 1
        first, end = max(-(low // stride), 0), min(-((low - new_length) // stride), length)
        sources.append(range(first, max(first, end)))
        targets.append((int(low + first * stride), stride))
    retained = slice_array(array, tuple(map(len, sources)), tuple(x.start for x in sources))
    if output.size <= MAX_REGISTERS:
        values = np.full(output.shape, np.array([value], object).reshape(()))
        region = tuple(
            slice(start, start + length * stride, stride)
            for (start, stride), length in zip(targets, retained.shape, strict=True)
        )
        values[region] = np.array(retained.read_all(), object).reshape(retained.shape)
        return pack_values(values.ravel().tolist(), output.shape, output.dtype)
    result = copy_array(Splat(value, output.shape))
    write_region(
        result, retained, lambda i: tuple(s + x * k for x, (s, k) in zip(i, targets, strict=True))
    )
    return result

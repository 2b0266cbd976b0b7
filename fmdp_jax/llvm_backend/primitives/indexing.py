"""Reads and writes at dynamic indices. As in XLA, an index out of bounds is clamped or dropped."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.lax import GatherScatterMode

from fmdp_jax.llvm_backend.arrays import (
    Array,
    Index,
    Lazy,
    Registers,
    Splat,
    Stored,
    Write,
    iterate_indices,
    ravel_index,
)
from fmdp_jax.llvm_backend.frames import (
    Frame,
    alias_first_operand,
    count_reads_by_size,
    lower_graph,
    register_rule,
)
from fmdp_jax.llvm_backend.graph import Equation, Variable
from fmdp_jax.llvm_backend.ir import (
    BOOL,
    INT32,
    Value,
    clamp_integer,
    create_constant,
    get_builder,
    is_equal,
    select_value,
)
from fmdp_jax.llvm_backend.loops import copy_array, reduce_elements, visit_elements
from fmdp_jax.llvm_backend.primitives.shapes import slice_array

# Each later read compares its offset with every pending write.
MAX_PENDING_WRITES = 32
# Up to this many elements, comparing an update's index with each is quicker than a store.
MAX_SELECTED = 16
INDEXING_COST = 16


class Location(NamedTuple):
    """An element of the indexed array, and whether its window is in bounds.

    `unclamped` is set where an index equals it only if it is this element and is in bounds.
    """

    element: Index
    is_in_bounds: Value
    unclamped: Index | None = None


# From an index of the gathered elements or of the updates, to that element's location.
type Locator = Callable[[Index], Location]


def clamp_start(start: Value, last_start: int) -> tuple[Value, Value]:
    """`start` clamped to `[0, last_start]` as an int32, and whether it was in that range."""
    start = start.astype(INT32) if start.dtype.itemsize < 4 else start
    clamped = clamp_integer(start, 0, last_start)
    return clamped.astype(INT32), is_equal(clamped, start)


def _build_locator(
    array: Array,
    indices: Array,
    window_sizes: Sequence[int],
    dimension_numbers: Iterable[Sequence[int]],
) -> Locator:
    """Gather's and scatter's dimension numbers have the same five fields, under other names."""
    window_axes, collapsed_axes, indexed_axes, batch_axes, index_batch_axes = dimension_numbers
    kept_axes = [a for a in range(len(array.shape)) if a not in (*collapsed_axes, *batch_axes)]

    def locate(index: Index) -> Location:
        batch_index = tuple(x for axis, x in enumerate(index) if axis not in window_axes)
        coordinates: list[Any] = [0] * len(array.shape)
        is_in_bounds, starts = create_constant(True, BOOL), {}
        for position, axis in enumerate(indexed_axes):
            start = starts[axis] = indices.read((*batch_index, position))
            coordinates[axis], is_valid = clamp_start(start, array.shape[axis] - window_sizes[axis])
            is_in_bounds &= is_valid
        for axis, index_axis in zip(batch_axes, index_batch_axes, strict=True):
            coordinates[axis] = batch_index[index_axis]
        for axis, window_axis in zip(kept_axes, window_axes, strict=True):
            coordinates[axis] += index[window_axis]
        is_pointwise = indices.dtype == INT32 and all(window_sizes[axis] == 1 for axis in starts)
        unclamped = tuple(starts.get(axis, x) for axis, x in enumerate(coordinates))
        return Location(tuple(coordinates), is_in_bounds, unclamped if is_pointwise else None)

    return locate


def _clamp_starts(array: Array, shape: Sequence[int], starts: Sequence[Array]) -> Index:
    axes = zip(starts, array.shape, shape, strict=True)
    return tuple(clamp_start(start.read(()), length - size)[0] for start, length, size in axes)


@register_rule("dynamic_slice", count_reads=count_reads_by_size)
def lower_dynamic_slice(frame: Frame, equation: Equation, array: Array, *starts: Array) -> Array:
    shape = equation.outputs[0].shape
    return slice_array(array, shape, _clamp_starts(array, shape, starts))


def _find_unsupported_mode(equation: Equation) -> str | None:
    return "in one-hot mode" if equation.parameters["mode"] == GatherScatterMode.ONE_HOT else None


@register_rule("gather", count_reads=count_reads_by_size, find_unsupported=_find_unsupported_mode)
def lower_gather(frame: Frame, equation: Equation, array: Array, indices: Array) -> Array:
    (output,), parameters = equation.outputs, equation.parameters
    sizes = list(map(int, parameters["slice_sizes"]))
    locate = _build_locator(array, indices, sizes, parameters["dimension_numbers"])

    def read_element(index: Index) -> Value:
        source_index, is_in_bounds, _ = locate(index)
        if parameters["mode"] != GatherScatterMode.FILL_OR_DROP:
            return array.read(source_index)
        fill_value = 0 if parameters["fill_value"] is None else parameters["fill_value"]
        return select_value(is_in_bounds, array.read(source_index), fill_value)

    is_static = isinstance(indices, Registers) and all(x.is_constant for x in indices.values)
    cost = 0 if is_static else INDEXING_COST // min(max(math.prod(sizes), 1), 4)
    return Lazy(output.shape, output.dtype, read_element, [array, indices], cost)


@register_rule("dynamic_update_slice", aliases=alias_first_operand)
def lower_update_slice(
    frame: Frame, equation: Equation, array: Array, updates: Array, *starts: Array
) -> Array:
    if updates.shape == array.shape:
        return updates
    origin, is_in_bounds = _clamp_starts(array, updates.shape, starts), create_constant(True, BOOL)

    def locate(index: Index) -> Location:
        return Location(tuple(x + y for x, y in zip(origin, index, strict=True)), is_in_bounds)

    return _scatter_updates(frame, equation, array, updates, [], {}, locate)


@register_rule(
    *("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
    aliases=alias_first_operand,
    find_unsupported=_find_unsupported_mode,
)
def lower_scatter(
    frame: Frame, equation: Equation, array: Array, indices: Array, updates: Array
) -> Array:
    numbers = equation.parameters["dimension_numbers"]
    window_lengths = (updates.shape[axis] for axis in numbers.update_window_dims)
    collapsed_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if a in collapsed_axes else next(window_lengths) for a in range(len(array.shape))]
    inputs = [indices]

    def locate(index: Index) -> Location:
        location = _build_locator(array, inputs[0], sizes, numbers)(index)
        is_clipped = equation.parameters["mode"] == GatherScatterMode.CLIP
        return Location(location.element, create_constant(True, BOOL)) if is_clipped else location

    index_axes = [a for a in range(len(updates.shape)) if a not in numbers.update_window_dims]
    update_batch_axes = (index_axes[axis] for axis in numbers.scatter_indices_batching_dims)
    batch_axes = dict(zip(update_batch_axes, numbers.operand_batching_dims, strict=True))
    return _scatter_updates(frame, equation, array, updates, inputs, batch_axes, locate)


def _scatter_updates(
    frame: Frame,
    equation: Equation,
    array: Array,
    updates: Array,
    indices: list[Array],
    batch_axes: dict[int, int],
    locate: Locator,
) -> Array:
    """Apply the updates in row-major order. `locate` reads `indices`, which may be replaced.

    `batch_axes` maps each batch axis of `updates` to that of `array`.
    """
    combiner = equation.parameters.get("update_jaxpr")

    def combine(read_old: Callable[[], Value], index: Index) -> Value:
        if combiner is None:
            return updates.read(index)
        return lower_graph(combiner, [Splat(read_old()), Splat(updates.read(index))])[0].read(())

    if updates.size == 0:
        return array
    if array.size <= MAX_SELECTED * math.prod(array.shape[axis] for axis in batch_axes.values()):
        return _scatter_by_selection(
            equation.outputs[0], array, updates, batch_axes, locate, combine
        )
    if not isinstance(array, Stored):
        array = frame.store_array(array, equation.outputs[0], [updates, *indices])
    if len(array.writes) + updates.size <= MAX_PENDING_WRITES:
        is_live = array.buffer in frame.get_live_buffers([updates, *indices])
        if is_live or not array.buffer.is_writable:
            for index in iterate_indices(updates.shape):
                target, is_in_bounds, _ = locate(index)
                value = combine(functools.partial(array.read, target), index)
                write = Write(ravel_index(target, array.shape), value, is_in_bounds)
                array = Stored(array.buffer, array.shape, (*array.writes, write))
            return array

    if array.buffer in updates.buffers:
        updates = copy_array(updates)
    indices[:] = [copy_array(x) if array.buffer in x.buffers else x for x in indices]
    result = frame.acquire_buffer(array, equation.outputs[0], [updates, *indices])

    def write_element(index: Index) -> None:
        target, is_in_bounds, _ = locate(index)
        value = combine(functools.partial(result.read, target), index)
        get_builder().store(result.buffer, ravel_index(target, result.shape), value, is_in_bounds)

    cost = updates.cost + sum(x.cost + INDEXING_COST for x in indices)
    visit_elements(updates.shape, cost, write_element)
    return result


def _scatter_by_selection(
    output: Variable,
    array: Array,
    updates: Array,
    batch_axes: dict[int, int],
    locate: Locator,
    combine: Callable[[Callable[[], Value], Index], Value],
) -> Array:
    """Each element takes those updates of its batch that name it."""
    batch_shape = tuple(1 if a in batch_axes else n for a, n in enumerate(updates.shape))

    def accumulate(position: Index, index: Index, value: Value) -> list[Value]:
        index = tuple(
            position[batch_axes[a]] if a in batch_axes else x for a, x in enumerate(index)
        )
        target, is_in_bounds, unclamped = locate(index)
        matches = map(is_equal, unclamped or target, position, strict=True)
        is_hit = functools.reduce(operator.and_, matches, is_in_bounds | bool(unclamped))
        return [
            select_value(is_hit, combine(lambda: value, index), value) if is_hit.high else value
        ]

    return reduce_elements(
        output, batch_shape, 2 + updates.cost, lambda i: [array.read(i)], accumulate
    )

"""The forms that an array takes during lowering. Each builds the IR that reads one element."""

import abc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmdp_jax.llvm_backend.ir import (
    Buffer,
    Shape,
    Value,
    create_constant,
    get_builder,
    is_equal,
    select_value,
)

# An array with at most this many elements is kept in registers.
MAX_REGISTERS = 32
# A dynamic index with at most this many possible values is resolved by comparisons.
MAX_CANDIDATES = 8
# The most operations that an array expression is unrolled into.
MAX_UNROLLED_COST = 400

# Each coordinate is an int, or a Value of dtype int32.
type Index = tuple[Any, ...]


class Array(abc.ABC):
    """An immutable array.

    Attributes:
        buffers: The writable buffers that `read` loads from. They must not change while it lives.
        cost: Roughly how many operations `read` builds.
        depth: How deeply `read` recurses.
    """

    buffers: frozenset[Buffer] = frozenset()
    cost = 0
    depth = 0

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)

    @abc.abstractmethod
    def read(self, index: Index) -> Value: ...

    @abc.abstractmethod
    def reshape(self, shape: Shape) -> Array: ...

    def read_all(self) -> list[Value]:
        return [self.read(index) for index in iterate_indices(self.shape)]


class Splat(Array):
    """One value, repeated."""

    def __init__(self, value: Value, shape: Shape = ()) -> None:
        super().__init__(shape, value.dtype)
        self.value = value

    def read(self, index: Index) -> Value:
        return self.value

    def reshape(self, shape: Shape) -> Array:
        return Splat(self.value, shape)


class Registers(Array):
    """A value for each element, in row-major order."""

    def __init__(self, values: Sequence[Value], shape: Shape, dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self.values = list(values)
        self._spill_buffer: Buffer | None = None

    def read(self, index: Index) -> Value:
        dynamic_axes = [axis for axis, x in enumerate(index) if type(x) is Value]
        if not dynamic_axes:
            return self.values[ravel_index(index, self.shape)]
        candidates = [self._list_candidates(index[axis], axis) for axis in dynamic_axes]
        # A loop would repeat the comparisons, whereas the spill happens once, before it.
        is_in_loop = any(_depends_on_counter(index[axis]) for axis in dynamic_axes)
        if is_in_loop or math.prod(map(len, candidates)) > MAX_CANDIDATES:
            return get_builder().load(self._spill(), ravel_index(index, self.shape))
        axis = dynamic_axes[0]
        result, *others = (self.read(replace_axis(index, axis, x)) for x in candidates[0])
        for candidate, value in zip(candidates[0][1:], others, strict=True):
            result = select_value(is_equal(index[axis], candidate), value, result)
        return result

    def reshape(self, shape: Shape) -> Array:
        return Registers(self.values, shape, self.dtype)

    def read_all(self) -> list[Value]:
        return list(self.values)

    def _list_candidates(self, coordinate: Value, axis: int) -> range:
        last = self.shape[axis] - 1
        return range(min(max(coordinate.low, 0), last), min(max(coordinate.high, 0), last) + 1)

    def _spill(self) -> Buffer:
        builder = get_builder()
        if all(value.is_constant for value in self.values):
            numbers = np.array([value.attribute for value in self.values], self.dtype)
            return builder.create_constant_buffer(numbers)
        if self._spill_buffer is None:
            with builder.enter_block(max((x.block for x in self.values), key=lambda b: b.depth)):
                self._spill_buffer = builder.allocate_buffer(self.size, self.dtype)
                for offset, value in enumerate(self.values):
                    builder.store(self._spill_buffer, offset, value)
        return self._spill_buffer


def _depends_on_counter(value: Value, depth: int = 3) -> bool:
    """Whether `value` follows the counter of the innermost loop."""
    if value.operation == "carry":
        return value.attribute.trip_count is not None and value is value.attribute.carries[0]
    is_affine = depth > 0 and value.operation in ("add", "sub", "mul", "div", "rem")
    return is_affine and any(_depends_on_counter(x, depth - 1) for x in value.operands)


class Write(NamedTuple):
    offset: Any
    value: Value
    predicate: Value


class Stored(Array):
    """The contents of a buffer, with pending `writes`.

    A write stays pending for as long as another array needs the buffer's old contents, so reading
    the old version of a table never copies it.
    """

    def __init__(self, buffer: Buffer, shape: Shape, writes: tuple[Write, ...] = ()) -> None:
        super().__init__(shape, buffer.dtype)
        self.buffer, self.writes, self.cost = buffer, writes, 1 + 2 * len(writes)
        self.buffers = frozenset([buffer] if buffer.is_writable else [])

    def read(self, index: Index) -> Value:
        offset = ravel_index(index, self.shape)
        value = get_builder().load(self.buffer, offset)
        for write in self.writes:
            is_written = write.predicate & is_equal(offset, write.offset)
            value = select_value(is_written, write.value, value)
        return value

    def reshape(self, shape: Shape) -> Array:
        return Stored(self.buffer, shape, self.writes)

    def apply_writes(self, buffer: Buffer) -> Stored:
        """Store the pending writes in `buffer`, which holds the old contents."""
        for write in self.writes:
            get_builder().store(buffer, *write)
        return Stored(buffer, self.shape)


class Lazy(Array):
    """An expression that is evaluated where it is read, and so fuses into its consumer's loop."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        function: Callable[[Index], Value],
        operands: Sequence[Array] = (),
        cost: int = 0,
    ) -> None:
        super().__init__(shape, dtype)
        self.function = function
        self.buffers = collect_buffers(operands)
        self.cost = cost + sum(operand.cost for operand in operands)
        self.depth = 1 + max((operand.depth for operand in operands), default=0)

    def read(self, index: Index) -> Value:
        return self.function(index)

    def reshape(self, shape: Shape) -> Array:
        # Axes are matched in the smallest groups of equal size, so most reshapes need no division.
        groups = _match_axes(self.shape, shape)

        def read_element(index: Index) -> Value:
            parts = (
                unravel_offset(ravel_index(index[new_axes], shape[new_axes]), self.shape[old_axes])
                for old_axes, new_axes in groups
            )
            return self.read(tuple(itertools.chain.from_iterable(parts)))

        return Lazy(shape, self.dtype, read_element, [self])


def _match_axes(old_shape: Shape, new_shape: Shape) -> list[tuple[slice, slice]]:
    old_ends, new_ends = (
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)}
        for shape in (old_shape, new_shape)
    )
    ends = [(end, new_ends[size]) for size, end in old_ends.items() if size in new_ends]
    return [
        (slice(start[0], end[0]), slice(start[1], end[1]))
        for start, end in itertools.pairwise([(0, 0), *ends])
    ]


def create_constant_array(array: np.ndarray) -> Array:
    if array.size <= MAX_REGISTERS:
        values = [create_constant(number, array.dtype) for number in array.ravel().tolist()]
        return pack_values(values, array.shape, array.dtype)
    return Stored(get_builder().create_constant_buffer(array), array.shape)


def pack_values(values: Sequence[Value], shape: Shape, dtype: np.dtype) -> Array:
    return Splat(values[0], shape) if len(set(values)) == 1 else Registers(values, shape, dtype)


def load_registers(array: Array) -> Array:
    """Evaluate `array` now if it is small and cheap. Otherwise return it unchanged."""
    is_small = array.size <= MAX_REGISTERS and array.size * array.cost <= MAX_UNROLLED_COST
    if isinstance(array, Lazy | Stored) and (is_small or array.size == 1):
        return pack_values(array.read_all(), array.shape, array.dtype)
    return array


def collect_buffers(arrays: Iterable[Array]) -> frozenset[Buffer]:
    return frozenset().union(*(array.buffers for array in arrays))


def iterate_indices(shape: Shape) -> Iterator[Index]:
    return itertools.product(*map(range, shape))


def ravel_index(index: Index, shape: Shape) -> Any:
    offset = 0
    for coordinate, length in zip(index, shape, strict=True):
        offset = offset * length + coordinate
    return offset


def unravel_offset(offset: Any, shape: Shape) -> Index:
    coordinates = []
    for length in shape[:0:-1]:
        coordinates.append(offset % length)
        offset = offset // length
    return (offset, *coordinates[::-1])[: len(shape)]


def replace_axis(index: Index, axis: int, coordinate: Any) -> Index:
    return (*index[:axis], coordinate, *index[axis + 1 :])

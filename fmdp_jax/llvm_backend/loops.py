"""Loop nests over arrays, and the evaluation of arrays into buffers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fmdp_jax.llvm_backend.arrays import (
    MAX_REGISTERS,
    Array,
    Index,
    Splat,
    Stored,
    collect_buffers,
    iterate_indices,
    pack_values,
    ravel_index,
)
from fmdp_jax.llvm_backend.graph import Variable
from fmdp_jax.llvm_backend.ir import Buffer, Shape, Store, Value, get_builder

# A loop nest is unrolled if that takes at most FULL_UNROLL_COST operations. Otherwise its body is
# unrolled to about BODY_COST operations.
FULL_UNROLL_COST, BODY_COST = 192, 48
# The elements of one store, where a buffer is filled with one value.
FILL_COUNT = 8
MAX_ACCUMULATORS = 8

type TileBody = Callable[[list[Index], list[Value]], Sequence[Value]]


def choose_tile_size(size: int, cost: int) -> int:
    if size * cost <= FULL_UNROLL_COST:
        return max(size, 1)
    return 1 << min(max(BODY_COST // cost, 1), 8).bit_length() - 1


def iterate_tiles(
    shape: Shape, tile_size: int, build_tile: TileBody, carries: Sequence[Value] = ()
) -> list[Value]:
    """Visit `shape` in row-major order, with at most `tile_size` indices in each loop body."""
    repeat = get_builder().build_counted_loop

    def visit_axes(prefix: Index, carries: Sequence[Value]) -> list[Value]:
        length, *inner_shape = shape[len(prefix) :]
        if math.prod(inner_shape) > tile_size:
            return repeat(length, carries, lambda i, values: visit_axes((*prefix, i), values))

        def visit_rows(first: Value | int, row_count: int, values: list[Value]) -> list[Value]:
            rows = iterate_indices((row_count, *inner_shape))
            return list(build_tile([(*prefix, first + row, *rest) for row, *rest in rows], values))

        row_count = tile_size // math.prod(inner_shape)
        tile_count, remainder = divmod(length, row_count)
        values = repeat(tile_count, carries, lambda i, x: visit_rows(i * row_count, row_count, x))
        return visit_rows(length - remainder, remainder, values) if remainder else values

    if 0 in shape:
        return list(carries)
    return visit_axes((), carries) if shape else list(build_tile([()], list(carries)))


def visit_elements(shape: Shape, cost: int, visit: Callable[[Index], object]) -> None:
    def build_tile(indices: list[Index], _: list[Value]) -> list[Value]:
        for index in indices:
            visit(index)
        return []

    iterate_tiles(shape, choose_tile_size(math.prod(shape), cost + 1), build_tile)


def reduce_elements(
    output: Variable,
    reduced_shape: Shape,
    cost: int,
    initialise: Callable[[Index], Sequence[Value]],
    accumulate: Callable[..., Sequence[Value]],
) -> Array:
    """For each index of `output`, fold over `reduced_shape`, and take the state's first item.

    `accumulate` maps the output's index, the reduced index and the state's items to the new state.
    Several outputs are folded together, so that they share loads and hide each other's latency.
    """
    builder, shape = get_builder(), output.shape

    def reduce_tile(indices: list[Index]) -> list[Value]:
        initial = [value for index in indices for value in initialise(index)]
        width = len(initial) // len(indices)

        def build_tile(reduced_indices: list[Index], values: list[Value]) -> list[Value]:
            states: Iterable[Sequence[Value]] = itertools.batched(values, width, strict=True)
            for x in reduced_indices:
                states = [
                    accumulate(i, x, *state) for i, state in zip(indices, states, strict=True)
                ]
            return [value for state in states for value in state]

        tile_size = choose_tile_size(math.prod(reduced_shape), (cost + 1) * len(indices))
        return iterate_tiles(reduced_shape, tile_size, build_tile, initial)[::width]

    tile_size = max(min(MAX_ACCUMULATORS, FULL_UNROLL_COST // 2 // (cost + 1)), 1)
    if output.size <= min(MAX_REGISTERS, 2 * tile_size):
        tiles = itertools.batched(iterate_indices(shape), tile_size, strict=False)
        return pack_values(
            [x for tile in tiles for x in reduce_tile(list(tile))], shape, output.dtype
        )
    buffer = builder.allocate_buffer(output.size, output.dtype)

    def store_tile(indices: list[Index], _: list[Value]) -> list[Value]:
        for index, value in zip(indices, reduce_tile(indices), strict=True):
            builder.store(buffer, ravel_index(index, shape), value)
        return []

    iterate_tiles(shape, tile_size, store_tile)
    return Stored(buffer, shape)


def write_region(target: Stored, source: Array, map_index: Callable[[Index], Index]) -> None:
    """Copy each element of `source` to the index of `target` that `map_index` gives."""

    def copy_element(index: Index) -> None:
        offset = ravel_index(map_index(index), target.shape)
        get_builder().store(target.buffer, offset, source.read(index))

    visit_elements(source.shape, source.cost, copy_element)


def copy_array(array: Array) -> Stored:
    buffer = get_builder().allocate_buffer(array.size, array.dtype)
    assign_arrays({buffer: array})
    return Stored(buffer, array.shape)


def assign_arrays(sources: Mapping[Buffer, Array]) -> None:
    """Assign all at once, as in `a, b = b, a`: any source may read any target.

    Sources of one shape share a loop, and are written in place where that is safe.
    """
    groups: dict[Shape, dict[Buffer, Array]] = {}
    for target, source in sources.items():
        if isinstance(source, Stored):
            if source.buffer is target:
                continue
            source = Stored(source.buffer, (source.size,))
        groups.setdefault(source.shape, {})[target] = source
    # The largest arrays go last, when nothing else needs their old contents.
    remaining = sorted(groups.items(), key=lambda item: -math.prod(item[0]))
    temporaries: dict[Buffer, Array] = {}
    while remaining:
        shape, group = remaining.pop()
        needed = collect_buffers(x for _, other in remaining for x in other.values())
        temporaries |= _assign_group(shape, group, needed)
    if temporaries:
        assign_arrays(temporaries)
    for target, source in sources.items():
        if isinstance(source, Stored):
            source.apply_writes(target)


def _assign_group(
    shape: Shape, sources: Mapping[Buffer, Array], needed: frozenset[Buffer]
) -> Iterator[tuple[Buffer, Array]]:
    """Yield the targets that could not be written yet, each with a temporary for its contents."""
    builder, conflicts = get_builder(), set(needed)
    fills = {t: x.value for t, x in sources.items() if isinstance(x, Splat) and t not in needed}
    sources = {target: source for target, source in sources.items() if target not in fills}
    stores: dict[Buffer, list[Store]] = {target: [] for target in sources}

    def build_tile(indices: list[Index], _: list[Value]) -> list[Value]:
        # A new version makes each load of this tile a new statement, visible below.
        for target in sources:
            target.version += 1
        first_statement = len(builder.block.statements)
        values = {target: list(map(x.read, indices)) for target, x in sources.items()}
        statements = builder.block.statements[first_statement:]
        for target in sources:
            for index, value in zip(indices, values[target], strict=True):
                stores[target].append(builder.store(target, ravel_index(index, shape), value))
        offsets = {store.offset for x in stores.values() for store in x[-len(indices) :]}
        conflicts.update(
            statement.attribute[0]
            for statement in statements
            if isinstance(statement, Value)
            and statement.operation == "load"
            and statement.operands[0] not in offsets
            and len(indices) < math.prod(shape)
        )
        return []

    if sources:
        cost = sum(source.cost + 1 for source in sources.values())
        iterate_tiles(shape, choose_tile_size(math.prod(shape), cost), build_tile)
    for target, value in fills.items():
        _fill_buffer(target, value)
    for target in (target for target in sources if target in conflicts):
        temporary = builder.allocate_buffer(target.size, target.dtype)
        for store in stores[target]:
            store.buffer = temporary
        yield target, Stored(temporary, shape)


def _fill_buffer(buffer: Buffer, value: Value) -> None:
    builder = get_builder()
    tile_count, remainder = divmod(buffer.size, FILL_COUNT)

    def fill_tile(counter: Value, _: list[Value]) -> list[Value]:
        builder.store(buffer, counter * FILL_COUNT, value, count=FILL_COUNT)
        return []

    builder.build_counted_loop(tile_count, [], fill_tile)
    if remainder:
        builder.store(buffer, buffer.size - remainder, value, count=remainder)

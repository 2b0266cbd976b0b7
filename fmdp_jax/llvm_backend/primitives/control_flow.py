"""`cond`, `while` and `scan`. Small arrays cross a boundary in registers, and others in buffers."""

import itertools
import math
from collections.abc import Callable, Sequence

from fmdp_jax.llvm_backend.arrays import (
    MAX_REGISTERS,
    Array,
    Registers,
    Stored,
    collect_buffers,
    load_registers,
    pack_values,
)
from fmdp_jax.llvm_backend.frames import Frame, lower_graph, register_rule
from fmdp_jax.llvm_backend.graph import Equation, Graph, Variable
from fmdp_jax.llvm_backend.ir import Branch, Buffer, Value, get_builder
from fmdp_jax.llvm_backend.loops import FULL_UNROLL_COST, assign_arrays, write_region
from fmdp_jax.llvm_backend.primitives.shapes import concatenate_arrays, take_row


class Boundary:
    """Where some arrays lie when they cross into or out of a block: None means in registers."""

    def __init__(self, variables: Sequence[Variable], buffers: Sequence[Buffer | None]) -> None:
        self.variables, self.buffers = variables, buffers

    def write_arrays(self, arrays: Sequence[Array]) -> list[Value]:
        """Assign the arrays that have buffers, and return the elements of the others."""
        pairs = list(zip(self.buffers, arrays, strict=True))
        values = [value for buffer, array in pairs if not buffer for value in array.read_all()]
        assign_arrays({buffer: array for buffer, array in pairs if buffer})
        return values

    def read_arrays(self, values: Sequence[Value]) -> list[Array]:
        remaining = iter(values)
        return [
            Stored(buffer, x.shape)
            if buffer
            else pack_values(list(itertools.islice(remaining, x.size)), x.shape, x.dtype)
            for x, buffer in zip(self.variables, self.buffers, strict=True)
        ]


def _acquire_carries(
    frame: Frame, variables: Sequence[Variable], arrays: Sequence[Array], inputs: Sequence[Array]
) -> tuple[Boundary, list[Value]]:
    """Give each large carry a buffer of its own. `inputs` are what the loop reads besides."""
    values = [x for array in arrays if array.size <= MAX_REGISTERS for x in array.read_all()]
    large = {n: array for n, array in enumerate(arrays) if array.size > MAX_REGISTERS}
    buffers: list[Buffer | None] = [None] * len(arrays)
    # A small array that is a view of a table is evaluated before the table's buffer is taken.
    for number in sorted(large, key=lambda n: (isinstance(large[n], Stored), large[n].size)):
        others = [*inputs, *(array for n, array in large.items() if n != number)]
        large[number] = stored = frame.acquire_buffer(large[number], variables[number], others)
        buffers[number] = stored.buffer
    return Boundary(variables, buffers), values


def _count_while_reads(equation: Equation, position: int) -> float:
    return math.inf if position < len(equation.inputs) - len(equation.outputs) else 1


def _alias_while_carries(equation: Equation) -> list[tuple[Variable, Variable]]:
    return list(zip(equation.inputs[::-1], equation.outputs[::-1], strict=False))


@register_rule("while", count_reads=_count_while_reads, aliases=_alias_while_carries)
def lower_while(frame: Frame, equation: Equation, *operands: Array) -> list[Array]:
    builder, parameters = get_builder(), equation.parameters
    split, carry_start = parameters["cond_nconsts"], len(operands) - len(equation.outputs)
    constants = operands[:carry_start]
    boundary, initial = _acquire_carries(frame, equation.outputs, operands[carry_start:], constants)
    pinned = frame.get_live_buffers(constants)

    def build_condition(values: Sequence[Value]) -> Value:
        carries = boundary.read_arrays(values)
        arguments, all_buffers = [*constants[:split], *carries], pinned | collect_buffers(carries)
        return lower_graph(parameters["cond_jaxpr"], arguments, all_buffers)[0].read(())

    def build_body(values: list[Value]) -> tuple[list[Value], Value]:
        arguments = [*constants[split:], *boundary.read_arrays(values)]
        results = lower_graph(parameters["body_jaxpr"], arguments, pinned, boundary.buffers)
        next_values = boundary.write_arrays(results)
        return next_values, build_condition(next_values)

    branch = Branch(builder.block, build_condition(initial))
    with builder.enter_block(branch.blocks[0]):
        final = builder.build_loop(initial, build_body)
    return boundary.read_arrays(builder.close_branch(branch, final, initial))


def _count_scan_reads(equation: Equation, position: int) -> float:
    is_constant = position < equation.parameters["constant_count"]
    return equation.parameters["length"] if is_constant else 1


def _alias_scan_carries(equation: Equation) -> list[tuple[Variable, Variable]]:
    carries = equation.outputs[: equation.parameters["carry_count"]]
    return list(
        zip(equation.inputs[equation.parameters["constant_count"] :], carries, strict=False)
    )


@register_rule("scan", count_reads=_count_scan_reads, aliases=_alias_scan_carries)
def lower_scan(frame: Frame, equation: Equation, *operands: Array) -> list[Array]:
    builder, parameters = get_builder(), equation.parameters
    body, length, carry_count = parameters["jaxpr"], parameters["length"], parameters["carry_count"]
    constants, rest = operands[: (count := parameters["constant_count"])], operands[count:]
    carries, sequences, stacked = (
        rest[:carry_count],
        rest[carry_count:],
        equation.outputs[carry_count:],
    )

    def lower_iteration(
        counter: Value | int, carries: Sequence[Array], buffers: Sequence[Buffer | None] = ()
    ) -> tuple[Value | int, list[Array], list[Array]]:
        position = length - 1 - counter if parameters["reverse"] else counter
        arguments = [*constants, *carries, *(take_row(x, position) for x in sequences)]
        pinned = frame.get_live_buffers([*constants, *sequences])
        results = lower_graph(body, arguments, pinned, buffers)
        return position, results[:carry_count], results[carry_count:]

    row_cost = sum(x.cost * (x.size // max(length, 1)) for x in sequences)
    has_small_rows = all(x.size <= length * MAX_REGISTERS for x in stacked)
    if has_small_rows and length * (_estimate_cost(body) + row_cost) <= FULL_UNROLL_COST:
        rows: dict[Value | int, list[Array]] = {}
        for counter in range(length):
            position, next_carries, outputs = lower_iteration(counter, carries)
            carries = tuple(map(load_registers, next_carries))
            rows[position] = [Registers(x.read_all(), (1, *x.shape), x.dtype) for x in outputs]
        return [
            *carries,
            *(
                concatenate_arrays([rows[position][number] for position in range(length)], x, 0)
                if length
                else Registers([], x.shape, x.dtype)
                for number, x in enumerate(stacked)
            ),
        ]

    variables = equation.outputs[:carry_count]
    boundary, initial = _acquire_carries(frame, variables, carries, [*constants, *sequences])
    targets = [Stored(builder.allocate_buffer(x.size, x.dtype), x.shape) for x in stacked]

    def build_body(counter: Value, values: list[Value]) -> list[Value]:
        position, carries, rows = lower_iteration(
            counter, boundary.read_arrays(values), boundary.buffers
        )
        for target, row in zip(targets, rows, strict=True):
            write_region(target, row, lambda index: (position, *index))
        return boundary.write_arrays(carries)

    return [
        *boundary.read_arrays(builder.build_counted_loop(length, initial, build_body)),
        *targets,
    ]


def _estimate_cost(graph: Graph) -> int:
    """A loop, a branch or a random draw counts as too costly to repeat."""
    return sum(
        FULL_UNROLL_COST
        if equation.primitive.startswith(("while", "scan", "cond", "random", "threefry"))
        else max(variable.size for variable in equation.outputs)
        for equation in graph.equations
    )


@register_rule("cond")
def lower_cond(frame: Frame, equation: Equation, which: Array, *operands: Array) -> list[Array]:
    index, pinned = which.read(()), frame.get_live_buffers()
    destinations = [frame.destinations.get(variable) for variable in equation.outputs]

    def lower_branches(first: int, end: int) -> list[Array]:
        if end - first == 1:
            return lower_graph(
                equation.parameters["branches"][first], operands, pinned, destinations
            )
        middle = (first + end) // 2
        halves = (lambda: lower_branches(middle, end), lambda: lower_branches(first, middle))
        condition = index >= middle
        if condition.is_constant:
            return halves[not condition.attribute]()
        return _build_branch(condition, halves, equation.outputs, pinned, destinations)

    return lower_branches(0, len(equation.parameters["branches"]))


def _build_branch(
    condition: Value,
    lower_blocks: Sequence[Callable[[], list[Array]]],
    variables: Sequence[Variable],
    pinned: frozenset[Buffer],
    destinations: Sequence[Buffer | None],
) -> list[Array]:
    builder = get_builder()
    branch, results = Branch(builder.block, condition), []
    for block, lower_block in zip(branch.blocks, lower_blocks, strict=True):
        with builder.enter_block(block):
            results.append(lower_block())
    # An operand that both blocks return unchanged needs no assignment.
    unchanged = {n: x for n, (x, y) in enumerate(zip(*results, strict=True)) if x is y}
    numbers = [number for number in range(len(variables)) if number not in unchanged]
    reserved = set(pinned | collect_buffers(unchanged.values()))
    buffers = [
        choose_buffer(variables[n], [x[n] for x in results], reserved, destinations[n])
        if variables[n].size > MAX_REGISTERS
        else None
        for n in numbers
    ]
    boundary, values = Boundary([variables[number] for number in numbers], buffers), []
    for block, arrays in zip(branch.blocks, results, strict=True):
        with builder.enter_block(block):
            values.append(boundary.write_arrays([arrays[number] for number in numbers]))
    merged = boundary.read_arrays(builder.close_branch(branch, *values))
    by_number = unchanged | dict(zip(numbers, merged, strict=True))
    return [by_number[number] for number in range(len(variables))]


def choose_buffer(
    variable: Variable,
    sources: Sequence[Array],
    reserved: set[Buffer],
    destination: Buffer | None = None,
) -> Buffer:
    """Reserve a buffer for a result: if possible one that already holds a source."""
    builder = get_builder()
    candidates = [destination, *(x.buffer for x in sources if isinstance(x, Stored))]
    buffer = next((x for x in candidates if x and x.is_writable and x not in reserved), None)
    buffer = buffer or builder.allocate_buffer(variable.size, variable.dtype)
    if buffer.block.depth > builder.block.depth:
        buffer.block = builder.block
    reserved.add(buffer)
    return buffer

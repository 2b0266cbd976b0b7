"""Lowers a graph's equations in order, and decides which arrays get memory, and whose."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fmdp_jax.llvm_backend.arrays import (
    MAX_REGISTERS,
    Array,
    Lazy,
    Registers,
    Stored,
    collect_buffers,
    create_constant_array,
    load_registers,
)
from fmdp_jax.llvm_backend.graph import Equation, Graph, UnsupportedError, Variable
from fmdp_jax.llvm_backend.ir import Buffer
from fmdp_jax.llvm_backend.loops import assign_arrays, copy_array

# A deeper expression is stored, which bounds Python's recursion.
MAX_DEPTH = 40


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to lower a primitive.

    Attributes:
        lower: From the frame, the equation and the operands to the result, or a list of results.
        count_reads: From the equation and an operand's position to how often each of that
            operand's elements is read.
        aliases: From the equation to the (operand, output) pairs that should share a buffer.
        find_unsupported: From the equation to the reason why it cannot be lowered, if any.
    """

    lower: Callable[..., Array | Sequence[Array]]
    count_reads: Callable[[Equation, int], float] = lambda equation, position: 1
    aliases: Callable[[Equation], Iterable[tuple[Variable, Variable]]] = lambda equation: ()
    find_unsupported: Callable[[Equation], str | None] = lambda equation: None


RULES: dict[str, Rule] = {}


def register_rule[F: Callable[..., Array | Sequence[Array]]](
    *primitives: str, **options: Callable[..., object]
) -> Callable[[F], F]:
    def register(lower: F) -> F:
        RULES.update(dict.fromkeys(primitives, Rule(lower, **options)))  # type: ignore[arg-type]
        return lower

    return register


def count_reads_by_size(equation: Equation, position: int) -> float:
    """For a primitive that reads one element of each operand for each element of its output."""
    return equation.outputs[0].size / max(equation.inputs[position].size, 1)


def alias_first_operand(equation: Equation) -> list[tuple[Variable, Variable]]:
    return [(equation.inputs[0], equation.outputs[0])]


def check_graph(graph: Graph) -> None:
    for equation in graph.walk_equations():
        if (rule := RULES.get(equation.primitive)) is None:
            raise UnsupportedError(f"the primitive {equation.primitive} is not supported")
        if reason := rule.find_unsupported(equation):
            raise UnsupportedError(f"{equation.primitive} is not supported {reason}")


class Usage(NamedTuple):
    """For each variable, the last equation that reads it, and the reads of each element."""

    last_uses: dict[Variable, Equation | None]
    read_counts: dict[Variable, float]


@functools.lru_cache(maxsize=16)
def _analyse_usage(graph: Graph) -> Usage:
    usage = Usage({}, collections.defaultdict(float))
    for equation in graph.equations:
        for position, variable in enumerate(equation.inputs):
            usage.last_uses[variable] = equation
            usage.read_counts[variable] += RULES[equation.primitive].count_reads(equation, position)
    for variable in graph.outputs:
        usage.last_uses[variable] = None
        usage.read_counts[variable] += 1
    return usage


class Frame:
    """The live arrays of one graph.

    Attributes:
        pinned: Buffers that an enclosing graph still reads.
        destinations: The buffer in which a variable would save a later copy.
    """

    def __init__(self, pinned: frozenset[Buffer], destinations: dict[Variable, Buffer]) -> None:
        self.pinned, self.destinations = pinned, destinations
        self.arrays: dict[Variable, Array] = {}

    def get_live_buffers(self, others: Iterable[Array] = ()) -> frozenset[Buffer]:
        """The buffers that must keep their contents, for this frame or for `others`."""
        return self.pinned | collect_buffers([*self.arrays.values(), *others])

    def store_array(self, array: Array, variable: Variable, others: Sequence[Array] = ()) -> Stored:
        """Evaluate `array` into the destination of `variable` if it is free, or a new buffer."""
        destination = self.destinations.get(variable)
        if destination is None or destination in self.get_live_buffers(others):
            return copy_array(array)
        assign_arrays({destination: array})
        return Stored(destination, array.shape)

    def acquire_buffer(self, array: Array, variable: Variable, others: Sequence[Array]) -> Stored:
        """`array` in a buffer that may be overwritten: its own if possible, else a copy."""
        if not isinstance(array, Stored) or not array.buffer.is_writable:
            return self.store_array(array, variable, others)
        readers = {v: x for v, x in self.arrays.items() if array.buffer in x.buffers}
        is_fixed = array.buffer in self.pinned | collect_buffers(others)
        if is_fixed or sum(reader.size for reader in readers.values()) >= array.size:
            return self.store_array(array, variable, others)
        # The readers are smaller than the table, so they are evaluated and it is not copied.
        self.arrays |= {variable: copy_array(reader) for variable, reader in readers.items()}
        return array.apply_writes(array.buffer)

    def commit_writes(self) -> None:
        """Apply the pending writes to each buffer whose old contents are dead."""
        for variable, array in self.arrays.items():
            if isinstance(array, Stored) and array.writes and array.buffer.is_writable:
                readers = sum(array.buffer in other.buffers for other in self.arrays.values())
                if readers == 1 and array.buffer not in self.pinned:
                    self.arrays[variable] = array.apply_writes(array.buffer)


def lower_graph(
    graph: Graph,
    operands: Sequence[Array],
    pinned: frozenset[Buffer] = frozenset(),
    destinations: Sequence[Buffer | None] = (),
) -> list[Array]:
    """Lower `graph`, which may overwrite its operands' buffers unless they are `pinned`.

    `destinations` are the buffers that the caller will assign the outputs to.
    """
    usage = _analyse_usage(graph)
    frame = Frame(pinned, _propagate_destinations(graph, destinations))

    def get_array(variable: Variable) -> Array:
        constant = variable.constant
        return frame.arrays[variable] if constant is None else create_constant_array(constant)

    def bind_arrays(variables: Sequence[Variable], arrays: Sequence[Array]) -> None:
        live_variables = [variable for variable in variables if variable in usage.last_uses]
        for variable, array in zip(variables, arrays, strict=True):
            assert (array.shape, array.dtype) == (variable.shape, variable.dtype)
            if variable in usage.last_uses:
                frame.arrays[variable] = load_registers(array)
        for variable in live_variables:
            if _should_store(frame.arrays[variable], usage.read_counts[variable]):
                frame.arrays[variable] = frame.store_array(frame.arrays.pop(variable), variable)
        frame.commit_writes()

    bind_arrays(graph.inputs, operands)
    for equation in graph.equations:
        operands = list(map(get_array, equation.inputs))
        for variable in equation.inputs:
            if usage.last_uses[variable] is equation:
                frame.arrays.pop(variable, None)
        results: Array | Sequence[Array]
        if all(output.size == 0 for output in equation.outputs):
            results = [Registers([], output.shape, output.dtype) for output in equation.outputs]
        else:
            results = RULES[equation.primitive].lower(frame, equation, *operands)
        bind_arrays(equation.outputs, [results] if isinstance(results, Array) else results)
    return list(map(get_array, graph.outputs))


def _should_store(array: Array, read_count: float) -> bool:
    """Whether one evaluation, a store and a load for each read beat an evaluation for each."""
    if not isinstance(array, Lazy):
        return False
    if array.depth > MAX_DEPTH or array.size <= MAX_REGISTERS:
        return True
    if math.isinf(read_count):
        return array.cost > 1
    return array.cost * read_count > array.cost + read_count + 3


def _propagate_destinations(
    graph: Graph, buffers: Sequence[Buffer | None]
) -> dict[Variable, Buffer]:
    destinations = {v: buffer for v, buffer in zip(graph.outputs, buffers, strict=False) if buffer}
    for equation in reversed(graph.equations) if destinations else ():
        for operand, output in RULES[equation.primitive].aliases(equation):
            if output in destinations and operand.size == output.size:
                destinations.setdefault(operand, destinations[output])
    return destinations

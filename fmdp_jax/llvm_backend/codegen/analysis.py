"""Which parts of a function are live, which differ between lanes, and how buffers are laid out."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from fmdp_jax.llvm_backend.ir import (
    Block,
    Branch,
    Buffer,
    Function,
    Loop,
    Statement,
    Store,
    Value,
)

type Node = Statement | Buffer

# The assumed trip count of a loop whose count is not static.
DEFAULT_TRIP_COUNT = 32
# Approximate cycles for each element: to load it for all lanes one by one, to load it as part of
# a row, to store it one by one, and to copy it between layouts.
GATHER_COST, ROW_COST, SCATTER_COST, COPY_COST = 8, 3, 10, 12
# A small buffer is always interleaved. A pass over a large one waits for memory in either layout.
SMALL_BUFFER_SIZE, LARGE_BUFFER_SIZE = 16, 8192


class Layout(enum.Enum):
    """Where the element at `offset` lies for `lane`."""

    SHARED = "offset"
    INTERLEAVED = "offset * width + lane"
    PER_RUN = "lane * size + offset"


@dataclasses.dataclass
class Analysis:
    """`live` is in a deterministic order. `rows` maps each load to those of adjacent elements."""

    live: dict[Node, None]
    varying: set[Node]
    rows: dict[Value, dict[int, Value]]
    layouts: dict[Buffer, Layout]

    def needs_mask(self, store: Store) -> bool:
        """Whether a lane that is inactive at `store` can still need the buffer's contents."""
        return not self.varying.isdisjoint(_list_owners(store.block, store.buffer.block))


def find_live_nodes(function: Function) -> dict[Node, None]:
    list_dependencies = functools.partial(_list_dependencies, stores=_group_stores(function))
    return _find_reachable(function.outputs, list_dependencies)


def analyse_function(function: Function) -> Analysis:
    live, stores = find_live_nodes(function), _group_stores(function)
    dependents = collections.defaultdict(list)
    for node in live:
        for source in _list_divergence_sources(node, stores):
            dependents[source].append(node)
    batched = [x for x in (*function.inputs, *function.outputs) if x.is_batched]
    varying = set(_find_reachable(batched, dependents.__getitem__))
    statements = [x for x in walk_statements(function.body.statements) if x in live]
    analysis = Analysis(live, varying, _group_rows(statements), {})
    analysis.layouts = _choose_layouts(analysis, statements)
    return analysis


def _group_stores(function: Function) -> dict[Buffer, list[Store]]:
    stores = collections.defaultdict(list)
    for statement in walk_statements(function.body.statements):
        if isinstance(statement, Store):
            stores[statement.buffer].append(statement)
    return stores


def walk_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from walk_statements(statement.body.statements)
        elif isinstance(statement, Branch):
            for inner_block in statement.blocks:
                yield from walk_statements(inner_block.statements)


def _list_owners(block: Block, outer_block: Block | None = None) -> list[Loop | Branch]:
    """The loops and branches around `block`, up to `outer_block`."""
    owners = []
    while block is not outer_block and block.owner is not None:
        owners.append(block.owner)
        block = block.owner.block
    return owners


def _find_reachable(
    roots: Iterable[Node], list_successors: Callable[[Node], list[Node]]
) -> dict[Node, None]:
    reached: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in reached:
            reached[node] = None
            pending += list_successors(node)
    return reached


def list_values(node: Node) -> list[Value]:
    """The values that `node` uses."""
    match node:
        case Value():
            return list(node.operands)
        case Store():
            return [x for x in (node.offset, node.value, node.predicate) if x is not None]
        case Buffer():
            return []
        case _:
            return [node.condition]


def _list_operands(node: Node, stores: Mapping[Buffer, list[Store]]) -> list[Node]:
    match node:
        case Value(operation="load"):
            return [*node.operands, node.attribute[0]]
        case Value(operation="carry" | "result"):
            return [*node.operands, node.attribute]
        case Buffer():
            return list(stores.get(node, ()))
        case _:
            return [*list_values(node)]


def _list_dependencies(node: Node, stores: Mapping[Buffer, list[Store]]) -> list[Node]:
    owner = None if isinstance(node, Buffer | Value) else node.block.owner
    return [*_list_operands(node, stores), *filter(None, [owner])]


def _list_divergence_sources(node: Node, stores: Mapping[Buffer, list[Store]]) -> list[Node]:
    owners = _list_owners(node.block, node.buffer.block) if isinstance(node, Store) else []
    return [*_list_operands(node, stores), *owners]


def _group_rows(statements: list[Statement]) -> dict[Value, dict[int, Value]]:
    """Loads from one version of a buffer whose offsets differ by constants, by that constant."""
    groups: dict[object, dict[int, Value]] = {}
    rows = {}
    for load in statements:
        if isinstance(load, Value) and load.operation == "load":
            base, term = load.operands[0].split_constant()
            rows[load] = groups.setdefault((load.block, load.attribute, base), {})
            rows[load].setdefault(term, load)
    return rows


def _choose_layouts(analysis: Analysis, statements: list[Statement]) -> dict[Buffer, Layout]:
    """Interleaving suits a pass over all elements; the per-run layout suits rows of a table."""
    savings = collections.Counter[Buffer]()
    for statement in statements:
        if isinstance(statement, Store):
            buffer, is_uniform = statement.buffer, statement.offset not in analysis.varying
            saving = SCATTER_COST * (is_uniform and statement.count == 1)
        elif isinstance(statement, Value) and statement in analysis.rows:
            row, (buffer, _) = analysis.rows[statement], statement.attribute
            _, term = statement.operands[0].split_constant()
            per_run_cost = ROW_COST if term - 1 in row or term + 1 in row else GATHER_COST
            saving = per_run_cost - (
                GATHER_COST if statement.operands[0] in analysis.varying else 1
            )
            if per_run_cost == ROW_COST and buffer.size > LARGE_BUFFER_SIZE:
                saving = min(saving, 0)
        else:
            continue
        for owner in _list_owners(statement.block):
            if isinstance(owner, Loop):
                saving *= owner.trip_count or DEFAULT_TRIP_COUNT
        savings[buffer] += saving

    def choose_layout(buffer: Buffer) -> Layout:
        if buffer not in analysis.varying:
            return Layout.SHARED
        copy_cost = COPY_COST * buffer.size * buffer.is_batched
        is_interleaved = buffer.size <= SMALL_BUFFER_SIZE or savings[buffer] > copy_cost
        return Layout.INTERLEAVED if is_interleaved else Layout.PER_RUN

    buffers = [x.buffer for x in statements if isinstance(x, Store)]
    buffers += [node for node in analysis.live if isinstance(node, Buffer)]
    return {buffer: choose_layout(buffer) for buffer in buffers}

"""Moves a costly operand of a select into a branch, so that it is skipped when no lane picks it.

`jnp.where(done, reset(key), state)` then draws no random numbers until an episode ends.
"""

import collections
from typing import NamedTuple

from fmdp_jax.llvm_backend.codegen.analysis import (
    Node,
    find_live_nodes,
    list_values,
    walk_statements,
)
from fmdp_jax.llvm_backend.ir import Block, Branch, Buffer, Function, Loop, Store, Value

# A branch that is often mispredicted costs about this many operations.
MIN_SKIPPED_COST = 64
LOAD_COST = 8


class Guard(NamedTuple):
    """A value is needed only where `predicate` picks this operand of its selects."""

    predicate: Value
    position: int


def sink_operands(function: Function) -> None:
    live, users = find_live_nodes(function), collections.defaultdict(list)
    for node in live:
        for operand in list_values(node):
            users[operand].append(node)
    blocks = [function.body]
    while blocks:
        block = blocks.pop()
        block.statements = [statement for statement in block.statements if statement in live]
        # Each move changes the selects and the users, so the regions are found again.
        while region := _find_costliest_region(block, users):
            live[_move_into_branch(*region, users)] = None
        for statement in block.statements:
            if isinstance(statement, Loop | Branch):
                blocks += [statement.body] if isinstance(statement, Loop) else statement.blocks


def _find_costliest_region(
    block: Block, users: dict[Value, list[Node]]
) -> tuple[Value, Guard, list[Value]] | None:
    """A select, and the guarded values between it and the previous select on its predicate."""
    guards: dict[Node, Guard] = {}
    anchors: dict[Value, tuple[Value, int]] = {}
    regions: dict[tuple[Value, Guard], list[Value]] = collections.defaultdict(list)
    # Counted from the end of the block, where each buffer was last seen to be written.
    write_positions: dict[Buffer, int] = {}

    def find_guard(value: Value, user: Node) -> Guard | None:
        if user in guards or not isinstance(user, Value) or user.block is not block:
            return guards.get(user)
        if user.operation != "select" or user.operands.count(value) > 1:
            return None
        position = user.operands.index(value)
        return Guard(user.operands[0], position) if position else None

    for position, statement in enumerate(reversed(block.statements)):
        if not isinstance(statement, Value):
            stores = (x for x in walk_statements([statement]) if isinstance(x, Store))
            write_positions |= {store.buffer: position for store in stores}
            continue
        guard, *others = {find_guard(statement, user) for user in users[statement]} or {None}
        if guard and not others:
            anchor, anchor_position = anchors[guard.predicate]
            is_load = statement.operation == "load"
            if not is_load or write_positions.get(statement.attribute[0], -1) < anchor_position:
                guards[statement] = guard
                regions[anchor, guard].append(statement)
                continue
        if statement.operation == "select":
            anchors[statement.operands[0]] = statement, position
    costs = {
        key: sum(LOAD_COST if value.operation == "load" else 1 for value in values)
        for key, values in regions.items()
    }
    if max(costs.values(), default=0) < MIN_SKIPPED_COST:
        return None
    key = max(costs, key=costs.__getitem__)
    return *key, regions[key][::-1]


def _move_into_branch(
    anchor: Value, guard: Guard, values: list[Value], users: dict[Value, list[Node]]
) -> Branch:
    block, moved, side = anchor.block, set[Node](values), guard.position - 1
    branch = Branch(block, guard.predicate)
    users[guard.predicate].append(branch)
    branch.blocks[side].statements = list(values)
    position = block.statements.index(anchor)
    earlier, later = block.statements[:position], block.statements[position:]
    # A select becomes a result, so that code after a skipped branch need not wait for it.
    undefined = {*later, *(x for y in later if isinstance(y, Loop | Branch) for x in y.results)}
    for select in (x for x in later if isinstance(x, Value) and x.operation == "select"):
        if select.operands[0] is guard.predicate and undefined.isdisjoint(select.operands):
            select.operation, select.attribute = "result", branch
            select.operands = select.operands[1:]
            branch.results.append(select)
            moved.add(select)
    block.statements = [x for x in (*earlier, branch, *later) if x not in moved]
    for value in values:
        value.block = branch.blocks[side]
        if outer_users := [user for user in users[value] if user not in moved]:
            # The substitute lies in the value's range, which later accesses may rely on.
            substitute = Value("constant", value.dtype, (), block, (value.low,) * 2, value.low)
            operands = (substitute, value) if side else (value, substitute)
            result = Value("result", value.dtype, operands, block, (value.low, value.high), branch)
            branch.results.append(result)
            users[value] = [*(user for user in users[value] if user in moved), result]
            users[result] = outer_users
            for user in outer_users:
                assert isinstance(user, Value)
                user.operands = tuple(result if x is value else x for x in user.operands)
    return branch

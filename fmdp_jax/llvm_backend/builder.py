"""Builds the IR. It folds constants, shares common subexpressions and hoists loop invariants."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fmdp_jax.llvm_backend.folding import (
    COMPARISONS,
    cast_number,
    fold_constants,
    get_dtype_range,
    infer_range,
)
from fmdp_jax.llvm_backend.ir import (
    BOOL,
    INT32,
    Block,
    Branch,
    Buffer,
    Loop,
    Operand,
    Store,
    Value,
    clamp_integer,
)

COMMUTATIVE_OPERATIONS = {"add", "mul", "and", "or", "xor", "min", "max", "eq"}


class Builder:
    def __init__(self) -> None:
        self.root = self.block = Block()
        self._constants: dict[Any, Value] = {}
        self._expressions: dict[Any, Value] = {}
        self._constant_buffers: dict[Any, Buffer] = {}

    def create_constant(self, number: Any, dtype: np.dtype) -> Value:
        # The text tells -0.0 from 0.0, and makes NaN equal to itself.
        key = (dtype, repr(number) if dtype.kind == "f" else number)
        if (constant := self._constants.get(key)) is None:
            number = cast_number(number, dtype)
            value_range = (0, 1) if dtype.kind == "f" else (number, number)
            constant = self._constants[key] = self._constants.setdefault(
                (dtype, repr(number), "cast"),
                Value("constant", dtype, (), self.root, value_range, number),
            )
        return constant

    def apply(self, operation: str, *arguments: Operand, dtype: np.dtype | None = None) -> Value:
        """A Python number takes the dtype of the other operand."""
        operands = self._convert_operands(arguments)
        if dtype is None:
            dtype = BOOL if operation in COMPARISONS else operands[0].dtype
        if operands[0].operation == "constant":
            if operands[-1].operation == "constant":
                if (number := fold_constants(operation, operands, dtype)) is not None:
                    return self.create_constant(number, dtype)
            elif operation in COMMUTATIVE_OPERATIONS:
                operands = operands[::-1]
        simplified = self._simplify(operation, operands[0], operands[-1], dtype)
        return self._insert(operation, dtype, operands) if simplified is None else simplified

    def multiply_add(self, x: Value, factor: Operand, term: Operand) -> Value:
        """x * factor + term, rounded once. A product and a sum are never fused otherwise."""
        operands = (x, *(self._convert_operands((x, other))[1] for other in (factor, term)))
        return self._insert("fma", x.dtype, operands)

    def select(self, predicate: Value, if_true: Operand, if_false: Operand) -> Value:
        first, second = self._convert_operands((if_true, if_false))
        if predicate.is_constant or first is second:
            return first if predicate.high else second
        if predicate.operation == "xor" and predicate.operands[1].is_constant:
            return self.select(predicate.operands[0], second, first)
        return self._insert("select", first.dtype, (predicate, first, second))

    def allocate_buffer(self, size: int, dtype: np.dtype) -> Buffer:
        return Buffer(size, dtype, self.block)

    def create_constant_buffer(self, array: np.ndarray) -> Buffer:
        key = (array.dtype, array.tobytes())
        if key not in self._constant_buffers:
            buffer = Buffer(array.size, array.dtype, self.root, is_writable=False)
            buffer.constant = np.frombuffer(key[1], array.dtype)
            if array.dtype.kind != "f":
                buffer.value_range = int(array.min()), int(array.max())
            self._constant_buffers[key] = buffer
        return self._constant_buffers[key]

    def load(self, buffer: Buffer, offset: Operand) -> Value:
        offset = self._bound_offset(buffer, offset)
        if buffer.constant is not None and offset.is_constant:
            return self.create_constant(buffer.constant[offset.attribute].item(), buffer.dtype)
        key = self._get_load_key(buffer, offset)
        value = self._expressions.get(key)
        if value is None or not value.block.is_open:
            block = self.block if buffer.is_writable else self._find_block((offset,))
            value_range = buffer.value_range or get_dtype_range(buffer.dtype)
            attribute = buffer, buffer.version
            value = Value("load", buffer.dtype, (offset,), block, value_range, attribute)
            block.statements.append(value)
            self._expressions[key] = value
        return value

    def store(
        self,
        buffer: Buffer,
        offset: Operand,
        value: Value,
        predicate: Value | None = None,
        count: int = 1,
    ) -> Store:
        assert buffer.is_writable and value.dtype == buffer.dtype
        offset = self._bound_offset(buffer, offset, count)
        if predicate is not None and predicate.low:
            predicate = None
        previous = self._expressions.get(self._get_load_key(buffer, offset))
        if predicate is not None and previous is not None and previous.block.is_open:
            value, predicate = self.select(predicate, value, previous), None
        store = Store(buffer, offset, value, predicate, self.block, count)
        self.block.statements.append(store)
        buffer.version += 1
        return store

    @contextlib.contextmanager
    def enter_block(self, block: Block) -> Iterator[None]:
        """Append to `block`: a child of the current block, or one of its ancestors."""
        outer_block, was_open = self.block, block.is_open
        self.block, block.is_open = block, True
        yield
        self.block, block.is_open = outer_block, was_open

    def build_loop(
        self,
        initial_values: Sequence[Value],
        build_body: Callable[[list[Value]], tuple[Sequence[Value], Value]],
        trip_count: int | None = None,
    ) -> list[Value]:
        """`build_body` maps the carries to their next values and the condition for repeating."""
        loop = Loop(self.block, trip_count)
        loop.carries = [self._create_opaque("carry", (x,), loop.body, loop) for x in initial_values]
        with self.enter_block(loop.body):
            next_values, loop.condition = build_body(loop.carries)
        for carry, next_value in zip(loop.carries, next_values, strict=True):
            assert next_value.dtype == carry.dtype
            carry.operands += (next_value,)
        loop.results = [self._create_opaque("result", (x,), self.block, loop) for x in loop.carries]
        self.block.statements.append(loop)
        return loop.results

    def build_counted_loop(
        self,
        trip_count: int,
        initial_values: Sequence[Value],
        build_body: Callable[[Any, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """`build_body` maps the counter and the carries to the carries' next values."""
        if trip_count <= 1:
            return list(build_body(0, list(initial_values)) if trip_count else initial_values)

        def build_iteration(carries: list[Value]) -> tuple[list[Value], Value]:
            counter = carries[0]
            counter.low, counter.high = 0, trip_count - 1
            return [counter + 1, *build_body(counter, carries[1:])], counter + 1 < trip_count

        initial_values = [self.create_constant(0, INT32), *initial_values]
        return self.build_loop(initial_values, build_iteration, trip_count)[1:]

    def close_branch(
        self, branch: Branch, if_true: Sequence[Value], if_false: Sequence[Value]
    ) -> list[Value]:
        """Append `branch`, whose blocks are complete, and merge the values that they give."""
        pairs = list(zip(if_true, if_false, strict=True))
        merged = {
            pair: self._create_opaque("result", pair, self.block, branch)
            for pair in pairs
            if pair[0] is not pair[1]
        }
        branch.results = list(merged.values())
        self.block.statements.append(branch)
        return [merged.get(pair, pair[0]) for pair in pairs]

    def _convert_operands(self, arguments: tuple[Any, ...]) -> tuple[Value, ...]:
        left, right = arguments[0], arguments[-1]
        if type(left) is not Value:
            if type(right) is not Value:
                return tuple(self.create_constant(number, INT32) for number in arguments)
            return self.create_constant(left, right.dtype), right
        if type(right) is not Value:
            return left, self.create_constant(right, left.dtype)
        assert left.dtype == right.dtype
        return arguments

    def _simplify(self, operation: str, left: Value, right: Value, dtype: np.dtype) -> Value | None:
        inner = left.operation
        if operation == "word" and inner == "pack":
            return left.operands[right.attribute]
        if operation == inner == "neg" or (
            operation == inner == "bitcast" and left.operands[0].dtype == dtype
        ):
            return left.operands[0]
        if left.dtype.kind == "f":
            return None
        if operation in ("min", "max") and (left.high <= right.low or right.high <= left.low):
            return left if (left.high <= right.low) == (operation == "min") else right
        if left is right and operation in ("eq", "and", "or"):
            return self.create_constant(1, BOOL) if operation == "eq" else left
        if right.operation == "constant" and operation != "word":
            number, all_ones = right.attribute, cast_number(-1, dtype) if dtype.kind != "f" else 0
            if (
                (number == 0 and operation in ("add", "or", "xor", "shl", "shr"))
                or (number == 1 and operation in ("mul", "div"))
                or (number == all_ones and operation == "and")
            ):
                return left
            if number == all_ones and operation == "or":
                return right
            if operation == "sub":
                return left + -number
        if dtype == INT32 and operation in ("add", "mul"):
            return self._extract_constant(operation, left, right)
        return None

    def _extract_constant(self, operation: str, left: Value, right: Value) -> Value | None:
        """Keep the constant term of an offset outermost, so that adjacent accesses share a base."""
        (left_base, left_term), (right_base, right_term) = map(Value.split_constant, (left, right))
        assert left_base is not None
        if operation == "mul":
            is_affine = right_base is None and left_term
            return left_base * right_term + left_term * right_term if is_affine else None
        if right_base is None:
            return left_base + (left_term + right_term) if left_term else None
        return (
            left_base + right_base + (left_term + right_term) if left_term or right_term else None
        )

    def _insert(self, operation: str, dtype: np.dtype, operands: tuple[Value, ...]) -> Value:
        key = (operation, dtype, operands)
        value = self._expressions.get(key)
        if value is None or not value.block.is_open:
            value_range = infer_range(operation, operands, dtype)
            if value_range[0] == value_range[1]:
                return self.create_constant(value_range[0], dtype)
            value = Value(operation, dtype, operands, self._find_block(operands), value_range)
            value.block.statements.append(value)
            self._expressions[key] = value
        return value

    def _find_block(self, operands: Sequence[Value]) -> Block:
        """Hoist out of loops as far as the operands allow, but never out of a branch."""
        block, depth = self.block, max(operand.block.depth for operand in operands)
        while block.depth > depth and isinstance(block.owner, Loop):
            block = block.owner.block
        return block

    def _create_opaque(
        self, operation: str, operands: tuple[Value, ...], block: Block, owner: Loop | Branch
    ) -> Value:
        dtype = operands[0].dtype
        return Value(operation, dtype, operands, block, get_dtype_range(dtype), owner)

    def _bound_offset(self, buffer: Buffer, offset: Operand, count: int = 1) -> Value:
        """Every access passes through here. The clamp folds away where the range is in bounds."""
        assert buffer.size >= count
        if not isinstance(offset, Value):
            offset = self.create_constant(offset, INT32)
        if offset.low >= 0 and offset.high <= buffer.size - count:
            return offset
        return clamp_integer(offset, 0, buffer.size - count)

    def _get_load_key(self, buffer: Buffer, offset: Value) -> tuple[Any, ...]:
        # A store later in a loop's body precedes this load in the next iteration.
        scope = self.block.loop_body if buffer.is_writable else None
        return buffer, offset, buffer.version, scope

"""LLVM assembly text: typed registers, instructions and basic blocks."""

import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Register(NamedTuple):
    """An LLVM value. `width` is its number of vector elements, or 0 for a scalar."""

    name: str
    element: str
    width: int = 0

    @property
    def type(self) -> str:
        return format_type(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def format_type(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def get_element_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def format_constant(number: float, element: str, width: int = 0) -> Register:
    # LLVM takes a float of either width as the bits of a double.
    is_float = element in ("float", "double")
    text = f"0x{struct.pack('>d', number).hex().upper()}" if is_float else str(int(number))
    return Register(f"splat ({element} {text})" if width else text, element, width)


def format_vector(numbers: Iterable[int], element: str = "i32") -> Register:
    items = [f"{element} {number}" for number in numbers]
    return Register(f"<{', '.join(items)}>", element, len(items))


class Writer:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.label = "entry"
        self._numbers = itertools.count()

    def create_name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, instruction: str, element: str, width: int = 0) -> Register:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Register(name, element, width)

    def emit_offset(self, pointer: Register, stride: int, index: Register | int) -> Register:
        """`pointer`, advanced by `index` times `stride` bytes."""
        if isinstance(index, int):
            if index == 0:
                return pointer
            index = format_constant(index, "i64")
        return self.emit(f"getelementptr [{stride} x i8], {pointer}, {index}", "ptr")

    def emit_binary(self, opcode: str, left: Register, right: Register | int) -> Register:
        if isinstance(right, int):
            right = format_constant(right, left.element, left.width)
        element = "i1" if "cmp" in opcode else left.element
        return self.emit(f"{opcode} {left}, {right.name}", element, left.width)

    def emit_cast(self, opcode: str, operand: Register, element: str) -> Register:
        target = format_type(element, operand.width)
        return self.emit(f"{opcode} {operand} to {target}", element, operand.width)

    def emit_select(self, predicate: Register, if_true: Register, if_false: Register) -> Register:
        return self.emit(f"select {predicate}, {if_true}, {if_false}", *if_true[1:])

    def emit_intrinsic(self, name: str, *operands: Register) -> Register:
        """An intrinsic whose result has the type of its first operand."""
        first = operands[0]
        suffix = {"float": "f32", "double": "f64"}.get(first.element, first.element)
        callee = f"{first.type} @llvm.{name}.{f'v{first.width}' if first.width else ''}{suffix}"
        self.declarations[f"declare {callee}({', '.join(x.type for x in operands)})"] = None
        return self.emit(f"call {callee}({', '.join(map(str, operands))})", *first[1:])

    def emit_shuffle(self, left: Register, right: Register, indices: Iterable[int]) -> Register:
        mask = format_vector(indices)
        return self.emit(f"shufflevector {left}, {right}, {mask}", left.element, mask.width)

    def emit_splat(self, scalar: Register, width: int) -> Register:
        vector = format_type(scalar.element, width)
        first = self.emit(f"insertelement {vector} poison, {scalar}, i32 0", scalar.element, width)
        return self.emit_shuffle(first, first, [0] * width)

    def emit_extract(self, vector: Register, lane: int) -> Register:
        if not vector.width:
            return vector
        return self.emit(f"extractelement {vector}, i32 {lane}", vector.element)

    def emit_vector(self, scalars: Sequence[Register]) -> Register:
        vector = Register("poison", scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {scalar}, i32 {lane}", *vector[1:])
        return vector

    def emit_bitmask(self, mask: Register) -> Register:
        return self.emit(f"bitcast {mask} to i{mask.width}", f"i{mask.width}")

    def emit_any(self, mask: Register) -> Register:
        return self.emit_binary("icmp ne", self.emit_bitmask(mask), 0) if mask.width else mask

    def emit_phi(self, *sources: tuple[Register, str]) -> Register:
        return self.emit(self.format_phi(sources), *sources[0][0][1:])

    def format_phi(self, sources: Sequence[tuple[Register, str]]) -> str:
        edges = ", ".join(f"[{register.name}, %{label}]" for register, label in sources)
        return f"phi {sources[0][0].type} {edges}"

    def emit_jump(
        self, target: str, condition: Register | None = None, otherwise: str = ""
    ) -> None:
        prefix, suffix = (f"{condition}, ", f", label %{otherwise}") if condition else ("", "")
        self.lines.append(f"br {prefix}label %{target}{suffix}")

    def format_module(self, header: str) -> str:
        return "\n".join(
            [*self.declarations, f"{header} {{", "entry:", *self.lines, "ret void", "}"]
        )

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

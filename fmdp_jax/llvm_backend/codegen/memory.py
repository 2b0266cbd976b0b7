"""Every load and store of a kernel. The builder has already bounded each offset to its buffer."""

import functools
from collections.abc import Callable, Sequence

from fmdp_jax.llvm_backend.codegen.analysis import Analysis, Layout
from fmdp_jax.llvm_backend.codegen.writer import (
    Register,
    Writer,
    format_type,
    format_vector,
    get_element_type,
)
from fmdp_jax.llvm_backend.ir import Buffer, Store, Value

# The 32-bit elements in the part of a vector within which shuffles are cheap.
GROUP_SIZE = 4


class Memory:
    """Accesses for a vector of runs, or for one run in scalars.

    Args:
        get_register: From a value and a vector width, or 0, to that value's register.
        pointers: Where each buffer starts. A per-run buffer starts at the first lane's run.
        lane_runs: Each lane's run, counted from the first lane's; None for scalar code.
        discard_pointer: Where a masked-off lane stores, as that costs a CPU less than a
            mispredicted branch. Without it, the store is skipped.
    """

    def __init__(
        self,
        writer: Writer,
        analysis: Analysis,
        get_register: Callable[[Value, int], Register],
        pointers: dict[Buffer, Register],
        lane_runs: Register | None,
        discard_pointer: Register | None,
    ) -> None:
        self.writer, self.analysis = writer, analysis
        self.width = lane_runs.width if lane_runs else 0
        self.get_register, self.pointers = get_register, pointers
        self.lane_runs, self.discard_pointer = lane_runs, discard_pointer
        self._loaded: dict[Value, Register] = {}
        self._lane_offsets: dict[object, list[Register]] = {}

    def emit_load(self, load: Value) -> Register:
        (buffer, _), (offset,) = load.attribute, load.operands
        element = _get_storage_type(buffer)
        if load in self._loaded:
            result = self._loaded[load]
        elif not self.width or load not in self.analysis.varying:
            result = self._read(self._locate_uniform(buffer, offset), buffer, 0)
        elif self._is_contiguous(buffer, offset):
            result = self._read(self._locate_uniform(buffer, offset), buffer, self.width)
        else:
            result = self._gather(load)
        is_boolean = element != get_element_type(buffer.dtype)
        return self.writer.emit_binary("icmp ne", result, 0) if is_boolean else result

    def emit_store(self, store: Store, mask: Register | None) -> None:
        """`mask` is that of the enclosing divergent loops and branches."""
        writer, buffer = self.writer, store.buffer
        width = self.width if buffer in self.analysis.varying else 0
        mask = mask if self.analysis.needs_mask(store) else None
        if store.predicate is not None:
            predicate = self.get_register(store.predicate, width)
            mask = writer.emit_binary("and", mask, predicate) if mask else predicate
        value = self.get_register(store.value, width)
        value = writer.emit_cast("zext", value, "i8") if value.element == "i1" else value

        if width and self._is_contiguous(buffer, store.offset):
            for step in range(store.count):
                pointer = self._locate_uniform(buffer, store.offset, step)
                old = self._read(pointer, buffer, width) if mask else value
                self._write(
                    pointer, writer.emit_select(mask, value, old) if mask else value, buffer
                )
            return
        if width:
            base, term = store.offset.split_constant()
            pointers = self._locate_lanes(buffer, store, base, term)
        else:
            pointers = [self._locate_uniform(buffer, store.offset)]
        bits = writer.emit_bitmask(mask) if mask and width else mask
        for lane, pointer in enumerate(pointers):
            scalar = writer.emit_extract(value, lane)
            run = writer.emit_splat(scalar, store.count) if store.count > 1 else scalar
            if bits is None:
                self._write(pointer, run, buffer)
            else:
                bit = writer.emit_binary("and", bits, 1 << lane)
                self._write_if(writer.emit_binary("icmp ne", bit, 0), pointer, run, buffer)

    def _write_if(
        self, condition: Register, pointer: Register, value: Register, buffer: Buffer
    ) -> None:
        writer = self.writer
        if self.discard_pointer:
            choice = f"select {condition}, {pointer}, {self.discard_pointer}, !unpredictable !{{}}"
            self._write(writer.emit(choice, "ptr"), value, buffer)
            return
        store_label, next_label = map(writer.create_name, ("store", "stored"))
        writer.emit_jump(store_label, condition, next_label)
        writer.start_block(store_label)
        self._write(pointer, value, buffer)
        writer.emit_jump(next_label)
        writer.start_block(next_label)

    def _is_contiguous(self, buffer: Buffer, offset: Value) -> bool:
        is_interleaved = self.analysis.layouts[buffer] is Layout.INTERLEAVED
        return is_interleaved and offset not in self.analysis.varying

    def _gather(self, load: Value) -> Register:
        """Adjacent elements are read together: one load for each lane, then a transposition."""
        (buffer, _), row = load.attribute, self.analysis.rows[load]
        base, term = load.operands[0].split_constant()
        first, length = term, 1
        if buffer.dtype.itemsize == 4 and self.analysis.layouts[buffer] is not Layout.INTERLEAVED:
            first, length = _find_window(row, term, self._loaded)
        pointers = self._locate_lanes(buffer, load, base, first)
        if length == 1:
            return self.writer.emit_vector([self._read(x, buffer, 0) for x in pointers])
        columns = self._transpose_rows([self._read(x, buffer, length) for x in pointers])
        self._loaded |= {row[first + k]: x for k, x in enumerate(columns) if first + k in row}
        return columns[term - first]

    def _transpose_rows(self, rows: list[Register]) -> list[Register]:
        length, width = rows[0].width, self.width
        rows_per_group = GROUP_SIZE // length
        vectors = [
            self._concatenate(
                [
                    row
                    for group in range(first, width, GROUP_SIZE)
                    for row in rows[group:][:rows_per_group]
                ]
            )
            for first in range(0, GROUP_SIZE, rows_per_group)
        ]
        for _ in range(length.bit_length() - 1):
            vectors = [
                self.writer.emit_shuffle(left, right, _list_alternate_indices(width, parity))
                for parity in (0, 1)
                for left, right in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors

    def _concatenate(self, parts: Sequence[Register]) -> Register:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.writer.emit_shuffle(x, y, range(2 * x.width)) for x, y in pairs]
        return parts[0]

    def _locate_uniform(self, buffer: Buffer, offset: Value, step: int = 0) -> Register:
        """The address of an element that is the same for all lanes, or of the first lane's."""
        base, term = offset.split_constant()
        pointer, stride = self.pointers[buffer], self._get_stride(buffer)
        if base is not None:
            index = self._extend_index(self.get_register(base, 0), base.low)
            pointer = self.writer.emit_offset(pointer, stride, index)
        return self.writer.emit_offset(pointer, stride, term + step)

    def _locate_lanes(
        self, buffer: Buffer, access: Value | Store, base: Value | None, term: int
    ) -> list[Register]:
        """Each lane's address of the element at `base + term`."""
        layout, pointer = self.analysis.layouts[buffer], self.pointers[buffer]
        pointer = self.writer.emit_offset(pointer, self._get_stride(buffer), term)
        key = (access.block, base, layout, layout is Layout.PER_RUN and buffer.size)
        if key not in self._lane_offsets:
            self._lane_offsets[key] = self._compute_lane_offsets(buffer, base)
        itemsize = buffer.dtype.itemsize
        return [self.writer.emit_offset(pointer, itemsize, x) for x in self._lane_offsets[key]]

    def _compute_lane_offsets(self, buffer: Buffer, base: Value | None) -> list[Register]:
        writer, layout, width = self.writer, self.analysis.layouts[buffer], self.width
        low, high = (base.low, base.high) if base is not None else (0, 0)
        offsets = self.get_register(base, width) if base is not None else None
        # The offsets of a vector of large tables need 64 bits.
        is_wide = layout is not Layout.SHARED and max(-low, high + 1, buffer.size) * width >= 2**30
        widen = functools.partial(writer.emit_cast, "sext", element="i64") if is_wide else None
        offsets = widen(offsets) if widen and offsets else offsets
        if layout is Layout.PER_RUN:
            assert self.lane_runs is not None
            runs = widen(self.lane_runs) if widen else self.lane_runs
            starts = writer.emit_binary("mul", runs, buffer.size)
            offsets = writer.emit_binary("add", offsets, starts) if offsets else starts
        assert offsets is not None
        if layout is Layout.INTERLEAVED:
            lanes = format_vector(range(width), offsets.element)
            offsets = writer.emit_binary("add", writer.emit_binary("mul", offsets, width), lanes)
        return [self._extend_index(writer.emit_extract(offsets, x), low) for x in range(width)]

    def _extend_index(self, index: Register, low: int) -> Register:
        if index.element == "i64":
            return index
        return self.writer.emit_cast("sext" if low < 0 else "zext", index, "i64")

    def _get_stride(self, buffer: Buffer) -> int:
        is_interleaved = self.analysis.layouts[buffer] is Layout.INTERLEAVED
        return buffer.dtype.itemsize * ((is_interleaved and self.width) or 1)

    def _read(self, pointer: Register, buffer: Buffer, width: int) -> Register:
        element = _get_storage_type(buffer)
        instruction = (
            f"load {format_type(element, width)}, {pointer}, align {buffer.dtype.itemsize}"
        )
        return self.writer.emit(instruction, element, width)

    def _write(self, pointer: Register, value: Register, buffer: Buffer) -> None:
        # Unless it is volatile, a store of a select becomes a masked store, which is microcoded
        # and 20 times slower on AMD processors before Zen 4.
        opcode = "store volatile" if value.width and self.width else "store"
        self.writer.lines.append(f"{opcode} {value}, {pointer}, align {buffer.dtype.itemsize}")


def _get_storage_type(buffer: Buffer) -> str:
    return "i8" if buffer.dtype.kind == "b" else get_element_type(buffer.dtype)


def _find_window(
    row: dict[int, Value], term: int, loaded: dict[Value, Register]
) -> tuple[int, int]:
    """The best window around `term`. It lies between loads of the row, and so within the buffer."""
    for length, least_count in ((4, 3), (2, 2)):
        starts = range(max(term - length + 1, min(row)), min(term, max(row) - length + 1) + 1)
        counts = {
            first: sum(k in row and row[k] not in loaded for k in range(first, first + length))
            for first in starts
        }
        if counts and max(counts.values()) >= least_count:
            return max(counts, key=counts.__getitem__), length
    return term, 1


def _list_alternate_indices(width: int, parity: int) -> list[int]:
    """In each group, every second element of the left vector, then of the right."""
    return [
        side + group + parity + step
        for group in range(0, width, GROUP_SIZE)
        for side in (0, width)
        for step in (0, 2)
    ]

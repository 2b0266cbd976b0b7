"""A function as LLVM assembly for one vector of runs, with a run in each lane.

A value that is the same in all lanes stays scalar. Where lanes disagree on a condition, both paths
run under a mask, and a path with no active lane is skipped.
"""

from collections.abc import Sequence

from fmdp_jax.llvm_backend.codegen.analysis import Analysis
from fmdp_jax.llvm_backend.codegen.memory import Memory
from fmdp_jax.llvm_backend.codegen.operations import emit_operation
from fmdp_jax.llvm_backend.codegen.writer import Register, Writer, format_constant, get_element_type
from fmdp_jax.llvm_backend.ir import Block, Branch, Buffer, Function, Loop, Store, Value

# A shorter block runs even if no lane is active, as the test would cost more.
MIN_SKIPPED_STATEMENTS = 12


def emit_body(
    writer: Writer,
    function: Function,
    analysis: Analysis,
    pointers: dict[Buffer, Register],
    lane_runs: Register | None = None,
    discard_pointer: Register | None = None,
) -> None:
    """`Memory` describes the arguments. Without `lane_runs`, the code is scalar, for one run."""
    emitter = Emitter(writer, analysis, lane_runs.width if lane_runs else 0)
    emitter.memory = Memory(
        writer, analysis, emitter.get_register, pointers, lane_runs, discard_pointer
    )
    emitter.emit_block(function.body)


class Emitter:
    memory: Memory

    def __init__(self, writer: Writer, analysis: Analysis, width: int) -> None:
        self.writer, self.analysis, self.width = writer, analysis, width
        self.registers: dict[Value, Register] = {}
        self.mask: Register | None = None
        self._splats: dict[Value, Register] = {}
        self._definition_lines: dict[Value, int] = {}

    def get_width(self, value: Value) -> int:
        return self.width if value in self.analysis.varying else 0

    def get_register(self, value: Value, width: int) -> Register:
        if value.operation == "constant":
            return format_constant(value.attribute, get_element_type(value.dtype), width)
        register = self.registers[value]
        if register.width == width:
            return register
        if value not in self._splats:
            # The splat follows the definition, so it dominates every use and stays out of loops.
            lines, line_count = self.writer.lines, len(self.writer.lines)
            self._splats[value] = self.writer.emit_splat(register, width)
            lines[self._definition_lines[value]] += "\n" + "\n".join(lines[line_count:])
            del lines[line_count:]
        return self._splats[value]

    def define_values(self, values: Sequence[Value], registers: Sequence[Register]) -> None:
        self.registers.update(zip(values, registers, strict=True))
        self._definition_lines.update(dict.fromkeys(values, len(self.writer.lines) - 1))

    def emit_block(self, block: Block) -> None:
        for statement in block.statements:
            if statement not in self.analysis.live:
                continue
            if isinstance(statement, Value):
                self.define_values([statement], [self.emit_value(statement)])
            elif isinstance(statement, Store):
                self.memory.emit_store(statement, self.mask)
            elif isinstance(statement, Loop):
                self.emit_loop(statement)
            elif self.get_width(statement.condition):
                self.emit_divergent_branch(statement)
            else:
                self.emit_uniform_branch(statement)

    def emit_value(self, value: Value) -> Register:
        if value.operation == "load":
            return self.memory.emit_load(value)
        width = self.get_width(value)
        return emit_operation(
            self.writer, value, [self.get_register(x, width) for x in value.operands]
        )

    def emit_loop(self, loop: Loop) -> None:
        writer, outer_mask = self.writer, self.mask
        is_divergent, carries = self.get_width(loop.condition), self._filter_live(loop.carries)
        initial = [self.get_register(x.operands[0], self.get_width(x)) for x in carries]
        if is_divergent:
            initial.append(outer_mask or format_constant(1, "i1", self.width))
        entry_label, body_label, exit_label = (
            writer.label,
            *map(writer.create_name, ("loop", "exit")),
        )
        writer.emit_jump(body_label)
        writer.start_block(body_label)
        first_line = len(writer.lines)
        phis = [writer.emit("", *register[1:]) for register in initial]
        self.define_values(carries, phis[: len(carries)])
        self.mask = phis[-1] if is_divergent else outer_mask

        self.emit_block(loop.body)
        updated = [self.get_register(x.operands[1], self.get_width(x)) for x in carries]
        condition = self.get_register(loop.condition, is_divergent)
        if is_divergent:
            updated = [
                writer.emit_select(phis[-1], *pair) for pair in zip(updated, phis, strict=False)
            ]
            updated.append(condition := writer.emit_binary("and", phis[-1], condition))
        for line, (phi, first, later) in enumerate(
            zip(phis, initial, updated, strict=True), first_line
        ):
            text = writer.format_phi([(first, entry_label), (later, writer.label)])
            writer.lines[line] = writer.lines[line].replace(
                f"{phi.name} = ", f"{phi.name} = {text}", 1
            )
        writer.emit_jump(body_label, writer.emit_any(condition), exit_label)
        writer.start_block(exit_label)
        self.mask, by_carry = outer_mask, dict(zip(carries, updated, strict=False))
        results = self._filter_live(loop.results)
        self.define_values(results, [by_carry[result.operands[0]] for result in results])

    def emit_uniform_branch(self, branch: Branch) -> None:
        writer, results = self.writer, self._filter_live(branch.results)
        *labels, merge_label = map(writer.create_name, ("then", "else", "merge"))
        writer.emit_jump(labels[0], self.get_register(branch.condition, 0), labels[1])
        sources = []
        for side, (block, label) in enumerate(zip(branch.blocks, labels, strict=True)):
            writer.start_block(label)
            self.emit_block(block)
            registers = [self.get_register(x.operands[side], self.get_width(x)) for x in results]
            sources.append([(register, writer.label) for register in registers])
            writer.emit_jump(merge_label)
        writer.start_block(merge_label)
        self.define_values(results, [writer.emit_phi(*pair) for pair in zip(*sources, strict=True)])

    def emit_divergent_branch(self, branch: Branch) -> None:
        """The cheaper block runs first, so that its results stand if the other is skipped."""
        writer, outer_mask, results = self.writer, self.mask, self._filter_live(branch.results)
        condition, merged = self.get_register(branch.condition, self.width), None
        for side in sorted((0, 1), key=lambda side: self._is_skippable(branch.blocks[side])):
            block = branch.blocks[side]
            taken = writer.emit_binary("xor", condition, 1) if side else condition
            self.mask = writer.emit_binary("and", outer_mask, taken) if outer_mask else taken
            if is_skippable := self._is_skippable(block):
                skip_label, (run_label, merge_label) = (
                    writer.label,
                    map(writer.create_name, ("masked", "merge")),
                )
                writer.emit_jump(run_label, writer.emit_any(self.mask), merge_label)
                writer.start_block(run_label)
            self.emit_block(block)
            registers = [self.get_register(x.operands[side], self.width) for x in results]
            if merged is not None:
                registers = [
                    writer.emit_select(taken, *x) for x in zip(registers, merged, strict=True)
                ]
            if is_skippable:
                previous = merged or [x._replace(name="zeroinitializer") for x in registers]
                run_label = writer.label
                writer.emit_jump(merge_label)
                writer.start_block(merge_label)
                registers = [
                    writer.emit_phi((new, run_label), (old, skip_label))
                    for new, old in zip(registers, previous, strict=True)
                ]
            merged = registers
        self.mask = outer_mask
        self.define_values(results, merged or [])

    def _is_skippable(self, block: Block) -> bool:
        # A loop is always skipped, as it need not end for a lane that does not enter it.
        statements = [x for x in block.statements if x in self.analysis.live]
        is_long = len(statements) >= MIN_SKIPPED_STATEMENTS
        return is_long or not all(isinstance(x, Value) for x in statements)

    def _filter_live(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if value in self.analysis.live]

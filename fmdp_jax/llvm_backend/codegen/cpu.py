"""A function as a CPU kernel, which advances one vector of runs."""

import dataclasses

from fmdp_jax.llvm_backend.codegen.analysis import Analysis, Layout
from fmdp_jax.llvm_backend.codegen.emitter import emit_body
from fmdp_jax.llvm_backend.codegen.writer import Register, Writer, format_vector
from fmdp_jax.llvm_backend.ir import Buffer, Function

ALIGNMENT = 64
# The start of the scratch memory takes the stores of masked-off lanes.
DISCARD_BYTES = 128
HEADER = (
    "define void @kernel(ptr %arguments, ptr %scratch, i64 %first_run, i32 %run_count) nounwind "
    '"denormal-fp-math"="preserve-sign" "prefer-vector-width"="512" '
    '"min-legal-vector-width"="512" "probe-stack"="inline-asm"'
)


@dataclasses.dataclass
class CpuModule:
    """A kernel's assembly, and what its caller must supply.

    Attributes:
        arguments: The buffers whose addresses the kernel reads from its table of arguments.
        staged: The byte offsets in the scratch memory at which the kernel works on interleaved
            copies of inputs and outputs.
    """

    assembly: str = ""
    arguments: list[Buffer] = dataclasses.field(default_factory=list)
    staged: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    scratch_bytes: int = DISCARD_BYTES


def emit_cpu_module(function: Function, analysis: Analysis, lane_count: int) -> CpuModule:
    writer, module, scratch = Writer(), CpuModule(), Register("%scratch", "ptr")
    external, pointers = {*function.inputs, *function.outputs}, {}
    for buffer, layout in analysis.layouts.items():
        is_staged = buffer in external and layout is Layout.INTERLEAVED and lane_count > 1
        if (buffer in external and not is_staged) or buffer.constant is not None:
            slot = writer.emit_offset(Register("%arguments", "ptr"), 8, len(module.arguments))
            pointer = writer.emit(f"load ptr, {slot}", "ptr")
            if buffer.is_batched:
                pointer = writer.emit_offset(pointer, buffer.nbytes, Register("%first_run", "i64"))
            module.arguments.append(buffer)
        else:
            pointer = writer.emit_offset(scratch, 1, module.scratch_bytes)
            if is_staged:
                module.staged[buffer] = module.scratch_bytes
            byte_count = buffer.nbytes * (1 if layout is Layout.SHARED else lane_count)
            module.scratch_bytes += -(-byte_count // ALIGNMENT) * ALIGNMENT
        pointers[buffer] = pointer

    lane_runs = None
    if lane_count > 1:
        # Spare lanes repeat the last run, so they store what its own lane stores.
        last_run = writer.emit_binary("sub", Register("%run_count", "i32"), 1)
        bounds = format_vector(range(lane_count)), writer.emit_splat(last_run, lane_count)
        lane_runs = writer.emit_intrinsic("smin", *bounds)
    emit_body(writer, function, analysis, pointers, lane_runs, scratch)
    module.assembly = writer.format_module(HEADER)
    return module

"""A function as a CUDA kernel, in which each thread advances one run."""

import dataclasses

from fmdp_jax.llvm_backend.arrays import MAX_REGISTERS
from fmdp_jax.llvm_backend.codegen.analysis import Analysis, Layout
from fmdp_jax.llvm_backend.codegen.emitter import emit_body
from fmdp_jax.llvm_backend.codegen.writer import Register, Writer
from fmdp_jax.llvm_backend.ir import Buffer, Function

# XLA aligns every array to at least this many bytes, which lets LLVM merge adjacent loads.
ALIGNMENT = 16


@dataclasses.dataclass
class GpuModule:
    """The assembly of `@kernel(ptr arguments..., i32 run_count)`.

    Attributes:
        local_bytes: The local memory of one thread.
    """

    assembly: str
    arguments: list[Buffer]
    local_bytes: int


def emit_gpu_module(function: Function, analysis: Analysis) -> GpuModule:
    writer, external = Writer(), {*function.inputs, *function.outputs}
    arguments = [x for x in analysis.layouts if x in external or x.constant is not None]
    # The hardware interleaves the local memory of a warp's threads.
    local = {
        buffer: writer.emit(f"alloca [{buffer.nbytes} x i8], align {ALIGNMENT}", "ptr")
        for buffer, layout in analysis.layouts.items()
        if buffer not in arguments or (layout is Layout.INTERLEAVED and buffer.size > MAX_REGISTERS)
    }
    block, block_size, thread = (
        writer.emit(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()", "i32")
        for name in ("ctaid", "ntid", "tid")
    )
    run = writer.emit_binary("add", writer.emit_binary("mul", block, block_size), thread)
    writer.emit_jump("run", writer.emit_binary("icmp ult", run, Register("%count", "i32")), "idle")
    writer.start_block("idle")
    writer.lines.append("ret void")
    writer.start_block("run")

    run, pointers = writer.emit_cast("zext", run, "i64"), {}
    for number, buffer in enumerate(arguments):
        pointer = Register(f"%argument{number}", "ptr")
        pointers[buffer] = writer.emit_offset(
            pointer, buffer.nbytes, run if buffer.is_batched else 0
        )
    for buffer in function.inputs:
        if buffer in local:
            _emit_copy(writer, buffer, pointers[buffer], local[buffer])
    emit_body(writer, function, analysis, pointers | local)
    for buffer in function.outputs:
        if buffer in local:
            _emit_copy(writer, buffer, local[buffer], pointers[buffer])

    parameters = [
        f"ptr noalias {'' if x.is_writable else 'readonly '}align {ALIGNMENT} %argument{number}"
        for number, x in enumerate(arguments)
    ]
    header = (
        f"define ptx_kernel void @kernel({', '.join([*parameters, 'i32 %count'])}) nounwind "
        '"denormal-fp-math-f32"="preserve-sign"'
    )
    return GpuModule(writer.format_module(header), arguments, sum(x.nbytes for x in local))


def _emit_copy(writer: Writer, buffer: Buffer, source: Register, target: Register) -> None:
    entry_label, body_label, exit_label = writer.label, *map(writer.create_name, ("copy", "copied"))
    writer.emit_jump(body_label)
    writer.start_block(body_label)
    following, itemsize = writer.create_name(), buffer.dtype.itemsize
    index = writer.emit(f"phi i64 [0, %{entry_label}], [{following}, %{body_label}]", "i64")
    source, target = (writer.emit_offset(x, itemsize, index) for x in (source, target))
    value = writer.emit(f"load i{8 * itemsize}, {source}", f"i{8 * itemsize}")
    writer.lines += [f"store {value}, {target}", f"{following} = add {index}, 1"]
    has_more = writer.emit_binary("icmp slt", Register(following, "i64"), buffer.size)
    writer.emit_jump(body_label, has_more, exit_label)
    writer.start_block(exit_label)

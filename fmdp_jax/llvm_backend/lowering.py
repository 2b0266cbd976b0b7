"""From a graph to the scalar program of one run."""

from collections.abc import Sequence

from fmdp_jax.llvm_backend.arrays import Stored
from fmdp_jax.llvm_backend.builder import Builder
from fmdp_jax.llvm_backend.frames import lower_graph
from fmdp_jax.llvm_backend.graph import Graph
from fmdp_jax.llvm_backend.ir import ACTIVE_BUILDER, Buffer, Function
from fmdp_jax.llvm_backend.loops import assign_arrays
from fmdp_jax.llvm_backend.primitives.control_flow import choose_buffer


def lower_function(
    graph: Graph, is_batched: Sequence[bool], is_donated: Sequence[bool]
) -> Function:
    """A donated input may be overwritten, and returned as an output."""
    builder = Builder()
    inputs = [
        Buffer(x.size, x.dtype, builder.root, is_writable=donated, is_batched=batched)
        for x, batched, donated in zip(graph.inputs, is_batched, is_donated, strict=True)
    ]
    token = ACTIVE_BUILDER.set(builder)
    try:
        operands = [Stored(b, x.shape) for b, x in zip(inputs, graph.inputs, strict=True)]
        results, reserved = lower_graph(graph, operands), set[Buffer]()
        outputs = [
            choose_buffer(variable, [result], reserved)
            for variable, result in zip(graph.outputs, results, strict=True)
        ]
        assign_arrays(dict(zip(outputs, results, strict=True)))
    finally:
        ACTIVE_BUILDER.reset(token)
    for buffer in outputs:
        buffer.is_batched = True
    return Function(builder.root, inputs, outputs)

"""The back end's entry point."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from fmdp_jax.llvm_backend.codegen.analysis import Analysis, analyse_function
from fmdp_jax.llvm_backend.codegen.cpu import CpuModule, emit_cpu_module
from fmdp_jax.llvm_backend.codegen.driver import FLUSH_SUBNORMALS
from fmdp_jax.llvm_backend.codegen.gpu import GpuModule, emit_gpu_module
from fmdp_jax.llvm_backend.codegen.sinking import sink_operands
from fmdp_jax.llvm_backend.cpu_kernel import CpuKernel
from fmdp_jax.llvm_backend.frames import check_graph
from fmdp_jax.llvm_backend.gpu_kernel import GpuKernel, import_cuda
from fmdp_jax.llvm_backend.graph import UnsupportedError, build_graph
from fmdp_jax.llvm_backend.ir import KEY, Function
from fmdp_jax.llvm_backend.lowering import lower_function
from fmdp_jax.llvm_backend.native import get_host_target

LANE_COUNTS = (1, 4, 8, 16)
# A program of up to this many nodes waits on its own results, so two vectors overlap well.
SMALL_PROGRAM_SIZE = 800
# CUDA reserves a thread's local memory for every thread that the GPU can hold, about 270,000.
MAX_LOCAL_BYTES = 2**14


class Program:
    """A traced function of one run, to be compiled for many, as `jit` of `vmap` would.

    Args:
        traced: Its inputs and outputs hold no random keys; pass their `key_data`.
        is_batched: For each flat input, whether it has a value for each run.
        is_donated: For each flat input, whether it may be overwritten. It must be batched.

    Raises:
        UnsupportedError: If it uses a primitive or a dtype that this back end does not lower.
    """

    def __init__(
        self, traced: jax.stages.Traced, is_batched: Sequence[bool], is_donated: Sequence[bool]
    ) -> None:
        self._graph, self._roles = build_graph(traced), (is_batched, is_donated)
        if any(x.dtype == KEY for x in (*self._graph.inputs, *self._graph.outputs)):
            raise UnsupportedError("a random key is not supported as an input or an output")
        check_graph(self._graph)
        self._cpu_kernels: dict[int, CpuKernel] = {}
        self._output_shapes = [output.shape for output in self._graph.outputs]

    def check_device(self, device: Any) -> None:
        """Raise `UnsupportedError` unless the program suits this JAX device."""
        if device.platform == "cpu":
            if (architecture := get_host_target().architecture) not in FLUSH_SUBNORMALS:
                raise UnsupportedError(f"the architecture {architecture} is not supported")
            return
        if not device.device_kind.startswith(("NVIDIA", "Tesla", "Quadro")):
            raise UnsupportedError(f"the device {device.device_kind} is not supported")
        import_cuda()
        if (byte_count := self.gpu_module.local_bytes) > MAX_LOCAL_BYTES:
            raise UnsupportedError(
                f"a run's dense arrays take {byte_count:,} bytes, and one GPU thread suits at most "
                f"{MAX_LOCAL_BYTES:,}"
            )

    def choose_lane_count(self, run_count: int) -> int:
        """The narrowest vector that holds `run_count` runs, or else the processor's widest."""
        widest = get_host_target().lane_count
        if len(self._lowered[1].live) <= SMALL_PROGRAM_SIZE and run_count % (2 * widest) == 0:
            widest = min(2 * widest, LANE_COUNTS[-1])
        return next(count for count in LANE_COUNTS if count >= min(run_count, widest))

    def emit_cpu_module(self, lane_count: int) -> CpuModule:
        return emit_cpu_module(*self._lowered, lane_count)

    def compile_for_cpu(self, lane_count: int) -> CpuKernel:
        """Results do not depend on `lane_count`, which is one of `LANE_COUNTS`."""
        if lane_count not in self._cpu_kernels:
            module = self.emit_cpu_module(lane_count)
            kernel = CpuKernel(self._lowered[0], module, self._output_shapes, lane_count)
            self._cpu_kernels[lane_count] = kernel
        return self._cpu_kernels[lane_count]

    @functools.cached_property
    def gpu_module(self) -> GpuModule:
        return emit_gpu_module(*self._lowered)

    @functools.cached_property
    def gpu_kernel(self) -> GpuKernel:
        """It performs the CPU kernel's operations, in the same order."""
        return GpuKernel(self._lowered[0], self.gpu_module, self._output_shapes)

    @functools.cached_property
    def _lowered(self) -> tuple[Function, Analysis]:
        function = lower_function(self._graph, *self._roles)
        sink_operands(function)
        return function, analyse_function(function)

"""A compiled function, called on NumPy arrays with a leading axis of runs."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from fmdp_jax.llvm_backend.codegen.cpu import ALIGNMENT, CpuModule
from fmdp_jax.llvm_backend.codegen.driver import emit_driver
from fmdp_jax.llvm_backend.ir import Buffer, Function, Shape
from fmdp_jax.llvm_backend.native import get_host_target, load_function

Driver = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)


@functools.cache
def _load_driver() -> Callable[..., None]:
    return Driver(load_function(emit_driver(get_host_target().architecture), "drive"))


class CpuKernel:
    """A call releases the GIL, and may run beside other calls of the same kernel."""

    def __init__(
        self, function: Function, module: CpuModule, output_shapes: Sequence[Shape], lane_count: int
    ) -> None:
        self._function, self._module = function, module
        self._output_shapes, self._lane_count = output_shapes, lane_count
        self._driver, self._address = _load_driver(), load_function(module.assembly, "kernel")
        self._constants = {x: x.constant for x in module.arguments if x.constant is not None}
        staged_inputs = [buffer for buffer in function.inputs if buffer in module.staged]
        self._input_count = len(staged_inputs)
        self._copied = staged_inputs + [x for x in function.outputs if x in module.staged]
        rows = [(0, module.staged[x], x.size, x.dtype.itemsize) for x in self._copied]
        self._copies = np.array(rows, np.uint64).reshape(-1, 4)

    def __call__(self, inputs: Sequence[np.ndarray], run_count: int) -> list[np.ndarray]:
        """A donated input is overwritten, and must not share memory with another input."""
        function, arrays = self._function, dict(self._constants)
        for buffer, array in zip(function.inputs, inputs, strict=True):
            array = arrays[buffer] = np.asarray(array, buffer.dtype, order="C")
            if array.size != buffer.size * (run_count if buffer.is_batched else 1):
                raise ValueError(f"an input of shape {array.shape} does not fit the kernel")
            if not array.flags.aligned or (buffer.is_writable and not array.flags.writeable):
                arrays[buffer] = array.copy()
        for buffer in function.outputs:
            if buffer not in arrays:
                arrays[buffer] = np.empty((run_count, buffer.size), buffer.dtype)

        def list_addresses(buffers: Sequence[Buffer]) -> list[int]:
            return [arrays[buffer].ctypes.data for buffer in buffers]

        arguments = np.array(list_addresses(self._module.arguments), np.uint64)
        copies, scratch = (
            self._copies.copy(),
            np.empty(self._module.scratch_bytes + ALIGNMENT, "u1"),
        )
        copies[:, 0] = list_addresses(self._copied)
        if run_count:
            self._driver(
                self._address,
                arguments.ctypes.data,
                -(-scratch.ctypes.data // ALIGNMENT) * ALIGNMENT,
                copies.ctypes.data,
                self._input_count,
                len(copies),
                run_count,
                self._lane_count,
            )
        shapes = zip(function.outputs, self._output_shapes, strict=True)
        return [arrays[buffer].reshape(run_count, *shape) for buffer, shape in shapes]

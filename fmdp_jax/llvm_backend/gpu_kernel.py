"""A CUDA kernel as a JAX function, launched on XLA's stream with its tables updated in place."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fmdp_jax.llvm_backend.cache import read_or_create
from fmdp_jax.llvm_backend.codegen.gpu import GpuModule
from fmdp_jax.llvm_backend.graph import UnsupportedError
from fmdp_jax.llvm_backend.ir import Function, Shape
from fmdp_jax.llvm_backend.native import hash_assembly

TRIPLE = "nvptx64-nvidia-cuda"
# PTX for an older architecture runs on every later one.
ARCHITECTURE = "sm_75"
WARP_SIZE = 32
# Roughly the warps that a large GPU runs without any waiting for another.
CONCURRENT_WARPS = 512


def import_cuda() -> ModuleType:
    try:
        return importlib.import_module("cuda.core")
    except ImportError:
        raise UnsupportedError("cuda-core is missing; install fmdp-jax[cuda]") from None


def compile_ptx(assembly: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=ARCHITECTURE, opt=2)
    with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        module.verify()
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
        passes.getModulePassManager().run(module, passes)
        text: str = machine.emit_assembly(module)
    return text.encode()


def choose_block_size(run_count: int) -> int:
    """A warp waits for its slowest run, so while warps are idle each takes fewer runs."""
    return min(-(-run_count // CONCURRENT_WARPS), WARP_SIZE)


class GpuKernel:
    """Call it under `jax.jit`, on arrays with a leading axis of runs."""

    def __init__(
        self, function: Function, module: GpuModule, output_shapes: Sequence[Shape]
    ) -> None:
        self._function, self._module, self._output_shapes = function, module, output_shapes
        self._cuda, key = import_cuda(), hash_assembly(module.assembly, (TRIPLE, ARCHITECTURE))
        ptx = read_or_create(key, lambda: compile_ptx(module.assembly))
        self._cuda.Device(jax.local_devices()[0].local_hardware_id).set_current()
        self._kernel = self._cuda.ObjectCode.from_ptx(ptx).get_kernel("kernel")
        self._constants = [buffer for buffer in module.arguments if buffer.constant is not None]

    @property
    def constants(self) -> list[Any]:
        """The arrays that follow the inputs in a call."""
        return [buffer.constant for buffer in self._constants]

    def __call__(self, arrays: Sequence[jax.Array], run_count: int) -> list[jax.Array]:
        function, cuda, block_size = self._function, self._cuda, choose_block_size(run_count)
        inputs, outputs = [*function.inputs, *self._constants], function.outputs
        config = cuda.LaunchConfig(grid=-(-run_count // block_size), block=block_size)

        def launch_kernel(context: Any, output_arrays: Sequence[Any], *input_arrays: Any) -> None:
            # XLA calls this from its own thread.
            cuda.Device(output_arrays[0].__dlpack_device__()[1]).set_current()
            arrays = dict(zip([*inputs, *outputs], [*input_arrays, *output_arrays], strict=True))
            addresses = [
                arrays[x].__cuda_array_interface__["data"][0] for x in self._module.arguments
            ]
            stream = cuda.Stream.from_handle(context.stream)
            cuda.launch(stream, config, self._kernel, *addresses, np.int32(run_count))

        # Flat arrays leave XLA no layout to choose, and so nothing to transpose.
        types = [jax.ShapeDtypeStruct((run_count * x.size,), x.dtype) for x in outputs]
        aliases = {inputs.index(x): number for number, x in enumerate(outputs) if x in inputs}
        callback = buffer_callback(launch_kernel, types, input_output_aliases=aliases)
        results = zip(
            callback(*(array.ravel() for array in arrays)), self._output_shapes, strict=True
        )
        return [array.reshape(run_count, *shape) for array, shape in results]

"""The GPU target without a GPU: its PTX, and its launcher against a stand-in for cuda-core."""

import ctypes
import re
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import fmdp_jax as fm
from fmdp_jax.llvm_backend import UnsupportedError, gpu_kernel, native
from fmdp_jax.sweeps.batching import batches
from fmdp_jax.sweeps.cells import make_cell
from fmdp_jax.sweeps.program import build_program
from tests.llvm_backend import test_control_flow as programs
from tests.llvm_backend.comparison import run_on_gpu, run_on_llvm, trace_program

STREAM_HANDLE = 1234
H100 = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3")


class CudaStandIn:
    """The documented calls of `cuda.core`. A launch runs the kernel's threads on the CPU."""

    def __init__(self):
        self.thread_index = (ctypes.c_int32 * 3)()
        self.ObjectCode = types.SimpleNamespace(from_ptx=self.load_module)
        self.Stream = types.SimpleNamespace(from_handle=lambda handle: handle)
        self.Device = lambda device_id=None: types.SimpleNamespace(set_current=lambda: None)
        self.LaunchConfig = lambda grid=None, cluster=None, block=None: (grid, block)

    def load_module(self, module):
        assembly = module.decode().replace("ptx_kernel ", "")
        for number, name in enumerate(("ctaid", "ntid", "tid")):
            pointer = f"inttoptr (i64 {ctypes.addressof(self.thread_index) + 4 * number} to ptr)"
            call = f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()"
            assembly = assembly.replace(call, f"load i32, ptr {pointer}")
        parameter_count = len(re.search(r"@kernel\((.*)\)", assembly)[1].split(","))
        return types.SimpleNamespace(
            get_kernel=lambda name: (native.load_function(assembly, name), parameter_count)
        )

    def launch(self, stream, config, kernel, *kernel_args):
        # cuda-core passes a Python int as a pointer, and a NumPy scalar at its own width.
        (*addresses, run_count), (address, parameter_count) = kernel_args, kernel
        assert stream == STREAM_HANDLE and len(kernel_args) == parameter_count
        assert {type(x) for x in addresses} == {int} and type(run_count) is np.int32
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(addresses), ctypes.c_int32)
        for block, thread in np.ndindex(*config):
            self.thread_index[:] = block, config[1], thread
            function(address)(*addresses, run_count)


@pytest.fixture
def cuda(monkeypatch):
    buffer_callback = gpu_kernel.buffer_callback

    def present_as_cuda(buffer):
        interface = {"data": (np.asarray(buffer).ctypes.data, False)}
        return types.SimpleNamespace(
            __cuda_array_interface__=interface, __dlpack_device__=lambda: (2, 0)
        )

    def wrap_callback(callback, *arguments, **options):
        context = types.SimpleNamespace(stream=STREAM_HANDLE)

        def call(_, outputs, *inputs):
            callback(context, list(map(present_as_cuda, outputs)), *map(present_as_cuda, inputs))

        return buffer_callback(call, *arguments, **options)

    monkeypatch.setitem(sys.modules, "cuda.core", CudaStandIn())
    monkeypatch.setattr(gpu_kernel, "buffer_callback", wrap_callback)
    monkeypatch.setattr(gpu_kernel, "compile_ptx", str.encode)
    monkeypatch.setattr(gpu_kernel, "read_or_create", lambda key, create: create())
    monkeypatch.setattr(gpu_kernel, "CONCURRENT_WARPS", 3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the stand-in needs host memory")
@pytest.mark.parametrize("size", [50, 700])
@pytest.mark.parametrize(
    "function",
    [programs.count_collatz_steps, programs.swap_and_shift_carries, programs.read_old_versions],
)
def test_the_launcher_gives_the_results_of_the_cpu_kernel(function, size, cuda):
    def add_constants(table, n):
        return function(table + np.arange(size) % 7, n)

    table = np.random.default_rng(0).integers(9, size=(11, size), dtype=np.int32)
    arguments = table, np.arange(11, dtype=np.int32)
    actual = run_on_gpu(trace_program(add_constants, *arguments), arguments, 11)
    jax.tree.map(np.testing.assert_array_equal, actual, run_on_llvm(add_constants, *arguments))


def test_large_dense_arrays_and_a_missing_launcher_are_refused(cuda, monkeypatch):
    def trace_product(size):
        return trace_program(lambda x: (x @ x @ x).sum(), np.zeros((1, size, size), np.float32))

    trace_product(20).check_device(H100)
    with pytest.raises(UnsupportedError, match="dense arrays"):
        trace_product(100).check_device(H100)
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(UnsupportedError, match="cuda-core"):
        trace_product(20).check_device(H100)


@pytest.mark.parametrize("name", fm.learners.__all__)
def test_every_learner_compiles_to_ptx(name, tmp_path):
    line = fm.LinearMDP.create([[0.5, 0.5], [0, 1]], 1.0, [1])
    env = fm.envs.LinearEnv.of(line) if name == "ZLearning" else fm.envs.NewTies.of_size(1620)
    (batch,) = batches([make_cell(env, getattr(fm.learners, name)(), 1000)])
    ptx = gpu_kernel.compile_ptx(
        build_program(batch.signature).advance.llvm_program.gpu_module.assembly
    )
    # Without a rounding mode, ptxas may fuse or approximate, and results would differ from a CPU's.
    operations = set(re.findall(rb"\b(?:add|sub|mul|div|fma|sqrt|rcp)\.[\w.]*f32", ptx))
    assert operations and all(b".rn.ftz." in operation for operation in operations)
    if shutil.which("ptxas"):
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        subprocess.run(["ptxas", "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)

"""LLVM assembly compiled for a processor, and loaded into this process."""

import functools
import hashlib
import threading
from typing import NamedTuple

import llvmlite.binding as llvm

from fmdp_jax.llvm_backend.cache import read_or_create

# llvmlite serialises single calls, but not a sequence of them on one JIT.
_JIT_LOCK = threading.Lock()


class Target(NamedTuple):
    triple: str
    cpu: str = ""
    features: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def lane_count(self) -> int:
        """How many 32-bit elements a vector register holds."""
        return 16 if "+avx512f" in self.features else 8 if "+avx2" in self.features else 4


@functools.cache
def get_host_target() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def create_target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def compile_object(assembly: str, target: Target) -> bytes:
    """LLVM's optimisation passes are skipped: the builder has done what they would gain."""
    machine = create_target_machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(assembly, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        code: bytes = machine.emit_object(module)
        return code


def hash_assembly(assembly: str, target: tuple[str, ...]) -> str:
    """The key of its compiled code."""
    return hashlib.sha256(repr((assembly, target, llvm.llvm_version_info)).encode()).hexdigest()


@functools.cache
def _get_jit() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(create_target_machine(get_host_target()), use_jit_link=True)


_libraries: dict[str, llvm.ResourceTracker] = {}


def load_function(assembly: str, name: str) -> int:
    """The address of a function for this processor, which stays valid until the process ends."""
    target = get_host_target()
    key = hash_assembly(assembly, target)
    with _JIT_LOCK:
        if key not in _libraries:
            code = read_or_create(key, lambda: compile_object(assembly, target))
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            _libraries[key] = builder.export_symbol(name).link(_get_jit(), key)
        address: int = _libraries[key][name]
        return address

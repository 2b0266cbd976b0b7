"""Compiles a function of one run for many runs, on the LLVM back end or as `jit` of `vmap`."""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fmdp_jax import llvm_backend

type Backend = Literal["llvm", "xla"]

BACKENDS: tuple[Backend, ...] = get_args(Backend.__value__)
# Replaces "auto" wherever that is the choice.
BACKEND_VARIABLE = "FMDP_BACKEND"
# Reported through `jax.monitoring`, like JAX's own compilations.
COMPILE_EVENT = "/fmdp_jax/compile"
INTEGER = jax.ShapeDtypeStruct((), np.int32)

log = logging.getLogger("fmdp_jax")


class RunFunction:
    """A function of one run, traced in 32 bits. Its inputs and outputs hold no random keys.

    Args:
        argument_types: One run's arguments, as `jax.ShapeDtypeStruct`s.
        is_batched: A prefix of the arguments' tree: whether each run has its own value there.
        donated: The positions of the arguments that a call may overwrite.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        argument_types: tuple[Any, ...],
        is_batched: tuple[Any, ...],
        donated: tuple[int, ...] = (),
    ) -> None:
        self._function, self._types, self._donated = jax.jit(function), argument_types, donated
        self._is_batched = jax.tree.broadcast(is_batched, argument_types)
        with jax.enable_x64(False):
            self.traced = self._function.trace(*argument_types)
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    @property
    def output_types(self) -> Any:
        return self.traced.out_info

    @functools.cached_property
    def llvm_program(self) -> llvm_backend.Program:
        is_donated = tuple(position in self._donated for position in range(len(self._types)))
        roles = self._is_batched, jax.tree.broadcast(is_donated, self._types)
        with jax.enable_x64(False):
            return llvm_backend.Program(self.traced, *map(jax.tree.leaves, roles))

    def compile(self, backend: Backend, run_count: int) -> Callable[..., Any]:
        """Batched arguments and all outputs have a leading axis of `run_count` runs."""
        with self._lock, jax.enable_x64(False):
            if (backend, run_count) not in self._compiled:
                start_time = time.time()
                compile_for = (
                    self._compile_for_host if is_on_host(backend) else self._compile_for_devices
                )
                self._compiled[backend, run_count] = compile_for(backend, run_count)
                jax.monitoring.record_event_time_span(COMPILE_EVENT, start_time, time.time())
        return self._compiled[backend, run_count]

    def place_arguments(self, backend: Backend, run_count: int, *arguments: Any) -> tuple[Any, ...]:
        """The leading `arguments`, in the memory where calls use them without a transfer."""
        if is_on_host(backend):
            return arguments
        with jax.enable_x64(False):
            placed: tuple[Any, ...] = jax.device_put(
                arguments, self._get_shardings(run_count)[: len(arguments)], may_alias=False
            )
        return placed

    def _compile_for_host(self, backend: Backend, run_count: int) -> Callable[..., Any]:
        kernel = self.llvm_program.compile_for_cpu(self.llvm_program.choose_lane_count(run_count))
        structure = jax.tree.structure(self.output_types)
        return lambda *arguments: jax.tree.unflatten(
            structure, kernel(jax.tree.leaves(arguments), run_count)
        )

    def _compile_for_devices(self, backend: Backend, run_count: int) -> Callable[..., Any]:
        """The runs are divided between the devices, which never need to communicate."""
        devices, shardings = list_devices(run_count), self._get_shardings(run_count)
        kernel = self.llvm_program.gpu_kernel if backend == "llvm" else None
        constants = jax.device_put(
            kernel.constants if kernel else [], _get_sharding(devices, False)
        )

        def run_locally(constants: list[jax.Array], *arguments: Any) -> Any:
            if kernel is None:
                axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, self._is_batched)
                return jax.vmap(self._function, axes)(*arguments)
            outputs = kernel([*jax.tree.leaves(arguments), *constants], run_count // len(devices))
            return jax.tree.unflatten(jax.tree.structure(self.output_types), outputs)

        function: Callable[..., Any] = run_locally
        if len(devices) > 1:
            specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
            function = jax.shard_map(
                run_locally,
                mesh=Mesh(np.array(devices), "runs"),
                in_specs=(PartitionSpec(), *specs),
                out_specs=PartitionSpec("runs"),
                check_vma=False,
            )
        types = jax.tree.map(
            lambda x, is_batched, sharding: jax.ShapeDtypeStruct(
                (run_count,) * is_batched + x.shape, x.dtype, sharding=sharding
            ),
            self._types,
            self._is_batched,
            shardings,
        )
        donated = [position + 1 for position in self._donated]
        compiled = jax.jit(function, donate_argnums=donated).lower(constants, *types).compile()

        def call(*arguments: Any) -> Any:
            with jax.enable_x64(False):
                return compiled(constants, *arguments)

        return call

    def _get_shardings(self, run_count: int) -> Any:
        get_sharding = functools.partial(_get_sharding, list_devices(run_count))
        return jax.tree.map(get_sharding, self._is_batched)


def _get_sharding(devices: Sequence[Any], is_batched: bool) -> jax.sharding.Sharding:
    if len(devices) == 1:
        # A mesh would be part of every type, and the run would be traced again.
        return jax.sharding.make_single_device_sharding(devices[0])
    spec = PartitionSpec("runs") if is_batched else PartitionSpec()
    return NamedSharding(Mesh(np.array(devices), "runs"), spec)


def is_on_host(backend: Backend) -> bool:
    """Whether compiled functions take and return NumPy arrays."""
    return backend == "llvm" and jax.default_backend() == "cpu"


def list_devices(run_count: int) -> Sequence[Any]:
    """As many local devices as can share the runs equally."""
    devices = jax.local_devices()
    return devices[: max(n for n in range(1, len(devices) + 1) if run_count % n == 0)]


def resolve_request(backend: str) -> str:
    name, choice = "backend", backend
    if backend == "auto":
        name, choice = BACKEND_VARIABLE, os.environ.get(BACKEND_VARIABLE) or "auto"
    if choice not in ("auto", *BACKENDS):
        raise ValueError(f"{name} must be auto, llvm or xla, not {choice!r}")
    return choice


def select_backend(backend: str, functions: Iterable[RunFunction], subject: str) -> Backend:
    """The choice depends on the programs and the device alone, never on the number of runs."""
    choice = resolve_request(backend)
    # The GPU target has not been run on a GPU, so it is used only on request.
    if choice == "xla" or (choice == "auto" and jax.default_backend() != "cpu"):
        return "xla"
    try:
        for function in functions:
            function.llvm_program.check_device(jax.local_devices()[0])
    except llvm_backend.UnsupportedError as error:
        message = f"the LLVM back end cannot run {subject}: {error}"
        if choice == "llvm":
            raise ValueError(message) from None
        log.info("%s; it runs on XLA", message)
        return "xla"
    return "llvm"

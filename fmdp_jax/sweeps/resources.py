"""How many runs go in a chunk, and how many chunks at once, on the machine at hand."""

from typing import NamedTuple, Self

import jax

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.machine import DEFAULT_MEMORY, cores, describe_bytes

# More lanes than this fall out of a CPU's cache; an accelerator wants all that fit.
CPU_LANES, ACCELERATOR_LANES = 128, 2**17
# Large tables get fewer lanes, though enough to fill a vector, so later chunks reuse their pages.
CPU_CHUNK_BYTES, LEAST_CPU_LANES = 2**24, 16


class Resources(NamedTuple):
    workers: int
    devices: int
    memory: int
    lanes: int

    @classmethod
    def detect(cls, workers: int | None, memory: int | None, backend: str = "xla") -> Self:
        devices = jax.local_devices()
        if devices[0].platform == "cpu":
            # Only XLA divides a chunk between virtual CPU devices.
            devices = devices if backend == "xla" else devices[:1]
            found = cls(max(cores() // len(devices), 1), len(devices), DEFAULT_MEMORY, CPU_LANES)
        else:
            stats = (device.memory_stats() for device in devices)
            sizes = (x["bytes_limit"] - x["bytes_in_use"] if x else DEFAULT_MEMORY for x in stats)
            free = min(sizes) * len(devices)
            found = cls(1, len(devices), free * 4 // 5, ACCELERATOR_LANES)
        found = found._replace(
            workers=found.workers if workers is None else workers,
            memory=found.memory if memory is None else int(memory),
        )
        check_count("workers", found.workers, 1, 100_000)
        check_count("memory", found.memory, 1)
        return found

    def check_room(self, run_bytes: int) -> None:
        if run_bytes * self.devices > self.memory:
            raise ValueError(
                f"one run needs {describe_bytes(run_bytes)} and the budget is "
                f"{describe_bytes(self.memory // self.devices)}; raise memory"
            )

    def most_lanes(self, run_bytes: int) -> int:
        self.check_room(run_bytes)
        share = self.memory // (self.workers * run_bytes)
        lanes = self.lanes
        if lanes == CPU_LANES:
            lanes = min(lanes, max(CPU_CHUNK_BYTES // run_bytes, LEAST_CPU_LANES))
        return max(min(share, lanes * self.devices), self.devices)

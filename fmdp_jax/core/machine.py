"""What the host has to offer, and the refusal of jobs that need more."""

import psutil

DEFAULT_MEMORY = 2 * 2**30


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def describe_bytes(count: float) -> str:
    return f"{count / 2**30:,.3g} GiB"


def free_memory() -> int:
    return psutil.virtual_memory().available


def check_memory(job: str, needed: float) -> None:
    available = free_memory()
    if needed > available:
        raise ValueError(
            f"{job} needs about {describe_bytes(needed)} of memory, "
            f"and {describe_bytes(available)} is free"
        )

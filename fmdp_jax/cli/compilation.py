"""The command line keeps compiled programs between runs, and reports their cost apart."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from typing import Any

import jax
import platformdirs

from fmdp_jax.runtime.backends import COMPILE_EVENT

CACHE_BYTES = 2**30


@dataclasses.dataclass
class Timing:
    compiling: float = 0.0
    running: float = 0.0


def use_cache() -> None:
    """JAX's own `JAX_COMPILATION_CACHE_DIR` moves the cache, and its other settings apply."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("fmdp-jax"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@contextlib.contextmanager
def timed() -> Iterator[Timing]:
    """Split wall time into that during which JAX was tracing or compiling, and the rest."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith(("/jax/core/compile/", COMPILE_EVENT)):
            spans.append((start_time, end_time))

    timing, began = Timing(), time.time()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield timing
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)
    reached = began
    for start, end in sorted(spans):
        timing.compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    timing.running = time.time() - began - timing.compiling

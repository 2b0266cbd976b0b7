"""Independent episodes of one function, on every core."""

import concurrent.futures
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from fmdp_jax.core.machine import cores
from fmdp_jax.runtime.backends import INTEGER, RunFunction, is_on_host, select_backend
from fmdp_jax.runtime.leaves import TreeLayout, flatten_tree

# The episodes in one call. XLA compiles for a fixed number, so no result depends on the total.
XLA_CPU_EPISODES, ACCELERATOR_EPISODES, MAX_LLVM_EPISODES = 128, 2**14, 1024
LANE_MULTIPLE = 16


def run_episodes(
    function: Callable[..., Any],
    static_arguments: tuple[Hashable, ...],
    arguments: tuple[Any, ...],
    episode_count: int,
    backend: str = "auto",
) -> Any:
    """Stack `function(*static_arguments, *arguments, episode)` for episodes from 1.

    Episode 0 is left to sweeps, so that a simulation never repeats the noise of a training run.
    """
    with jax.enable_x64(False):
        arrays = [_cast_to_32_bits(leaf) for leaf in flatten_tree(arguments)]
        types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
        traced = _trace_episode(function, static_arguments, TreeLayout.from_tree(arguments), types)
    selected = select_backend(backend, [traced], "this simulation")
    if is_on_host(selected):
        per_core = -(-episode_count // (cores() * LANE_MULTIPLE)) * LANE_MULTIPLE
        call_size = min(per_core, MAX_LLVM_EPISODES)
    else:
        call_size = XLA_CPU_EPISODES if jax.default_backend() == "cpu" else ACCELERATOR_EPISODES
    compiled = traced.compile(selected, call_size)
    (arrays,) = traced.place_arguments(selected, call_size, arrays)

    def run_call(first: int) -> Any:
        episodes = np.minimum(
            np.arange(first, first + call_size, dtype=np.int32) + 1, episode_count
        )
        return jax.tree.map(np.asarray, compiled(arrays, episodes))

    with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
        parts = list(pool.map(run_call, range(0, episode_count, call_size)))
    return jax.tree.map(lambda *outputs: np.concatenate(outputs)[:episode_count], *parts)


def _cast_to_32_bits(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype), order="C")


@functools.lru_cache(maxsize=64)
def _trace_episode(
    function: Callable[..., Any],
    static_arguments: tuple[Hashable, ...],
    layout: TreeLayout,
    types: tuple[jax.ShapeDtypeStruct, ...],
) -> RunFunction:
    def run_episode(arrays: list[jax.Array], episode: jax.Array) -> Any:
        return function(*static_arguments, *layout.unflatten(arrays), episode)

    return RunFunction(run_episode, (list(types), INTEGER), (False, True))

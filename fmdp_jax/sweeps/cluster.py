"""Dask as a sweep's executor."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from typing import Any

from fmdp_jax.core.extras import require


@contextlib.contextmanager
def dask_executor(cluster: Any) -> Iterator[concurrent.futures.Executor]:
    """An executor on a scheduler's address, or on a cluster such as dask-jobqueue's for Slurm."""
    if cluster is None:
        raise ValueError("give a Dask cluster, or its scheduler's address")
    with require("distributed", "cluster").Client(cluster, set_as_default=False) as client:
        yield client.get_executor(pure=False)

"""Run every environment with every learner, over seeds and a grid of settings."""

import concurrent.futures as futures
import contextlib
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import rich.console
import rich.progress

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.files import PathLike
from fmdp_jax.runtime.backends import resolve_request
from fmdp_jax.sweeps import cells as grids
from fmdp_jax.sweeps.batching import agent_bytes, batches
from fmdp_jax.sweeps.configure import configure
from fmdp_jax.sweeps.program import assign_backend
from fmdp_jax.sweeps.resources import Resources
from fmdp_jax.sweeps.results import Results, assemble
from fmdp_jax.sweeps.schedule import Schedule
from fmdp_jax.sweeps.store import Store


def sweep(
    envs: Any,
    learners: Any,
    seeds: int | Sequence[int],
    steps: int,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    points: int | Sequence[int] = 100,
    out: PathLike | None = None,
    executor: futures.Executor | None = None,
    workers: int | None = None,
    memory: int | None = None,
    checkpoint_seconds: float = 10.0,
    progress: bool = True,
    backend: str = "auto",
) -> Results:
    """Run each learner in each environment for `steps` decisions under each seed.

    Args:
        envs, learners: One object, a list, or a dict from labels to objects.
        seeds: How many, counted from 0, or a list of them.
        grid: Values to try for settings of the learners or environments, in every combination.
        points: How many windows of steps to log, or the step that closes each.
        out: A folder to store results in. The same sweep on the same folder resumes.
        executor: Runs the chunks elsewhere, such as on a cluster.
        workers: How many chunks to keep busy. The default is one per core, or one for all GPUs.
        memory: Bytes for the runs under way. The default is 2 GiB, or most of what GPUs have free.
        checkpoint_seconds: How often runs under way are stored.
        progress: Whether to show a bar on standard error.
        backend: `"llvm"`, which raises if it cannot run a cell; `"xla"`; or `"auto"`, which takes
            LLVM on a CPU for each cell that it can run.
    """
    began, backend = time.perf_counter(), resolve_request(backend)
    envs, learners = grids.labelled(envs), grids.labelled(learners)
    if not envs or not learners:
        raise ValueError("a sweep needs at least one environment and one learner")
    settings = grids.grid_axes(grid or {}, [*envs.values(), *learners.values()])
    axes = {"env": list(envs), "learner": list(learners), **settings}
    seeds, logged = grids.seed_list(seeds), grids.logged_steps(points, steps)
    size = math.prod(map(len, axes.values()))
    check_count("the number of cells", size, 1, grids.MAX_CELLS)
    check_count("cells × seeds × points", size * len(seeds) * len(logged), 1, grids.MAX_LOGGED)
    resources = Resources.detect(workers, memory, backend)

    with jax.enable_x64(False), contextlib.ExitStack() as stack:
        cells = grids.make_cells(list(envs.values()), list(learners.values()), settings, steps)
        groups = batches(cells)
        for batch in groups:
            resources.check_room(2 * agent_bytes(batch.full))
        groups = [assign_backend(batch, backend) for batch in groups]
        configuration = configure(axes, logged, cells, groups, stored=out is not None)
        store = None if out is None else Store(out, configuration)
        if store:
            stack.enter_context(store.claim(seeds))
        schedule = Schedule(groups, list(itertools.product(range(size), seeds)), resources, store)
        bar = stack.enter_context(_bar(progress and bool(schedule.waiting)))
        task = bar.add_task("compiling", total=schedule.decisions_left(steps))
        if executor is None:
            schedule.compile()
        compiled = time.perf_counter()
        bar.update(task, description="running")
        seconds = checkpoint_seconds if store or executor else math.inf
        schedule.run(logged, seconds, executor, lambda decisions: bar.advance(task, decisions))
    timing = compiled - began, time.perf_counter() - compiled
    return assemble(configuration, seeds, schedule.finished, cells, *timing)


def _bar(shown: bool) -> rich.progress.Progress:
    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(console=console, disable=not shown, redirect_stdout=False)

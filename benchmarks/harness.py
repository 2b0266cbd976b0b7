"""One job beside its peers, measured in a process of its own."""

import concurrent.futures
import dataclasses
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax

from fmdp_jax.cli.compilation import timed
from fmdp_jax.core.machine import cores

# Each contender is repeated until it has run this often, or for this long in all.
MAX_REPEATS, MAX_SECONDS = 9, 2.0


@dataclasses.dataclass
class Job:
    """`peers` are made only after our memory is read. `command` may name `files` to write first.

    `smaller` is the same job with fewer seeds, of which only the speed-up is shown.
    """

    ours: Callable
    peers: Callable[[], dict[str, Callable]] = dict
    command: str = ""
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    smaller: Job | None = None


def on_every_core(function, items):
    with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(function, items))


def seconds(function):
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return getattr(result, "run_seconds", time.perf_counter() - began)


def measure(job):
    """The best of several runs, ours and the peers' in turn."""
    with timed() as first:
        result = jax.block_until_ready(job.ours())
    first.compiling = getattr(result, "compile_seconds", first.compiling)
    first.running = getattr(result, "run_seconds", first.running)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )
    contenders = {"ours": job.ours, **job.peers()}
    times = {name: [] for name in contenders} | {"ours": [first.running]}
    for _ in range(MAX_REPEATS):
        for name, function in contenders.items():
            if sum(times[name]) < MAX_SECONDS:
                times[name].append(seconds(function))
    best = {name: min(values) for name, values in times.items()}
    return {"compile": first.compiling, "run": best.pop("ours"), "peak": peak, "peers": best}


def command_seconds(job):
    """Wall time with an empty compilation cache, then with a warm one; each into a new folder."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in job.files.items():
            Path(folder, name).write_text(text)
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        command = [Path(sys.executable).with_name("fmdp"), *job.command.split(), "--out"]
        options = {"cwd": folder, "env": variables, "check": True, "capture_output": True}
        return [seconds(lambda out=out: subprocess.run([*command, out], **options)) for out in "ab"]


def format_speedups(timings):
    return "; ".join(f"{seconds / timings['run']:.3g}" for seconds in timings["peers"].values())


def row(make, name, with_command):
    jax.config.update("jax_enable_compilation_cache", False)
    job = make()
    found = measure(job)
    commands = command_seconds(job) if job.command and with_command else []
    cells = (
        name,
        f"{found['compile']:.1f}",
        f"{found['run']:.3g}",
        f"{found['peak']:,.0f}",
        " / ".join(f"{seconds:.1f}" for seconds in commands),
        "; ".join(f"{peer} {seconds:.3g}" for peer, seconds in found["peers"].items()),
        " / ".join(map(format_speedups, [found, *([measure(job.smaller)] if job.smaller else [])])),
    )
    return f"| {' | '.join(cells)} |"

import concurrent.futures
import errno
import json
import logging
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fmdp_jax as fm
from fmdp_jax.learners import td
from fmdp_jax.sweeps import schedule as sweeping
from fmdp_jax.sweeps import store
from tests.toys import Corridor, forest, quiet_sweep

LEARNER = fm.learners.Sarsa(epsilon=0.3)
SCRIPT = """
import sys
from tests.test_store import run
run(sys.argv[1], steps=int(sys.argv[2]), checkpoint_seconds=0.02)
"""


def run(out=None, seeds=20, steps=2000, env=None, learner=LEARNER, **options):
    return quiet_sweep(env or forest(0.9), learner, seeds, steps, out=out, **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture
def segments(monkeypatch):
    """The runs and the first step of every segment."""
    started, run_segment = [], sweeping.run_segment

    def noted(chunk, logged, past, *rest):
        started.append((chunk.runs, past.step if past else 0))
        return run_segment(chunk, logged, past, *rest)

    monkeypatch.setattr(sweeping, "run_segment", noted)
    return started


def test_more_seeds_run_only_the_new_ones(tmp_path, segments):
    first = run(tmp_path, 8)
    segments.clear()
    assert run(tmp_path, 8).curves.equals(first.curves) and not segments
    more = run(tmp_path, 12)
    assert sorted(seed for runs, _ in segments for _, seed in runs) == [8, 9, 10, 11]
    assert more.curves.equals(run(None, 12).curves) and fm.load(tmp_path).curves.equals(more.curves)
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    assert manifest["seeds"] == list(range(12)) and manifest["versions"]["jax"] == jax.__version__


def paying(table):
    @fm.pytree
    class Edited(Corridor):
        def step(self, x, action, key):
            return x, fm.TimeStep(x[None], jnp.asarray(table)[x + 4000])

    return Edited()


def test_a_different_sweep_is_refused_and_changes_nothing(tmp_path):
    table = np.zeros(9000)
    run(tmp_path, env=paying(table))
    before = snapshot(tmp_path)
    for change, cause in (
        ({"steps": 1000}, "steps: 2000 there, 1000 here"),
        ({"learner": fm.learners.Sarsa(epsilon=0.2)}, "epsilon"),
        ({"env": paying(np.eye(1, 9000, 4000)[0])}, "code or data"),
    ):
        with pytest.raises(ValueError, match=cause):
            run(tmp_path, **{"env": paying(table)} | change)
    assert snapshot(tmp_path) == before
    assert run(tmp_path, env=paying(table)).final.reward.sum() == 0


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b[:3000] + b"?!?!" + b[3004:], lambda b: b""]
)
def test_a_damaged_part_is_named_and_recomputed(tmp_path, caplog, damage):
    whole, part = run(tmp_path), next(tmp_path.glob("parts/*.npz"))
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(ValueError, match=part.name):
        fm.load(tmp_path)
    with caplog.at_level(logging.WARNING):
        assert run(tmp_path).curves.equals(whole.curves)
    assert part.name in caplog.text


def test_a_lost_manifest_or_a_newer_format_loses_nothing(tmp_path, segments):
    whole, manifest = run(tmp_path), tmp_path / "sweep.json"
    for text, cause in (('{"format": 99}', "format 99"), ("{", "damaged")):
        manifest.write_text(text)
        with pytest.raises(ValueError, match=cause):
            run(tmp_path)
    manifest.unlink()
    with pytest.raises(ValueError, match="another sweep"):
        run(tmp_path, steps=10)
    segments.clear()
    assert run(tmp_path).curves.equals(whole.curves) and not segments


@fm.pytree
class KeyKeeper(Corridor):
    def reset(self, key):
        return key, fm.TimeStep(jnp.zeros(1, int))

    def step(self, kept, action, key):
        kept = jax.random.split(kept)[0]
        return kept, fm.TimeStep(jnp.zeros(1, int), jax.random.normal(kept))


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_resumes_from_the_checkpoint(
    tmp_path, monkeypatch, segments, fault
):
    calls, fsync = iter(range(10**6)), os.fsync

    def failing(descriptor):
        if next(calls) == 9:
            raise fault
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(os, "fsync", failing)
        run(tmp_path, env=KeyKeeper(), checkpoint_seconds=0)
    segments.clear()
    resumed = run(tmp_path, env=KeyKeeper())
    assert max(step for _, step in segments) > 0 and resumed.curves.equals(
        run(env=KeyKeeper()).curves
    )
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_checkpoint_in_bfloat16_resumes(tmp_path, monkeypatch, segments):
    @fm.pytree
    class Narrow(Corridor):
        def reset(self, key):
            return jnp.bfloat16(0), fm.TimeStep(jnp.zeros(1, int))

        def step(self, x, action, key):
            return x + 1, fm.TimeStep(jnp.zeros(1, int), x)

    options, write = {"env": Narrow(), "seeds": 1, "steps": 20}, store.Store.write

    def write_and_fail(self, record):
        write(self, record)
        raise OSError("stop after the first checkpoint")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="first checkpoint"):
        patch.setattr(store.Store, "write", write_and_fail)
        run(tmp_path, checkpoint_seconds=0, **options)
    assert run(tmp_path, **options).curves.reward.values.ravel().tolist() == list(range(20))
    assert segments[-1][1] == 1


def test_kills_and_rival_processes_change_nothing(tmp_path):
    steps, reached = 1_500_000, 0
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(steps)]

    def progress():
        try:
            files = [*tmp_path.glob("checkpoints/*.npz"), *tmp_path.glob("parts/*.npz")]
            return max((int(store.read_arrays(path)["step"]) for path in files), default=0)
        except FileNotFoundError:
            return progress()

    for ending in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while progress() <= reached and process.poll() is None:
                time.sleep(0.005)
            seen = progress()
            process.send_signal(ending)
        reached = progress()
        assert 0 < seen <= reached
    rivals = [subprocess.Popen(command) for _ in range(2)]
    assert [process.wait() for process in rivals] == [0, 0]
    assert fm.load(tmp_path).curves.equals(run(steps=steps).curves)
    assert sum(len(store.read_arrays(path)["runs"]) for path in tmp_path.glob("parts/*")) == 20


def test_runs_that_outgrow_the_usual_room_start_again_and_resume(tmp_path, monkeypatch, segments):
    options = {"env": fm.envs.NewTies.of_size(50_000), "seeds": 4, "steps": 2000, "workers": 1}
    expected = run(**options)
    monkeypatch.setattr(td, "FEW_VISITS", 1)
    write, segments[:] = store.Store.write, []

    def interrupted(self, record):
        write(self, record)
        if [step for _, step in segments].count(0) == 2:
            raise OSError("stop after the first checkpoint of the second start")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="second start"):
        patch.setattr(store.Store, "write", interrupted)
        run(tmp_path, checkpoint_seconds=0, **options)
    segments.clear()
    assert run(tmp_path, **options).curves.equals(expected.curves)
    assert [step for _, step in segments] == [20]


def test_any_executor_gives_the_local_result():
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        assert run(executor=executor, checkpoint_seconds=0).curves.equals(run().curves)


def test_a_dask_cluster_survives_the_loss_of_a_worker(tmp_path):
    from distributed import LocalCluster

    @fm.pytree
    class Local(KeyKeeper):
        """Defined here, so that it reaches the workers by value, as from a script."""

    options = {"env": Local(), "steps": 200_000, "seeds": 32}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        fm.dask_executor(cluster) as executor,
        concurrent.futures.ThreadPoolExecutor(1) as background,
    ):
        running = background.submit(
            run, tmp_path, executor=executor, workers=4, checkpoint_seconds=0.01, **options
        )
        while not list(tmp_path.glob("checkpoints/*.npz")) and not running.done():
            time.sleep(0.005)
        assert not running.done()
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        results = running.result()
    assert results.curves.equals(run(**options).curves)

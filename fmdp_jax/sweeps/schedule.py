"""Which chunks are still to run, and running them within the machine's means."""

import collections
import concurrent.futures as futures
import threading
from collections.abc import Callable, Iterable, Sequence

from fmdp_jax.core.machine import cores
from fmdp_jax.sweeps.batching import Batch, Chunk
from fmdp_jax.sweeps.program import build_program
from fmdp_jax.sweeps.resources import Resources
from fmdp_jax.sweeps.segments import (
    CapacityError,
    Record,
    compile_chunk,
    matches_program,
    run_segment,
)
from fmdp_jax.sweeps.store import Store

# A chunk, and the record that it goes on from.
Job = tuple[Chunk, Record | None]
Runs = list[tuple[int, int]]


class Schedule:
    """The work left in a sweep. `finished` gathers the records of whole runs."""

    def __init__(
        self, groups: Sequence[Batch], runs: Runs, resources: Resources, store: Store | None
    ) -> None:
        self.groups, self.resources, self.store = groups, resources, store
        self.finished = list(store.salvage("parts")) if store else []
        self.waiting = collections.deque[Job]()
        done = {(cell, seed) for part in self.finished for cell, seed in part.runs.tolist()}
        todo = set(runs) - done
        for record in store.salvage("checkpoints") if store else ():
            stored = [(cell, seed) for cell, seed in record.runs.tolist()]
            if store and done.issuperset(stored):
                store.drop_checkpoint(record)
            elif todo.intersection(stored):
                batch, lanes = self._batch_of(stored), len(record.state[0])
                batch = (
                    batch
                    if matches_program(record, build_program(batch.signature))
                    else batch.in_full()
                )
                self.waiting.append((batch.chunk(stored, lanes), record))
                todo.difference_update(stored)
        for batch in groups:
            self._add(batch, [run for run in runs if run in todo])

    def decisions_left(self, steps: int) -> int:
        return sum(len(chunk.runs) * (steps - _step(past)) for chunk, past in self.waiting)

    def compile(self) -> None:
        chunks = {(chunk.signature, chunk.lanes): chunk for chunk, _ in self.waiting}
        with futures.ThreadPoolExecutor(cores()) as pool:
            list(pool.map(compile_chunk, chunks.values()))

    def run(
        self,
        logged: Sequence[int],
        seconds: float,
        executor: futures.Executor | None,
        advance: Callable[[int], None],
    ) -> None:
        """Run each job in segments of about `seconds`. `advance` hears of the decisions taken."""
        running: dict[futures.Future[Record], Job] = {}
        pool = executor or futures.ThreadPoolExecutor(self.resources.workers)
        stop = threading.Event()

        def on_progress(decisions: int) -> bool:
            advance(decisions)
            return stop.is_set()

        def has_room(chunk: Chunk) -> bool:
            chunks = [chunk, *(other for other, _ in running.values())]
            held = sum(each.lanes * build_program(each.signature).run_bytes for each in chunks)
            free = executor is not None or len(running) < self.resources.workers
            return not running or (free and held <= self.resources.memory)

        try:
            while self.waiting or running:
                while self.waiting and has_room(self.waiting[0][0]):
                    chunk, past = self.waiting.popleft()
                    listener = None if executor else on_progress
                    segment = pool.submit(run_segment, chunk, logged, past, seconds, listener)
                    running[segment] = chunk, past
                for segment in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    chunk, past = running[segment]
                    if isinstance(segment.exception(), CapacityError) and self._enlarge(
                        chunk, past
                    ):
                        del running[segment]
                        continue
                    record = segment.result()
                    self._keep(record)
                    del running[segment]
                    if executor:
                        advance(len(chunk.runs) * (record.step - _step(past)))
                    if record.state:
                        self.waiting.appendleft((chunk, record))
        except KeyboardInterrupt:
            stop.set()
            for segment in running:
                if (executor is None or segment.done()) and not segment.exception():
                    self._keep(segment.result())
            raise
        finally:
            stop.set()
            for segment in running:
                segment.cancel()
            if executor is None:
                pool.shutdown()

    def _batch_of(self, runs: Runs) -> Batch:
        return next(batch for batch in self.groups if runs[0][0] in batch.settings)

    def _add(self, batch: Batch, runs: Iterable[tuple[int, int]]) -> None:
        most = self.resources.most_lanes(build_program(batch.signature).run_bytes)
        chunks = batch.chunks(runs, most, self.resources.workers, self.resources.devices)
        self.waiting += [(chunk, None) for chunk in chunks]

    def _keep(self, record: Record) -> None:
        if self.store:
            self.store.write(record)
        if not record.state:
            self.finished.append(record)

    def _enlarge(self, chunk: Chunk, past: Record | None) -> bool:
        """Start a chunk again at full capacity, with those like it that have yet to start."""
        batch = self._batch_of(chunk.runs)
        if chunk.signature == batch.full:
            return False
        if self.store and past:
            self.store.drop_checkpoint(past)
        jobs, self.waiting, runs = self.waiting, collections.deque(), list(chunk.runs)
        for other, record in jobs:
            if record is None and other.runs[0][0] in batch.settings:
                runs += other.runs
            else:
                self.waiting.append((other, record))
        self._add(batch.in_full(), runs)
        return True


def _step(past: Record | None) -> int:
    return past.step if past else 0

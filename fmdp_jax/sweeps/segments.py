"""A chunk's runs advance in segments. Between segments they are plain arrays, to store or send."""

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fmdp_jax.sweeps.batching import Chunk
from fmdp_jax.sweeps.program import MAX_SPANS, Program, Span, build_program

# Windows are summed in spans of at most this many steps, so no sum depends on where a segment ends.
MAX_SPAN_STEPS = 5_000
# Each call takes as many spans as the previous call's rate fits in this time.
CALL_SECONDS = 0.1


class CapacityError(ValueError):
    """A run needed more rows than its learner's table has."""


class Record(NamedTuple):
    """What some runs have logged up to `step`.

    Attributes:
        runs: Each run's cell and seed.
        metrics: By `[run, window]`, a sum and its weight.
        diverged: Whether the learner holds a NaN, or a number beyond its `limit`.
        open_return: The return so far of the episode under way.
        state: The leaves of every lane's `Run`; empty after the last step.
    """

    runs: np.ndarray
    step: int
    metrics: dict[str, np.ndarray]
    diverged: np.ndarray
    open_return: np.ndarray
    state: list[np.ndarray]


class Functions(NamedTuple):
    """A program's functions, compiled for a chunk."""

    start: Callable[..., Any]
    advance: Callable[..., Any]
    inspect: Callable[..., Any]


def compile_chunk(chunk: Chunk) -> Functions:
    program = build_program(chunk.signature)
    functions = program.start, program.advance, program.inspect
    return Functions(*(function.compile(chunk.backend, chunk.lanes) for function in functions))


def run_segment(
    chunk: Chunk,
    logged_steps: Sequence[int],
    checkpoint: Record | None,
    duration_seconds: float,
    on_progress: Callable[[int], bool] | None = None,
    keep_final_state: bool = False,
) -> Record:
    """Resume from `checkpoint`, or start, and run for about `duration_seconds`.

    `on_progress` is called with the number of steps completed, and returns True to cancel.
    """
    deadline, run_count = time.monotonic() + duration_seconds, len(chunk.runs)
    functions, program = compile_chunk(chunk), build_program(chunk.signature)
    step, metrics, saved_state = 0, {}, []
    if checkpoint:
        step, metrics = checkpoint.step, jax.tree.map(np.copy, checkpoint.metrics)
        # Copies, because the program overwrites its argument. A file holds bfloat16 as raw bytes.
        pairs = zip(checkpoint.state, program.state_types, strict=True)
        saved_state = [[np.array(leaf).view(expected.dtype) for leaf, expected in pairs]]
    settings, seeds, *restored = program.advance.place_arguments(
        chunk.backend, chunk.lanes, *chunk.arguments(), *saved_state
    )
    state = restored[0] if restored else functions.start(settings, seeds)
    span_ends, step_rate = _list_span_ends(logged_steps, step), MAX_SPAN_STEPS / CALL_SECONDS
    pending: list[tuple[Span, np.ndarray]] = []
    while len(span_ends):
        start_time = time.monotonic()
        last_step = step + step_rate * min(CALL_SECONDS, deadline - start_time)
        span_count = min(max(int(span_ends.searchsorted(last_step, "right")), 1), MAX_SPANS)
        ends, span_ends = span_ends[:span_count], span_ends[span_count:]
        bounds = np.full(MAX_SPANS + 1, ends[-1], np.int32)
        bounds[0], bounds[1 : len(ends) + 1] = step, ends
        state, spans, has_overflowed = functions.advance(settings, seeds, state, bounds)
        # While a device runs this call, the host adds up the previous one.
        if pending:
            _add_spans(metrics, *pending.pop(), run_count, logged_steps)
        if np.asarray(has_overflowed).any():
            raise CapacityError(
                "a run outgrew its learner's table; raise max_states, take fewer steps, "
                "or use a factored learner"
            )
        # Only the used columns leave the device, in few shapes, as each shape is compiled.
        spans = jax.tree.map(
            operator.itemgetter(np.s_[:, : 1 << (len(ends) - 1).bit_length()]), spans
        )
        pending.append((spans, ends))
        step_count, step, now = int(ends[-1]) - step, int(ends[-1]), time.monotonic()
        if (on_progress is not None and on_progress(step_count * run_count)) or now > deadline:
            break
        step_rate = step_count / max(now - start_time, 1e-6)
    _add_spans(metrics, *pending.pop(), run_count, logged_steps)
    diverged, open_return = (np.asarray(x)[:run_count] for x in functions.inspect(state))
    leaves = list(map(np.asarray, state)) if len(span_ends) or keep_final_state else []
    return Record(np.array(chunk.runs, np.int64), step, metrics, diverged, open_return, leaves)


def matches_program(record: Record, program: Program) -> bool:
    """Whether a record's state has the shapes that `program` gives."""
    return [leaf.shape[1:] for leaf in record.state] == [x.shape for x in program.state_types]


def _list_span_ends(logged_steps: Sequence[int], step: int) -> np.ndarray:
    """The ends after `step`. Each window is cut into whole spans and a remainder."""
    ends = np.asarray(logged_steps)
    starts = np.append(0, ends[:-1])
    counts = -(-(ends - starts) // MAX_SPAN_STEPS)
    numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts) + 1
    span_ends = np.minimum(starts.repeat(counts) + numbers * MAX_SPAN_STEPS, ends.repeat(counts))
    return span_ends[span_ends > step]


def _add_spans(
    metrics: dict[str, np.ndarray],
    spans: Span,
    ends: np.ndarray,
    run_count: int,
    logged_steps: Sequence[int],
) -> None:
    windows, used = np.searchsorted(logged_steps, ends), np.s_[:run_count, : len(ends)]
    for name in {*spans.sums, *spans.scores} - set(metrics):
        metrics[name] = np.zeros((run_count, len(logged_steps), 2))
    # Adding one span of each window at a time keeps the order of the additions fixed.
    ranks = np.arange(len(ends)) - windows.searchsorted(windows)
    passes: list[tuple[Any, Any]] = [(np.s_[windows[0] : windows[-1] + 1], np.s_[:])]
    if ranks.any():
        passes = [(windows[ranks == rank], ranks == rank) for rank in range(ranks.max() + 1)]
    for columns, numbers in passes:
        for name, sums in spans.sums.items():
            for field, array in enumerate(sums):
                metrics[name][:, columns, field] += np.asarray(array)[used][:, numbers]
        for name, scores in spans.scores.items():
            metrics[name][:, columns, 0] = np.asarray(scores)[used][:, numbers]
            metrics[name][:, columns, 1] = 1

"""Describe a sweep exactly enough that a folder is never shared with a different one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from fmdp_jax.sweeps.batching import Batch, digest
from fmdp_jax.sweeps.cells import Cell, Label, settings_of
from fmdp_jax.sweeps.program import build_program
from fmdp_jax.sweeps.store import Configuration


def configure(
    axes: dict[str, list[Label]],
    logged: list[int],
    cells: Sequence[Cell],
    groups: Sequence[Batch],
    stored: bool,
) -> Configuration:
    windows = [build_program(batch.signature).span_types for batch in groups]
    everywhere = set.intersection(*({*window.sums, *window.scores} for window in windows))
    own = {getattr(cell.env, "metric", None) for cell in cells}
    preferred = [*own] if len(own) == 1 else []
    metric = next(name for name in (*preferred, "episode_return", "reward") if name in everywhere)
    threshold = getattr(cells[0].env, "threshold", None) if metric in preferred else None

    fingerprints: dict[int, str] = {}
    for batch in groups if stored else ():
        code = build_program(batch.signature).compute_fingerprint()
        fingerprints |= {cell: digest(code, *data) for cell, data in batch.settings.items()}
    backends = {cell: batch.backend for batch in groups for cell in batch.settings}
    return Configuration(
        list(axes.items()),
        logged,
        metric,
        threshold,
        sorted({name for window in windows for name in window.scores}),
        [
            {
                "env": _describe(cell.given.env),
                "learner": _describe(cell.learner),
                "states": cell.spec.states,
                "fingerprint": fingerprints.get(number),
                "backend": backends[number],
            }
            for number, cell in enumerate(cells)
        ],
    )


def _describe(owner: Any) -> dict[str, Any]:
    """The settings that are plain enough to read. The fingerprint covers the rest."""
    described: dict[str, Any] = {"class": type(owner).__name__}
    for name in settings_of(owner):
        value = getattr(owner, name)
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            described[name] = value
        elif callable(value) and not dataclasses.is_dataclass(value):
            described[name] = getattr(value, "__name__", type(value).__name__)
    return described

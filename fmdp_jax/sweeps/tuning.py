"""Choose settings on one set of seeds, and report them on another."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmdp_jax.core.files import PathLike
from fmdp_jax.sweeps.cells import Label, labelled, seed_list, settings_of, with_settings
from fmdp_jax.sweeps.results import Results
from fmdp_jax.sweeps.sweep import sweep


class Tuned(NamedTuple):
    """Each learner's chosen settings, their results on the reported seeds, and the search."""

    settings: dict[Label, dict[str, Label]]
    results: Results
    search: Results


def tune(
    envs: Any,
    learners: Any,
    seeds: int | Sequence[int],
    steps: int,
    *,
    grid: Mapping[str, Sequence[Any]],
    tuning_seeds: int = 16,
    metric: str | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Tuned:
    """Give every learner the same search, on seeds apart from `seeds`, then sweep the winners.

    A learner's winner has the best final metric averaged over the environments. `options` go to
    `sweep`.
    """
    learners, reported = labelled(learners), set(seed_list(seeds))
    known = {name for learner in learners.values() for name in settings_of(learner)}
    if unknown := set(grid) - known:
        raise ValueError(f"no learner has a setting {unknown.pop()!r}")
    # Counting from far away keeps the search the same when more seeds are reported.
    spare = (seed for seed in itertools.count(2**30) if seed not in reported)
    searched = [next(spare) for _ in seed_list(tuning_seeds)]
    folders = [None if out is None else Path(out, name) for name in ("search", "chosen")]
    search = sweep(envs, learners, searched, steps, grid=grid, out=folders[0], **options)
    settings = {}
    for index, (label, learner) in enumerate(learners.items()):
        losses = search.losses(metric)[:, index].mean("env").to_numpy()
        if np.isinf(losses.min()):
            raise ValueError(f"{label} diverged at every point of the grid")
        best = zip(grid, np.unravel_index(losses.argmin(), losses.shape), strict=True)
        settings[label] = {n: search.axes[n][i] for n, i in best if n in settings_of(learner)}
    chosen = {label: with_settings(learners[label], settings[label]) for label in learners}
    return Tuned(settings, sweep(envs, chosen, seeds, steps, out=folders[1], **options), search)

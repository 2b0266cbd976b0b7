"""Labelled results: curves and final values by environment, learner, setting and seed."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from fmdp_jax.core.files import PathLike
from fmdp_jax.sweeps.agents import Agent, replay
from fmdp_jax.sweeps.cells import Cell, Label, last_tenth
from fmdp_jax.sweeps.segments import Record
from fmdp_jax.sweeps.statistics import interval
from fmdp_jax.sweeps.store import Configuration, Store, log, read_manifest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """What a sweep measured.

    Attributes:
        curves: Each metric over `env`, `learner`, the grid's settings, `seed` and `step`.
        final: Each metric over the last tenth of the steps; for an error, its last measurement.
        diverged: Whether a run met a NaN or an infinity. Such runs stay in every statistic.
        compile_seconds, run_seconds: Wall time spent by the call that returned these results.
    """

    curves: xr.Dataset
    final: xr.Dataset
    diverged: xr.DataArray
    configuration: Configuration
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    _cells: Sequence[Cell] = ()

    def __repr__(self) -> str:
        return f"{self.metric}\n{self.summary().to_string(index=False)}"

    @property
    def metric(self) -> str:
        """The metric that methods report by default."""
        return self.configuration.metric

    @property
    def backend(self) -> str:
        """What ran the cells: `"llvm"`, `"xla"` or `"mixed"`."""
        return self.configuration.backend

    @property
    def axes(self) -> dict[str, list[Label]]:
        return dict(self.configuration.axes)

    def is_error(self, metric: str | None = None) -> bool:
        """Whether lower is better."""
        return self._known(metric) in self.configuration.scores

    def band(
        self, metric: str | None = None, statistic: str = "mean", confidence: float = 0.95
    ) -> xr.Dataset:
        """The learning curves over seeds: `estimate`, `low` and `high`."""
        return _over_seeds(self.curves[self._known(metric)], statistic, confidence)

    def steps_to(self, threshold: float, metric: str | None = None) -> xr.DataArray:
        """For each run, the end of the first window that reaches `threshold`, or infinity."""
        curves = self.curves[self._known(metric)]
        limit = np.float32(threshold)
        reached = curves <= limit if self.is_error(metric) else curves >= limit
        return curves.step.where(reached, np.inf).min("step").transpose(*self.diverged.dims)

    def summary(
        self, metric: str | None = None, threshold: float | None = None, confidence: float = 0.95
    ) -> pd.DataFrame:
        """A row per cell. `median_steps` to the threshold counts the runs that `never` arrive."""
        final = self.final[self._known(metric)]
        columns = {"seeds": self.diverged.count("seed"), "diverged": self.diverged.sum("seed")}
        for statistic in ("mean", "iqm"):
            found = _over_seeds(final, statistic, confidence)
            columns[f"final_{statistic}"] = found.estimate
            columns |= {f"{statistic}_{side}": found[side] for side in ("low", "high")}
        if threshold is None and self._known(metric) == self.metric:
            threshold = self.configuration.threshold
        if threshold is not None:
            steps = self.steps_to(threshold, metric)
            columns |= {
                "median_steps": steps.median("seed"),
                "never": (steps == np.inf).sum("seed"),
            }
        return self.table(xr.Dataset(columns))

    def difference(
        self,
        learner: Label,
        baseline: Label,
        metric: str | None = None,
        statistic: str = "mean",
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """`learner` less `baseline`, paired by seed: both met the same environment noise."""
        final = self.final[self._known(metric)]
        ours, theirs = (
            final.isel(learner=self._position("learner", label), drop=True)
            for label in (learner, baseline)
        )
        return self.table(_over_seeds(ours - theirs, statistic, confidence))

    def losses(self, metric: str | None = None) -> xr.DataArray:
        """Final means, signed so that lower is better; infinite where a run diverged."""
        means = self.final[self._known(metric)].mean("seed", skipna=False)
        losses = means if self.is_error(metric) else -means
        return losses.where(~self.diverged.any("seed")).fillna(np.inf)

    def table(self, columns: xr.Dataset) -> pd.DataFrame:
        """`curves`, `final` or the like in tidy form: a row per point."""
        order = [axis for axis in (*self.axes, "seed", "step") if axis in columns.dims]
        return columns.to_dataframe(order).reset_index()

    def plot(self, metric: str | None = None, statistic: str = "mean") -> Figure:
        """Learning curves with confidence bands, a panel per environment."""
        from fmdp_jax.sweeps.plots import learning_curves

        return learning_curves(self, self._known(metric), statistic)

    def agent(self, seed: int | None = None, **labels: Label) -> Agent:
        """What one run learned, found by running it again. Name each axis with several labels."""
        if not self._cells:
            raise ValueError("loaded results hold no agents; repeat the sweep call, or use train")
        if unknown := set(labels) - set(self.axes):
            raise ValueError(f"there is no axis {unknown.pop()!r}; there are {list(self.axes)}")
        where = [self._position(axis, labels.get(axis)) for axis in self.axes]
        number = int(np.ravel_multi_index(where, self.diverged.shape[:-1]))
        seed = int(self.curves.seed[0]) if seed is None else seed
        steps, backend = self.configuration.logged[-1], self.configuration.cells[number]["backend"]
        return replay(self._cells[number], steps, seed, backend)

    def _known(self, metric: str | None) -> str:
        if metric is not None and metric not in self.curves:
            raise ValueError(f"there is no metric {metric!r}; there are {list(self.curves)}")
        return metric or self.metric

    def _position(self, axis: str, label: Label | None) -> int:
        labels = self.axes[axis]
        if label is None and len(labels) == 1:
            return 0
        if label is None or label not in labels:
            raise ValueError(f"choose {axis} from {labels}")
        return labels.index(label)


def load(folder: PathLike) -> Results:
    """The results in a folder, for the seeds that every cell has finished."""
    configuration, manifest = read_manifest(folder)
    store = Store(folder, configuration)
    parts = [store.read(path) for path in store.paths("parts")]
    done = {(cell, seed) for part in parts for cell, seed in part.runs.tolist()}
    cells = range(len(configuration.cells))
    seeds = [seed for seed in manifest["seeds"] if all((cell, seed) in done for cell in cells)]
    if not seeds:
        raise ValueError(f"no seed in {folder} has finished; repeat the sweep to resume it")
    if len(seeds) < len(manifest["seeds"]):
        log.warning("%d of %d seeds in %s are finished", len(seeds), len(manifest["seeds"]), folder)
    return assemble(configuration, seeds, parts)


def assemble(
    configuration: Configuration,
    seeds: Sequence[int],
    parts: Iterable[Record],
    cells: Sequence[Cell] = (),
    compile_seconds: float = 0.0,
    run_seconds: float = 0.0,
) -> Results:
    axes, logged = dict(configuration.axes), np.array(configuration.logged)
    shape = (*map(len, axes.values()), len(seeds))
    column = {seed: index for index, seed in enumerate(seeds)}
    diverged, curves, finals = np.zeros(math.prod(shape), bool), {}, {}
    for part in parts:
        columns = np.array([column.get(seed, -1) for seed in part.runs[:, 1].tolist()])
        wanted = columns >= 0
        rows = (part.runs[:, 0] * len(seeds) + columns)[wanted]
        diverged[rows] = part.diverged[wanted]
        for name, sums in part.metrics.items():
            if name not in curves:
                curves[name] = np.full((len(diverged), len(logged)), np.nan, np.float32)
                finals[name] = np.full(len(diverged), np.nan)
            unfinished = part.open_return if name == "episode_return" else None
            curve = _curve(sums, logged, unfinished)
            late = sums[:, logged > last_tenth(configuration.logged[-1])].sum(axis=1)
            averaged = (late[:, 1] > 0) & (name not in configuration.scores)
            final = np.divide(late[:, 0], late[:, 1], out=curve[:, -1].copy(), where=averaged)
            curves[name][rows], finals[name][rows] = curve[wanted], final[wanted]
            diverged[rows] |= ~np.isfinite(sums[wanted]).all(axis=(1, 2))

    dims = (*axes, "seed")
    coords = {name: pd.Index(labels) for name, labels in {**axes, "seed": seeds}.items()}
    return Results(
        xr.Dataset(
            {name: ((*dims, "step"), curves[name].reshape(*shape, -1)) for name in sorted(curves)},
            {**coords, "step": logged},
        ),
        xr.Dataset({name: (dims, finals[name].reshape(shape)) for name in sorted(finals)}, coords),
        xr.DataArray(diverged.reshape(shape), coords, dims),
        configuration,
        compile_seconds,
        run_seconds,
        cells,
    )


def _curve(sums: np.ndarray, logged: np.ndarray, unfinished: np.ndarray | None) -> np.ndarray:
    """Window averages. A window in which no episode ends takes the value of the next that does."""
    totals, weights = np.moveaxis(sums, -1, 0)
    filled, windows = weights > 0, np.arange(len(logged))
    curve = np.divide(totals, weights, out=np.full(totals.shape, np.nan), where=filled)
    if filled.all():
        return curve
    ahead = np.minimum.accumulate(np.where(filled, windows, len(logged))[:, ::-1], axis=1)[:, ::-1]
    behind = np.maximum.accumulate(np.where(filled, windows, -1), axis=1)
    trailing = ahead == len(logged)
    curve = np.take_along_axis(curve, np.where(trailing, behind, ahead), axis=1)
    if unfinished is None:
        return curve
    # An agent stuck in its longest episode yet must not keep the credit for its last one.
    previous = np.pad(behind[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    waited = logged - np.append(0, logged)[previous + 1]
    longest = np.where(filled, waited, 0).max(axis=1)
    stuck = trailing & (waited[:, -1] > longest)[:, None]
    return np.where(stuck, unfinished[:, None], curve)


def _over_seeds(values: xr.DataArray, statistic: str, confidence: float) -> xr.Dataset:
    values = values.transpose("seed", ...)
    found = interval(values.to_numpy(), statistic, confidence)
    template = values.isel(seed=0, drop=True)
    return xr.Dataset({name: template.copy(data=data) for name, data in found._asdict().items()})

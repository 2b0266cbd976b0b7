"""Figures of results. Colours are Okabe and Ito's, and lines differ in style as well."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fmdp_jax.sweeps.cells import Label
from fmdp_jax.sweeps.results import Results
from fmdp_jax.sweeps.statistics import interval

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
MOST_PANELS, LETTERS_PER_INCH = 36, 13

# Labels are users' text, so a dollar sign in one is not mathematics.
styled = matplotlib.rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
)


def title(label: Label) -> str:
    return f"{label:,}" if isinstance(label, int) and not isinstance(label, bool) else str(label)


@styled
def learning_curves(results: Results, metric: str, statistic: str = "mean") -> Figure:
    """With a grid, each learner is drawn at its best point, which the legend names."""
    band, learners = results.band(metric, statistic), results.axes["learner"]
    gridded = len(results.axes) > 2
    figure, panels = _panels(results.axes["env"])
    for env, panel in enumerate(panels):
        labels = []
        for learner, name in enumerate(learners):
            point = _best_point(results, metric, env, learner)
            where = {"env": env, "learner": learner, **point}
            curve = band.isel(where)
            panel.plot(curve.step, curve.estimate, **_style(learner))
            colour = _style(learner)["color"]
            panel.fill_between(curve.step, curve.low, curve.high, color=colour, alpha=0.2, lw=0)
            notes = [f"{axis} {results.axes[axis][index]}" for axis, index in point.items()]
            labels.append(_noted(name, int(results.diverged.isel(where).sum()), notes))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        _scale(panel, results, metric)
        if gridded or results.diverged.any():
            panel.legend(panel.lines, labels, fontsize="x-small", frameon=False)
    if not (gridded or results.diverged.any()):
        _legend(figure, panels[0].lines, learners)
    return _labelled(figure, "steps", metric)


@styled
def final_bars(results: Results, metric: str) -> Figure:
    """Final means with their intervals, by environment."""
    envs, learners = results.axes["env"], results.axes["learner"]
    figure = Figure((min(max(6, 0.3 * len(envs) * len(learners)), 24), 4), layout="constrained")
    panel, width, bars = figure.subplots(), 0.8 / len(learners), []
    for learner in range(len(learners)):
        finals = [
            results.final[metric][env, learner].isel(_best_point(results, metric, env, learner))
            for env in range(len(envs))
        ]
        mean, low, high = interval(np.transpose(finals))
        places = np.arange(len(envs)) + (learner + 0.5) * width - 0.4
        errors = np.abs([mean - low, high - mean])
        bars.append(panel.bar(places, mean, width, yerr=errors, color=_style(learner)["color"]))
    panel.set_xticks(range(len(envs)), list(map(title, envs)))
    _legend(figure, bars, _with_divergences(results))
    return _labelled(figure, "", f"final {metric}")


@styled
def sensitivity(results: Results, metric: str, setting: str) -> Figure:
    """Final means against one setting, the others at their best."""
    values = results.axes[setting]
    figure, panels = _panels(results.axes["env"])
    for env, panel in enumerate(panels):
        for learner in range(len(results.axes["learner"])):
            point = _best_point(results, metric, env, learner) | {setting: slice(None)}
            mean, low, high = interval(results.final[metric][env, learner].isel(point).T)
            errors = np.abs([mean - low, high - mean])
            panel.errorbar(range(len(values)), mean, errors, marker="o", **_style(learner))
        panel.set_xticks(range(len(values)), list(map(str, values)))
        _scale(panel, results, metric)
    _legend(figure, panels[0].containers, _with_divergences(results))
    return _labelled(figure, setting, f"final {metric}")


def report_figures(results: Results, metric: str) -> Iterator[tuple[str, Figure]]:
    yield "curves", learning_curves(results, metric)
    yield "bars", final_bars(results, metric)
    for setting in list(results.axes)[2:]:
        yield f"sensitivity-{setting}", sensitivity(results, metric, setting)


def _best_point(results: Results, metric: str, env: int, learner: int) -> dict[str, Any]:
    losses = results.losses(metric)[env, learner]
    return dict(
        zip(
            map(str, losses.dims),
            np.unravel_index(losses.values.argmin(), losses.shape),
            strict=True,
        )
    )


def _panels(envs: Sequence[Label]) -> tuple[Figure, list[Axes]]:
    if len(envs) > MOST_PANELS:
        raise ValueError(f"a figure holds at most {MOST_PANELS} environments, not {len(envs)}")
    rows = math.ceil(len(envs) / 4)
    columns = math.ceil(len(envs) / rows)
    figure = Figure((max(3.4 * columns, 6), 2.6 * rows + 1.2), dpi=130, layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for panel, env in itertools.zip_longest(panels, envs):
        if env is None:
            panel.remove()
        else:
            panel.set_title(title(env), fontsize="medium")
    return figure, panels[: len(envs)]


def _style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def _scale(panel: Axes, results: Results, metric: str) -> None:
    panel.grid(alpha=0.25)
    if results.is_error(metric) and (results.curves[metric] > 0).all():
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")


def _noted(name: Label, diverged: int, notes: Sequence[str] = ()) -> str:
    notes = [*notes, f"{diverged} diverged"] if diverged else notes
    return f"{name} ({', '.join(notes)})" if notes else str(name)


def _with_divergences(results: Results) -> list[str]:
    return [
        _noted(name, int(results.diverged[:, learner].sum()))
        for learner, name in enumerate(results.axes["learner"])
    ]


def _legend(figure: Figure, handles: Any, labels: Sequence[Label]) -> None:
    names = list(map(str, labels))
    columns = int(figure.get_figwidth() * LETTERS_PER_INCH / (8 + max(map(len, names)))) or 1
    figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)


def _labelled(figure: Figure, across: str, up: str) -> Figure:
    figure.supxlabel(across.replace("_", " "), fontsize="medium")
    figure.supylabel(up.replace("_", " "), fontsize="medium")
    return figure

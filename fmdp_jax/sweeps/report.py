"""Write results as figures, tables and CSV."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
import tabulate

from fmdp_jax.core.files import PathLike, atomic, save_figure, write_text
from fmdp_jax.sweeps.cells import Label
from fmdp_jax.sweeps.results import Results

IMAGE_FORMATS = ("png", "pdf")


def report(
    results: Results,
    folder: PathLike,
    metric: str | None = None,
    threshold: float | None = None,
    image_format: str = "png",
    curves: bool = True,
    baseline: Label | None = None,
) -> list[Path]:
    """Write the figures and tables, and return their paths.

    `curves` adds every logged point, and `baseline` the paired differences from that learner.
    """
    from fmdp_jax.sweeps.plots import report_figures

    if image_format not in IMAGE_FORMATS:
        raise ValueError(f"the image format is png or pdf, not {image_format!r}")
    summary = results.summary(metric, threshold)
    tables = {
        "summary": summary,
        "runs": results.table(results.final.assign(diverged=results.diverged)),
    }
    if curves:
        tables["curves"] = results.table(results.curves)
    if baseline is not None:
        pairs = {
            name: results.difference(name, baseline, metric) for name in results.axes["learner"]
        }
        tables["differences"] = pd.concat(pairs, names=["learner"]).reset_index("learner")
    texts = {
        "summary.md": render(summary, "pipe"),
        "summary.tex": render(summary, "latex_booktabs"),
    }
    paths = []
    for name, figure in report_figures(results, metric or results.metric):
        paths.append(save_figure(figure, Path(folder, f"{name}.{image_format}")))
    for name, table in tables.items():
        paths.append(Path(folder, f"{name}.csv"))
        with atomic(paths[-1]) as file:
            _for_spreadsheets(table).to_csv(file, index=False)
    for name, text in texts.items():
        paths.append(Path(folder, name))
        write_text(paths[-1], text + "\n")
    return paths


def render(summary: pd.DataFrame, style: str = "simple") -> str:
    """A summary as a table in one of tabulate's styles, each interval beside its estimate."""
    columns = {}
    for name, values in summary.items():
        statistic = name.removeprefix("final_")
        if f"{statistic}_low" in summary:
            bounds = zip(
                values, summary[f"{statistic}_low"], summary[f"{statistic}_high"], strict=True
            )
            columns[name] = [f"{x:.4g} [{low:.4g}, {high:.4g}]" for x, low, high in bounds]
        elif name == "median_steps":
            columns[name] = [f"{steps:,.0f}".replace("inf", "never") for steps in values]
        elif not re.fullmatch("(mean|iqm)_(low|high)", name):
            columns[name] = [_as_text(value, style) for value in values]
    headers = [name.replace("_", " ") for name in columns]
    return tabulate.tabulate(columns, headers, style, disable_numparse=True)


def _as_text(value: Any, style: str) -> str:
    text = " ".join(str(value).split())
    if style.startswith("latex"):
        # After a row's end, LaTeX would read a bracket or a star as an argument.
        return re.sub(r"^(?=[\[*])", "\N{NO-BREAK SPACE}", text)
    return re.sub(r"([\\|*_`<>\[\]$&~])", r"\\\1", text) if style == "pipe" else text


def _for_spreadsheets(table: pd.DataFrame) -> pd.DataFrame:
    """An apostrophe keeps a label from being run as a formula."""
    for name in table.select_dtypes(exclude=["number", "bool"]):
        risky = [
            x for x in table[name].unique() if isinstance(x, str) and re.match(r"\s*[-=+@]", x)
        ]
        table = table.assign(**{name: table[name].replace({x: f"'{x}" for x in risky})})
    return table

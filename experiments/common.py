"""What the experiments share: their options, and a row of panels."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import fmdp_jax as fm

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def options(description, arguments=None, seeds=100):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few seeds and steps")
    parser.add_argument("--seeds", type=int, help=f"the default is {seeds}")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    found = parser.parse_args(arguments)
    found.seeds = found.seeds or (2 if found.quick else seeds)
    found.out.mkdir(parents=True, exist_ok=True)
    return found


def panels(rows=1, columns=1, **sharing):
    size = (max(3.6 * columns, 5.5), 2.6 * rows + 0.8)
    figure = Figure(size, dpi=120, layout="constrained")
    return figure, figure.subplots(rows, columns, **sharing)


def paper_learners():
    return {
        "Q-table": fm.learners.Sarsa(),
        "V-table": fm.learners.VTable(),
        "factored TD": fm.learners.FactoredTD(),
    }

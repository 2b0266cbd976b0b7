"""The `fmdp` command's options. JAX loads only once a command runs."""

import atexit
import contextlib
import gc
import importlib
import json
import logging
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Factored TD learning and linearly-solvable MDPs, batched in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Out = Annotated[Path | None, Option(help="The folder to write to.  [default: one under runs/]")]
Goals = Annotated[
    list[str] | None, Option("--goal", metavar="X,Y", help="Replaces the map's goals; repeatable.")
]
Walls = Annotated[str, Option(help="reflexive or absorptive.")]
Hp = Annotated[float, Option(help="The passive chance of going straight on.")]
Cost = Annotated[float, Option(help="The cost q of a step.")]
Metric = Annotated[str | None, Option(help="Another metric than the environment's own.")]
Threshold = Annotated[float | None, Option(help="Count the steps to this value of the metric.")]
Topology = Annotated[str, Option(help="SysAdmin: ring or star.")]
Layout = Annotated[str | None, Option(help="An .npz file: pymdptoolbox or quantecon.")]


@app.command()
def compare(
    env: Annotated[
        list[str],
        Argument(
            help="new-ties, inertia-grid, sysadmin, a map, rddl:NAME:INSTANCE, two RDDL files, "
            "gym:ID, an .npz file or module:object."
        ),
    ],
    learners: Annotated[str | None, Option(metavar="A,B", help="Names, or module:object.")] = None,
    sizes: Annotated[
        str | None, Option(metavar="N,N", help="New Ties: states, or all. SysAdmin: machines.")
    ] = None,
    seeds: Annotated[int, Option(help="Runs per cell.")] = 32,
    steps: Annotated[
        int | None, Option(help="Decisions per run.  [default: by environment]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=V1,V2", help="An axis of settings; repeatable."),
    ] = None,
    out: Out = None,
    metric: Metric = None,
    threshold: Threshold = None,
    preset: Annotated[str, Option(help="New Ties: lean or plenty.")] = "lean",
    home: Annotated[
        bool, Option("--home", help="New Ties: add the home variable and macro.")
    ] = False,
    topology: Topology = "ring",
    goals: Goals = None,
    walls: Walls = "reflexive",
    hp: Hp = 0.9,
    cost: Cost = 1.0,
    layout: Layout = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Dask scheduler.")
    ] = None,
    workers: Annotated[
        int | None, Option(help="Chunks to keep busy.  [default: the cores]")
    ] = None,
    backend: Annotated[
        str, Option(help="auto, llvm or xla. auto takes llvm for each cell that it can run.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Compare learners over many seeds. The same command on the same folder resumes."""
    _run("compare", **locals())


@app.command()
def solve(
    map_file: Annotated[
        str, Argument(metavar="MAP", help="A plain or Moving AI map, or inertia-grid.")
    ],
    goals: Goals = None,
    walls: Walls = "reflexive",
    hp: Hp = 0.9,
    cost: Cost = 1.0,
    step_cost: Annotated[float, Option(help="A further cost per unit of distance.")] = 0.0,
    inertia: bool = True,
    cut_corners: bool = True,
    method: Annotated[str, Option(help="auto, device or newton.")] = "auto",
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Solve a map as a linearly-solvable MDP, and draw its values and optimal paths."""
    _run("solve", **locals())


@app.command()
def plan(
    model: Annotated[
        list[str],
        Argument(
            help="DOMAIN.rddl INSTANCE.rddl, rddl:NAME:INSTANCE, gym:ID, sysadmin, an .npz file or "
            "module:object."
        ),
    ],
    method: Annotated[str, Option(help="auto, exact, fvi, alp or api.")] = "auto",
    time: Annotated[float, Option(help="Seconds to plan for.")] = 20.0,
    discount: Annotated[float | None, Option(help="[default: the model's own]")] = None,
    horizon: Annotated[
        str | None, Option(metavar="H", help="Steps, or inf.  [default: the model's own]")
    ] = None,
    episodes: Annotated[int, Option(help="Fresh episodes to report on.")] = 1000,
    seed: int = 0,
    size: Annotated[int | None, Option(help="SysAdmin: machines.  [default: 10]")] = None,
    topology: Topology = "ring",
    layout: Layout = None,
    out: Annotated[Path | None, Option(help="A folder for the policy and the report.")] = None,
    as_json: AsJson = False,
) -> None:
    """Plan in a model, and simulate the policy."""
    _run("plan", **locals())


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where compare stored its results.")],
    metric: Metric = None,
    threshold: Threshold = None,
    baseline: Annotated[
        str | None, Option(help="A learner to take paired differences from.")
    ] = None,
    image_format: Annotated[str, Option("--format", help="png or pdf.")] = "png",
    out: Annotated[Path | None, Option(help="The folder to write to.  [default: DIR]")] = None,
    as_json: AsJson = False,
) -> None:
    """Write tables, plots and CSV from stored results, with no rerun."""
    _run("report", **locals())


def _run(command: str, as_json: bool, **options: Any) -> None:
    logging.getLogger("fmdp_jax").addHandler(logging.StreamHandler())
    try:
        # Whatever users' modules print must stay out of the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            commands = importlib.import_module("fmdp_jax.cli.commands")
            result, text = getattr(commands, command)(**options)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"fmdp: {error}", file=sys.stderr)
        misnamed = FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError
        raise typer.Exit(
            1 if isinstance(error, OSError) and not isinstance(error, misnamed) else 2
        ) from None
    print(json.dumps(_strict(result), allow_nan=False) if as_json else text)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main() -> None:
    # Imports and tracing make many objects and little garbage, and none matters at the end.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app()

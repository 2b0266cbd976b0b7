"""Each command calls the library, and returns its result both as data and as text."""

import contextlib
import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

import fmdp_jax as fm
from fmdp_jax.cli import names
from fmdp_jax.cli.compilation import timed, use_cache
from fmdp_jax.core.checks import check_count
from fmdp_jax.core.files import save_figure, write_arrays, write_text
from fmdp_jax.models.tabular import TabularMDP
from fmdp_jax.planners.simulation import MAX_EPISODES
from fmdp_jax.runtime.backends import resolve_request

Outcome = tuple[dict[str, Any], str]


def compare(
    env: list[str],
    learners: str | None,
    seeds: int,
    steps: int | None,
    settings: list[str] | None,
    out: Path | None,
    metric: str | None,
    threshold: float | None,
    cluster: str | None,
    workers: int | None,
    backend: str,
    **options: Any,
) -> Outcome:
    use_cache()
    out = out or _folder(env[-1], env, learners, steps, settings, options, resolve_request(backend))
    grid = names.grid_of_settings(settings or ())
    chosen = {name: names.learner(name) for name in names.listed(learners or "")}
    envs = names.environments(env, **options)
    usual, usual_steps = names.defaults(next(iter(envs.values())))
    chosen = chosen or {name: names.learner(name) for name in names.listed(usual)}
    steps = usual_steps if steps is None else steps
    with fm.dask_executor(cluster) if cluster else contextlib.nullcontext() as executor:
        results = fm.sweep(
            envs,
            chosen,
            seeds,
            steps,
            grid=grid,
            out=out,
            executor=executor,
            workers=workers,
            backend=backend,
        )
    fm.report(results, out, metric, threshold, curves=False)
    data, text = _summary(results, metric, threshold)
    data |= {"compile_seconds": results.compile_seconds, "run_seconds": results.run_seconds}
    timing = f"compiled in {results.compile_seconds:.1f} s, ran in {results.run_seconds:.1f} s"
    timing += f" on {results.backend}"
    return data | {"out": str(out)}, f"{text}\n\n{timing}; results and plots are in {out}"


def report(
    folder: Path,
    metric: str | None,
    threshold: float | None,
    baseline: str | None,
    image_format: str,
    out: Path | None,
) -> Outcome:
    results = fm.load(folder)
    paths = fm.report(results, out or folder, metric, threshold, image_format, baseline=baseline)
    data, text = _summary(results, metric, threshold)
    return data | {"files": list(map(str, paths))}, "\n".join([text, "", *map(str, paths)])


def solve(map_file: str, method: str, out: Path | None, **options: Any) -> Outcome:
    use_cache()
    grid = names.grid(map_file, **options)
    out = out or _folder(map_file, options, grid.free.tobytes(), grid.goals.tobytes())
    solver = fm.solve  # Loads it before the clock starts.
    out.mkdir(parents=True, exist_ok=True)
    with timed() as timing:
        solution = solver(grid, method=method)
    v = grid.flatten(solution.v).astype(float)
    write_arrays(out / "solution.npz", {"states": grid.states, "v": v})
    save_figure(fm.draw_map(solution), out / "solution.png")
    return _listing(
        states=len(v),
        unreachable=int(np.isinf(v).sum()),
        converged=bool(solution.converged),
        error_bound=solution.error_bound,
        method=solution.method,
        compile_seconds=timing.compiling,
        solve_seconds=timing.running,
        out=str(out),
    )


def plan(
    model: list[str],
    method: str,
    time: float,
    discount: float | None,
    horizon: str | None,
    episodes: int,
    seed: int,
    out: Path | None,
    **options: Any,
) -> Outcome:
    use_cache()
    check_count("--episodes", episodes, 1, MAX_EPISODES)
    problem, planner = names.model(model, **options), fm.plan
    if not isinstance(problem, fm.FactoredMDP | TabularMDP):
        raise ValueError(f"{model[0]} has no transition model to plan in")
    changes: dict[str, Any] = {} if discount is None else {"discount": discount}
    if horizon is not None:
        if not re.fullmatch("inf|[0-9]+", horizon):
            raise ValueError(f"--horizon is a whole number or inf, not {horizon!r}")
        changes["horizon"] = None if horizon == "inf" else int(horizon)
    if isinstance(problem, TabularMDP):
        # The simulation must measure what was planned for.
        changes["time_limit"] = None
    problem = problem.replace(**changes)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    with timed() as timing:
        found = planner(problem, method, time, seed=seed)
    if out:
        fm.save_policy(out / "policy.npz", found.policy)
    returns = fm.simulate(problem, found.policy, episodes, seed)
    known = {
        "value": found.value,
        "upper_bound": found.upper_bound if found.value is None else None,
    }
    data, text = _listing(
        method=found.method,
        **{name: value for name, value in known.items() if value is not None},
        return_mean=returns.mean,
        return_se=None if math.isnan(returns.standard_error) else returns.standard_error,
        episodes=episodes,
        compile_seconds=timing.compiling,
        plan_seconds=timing.running,
    )
    if out:
        write_text(out / "plan.json", json.dumps(data, indent=1))
    return data, text


def _summary(results: Any, metric: str | None, threshold: float | None) -> Outcome:
    from fmdp_jax.sweeps.report import render

    summary, metric = results.summary(metric, threshold), metric or results.metric
    rows = summary.to_dict("records")
    for row, cell in zip(rows, results.configuration.cells, strict=True):
        row["size"] = row["env"] if isinstance(row["env"], int) else cell["states"]
        row["final_ci"] = [row.pop("mean_low"), row.pop("mean_high")]
        row["iqm_ci"] = [row.pop("iqm_low"), row.pop("iqm_high")]
    return {
        "metric": metric,
        "backend": results.backend,
        "rows": rows,
    }, f"{metric}\n\n{render(summary)}"


def _listing(**data: Any) -> Outcome:
    shown = {
        k: f"{v:.{3 if 'seconds' in k or 'error' in k else 9}g}" if isinstance(v, float) else v
        for k, v in data.items()
    }
    return data, "\n".join(f"{name.replace('_', ' '):16} {value}" for name, value in shown.items())


def _folder(name: str, *details: Any) -> Path:
    """The same command finds its own folder again, and no other command's."""
    code = hashlib.sha256(repr(details).encode()).hexdigest()[:8]
    return Path("runs", re.sub(r"[^\w-]+", "-", Path(name).name) + f"-{code}")

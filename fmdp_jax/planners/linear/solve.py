"""One entry point for linearly-solvable MDPs, which picks its method."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from fmdp_jax.core.arrays import cast_to_float64
from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.machine import check_memory, cores
from fmdp_jax.core.status import Status, is_traced, require_convergence
from fmdp_jax.models.grid import Grid
from fmdp_jax.models.linear import LinearMDP
from fmdp_jax.planners.linear import iteration, newton
from fmdp_jax.planners.linear.certificate import Answer
from fmdp_jax.planners.linear.solution import Solution
from fmdp_jax.planners.linear.stencil import solve_grid

Problem = Grid | LinearMDP
METHODS = ("auto", "device", "newton")
# Newton's method ends before the device has compiled, up to this many cells.
FEW_CELLS = 1024
# Iteration is slow with cheaper steps than this, or paths this many times the map's sides.
CHEAP_STEP, WINDING = 0.02, 3
# Sweeps that take about as long as factorising a graph that is not a long chain.
TRIAL_SWEEPS = 300
STENCIL_BYTES, GRAPH_BYTES, FILL_BYTES = 400, 100, 20


@dataclasses.dataclass(frozen=True)
class Request:
    horizon: int | None
    average: bool
    method: str
    tolerance: float
    max_sweeps: int


@overload
def solve(problem: Problem, **options: Any) -> Solution: ...
@overload
def solve(problem: Sequence[Problem], **options: Any) -> list[Solution]: ...
def solve(  # type: ignore[misc]
    problem: Problem | Sequence[Problem],
    *,
    horizon: int | None = None,
    average: bool = False,
    method: str = "auto",
    tolerance: float = 1e-4,
    max_sweeps: int = 100_000,
) -> Solution | list[Solution]:
    """Solve a first-exit problem, or one with a `horizon`, or for its `average` cost.

    On concrete data this raises `SolveError` rather than return uncertified values, and a list of
    problems is shared between the cores. Under `jit` or `vmap` it iterates on the device and
    reports failure in `status`, with NaN values. `jax.grad` differentiates it implicitly.

    Args:
        method: `"device"` iterates; `"newton"` factorises on the host; `"auto"` chooses.
        tolerance: The relative error allowed in v.
    """
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if horizon is not None:
        check_count("horizon", horizon, 1, 10**7)
        if average:
            raise ValueError("a problem has a horizon or an average cost, not both")
    check_range("tolerance", tolerance, 0, 0.1)
    check_count("max_sweeps", max_sweeps, 1, 2**31 - 1)
    request = Request(horizon, average, method, tolerance, max_sweeps)
    if isinstance(problem, Grid | LinearMDP):
        return _solve(request, problem)
    if is_traced(problem):
        return [_solve(request, each) for each in problem]
    with concurrent.futures.ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(functools.partial(_solve, request), problem))


def _solve(request: Request, problem: Problem) -> Solution:
    if not is_traced(problem):
        answer, method = _on_host(request, problem)
    elif request.horizon is None:
        answer, method = _differentiable(request, problem), "device"
    else:
        answer, method = _on_device(request, problem), "device"
    return Solution(problem, *answer, method=method)


def _on_device(request: Request, problem: Problem) -> Answer:
    if request.method == "newton":
        raise ValueError("Newton's method runs on the host, so not under jit or vmap")
    limits = request.tolerance, request.max_sweeps
    if isinstance(problem, Grid) and request.horizon is None and not request.average:
        answer: Answer = solve_grid(problem, *limits)
    else:
        mdp = problem.to_mdp()
        if request.horizon is not None:
            answer = iteration.solve_finite(mdp, request.horizon, request.tolerance)
        elif request.average:
            present = problem.is_state if isinstance(problem, Grid) else np.ones(mdp.shape, bool)
            answer = iteration.solve_average(mdp, problem.flatten(present), *limits)
        else:
            answer = iteration.solve_graph(mdp, *limits)
        answer = answer._replace(v=problem.unflatten(answer.v))
    if not is_traced(answer):
        return answer
    spoil = jnp.where(answer.status == Status.CONVERGED, 1, jnp.nan).astype(answer.v.dtype)
    average = None if answer.average_cost is None else answer.average_cost * spoil
    return answer._replace(v=answer.v * spoil, average_cost=average)


def _on_host(request: Request, problem: Problem) -> tuple[Answer, str]:
    problem = jax.tree.map(cast_to_float64, problem)
    problem.check()
    ends = problem.goals if isinstance(problem, Grid) else problem.terminal
    if request.horizon is None and not request.average and not ends.any():
        raise ValueError("there is no goal; name one, or solve for a horizon or the average cost")
    if sweeps := _sweeps_to_try(request, problem):
        stencil = isinstance(problem, Grid) and request.horizon is None and not request.average
        check_memory("this solve", _device_bytes(request, problem, stencil))
        trial = dataclasses.replace(request, method="device", max_sweeps=sweeps)
        with jax.enable_x64(not stencil):
            answer = jax.device_get(_on_device(trial, problem))
        if answer.status == Status.CONVERGED or request.method == "device" or request.horizon:
            return _checked(answer), "device"
    if isinstance(problem, Grid):
        check_memory("Newton's method on this map", _newton_bytes(problem))
    run = newton.average_cost if request.average else newton.first_exit
    answer = run(problem.to_mdp(), request.tolerance)
    return _checked(answer._replace(v=problem.unflatten(answer.v))), "newton"


def _checked(answer: Answer) -> Answer:
    require_convergence(answer.status, answer.error_bound)
    average = None if answer.average_cost is None else float(answer.average_cost)
    return Answer(answer.v, Status.CONVERGED, float(answer.error_bound), average)


def _sweeps_to_try(request: Request, problem: Problem) -> int:
    if request.method == "device" or request.horizon is not None:
        return request.max_sweeps
    if request.method == "newton" or request.average:
        return 0
    if isinstance(problem, LinearMDP):
        # Factors of a well-connected graph fill in, and there iteration is quick.
        if problem.shape[0] <= FEW_CELLS or problem.costs[~problem.terminal].min(initial=1) == 0:
            return 0
        hops = _depth(problem.targets, problem.sources, problem.terminal)
        return min(request.max_sweeps, 10 * TRIAL_SWEEPS) if hops < TRIAL_SWEEPS / 10 else 0
    free, sides = problem.free, sum(problem.free.shape)
    step_cost = np.broadcast_to(problem.cost + problem.step_cost, free.shape)[free & ~problem.goals]
    if free.size <= FEW_CELLS or step_cost.min(initial=1) < CHEAP_STEP:
        return 0
    if not free.all():
        cell = np.arange(free.size, dtype=np.int32).reshape(free.shape)
        right, down = cell[:, :-1][free[:, :-1] & free[:, 1:]], cell[:-1][free[:-1] & free[1:]]
        near, far = np.append(right, down), np.append(right + 1, down + free.shape[1])
        if _depth(near, far, problem.goals.ravel(), directed=False) > WINDING * sides:
            return 0
    return min(request.max_sweeps, TRIAL_SWEEPS + 2 * sides)


def _depth(tails: np.ndarray, heads: np.ndarray, roots: np.ndarray, directed: bool = True) -> float:
    """The most edges between the roots and any node that they reach."""
    graph = scipy.sparse.csr_array((np.ones(len(tails)), (tails, heads)), (len(roots),) * 2)
    hops = scipy.sparse.csgraph.dijkstra(
        graph, directed, np.flatnonzero(roots), unweighted=True, min_only=True
    )
    return float(hops.max(where=np.isfinite(hops), initial=0))


def _device_bytes(request: Request, problem: Problem, stencil: bool) -> float:
    states = math.prod(problem.shape)
    if stencil:
        return STENCIL_BYTES * math.prod(problem.shape[:2])
    edges = 8 * states if isinstance(problem, Grid) else len(problem.sources)
    return GRAPH_BYTES * edges + 24 * states * (request.horizon or 0)


def _newton_bytes(grid: Grid) -> float:
    """Open ground fills the factors in, more so the wider it is; corridors do not."""
    degree = grid.moves().legal.sum(axis=0, dtype=np.int8)
    headings, open_cells = (8 if grid.inertia else 1), int((degree == 8).sum())
    edges = int(np.square(degree, dtype=np.int32).sum()) if grid.inertia else int(degree.sum())
    return 2 * GRAPH_BYTES * edges + FILL_BYTES * headings**2 * open_cells * math.log2(
        open_cells + 1
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(request: Request, problem: Problem) -> Answer:
    # Under `grad` alone the data are concrete here, so every method is at hand.
    if is_traced(problem):
        return _on_device(request, problem)
    answer: Answer = jax.tree.map(jnp.asarray, _on_host(request, problem)[0])
    return answer


@_differentiable.defjvp
def _implicit(request: Request, primals: Any, tangents: Any) -> tuple[Answer, Answer]:
    answer = _differentiable(request, *primals)
    v, average = _tangent(*primals, *tangents, answer)
    status = np.zeros(answer.status.shape, jax.dtypes.float0)
    return answer, Answer(v, status, jnp.zeros_like(answer.error_bound), average)


@jax.jit
def _tangent(problem: Problem, change: Problem, answer: Answer) -> tuple[Any, Any]:
    v = problem.flatten(answer.v)
    _, direct = jax.jvp(lambda problem: problem.to_mdp().backup(v), (problem,), (change,))
    moved, average = iteration.tangent(problem.to_mdp(), answer._replace(v=v), direct)
    return moved.reshape(answer.v.shape).astype(v.dtype), average

"""Log-domain iteration on any graph, on the device, and the derivatives of its fixed points."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.status import Status
from fmdp_jax.models.linear import LinearMDP
from fmdp_jax.planners.linear.certificate import Answer, certify, iterate

# Values smaller than this are held to an absolute error, where they can be zero.
SMALL = 1e-3
MAX_TERMS = 1_000_000


@jax.jit
def solve_graph(mdp: LinearMDP, tolerance: float, max_sweeps: int) -> Answer:
    """First-exit values, held as a whole part and a remainder so that large ones stay precise."""
    step_cost = mdp.backup(jnp.zeros(mdp.shape))

    def sweep(estimate: tuple[Array, Array]) -> tuple[Any, Any]:
        whole, rest = estimate
        new = mdp.backup(rest, whole)
        counted = jnp.isfinite(new) & ~mdp.terminal
        carry = jnp.where(jnp.isfinite(new), jnp.round(new), 0)
        rounding = _rounding(new) * (2 + step_cost)
        return (whole + carry, new - carry), certify(abs(new - rest), rounding, step_cost, counted)

    start = jnp.zeros(mdp.shape), jnp.where(mdp.terminal, mdp.terminal_costs * 1.0, jnp.inf)
    valid = _is_valid(mdp) & jnp.all(mdp.costs >= 0) & jnp.all(mdp.edge_costs >= 0)
    (whole, rest), status, bound = iterate(sweep, start, valid, tolerance, max_sweeps)
    return Answer(whole + rest, status, bound)


@functools.partial(jax.jit, static_argnames="horizon")
def solve_finite(mdp: LinearMDP, horizon: int, tolerance: float) -> Answer:
    """Values by `[step, state]`. Each backup adds at most one rounding error."""
    end = jnp.broadcast_to(mdp.terminal_costs, mdp.shape).astype(float)
    _, v = jax.lax.scan(lambda v, _: (mdp.backup(v),) * 2, end, length=horizon, reverse=True)
    v = jnp.concatenate([v, end[None]])
    bound = _rounding(v) * horizon
    status = jnp.where(bound <= tolerance, Status.CONVERGED, Status.IMPRECISE)
    return Answer(v, jnp.where(_is_valid(mdp), status, Status.INVALID), bound)


@jax.jit
def solve_average(mdp: LinearMDP, present: Array, tolerance: float, max_sweeps: int) -> Answer:
    """The average cost lies between the least and the greatest of Tv − v."""

    def extremes(v: Array) -> tuple[Array, Array, Array]:
        gain = mdp.backup(v) - v
        return gain, gain.min(where=present, initial=jnp.inf), gain.max(where=present, initial=0)

    def sweep(v: Array) -> tuple[Array, Any]:
        gain, low, high = extremes(v)
        # Half steps settle periodic chains.
        new = jnp.where(present, v + gain / 2, jnp.inf)
        new -= new.min()
        scale = 1 + high + v.max(where=present, initial=0)
        return new, (high - low, high - low > _rounding(v) * scale)

    valid = _is_valid(mdp) & ~jnp.any(mdp.terminal & present)
    v, status, _ = iterate(sweep, jnp.where(present, 0.0, jnp.inf), valid, -1, max_sweeps)
    _, low, high = extremes(v)
    # An error in Tv − v builds up over the time that it takes to reach the cheapest state.
    steps = accumulate(mdp, v, v == 0, present.astype(v.dtype)).max()
    error = high - low + _rounding(v)
    bound = jnp.maximum(
        error * steps / v.max(where=present, initial=1), error / jnp.maximum(high, SMALL)
    )
    status = jnp.where(valid & (bound <= tolerance), Status.CONVERGED, status)
    return Answer(v, status, bound, (low + high) / 2)


def tangent(mdp: LinearMDP, answer: Answer, direct: Array) -> tuple[Array, Array | None]:
    """How v and the average cost move, given how one backup moves with v held still."""
    v = answer.v
    direct = jnp.where(jnp.isfinite(v), direct, 0)
    if answer.average_cost is None:
        return accumulate(mdp, v, jnp.zeros(mdp.shape, bool), direct), None
    # Between visits to one state, the average cost is the cost of a cycle over its length.
    anchor = jnp.arange(len(v)) == v.argmin()
    cost, steps = (accumulate(mdp, v, anchor, x) for x in (direct, jnp.isfinite(v).astype(v.dtype)))
    average = cost[v.argmin()] / steps[v.argmin()]
    return cost - average * steps, average


def accumulate(mdp: LinearMDP, v: Array, barred: Array, payoff: Array) -> Array:
    """The expected sum of `payoff` along optimal paths, until they end or enter `barred`."""
    chances = jnp.where(barred[mdp.targets], 0, mdp.control(v))

    def less_onward(x: Array) -> Array:
        return x - jax.ops.segment_sum(chances * x[mdp.targets], mdp.sources, len(x))

    def series(forward: bool, _: Callable[..., Any], first: Array) -> Array:
        read, write = (mdp.targets, mdp.sources) if forward else (mdp.sources, mdp.targets)

        def matters(carry: tuple[Array, Array, Array]) -> Array:
            sums, term, count = carry
            return abs(term).sum() * count > _rounding(term) * abs(sums).sum()

        def extend(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            term = jax.ops.segment_sum(chances * carry[1][read], write, len(first))
            return carry[0] + term, term, carry[2] + 1

        last = jax.lax.while_loop(
            lambda carry: matters(carry) & (carry[2] < MAX_TERMS),
            extend,
            (first, first, jnp.int32(1)),
        )
        return jnp.where(matters(last), jnp.nan, last[0])

    solvers = (functools.partial(series, forward) for forward in (True, False))
    result: Array = jax.lax.custom_linear_solve(less_onward, payoff, *solvers)
    return result


def _rounding(like: Array) -> float:
    return 2 * float(jnp.finfo(like.dtype).eps)


def _is_valid(mdp: LinearMDP) -> Array:
    parts = (mdp.costs, mdp.edge_costs, mdp.probabilities)
    finite = jnp.stack([jnp.isfinite(part).all() for part in parts]).all()
    return finite & jnp.all(mdp.terminal_costs > -jnp.inf) & jnp.all(mdp.probabilities >= 0)

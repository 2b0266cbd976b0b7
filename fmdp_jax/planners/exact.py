"""Exact values of factored and flat MDPs.

On concrete models these work in float64 and raise on failure. Under `jit` or `vmap` they use JAX's
current precision, and report failure in `status`, with NaN values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.arrays import cast_to_float64
from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.machine import check_memory
from fmdp_jax.core.protocols import Policy, check_policy
from fmdp_jax.core.pytree import pytree
from fmdp_jax.core.scopes import all_states
from fmdp_jax.core.selection import compute_probabilities
from fmdp_jax.core.status import SolveError, Status, is_traced, require_convergence
from fmdp_jax.planners.bellman import Bellman, Model, bellman, cost
from fmdp_jax.planners.fixed_points import Estimate, conclude, following, improve, rounding, settle
from fmdp_jax.planners.policies import TablePolicy

MAX_SWEEPS = 100_000
POLICY_BATCH = 4096


@pytree
class Values:
    """Exact values.

    Attributes:
        v: With an axis per variable; with a horizon, from the first step.
        value: The expected return from the start.
        policy: An optimal policy, or for `evaluate` the one given.
        error_bound: On the error in any value, relative to the largest.
    """

    v: Any
    value: Any
    policy: Any
    status: Any
    error_bound: Any

    @property
    def converged(self) -> Any:
        return self.status == Status.CONVERGED


def value_iteration(
    model: Model, tolerance: float | None = None, max_sweeps: int = MAX_SWEEPS
) -> Values:
    """The optimum; by backward induction if the model has a horizon.

    The default tolerance is 1e-9 in float64 and 1e-4 in float32.
    """
    return _run("values", model, None, tolerance, max_sweeps)


def policy_iteration(
    model: Model, tolerance: float | None = None, max_sweeps: int = MAX_SWEEPS
) -> Values:
    """The same optimum, by evaluating and improving policies."""
    return _run("policies", model, None, tolerance, max_sweeps)


def finite_horizon(model: Model, horizon: int, tolerance: float | None = None) -> Values:
    """The optimum over this many steps, whatever the model's own horizon."""
    return value_iteration(model.replace(horizon=horizon), tolerance)


def evaluate(
    model: Model, policy: Policy, tolerance: float | None = None, max_sweeps: int = MAX_SWEEPS
) -> Values:
    """The values of a planned or learned policy."""
    check_policy(policy, model.spec)
    return dataclasses.replace(_run("given", model, policy, tolerance, max_sweeps), policy=policy)


def _run(
    method: str, model: Model, policy: Any, tolerance: float | None, max_sweeps: int
) -> Values:
    check_count("max_sweeps", max_sweeps, 1, 2**31 - 1)
    check_range("tolerance", tolerance or 0, 0, 0.1)
    check_memory("exact planning", cost(model).memory)
    if is_traced((model, policy)):
        result: Values = _solve(method, model, policy, tolerance, max_sweeps)
        spoil = jnp.where(result.converged, 1, jnp.nan)
        return dataclasses.replace(result, v=result.v * spoil, value=result.value * spoil)
    model.check()
    # A policy is read in float32, as it is when simulated.
    mixtures = None if policy is None else _mixtures(model, policy)
    with jax.enable_x64(True):
        model = jax.tree.map(cast_to_float64, model)
        result = jax.device_get(_solve(method, model, mixtures, tolerance, max_sweeps))
    if model.discount == 1 and model.horizon is None and not result.converged:
        raise SolveError(
            "without a discount or a horizon these values do not settle: "
            "from some state the rewards never end"
        )
    require_convergence(result.status, result.error_bound)
    return Values(
        result.v, float(result.value), result.policy, Status.CONVERGED, float(result.error_bound)
    )


@functools.partial(jax.jit, static_argnums=0)
def _solve(method: str, model: Model, policy: Any, tolerance: Any, max_sweeps: Any) -> Values:
    problem = bellman(model)
    zero = jnp.zeros_like(problem.rewards[0])
    if tolerance is None:
        tolerance = 1e-9 if zero.dtype == jnp.float64 else 1e-4
    best: Any = policy if policy is None or isinstance(policy, Array) else _mixtures(model, policy)

    def mixture(step: Any) -> Array:
        preferred = best[jnp.minimum(step, len(best) - 1)].astype(zero.dtype)
        return preferred / preferred.sum(axis=0)

    if model.horizon is not None:
        estimate, actions = _backwards(problem, model.horizon, None if policy is None else mixture)
    else:
        given = None if policy is None else mixture(0)
        backup = (
            (lambda v: problem.q(v).max(axis=0)) if given is None else following(problem, given)
        )
        start = improve(problem, tolerance, max_sweeps).v if method == "policies" else zero
        estimate = settle(problem, backup, start, tolerance, max_sweeps)
        estimate, actions = conclude(problem, estimate, given, max_sweeps)
    return Values(
        estimate.v.reshape(model.spec.sizes),
        (estimate.v * problem.start).sum(),
        TablePolicy(jnp.atleast_2d(actions).astype(jnp.int32), model.spec)
        if policy is None
        else None,
        estimate.status(tolerance),
        estimate.relative_error,
    )


def _backwards(
    problem: Bellman, horizon: int, mixture: Callable[[Array], Array] | None
) -> tuple[Estimate, Any]:
    def earlier(estimate: Estimate, step: Array) -> tuple[Estimate, Array | None]:
        if mixture is None:
            q = problem.q(estimate.v)
            v, actions = q.max(axis=0), q.argmax(axis=0).astype(jnp.int32)
        else:
            v, actions = following(problem, mixture(step))(estimate.v), None
        return Estimate(
            v, problem.discount * estimate.error + rounding(v), estimate.moving
        ), actions

    zero = jnp.zeros_like(problem.rewards[0])
    end = Estimate(zero, zero[0], jnp.asarray(False))
    return jax.lax.scan(earlier, end, jnp.arange(horizon), reverse=True)


@jax.jit
def _mixtures(model: Model, policy: Any) -> Array:
    """By `[step, action, state]`, the actions between which the policy draws."""
    states, legal = all_states(model.spec.sizes).T, bellman(model).legal.T
    size = min(len(states), POLICY_BATCH)
    batches = jnp.pad(states, ((0, -len(states) % size), (0, 0))).reshape(-1, size, states.shape[1])

    def at(step: Array) -> Array:
        values = jax.lax.map(lambda batch: policy.action_values(batch, step), batches)
        values = values.reshape(-1, model.spec.actions)[: len(states)]
        return (jax.vmap(compute_probabilities, (0, None, 0))(values, 0.0, legal) > 0).T

    steps = 1 if getattr(policy, "stationary", False) else model.horizon or 1
    result: Array = jax.lax.map(at, jnp.arange(steps))
    return result

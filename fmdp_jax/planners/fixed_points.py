"""Dynamic programming over an unbounded horizon, stopped by a bound on the error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.status import Status
from fmdp_jax.planners.bellman import Bellman


class Estimate(NamedTuple):
    """`error` bounds |v − v*|. `moving` says that more sweeps could lower it."""

    v: Array
    error: Array
    moving: Array

    @property
    def relative_error(self) -> Array:
        return jnp.where(self.error == 0, 0, self.error / abs(self.v).max())

    def status(self, tolerance: Any) -> Array:
        failure = jnp.where(self.moving, Status.OUT_OF_SWEEPS, Status.IMPRECISE)
        return jnp.where(self.relative_error <= tolerance, Status.CONVERGED, failure)


def rounding(v: Array) -> Array:
    return 4 * jnp.finfo(v.dtype).eps * abs(v).max()


def settle(
    problem: Bellman, backup: Callable[[Array], Array], v: Array, tolerance: Any, max_sweeps: Any
) -> Estimate:
    """Iterate `backup`. The fixed point lies between MacQueen's bounds; the midpoint is returned.

    Without discounting those bounds are infinite, and the iteration runs until it stands still.
    """
    discounted = problem.discount < 1
    ahead = jnp.where(discounted, problem.discount / (1 - problem.discount), 0)

    def sweep(carry: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        v = backup(carry[0].v)
        change = v - carry[0].v
        low, high = change.min(), change.max()
        if problem.leaks:
            # The end of an episode is one more state, whose value never changes.
            low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
        spread = jnp.where(discounted, (high - low) / 2, abs(change).max())
        centred = v + ahead * (low + high) / 2
        error = jnp.where(discounted, ahead * spread + (1 + ahead) * rounding(centred), jnp.inf)
        moving = spread > rounding(v) / 4
        done = ~moving | (error <= tolerance * abs(centred).max()) | (carry[1] + 1 >= max_sweeps)
        estimate = Estimate(jnp.where(done | (not problem.leaks), centred, v), error, moving)
        return estimate, jnp.where(done, -1, carry[1] + 1)

    start = Estimate(v, jnp.asarray(jnp.inf, v.dtype), jnp.asarray(True)), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: carry[1] >= 0, sweep, start)[0]


def conclude(
    problem: Bellman, estimate: Estimate, mixture: Array | None, max_sweeps: Any
) -> tuple[Estimate, Array]:
    """The greedy actions, and for an undiscounted problem the error bound as well.

    There an error in each backup builds up over the steps still to go, under `mixture` or else
    under the quickest of the best actions. Preferring those also keeps ties from going in circles.
    """
    v, q = estimate.v, problem.q(estimate.v)
    best = q >= q.max(axis=0) - 4 * rounding(v)
    # Nothing builds up once nothing more is earned.
    counted = (v != 0).astype(v.dtype)

    def lengthen(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        steps, _, _, sweeps = carry
        ahead = problem.expect(steps)
        options = jnp.where(best, ahead, jnp.inf)
        onward = options.min(axis=0) if mixture is None else (mixture * ahead).sum(axis=0)
        growth = (counted + onward - steps).max()
        return counted + onward, growth, options.argmin(axis=0).astype(jnp.int32), sweeps + 1

    undiscounted = (problem.discount >= 1) & ~estimate.moving
    steps, growth, actions, _ = jax.lax.while_loop(
        lambda carry: undiscounted & (carry[1] > 0.01) & (carry[3] < max_sweeps),
        lengthen,
        (
            jnp.zeros_like(v),
            jnp.ones((), v.dtype),
            q.argmax(axis=0).astype(jnp.int32),
            jnp.int32(0),
        ),
    )
    error = jnp.where(growth < 1, 2 * rounding(v) * steps.max() / (1 - growth), jnp.inf)
    return estimate._replace(error=jnp.where(undiscounted, error, estimate.error)), actions


def following(problem: Bellman, mixture: Array) -> Callable[[Array], Array]:
    """The backup of a policy that takes actions with chances `mixture[action, state]`."""
    return lambda v: jnp.where(mixture > 0, mixture * problem.q(v), 0).sum(axis=0)


def improve(problem: Bellman, tolerance: Any, max_sweeps: Any) -> Estimate:
    """Policy iteration. An action gives way only to one that is better beyond the error."""

    def round_(carry: tuple[Array, Estimate, Array, Array]) -> tuple[Array, Estimate, Array, Array]:
        mixture, estimate, _, rounds = carry
        backup = following(problem, mixture)
        estimate = settle(problem, backup, estimate.v, tolerance, max_sweeps)
        q = problem.q(estimate.v)
        margin = 2 * jnp.where(problem.discount < 1, estimate.error, 100 * rounding(estimate.v))
        better = q.max(axis=0) > backup(estimate.v) + margin
        greedy = jax.nn.one_hot(q.argmax(axis=0), len(q), dtype=q.dtype, axis=0)
        stalled = estimate.moving & ~(estimate.relative_error <= tolerance)
        return jnp.where(better, greedy, mixture), estimate, better.any() & ~stalled, rounds + 1

    # The uniform policy ends its episodes if any policy does.
    uniform = (problem.legal / problem.legal.sum(axis=0)).astype(problem.rewards.dtype)
    zero = jnp.zeros_like(problem.rewards[0])
    start = uniform, Estimate(zero, zero[0], jnp.asarray(True)), jnp.asarray(True), jnp.int32(0)
    result: Estimate = jax.lax.while_loop(lambda c: c[2] & (c[3] < max_sweeps), round_, start)[1]
    return result

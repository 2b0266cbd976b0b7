"""When an iteration may stop.

The Bellman operator T is monotone and concave. So if |Tv − v| is at most δ times the cost of a step
in every state, then v is within δ / (1 − δ) of the solution, relatively.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.status import Status


class Answer(NamedTuple):
    v: Any
    status: Any
    error_bound: Any
    average_cost: Any = None


def certify(
    residual: Array, rounding: Any, step_cost: Array, counted: Array
) -> tuple[Array, Array]:
    """The relative error bound, and whether more sweeps could lower it."""
    delta = jnp.where(counted, (residual + rounding) / step_cost, 0).max()
    bound = jnp.where(delta < 1, delta / (1 - delta), jnp.inf)
    return bound, jnp.any(counted & (residual > rounding))


def iterate(
    sweep: Callable[[Any], tuple[Any, Any]],
    start: Any,
    valid: Array,
    tolerance: float,
    max_sweeps: Any,
) -> tuple[Any, Array, Array]:
    """Repeat `sweep`, which returns an estimate and its `certify`. Returns a status and a bound."""

    def unfinished(carry: Any) -> Array:
        _, (bound, improving), sweeps = carry
        return valid & (bound > tolerance) & improving & (sweeps < max_sweeps)

    dtype = jnp.result_type(*jax.tree.leaves(start))
    estimate, (bound, improving), _ = jax.lax.while_loop(
        unfinished,
        lambda carry: (*sweep(carry[0]), carry[2] + 1),
        (start, (jnp.asarray(jnp.inf, dtype), jnp.asarray(True)), jnp.int32(0)),
    )
    failure = jnp.where(improving, Status.OUT_OF_SWEEPS, Status.IMPRECISE)
    status = jnp.where(bound <= tolerance, Status.CONVERGED, failure)
    return estimate, jnp.where(valid, status, Status.INVALID), bound

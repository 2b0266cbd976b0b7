"""Action selection."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fmdp_jax.core.arrays import sample_integer


@jax.jit
def epsilon_greedy(
    values: Array, epsilon: ArrayLike, uniform: Array, legal: Array | None = None
) -> Array:
    """A best action, ties broken at random; with probability `epsilon`, any legal action."""
    explores = uniform < epsilon
    # Given which side of epsilon it fell on, the number is uniform over that side.
    low, width = jnp.where(explores, 0, epsilon), jnp.where(explores, epsilon, 1 - epsilon)
    is_best, is_legal = _find_candidates(values, legal)
    counts = jnp.cumsum(is_best | (is_legal & explores), dtype=jnp.int32)
    rank = sample_integer((uniform - low) / width, counts[-1])
    return (counts[:-1] <= rank).sum(dtype=jnp.int32)


def compute_probabilities(values: Array, epsilon: ArrayLike, legal: Array | None = None) -> Array:
    """How likely `epsilon_greedy` is to take each action."""
    is_best, is_legal = _find_candidates(values, legal)
    return is_best * ((1 - epsilon) / is_best.sum()) + is_legal * (epsilon / is_legal.sum())


def find_best_value(values: Array, legal: Array | None) -> Array:
    return (values if legal is None else jnp.where(legal, values, -jnp.inf)).max()


def _find_candidates(values: Array, legal: Array | None) -> tuple[Array, Array]:
    is_legal = jnp.ones(values.shape, bool) if legal is None else legal
    # Written so that a NaN leaves every legal action a candidate.
    return is_legal & ~(values < find_best_value(values, legal)), is_legal

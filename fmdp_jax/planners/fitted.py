"""Factored value iteration (Szita and Lőrincz, 2008) on sampled states."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.models.basis import Feature, conjoin, feature_slots, one_hot
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.planners.lookahead import Lookahead
from fmdp_jax.planners.sampling import spread

SAMPLES_PER_FEATURE, LEAST_SAMPLES = 4, 512
TOLERANCE = 1e-6
# Beyond this many products, a cheaper and looser norm is used.
NORM_WORK = 3e11


def factored_value_iteration(
    model: FactoredMDP, features: Sequence[Feature], policy: Lookahead, seed: int
) -> Lookahead:
    """Iterate from `policy`'s weights to the one fixed point.

    The least-squares projection is divided by its max-norm, so the iteration contracts. The weights
    returned have that division undone, so that rewards and values are on one scale.
    """
    levels = max(model.spec.sizes)
    states = spread(model, policy, max(SAMPLES_PER_FEATURE * len(features), LEAST_SAMPLES), seed)
    design = conjoin(one_hot(states, levels), feature_slots(features, levels)).astype(float)
    fit = np.linalg.pinv(design @ design.T, 1e-10, hermitian=True) @ design
    actions = np.unique(policy.expectation.kinds, return_index=True)[1]
    if len(actions) * fit.size * states.shape[1] > NORM_WORK:
        # No feature exceeds 1.
        norm = abs(fit).sum()
    else:
        norm = _norm(policy, fit.astype(np.float32), states, actions)
    sweeps = np.log(TOLERANCE**2) / np.log(max(policy.discount, TOLERANCE))
    weights = _iterate(policy, fit.astype(np.float32), states, max(float(norm), 1), int(sweeps) + 1)
    return policy.with_weights(np.asarray(weights))


@jax.jit
def _norm(policy: Lookahead, fit: Array, states: Array, actions: Array) -> Array:
    """How far an expected next value can move, when no target moves by more than 1."""

    def under(action: Array) -> Array:
        marginals = policy.network.outcome(states, jnp.full(states.shape[1], action))[1]
        expected = conjoin(marginals, policy.slots[:, : len(fit)])
        return abs(jnp.matmul(expected.T, fit, precision="highest")).sum(axis=1).max()

    return jax.lax.map(under, actions).max()


@jax.jit
def _iterate(policy: Lookahead, fit: Array, states: Array, norm: float, sweeps: int) -> Array:
    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, _, done = carry
        q = dataclasses.replace(policy, weights=weights).q(states, policy.discount / norm)
        new = weights.at[: len(fit)].set(jnp.matmul(fit, q.max(axis=0), precision="highest"))
        return new, abs(new - weights).max() > TOLERANCE * abs(new).max(), done + 1

    start = policy.weights, jnp.asarray(True), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: carry[1] & (carry[2] < sweeps), sweep, start)[0]

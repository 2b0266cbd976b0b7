"""Approximate policy iteration by LSTD(λ) on exact expected features, with a basis that grows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.models.basis import Feature, conjoin, one_hot
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.planners.lookahead import MOST_TESTS, Lookahead
from fmdp_jax.planners.sampling import Paths, walk

TRACE_DECAY, EXPLORATION = 0.5, 0.5
# Partial steps keep the policies from going round in circles.
STEP = 0.7
# Pulls each weight towards its last value, as this many samples would.
INERTIA = 1.0
SAMPLES_PER_FEATURE, LEAST_EPISODES, BATCH = 40, 256, 128
GROWTH, FIRST_ROOM = 0.5, 512


def improvements(
    model: FactoredMDP, features: Sequence[Feature], discount: float, budget: int, seed: int
) -> Iterator[Lookahead]:
    """An endless series of policies. Features are added until there are `budget`."""
    features, weights = list(features), np.zeros(len(features))

    policy = Lookahead.of(model, features, weights, discount, room_for(len(features), budget))
    for round_ in range(2**30):
        steps = SAMPLES_PER_FEATURE * len(features)
        episodes = BATCH * -(-max(LEAST_EPISODES, steps // 40) // BATCH)
        paths = walk(model, policy, episodes, EXPLORATION, seed + round_)
        batches = [
            Paths(*(x[first : first + BATCH] for x in paths)) for first in range(0, episodes, BATCH)
        ]
        count = len(features)
        matrix, errors = _summed(_equations, policy, batches)
        matrix = matrix[:count, :count] + INERTIA * np.eye(count)
        weights = weights + (STEP if round_ else 1) * np.linalg.solve(matrix, errors[:count])
        policy = policy.with_weights(weights)
        yield policy
        if count < budget:
            wanted = min(budget - count, max(int(GROWTH * count), 64))
            counts, errors = _summed(_evidence, policy, batches)
            if more := _most_telling(features, counts, errors, wanted):
                features, weights = features + more, np.pad(weights, (0, len(more)))
                policy = Lookahead.of(
                    model, features, weights, discount, room_for(len(features), budget)
                )


def room_for(count: int, budget: int) -> int:
    return min(FIRST_ROOM, budget) if count <= FIRST_ROOM else budget


def _summed(function: Any, policy: Lookahead, batches: Sequence[Paths]) -> list[np.ndarray]:
    policy, sums = jax.device_put(policy), None
    for batch in batches:
        parts = function(policy, batch)
        sums = parts if sums is None else jax.tree.map(jnp.add, sums, parts)
    return [np.asarray(part, float) for part in sums or ()]


def _transitions(policy: Lookahead, paths: Paths) -> tuple[Array, Array, Array, Array]:
    """By `[step, ..., episode]`: tests, features, those less the next ones, and Bellman errors."""
    network, levels = policy.network, max(policy.spec.sizes)

    def one(step: tuple[Array, Array]) -> tuple[Array, Array, Array, Array]:
        states, actions = step
        tests = one_hot(states, levels)
        rewards, marginals = network.outcome(states, actions)
        now = conjoin(tests, policy.slots)
        change = now - policy.discount * conjoin(marginals, policy.slots)
        errors = rewards - jnp.matmul(policy.weights, change, precision="highest")
        return tests.reshape(-1, len(actions)), now.T, change.T, errors

    return jax.lax.map(one, (paths.states.transpose(1, 2, 0), paths.greedy.T))  # type: ignore[no-any-return]


def _onward(values: Array, policy: Lookahead, paths: Paths) -> Array:
    """Each step's value plus the decayed ones after it, for as long as the policy was followed."""
    carries = paths.followed.T * policy.discount * TRACE_DECAY

    def earlier(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] + (step[1] * later.T).T
        return now, now

    return jax.lax.scan(earlier, jnp.zeros_like(values[0]), (values, carries), reverse=True)[1]


@jax.jit
def _equations(policy: Lookahead, paths: Paths) -> tuple[Array, Array]:
    _, now, change, errors = _transitions(policy, paths)
    product = functools.partial(jnp.tensordot, axes=((0, 1), (0, 1)), precision="highest")
    return product(now, _onward(change, policy, paths)), product(
        now, _onward(errors, policy, paths)
    )


@jax.jit
def _evidence(policy: Lookahead, paths: Paths) -> tuple[Array, Array]:
    """By `[feature, variable, value]`, how often both hold, and the sum of errors where they do."""
    tests, now, _, errors = _transitions(policy, paths)
    both = jnp.stack([tests, tests * _onward(errors, policy, paths)[:, None]])
    sums = jnp.einsum("tek,stve->skv", now, both, precision="highest").reshape(
        2, len(policy.weights), len(policy.spec.sizes), -1
    )
    return sums[0], sums[1]


def _most_telling(
    features: Sequence[Feature], counts: np.ndarray, errors: np.ndarray, wanted: int
) -> list[Feature]:
    """The features, each an old one with one more test, that remove the most squared error."""
    counts, errors = counts[: len(features)], errors[: len(features)]
    totals = counts.sum(axis=2, keepdims=True)
    share = counts / np.maximum(totals, 1)
    centred = errors - share * errors.sum(axis=2, keepdims=True)
    gains = np.where((share > 0) & (share < 1), centred**2 / (counts * (1 - share) + INERTIA), 0)
    # Value 0 follows from the others.
    gains[:, :, 0] = 0
    known, found = set(features), dict[Feature, None]()
    best = np.argsort(-gains, axis=None)[: min(20 * wanted, np.count_nonzero(gains))]
    for old, variable, value in np.transpose(np.unravel_index(best, gains.shape)).tolist():
        feature = tuple(sorted((*features[old], (variable, value))))
        if feature not in known and len(feature) <= MOST_TESTS:
            found[feature] = None
    return list(found)[:wanted]

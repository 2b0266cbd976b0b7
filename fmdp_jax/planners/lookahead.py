"""Acting on a sum of features by looking ahead in the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sample_index, take_rows
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.models.basis import Expectation, Feature, conjoin, feature_slots, one_hot
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.network import Network

# Arrays are padded, so that a growing basis seldom recompiles.
MOST_TESTS, TERMS_PER_FEATURE = 6, 6


@pytree
class Lookahead:
    """Greedy for the reward plus the exact expected value of the next state.

    With `samples`, the best few actions are corrected by the Bellman error of that many sampled
    successors, which amounts to looking two steps ahead.
    """

    network: Network
    slots: Any
    weights: Any
    expectation: Expectation
    discount: Any
    samples: int = static(default=0)
    candidates: int = static(default=4)

    @classmethod
    def of(
        cls,
        model: FactoredMDP,
        features: Sequence[Feature],
        weights: Any,
        discount: float,
        room: int = 0,
    ) -> Self:
        """Policies with equal `room` for features mostly share their compiled programs."""
        levels = max(model.spec.sizes)
        slots = feature_slots(features, levels, MOST_TESTS if room else 1)
        expectation = Expectation.of(
            ([feature] for feature in features), model.skeleton.choice, levels
        )
        spare, terms = (0, max(room - len(features), 0)), len(expectation.applies)
        step = TERMS_PER_FEATURE * room or 1
        return cls(
            model.simulator,
            np.pad(slots, ((0, 0), spare)),
            np.pad(np.asarray(weights, np.float32), spare),
            expectation.padded(len(slots), -(-terms // step) * step),
            discount,
        )

    @property
    def spec(self) -> Any:
        return self.network.spec

    def with_weights(self, weights: np.ndarray) -> Self:
        padded = np.pad(weights.astype(np.float32), (0, len(self.weights) - len(weights)))
        return dataclasses.replace(self, weights=padded)

    def features(self) -> dict[Feature, float]:
        """The weight of each feature."""
        levels, found = max(self.spec.sizes), dict[Feature, float]()
        for slots, weight in zip(np.transpose(self.slots).tolist(), self.weights, strict=True):
            feature = tuple(divmod(slot - 1, levels) for slot in slots if slot)
            found[feature] = found.get(feature, 0) + float(weight)
        return found

    def values(self, observations: Array) -> Array:
        """The approximate values of `[run, variable]` states."""
        marginals = one_hot(jnp.asarray(observations).T, max(self.spec.sizes))
        return jnp.matmul(self.weights, conjoin(marginals, self.slots), precision="highest")

    def action_values(self, observations: Array, step: Array | int = 0) -> Array:
        states = jnp.atleast_2d(jnp.asarray(observations)).T
        q = self.q(states, self._weight(step))
        q = self._refine(states, q, step) if self.samples else q
        return q.T.reshape(*jnp.shape(observations)[:-1], -1)

    def q(self, states: Array, discount: Any) -> Array:
        """From `[variable, run]` to `[action, run]`; −∞ where illegal."""
        ahead = self.expectation(self.weights, self.network.marginals(states))
        q, legal = self.network.rewards.at(states) + discount * ahead, self.network.legal(states)
        return q if legal is None else jnp.where(legal, q, -jnp.inf)

    def _weight(self, step: Array | int) -> Any:
        """Nothing follows the last step."""
        horizon = self.network.horizon
        return self.discount if horizon is None else jnp.where(step + 1 < horizon, self.discount, 0)

    def _refine(self, states: Array, q: Array, step: Array | int) -> Array:
        count, runs = min(self.candidates, len(q)), jnp.arange(states.shape[1])
        best, actions = jax.lax.top_k(q.T, count)
        # Every action meets the same stratified noise, so most of it cancels between them.
        random, shape = np.random.default_rng(0), (self.samples, len(states))
        strata = random.permuted(np.indices(shape)[0], axis=0) + random.random(shape)
        uniforms = jnp.asarray(strata / self.samples, jnp.float32)

        def mean_error(action: Array) -> Array:
            rows = jax.vmap(self.network.rows, (1, 0), 1)(states, action)
            chances = take_rows(self.network.probabilities, rows)

            def error(uniform: Array) -> Array:
                after = jax.vmap(jax.vmap(sample_index, (0, None)))(chances, uniform)
                return self.q(after, self._weight(step + 1)).max(axis=0) - self.values(after.T)

            return jax.lax.map(error, uniforms).mean(axis=0)

        refined = best + self._weight(step) * jax.lax.map(mean_error, actions.T).T
        return jnp.full_like(q, -jnp.inf).at[actions, runs[:, None]].set(refined)

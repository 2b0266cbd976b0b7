"""Factored TD(λ) with a learned factored model: Algorithm 1 of Gyenes, Bontovics and Lőrincz."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sum_in_order
from fmdp_jax.core.protocols import Environment, Scope, Situation, Spec, Transition, structure_of
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import freeze
from fmdp_jax.core.selection import epsilon_greedy
from fmdp_jax.learners.td import Estimate, TDLearner
from fmdp_jax.learners.weights import Weights
from fmdp_jax.models.blueprints import NetworkBlueprint, ScopeBlueprint
from fmdp_jax.models.factored import FactoredMDP


class FactoredTDState(NamedTuple):
    estimate: Estimate
    model: Any
    rewards: Weights


@pytree
class FactoredTD(TDLearner):
    """TD(λ) on a sum of local state values, acting by one step of a learned factored model.

    Attributes:
        parents: For each variable, those that its next value depends on, besides the action.
        reward_scopes: Tuples of `"x"`, `"x'"` (its next value) and `"action"`, one table each.

    These and `scopes` default to what the environment suggests. From a `FactoredMDP` the learner
    takes which table serves which actions too, but none of the numbers.
    """

    parents: Mapping[str, Scope] | None = static(default=None)
    reward_scopes: Sequence[Scope] | None = static(default=None)
    _blueprint: Any = None

    factored: ClassVar = True
    reads_all: ClassVar = True

    def prepare(self, env: Environment, steps: int) -> Self:
        learner, (layout, _) = super().prepare(env, steps), self.layout(env)
        if isinstance(env, FactoredMDP) and self.parents is None and self.reward_scopes is None:
            blueprint: Any = NetworkBlueprint.of(env, layout)
        else:
            rewards = freeze(self.reward_scopes or structure_of(env, "reward_scopes").rewards)
            parents = self.parents or structure_of(env, "parents").parents
            blueprint = ScopeBlueprint.of(env.spec, parents, rewards, layout.named)
        return dataclasses.replace(learner, parents=None, reward_scopes=None, _blueprint=blueprint)

    def init(self, spec: Spec) -> FactoredTDState:
        model, size = self._blueprint.empty(spec)
        rewards = Weights.create(self.transformation, jnp.zeros(size, jnp.float32))
        return FactoredTDState(self.initial_estimate(spec, 1), model, rewards)

    def action_values(self, state: FactoredTDState, observation: Array) -> Array:
        """Line 8 of Algorithm 1."""
        tables = state.rewards.values, state.estimate.trace.flush().table.values
        values: Array = self._blueprint.predict(state.model, *tables, self.discount, observation)
        return values

    def act(
        self, state: FactoredTDState, situation: Situation, noise: Array
    ) -> tuple[FactoredTDState, Array]:
        state = state._replace(estimate=state.estimate.arrive(situation))
        values = self.action_values(state, situation.observation)
        return state, epsilon_greedy(values, self.epsilon, noise[0], situation.legal)

    def update(
        self, state: FactoredTDState, transition: Transition, noise: Array
    ) -> FactoredTDState:
        estimate, ahead = self.predict(state.estimate, transition)
        # The model cannot see an episode end, so the reward learns to cancel the value beyond it.
        reward = transition.reward
        if transition.terminated is not False:
            reward = reward - jnp.where(transition.terminated, self.discount * ahead, 0)
        entries, live = self._blueprint.reward_entries(state.model, transition)
        terms = state.rewards.read(entries)
        error = reward - sum_in_order(jnp.where(live, terms.values, 0))
        terms = terms.descend(
            self.transformation, error * live, live, 1 / jnp.maximum(live.sum(), 1)
        )
        model = self._blueprint.record(state.model, transition)
        return FactoredTDState(estimate, model, state.rewards.write(entries, terms))

    def learned_model(self, state: FactoredTDState, env: Environment) -> FactoredMDP:
        """What the run believes of `env`, ready for `plan`."""
        rewards = np.asarray(state.rewards.values, float)
        model: FactoredMDP = self._blueprint.believed(state.model, rewards, env, self.discount)
        return model

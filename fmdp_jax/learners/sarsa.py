"""Model-free control on a sum of Q-tables. The rules differ only in their target."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.arrays import sum_in_order
from fmdp_jax.core.protocols import Situation, Spec, Transition
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.selection import compute_probabilities, epsilon_greedy, find_best_value
from fmdp_jax.learners.td import Estimate, TDLearner


class SarsaState(NamedTuple):
    estimate: Estimate
    next_action: Array


@pytree
class Sarsa(TDLearner):
    """SARSA(λ). By default it has one scope over every variable: a Q-table."""

    learning_rate: float = 0.6
    epsilon: float = 0.0

    def init(self, spec: Spec) -> SarsaState:
        return SarsaState(self.initial_estimate(spec, spec.actions), jnp.int32(0))

    def action_values(self, state: SarsaState, observation: Array) -> Array:
        return state.estimate.values(state.estimate.features.find(observation))

    def target(
        self, values: Array, action: Array, legal: Array | None
    ) -> tuple[Array, Array | bool]:
        """The value ahead, given the next action, and whether that action cuts the trace."""
        return values[action], False

    def act(
        self, state: SarsaState, situation: Situation, noise: Array
    ) -> tuple[SarsaState, Array]:
        if situation.first is False:
            return state, state.next_action
        estimate = state.estimate.arrive(situation)
        values = estimate.values(estimate.rows)
        first_action = epsilon_greedy(values, self.epsilon, noise[0], situation.legal)
        action = jnp.where(situation.first, first_action, state.next_action)
        return SarsaState(estimate, action), action

    def update(self, state: SarsaState, transition: Transition, noise: Array) -> SarsaState:
        estimate = state.estimate.enter(transition.next_observation)
        values = estimate.values(estimate.rows)
        action = epsilon_greedy(values, self.epsilon, noise[0], transition.next_legal)
        entries = state.estimate.rows * len(values) + transition.action
        ahead, cuts = self.target(values, action, transition.next_legal)
        estimate = self.learn(estimate, entries, transition, ahead)
        return SarsaState(dataclasses.replace(estimate, fresh=cuts), action)


@pytree
class FactoredSarsa(Sarsa):
    """SARSA(λ) with the value scopes that the environment suggests."""

    epsilon: float = 0.01

    continuing_discount: ClassVar = 0.98
    factored: ClassVar = True


@pytree
class TrueOnlineSarsa(Sarsa):
    """True-online SARSA(λ)."""

    traces: str = static(default="dutch")


@pytree
class QLearning(Sarsa):
    """Watkins's Q(λ): an exploratory action cuts the trace."""

    learning_rate: float = 0.5
    trace_decay: float = 0.0
    epsilon: float = 0.01

    def target(self, values: Array, action: Array, legal: Array | None) -> tuple[Array, Array]:
        best = find_best_value(values, legal)
        return best, values[action] < best

    def _check(self) -> None:
        super()._check()
        _refuse_dutch(self)


@pytree
class ExpectedSarsa(Sarsa):
    """SARSA(λ) towards the policy's expected value."""

    epsilon: float = 0.01

    def target(self, values: Array, action: Array, legal: Array | None) -> tuple[Array, bool]:
        return sum_in_order(compute_probabilities(values, self.epsilon, legal) * values), False

    def _check(self) -> None:
        super()._check()
        _refuse_dutch(self)


def _refuse_dutch(learner: Sarsa) -> None:
    if learner.traces == "dutch":
        raise ValueError(f"{type(learner).__name__} has no true-online form; use TrueOnlineSarsa")

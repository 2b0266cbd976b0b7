"""TD(λ) on a table of state values, with a tabular model learned by counting."""

import dataclasses
from typing import NamedTuple, Self

from jax import Array

from fmdp_jax.core.protocols import Environment, Situation, Spec, Transition
from fmdp_jax.core.pytree import Capacity, pytree
from fmdp_jax.core.scopes import freeze
from fmdp_jax.core.selection import epsilon_greedy
from fmdp_jax.learners.td import Estimate, TDLearner
from fmdp_jax.models.successors import SuccessorCounts


class VTableState(NamedTuple):
    estimate: Estimate
    model: SuccessorCounts


@pytree
class VTable(TDLearner):
    """Acts by one step of the counted model. An untried action is worth γ times `initial_value`."""

    learning_rate: float = 0.6
    epsilon: float = 0.0
    _steps: Capacity = Capacity(0)

    def prepare(self, env: Environment, steps: int) -> Self:
        scopes = freeze(self.scopes or [env.spec.names])
        if len(scopes) > 1:
            raise ValueError("a V-table has one scope; FactoredTD takes several")
        learner = dataclasses.replace(self, scopes=scopes, _steps=Capacity(steps))
        return super(VTable, learner).prepare(env, steps)

    def init(self, spec: Spec) -> VTableState:
        estimate = self.initial_estimate(spec, 1)
        model = SuccessorCounts.empty(estimate.features.size, spec.actions, self._steps.size)
        return VTableState(estimate, model)

    def action_values(self, state: VTableState, observation: Array) -> Array:
        (row,) = state.estimate.features.find(observation)
        return self._look_ahead(_flush_trace(state), row)

    def act(
        self, state: VTableState, situation: Situation, noise: Array
    ) -> tuple[VTableState, Array]:
        state = _flush_trace(state._replace(estimate=state.estimate.arrive(situation)))
        values = self._look_ahead(state, state.estimate.rows[0])
        return state, epsilon_greedy(values, self.epsilon, noise[0], situation.legal)

    def update(self, state: VTableState, transition: Transition, noise: Array) -> VTableState:
        estimate, _ = self.predict(state.estimate, transition)
        here, there = state.estimate.rows[0], estimate.rows[0]
        model = state.model.record(
            here, transition.action, transition.reward, there, transition.terminated
        )
        return VTableState(estimate, model)

    def overflowed(self, state: VTableState) -> Array:
        return state.model.overflowed | super().overflowed(state)

    def _look_ahead(self, state: VTableState, row: Array) -> Array:
        values = state.estimate.trace.table.values
        return state.model.look_ahead(row, values, self.discount, self.initial_value)


def _flush_trace(state: VTableState) -> VTableState:
    """The lookahead reads many values, so it reads them from an up-to-date table."""
    estimate = dataclasses.replace(state.estimate, trace=state.estimate.trace.flush())
    return state._replace(estimate=estimate)

"""The TD(λ) rule on a sum of local tables, shared by every value-based learner."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from fmdp_jax.core.arrays import sum_in_order
from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.protocols import (
    Environment,
    Scope,
    Situation,
    Spec,
    Transition,
    endings,
    structure_of,
)
from fmdp_jax.core.pytree import Capacity, pytree, static
from fmdp_jax.core.scopes import MAX_ENTRIES, Layout, Stack, freeze
from fmdp_jax.learners.features import Features, StackedFeatures, VisitedFeatures, features
from fmdp_jax.learners.traces import KINDS, Rule, Trace, create_trace, get_trace_length
from fmdp_jax.learners.weights import Weights
from fmdp_jax.models.factored import FactoredMDP

# A table is of use only where states recur, so a long run first gets room for a share of its steps.
REVISITS, FEW_VISITS = 8, 2**14
# More scopes than this are held as data, so that the program does not grow with their number.
MAX_STATIC_SCOPES = 16


@pytree
class Estimate:
    """A learned function with `columns` values per state, and the rows of the current state.

    Attributes:
        fresh: Whether the next update starts a new trace.
        previous_value: For dutch traces, the current value as it stood before the last update.
    """

    features: Features
    trace: Trace
    rows: Array
    fresh: Array | bool
    previous_value: Any
    columns: int = static()

    def values(self, rows: Array) -> Array:
        """Every column's sum over the given rows, one per scope."""
        return sum_in_order(self.trace.read_rows(rows, self.columns))

    def enter(self, observation: Array) -> Estimate:
        features, rows = self.features.enter(observation)
        return dataclasses.replace(self, features=features, rows=rows)

    def arrive(self, situation: Situation) -> Estimate:
        """Within an episode the last update has already entered the state."""
        if situation.first is False:
            return self
        fresh = self.fresh | jnp.asarray(situation.first)
        return dataclasses.replace(self.enter(situation.observation), fresh=fresh)


@pytree
class TDLearner:
    """The settings and the rule that TD learners share.

    Attributes:
        learning_rate: α. The step is divided by the number of scopes.
        discount: γ. The default is the environment's own if that is below 1; else 0.99 where
            episodes can terminate; else 0.9, or 0.98 for `FactoredSarsa`.
        trace_decay: λ. Traces decay by γλ.
        epsilon: The chance of a uniformly random action.
        initial_value: The value of every state at the start.
        scopes: Tuples of variable names, one table each. `None` is the learner's own default.
        traces: `"replacing"`, `"accumulating"`, or `"dutch"`, which makes the rule true-online.
        optimizer: From a learning rate to a per-entry optax optimiser, such as `optax.adagrad`.
        trace_cutoff: Traces below this are dropped; 0 keeps them all.
        max_states: The most distinct states that one run may store in a one-scope table.
    """

    learning_rate: float = 0.1
    discount: Any = None
    trace_decay: float = 0.8
    epsilon: float = 0.05
    initial_value: float = 0.0
    scopes: Sequence[Scope] | None = static(default=None)
    traces: str = static(default="replacing")
    optimizer: Callable[[Any], optax.GradientTransformation] = static(default=optax.sgd)
    trace_cutoff: float = static(default=0.01)
    max_states: int = static(default=2**20)
    _trace_length: Capacity = Capacity(0)
    _visits: Capacity = Capacity(0)
    _stacked: StackedFeatures | None = None

    draws: ClassVar = 1
    continuing_discount: ClassVar = 0.9
    factored: ClassVar = False
    # A learner that reads its whole table at every step gains nothing from a sparse trace.
    reads_all: ClassVar = False
    divergence_limit: ClassVar = 1e18

    def layout(self, env: Environment) -> tuple[Layout, int]:
        """The value tables in `env`, and how many at the end are idle."""
        scopes, idle = self.scopes, 0
        if scopes is None and self.factored:
            structure = structure_of(env, "scopes")
            scopes, idle = structure.values, structure.idle
        elif scopes is None:
            scopes = getattr(env, "scopes", [env.spec.names])
        if not scopes:
            raise ValueError("a learner needs at least one scope")
        return Layout.over_states(env.spec, freeze(scopes)), idle

    def prepare(self, env: Environment, steps: int) -> Self:
        """Check the settings, and size the learner for a run of `steps` in `env`."""
        ends, discount = endings(env), self.discount
        if discount is None:
            own = float(getattr(env, "discount", 1))
            usual = 0.99 if "terminated" in ends else self.continuing_discount
            discount = own if own < 1 else usual
        learner = dataclasses.replace(self, discount=discount)
        learner._check()
        layout, idle = self.layout(env)
        count, stacked = len(layout.scopes), None
        if count > MAX_STATIC_SCOPES or (self.factored and isinstance(env, FactoredMDP)):
            stacked = StackedFeatures(Stack.of(layout), np.arange(count) < count - idle)
        # A step enters one state, and another if it ends an episode.
        visits = steps * (1 + bool(ends)) + 1
        most = min(visits, self.max_states)
        length = get_trace_length(
            discount * self.trace_decay, self.trace_cutoff, steps, self.traces
        )
        return dataclasses.replace(
            learner,
            scopes=None if stacked else tuple(layout.named),
            _trace_length=Capacity(length),
            _visits=Capacity(most, usual=min(most, max(FEW_VISITS, visits // REVISITS))),
            _stacked=stacked,
        )

    def initial_estimate(self, spec: Spec, columns: int) -> Estimate:
        if not self._visits.size:
            raise ValueError("call learner.prepare(env, steps) before init")
        rows = self._stacked or features(spec, self.scopes or (), columns, self._visits.size)
        size = rows.size * columns
        check_count("the number of table entries", size, 1, MAX_ENTRIES)
        values = jnp.full(size, self.initial_value / self._live.sum(dtype=np.float32), jnp.float32)
        if self._stacked:
            values = jnp.where(jnp.arange(size) // columns < self._stacked.live_rows, values, 0)
        table = Weights.create(self.transformation, values)
        trace = create_trace(table, len(self._live), self._trace_length.size, self.reads_all)
        nowhere = rows.find(jnp.zeros(len(spec.names), jnp.int32))
        previous_value = jnp.float32(0) if self.traces == "dutch" else None
        return Estimate(rows, trace, nowhere, jnp.asarray(False), previous_value, columns)

    @property
    def transformation(self) -> optax.GradientTransformation:
        return self.optimizer(self.learning_rate)

    def learn(
        self, estimate: Estimate, entries: Array, transition: Transition, ahead: ArrayLike
    ) -> Estimate:
        """Move the value made of `entries` towards the reward plus the discounted value `ahead`."""
        current = estimate.trace.read_weights(entries)
        value = sum_in_order(current.values)
        ahead = jnp.where(transition.terminated, 0, ahead)
        error = transition.reward + self.discount * ahead - value
        decay = jnp.where(estimate.fresh, 0, self.discount * self.trace_decay)
        share = 1 / self._live.sum(dtype=np.float32)
        # The correction of van Seijen and Sutton (2014), for how the value moved meanwhile.
        dutch = self.traces == "dutch"
        drift = jnp.where(estimate.fresh, 0, value - estimate.previous_value) if dutch else None

        def decay_trace(eligibility: Array) -> Array:
            decayed = eligibility * decay
            return jnp.where(abs(decayed) >= self.trace_cutoff, decayed, 0)

        def increment_trace(decayed: Array) -> Array:
            if self.traces == "replacing":
                return jnp.asarray(self._live, jnp.float32)
            overlap = self.learning_rate * share * sum_in_order(decayed) if dutch else 0
            return (decayed + 1 - overlap) * self._live

        def update_weights(weights: Weights, eligibility: Array, is_visited: Array) -> Weights:
            direction = error * eligibility
            if drift is not None:
                direction += drift * (eligibility - is_visited)
            return weights.descend(self.transformation, direction, eligibility != 0, share)

        trace = estimate.trace.visit(
            entries, current, Rule(decay_trace, increment_trace, update_weights)
        )
        previous_value = ahead if dutch else None
        return dataclasses.replace(
            estimate, trace=trace, previous_value=previous_value, fresh=False
        )

    def predict(self, estimate: Estimate, transition: Transition) -> tuple[Estimate, Array]:
        """Learn a state's value from a transition. Also gives the value that lay ahead."""
        entered = estimate.enter(transition.next_observation)
        ahead = entered.values(entered.rows)[0]
        # As Eq. 2.7 has it, the credit goes to the earlier state; Algorithm 1 misprints this.
        return self.learn(entered, estimate.rows, transition, ahead), ahead

    def overflowed(self, state: Any) -> ArrayLike:
        estimate: Estimate = state.estimate
        return estimate.features.overflowed

    def weights(self, state: Any, env: Environment) -> dict[tuple[str, ...], Array]:
        """Each scope's learned table, with an axis per variable and, for Q, one for the action."""
        estimate: Estimate = state.estimate
        rows = estimate.trace.flush().table.values.reshape(-1, estimate.columns)
        rows = rows[:, 0] if rows.shape[1] == 1 else rows
        if isinstance(estimate.features, VisitedFeatures):
            rows = estimate.features.in_state_order(rows)
        layout, idle = self.layout(env)
        return dict(list(layout.split(rows).items())[: len(layout.scopes) - idle])

    @property
    def _live(self) -> Any:
        return self._stacked.live if self._stacked else np.ones(len(self.scopes or ()), bool)

    def _check(self) -> None:
        check_range("learning_rate", self.learning_rate, 0)
        for name in ("discount", "trace_decay", "epsilon", "trace_cutoff"):
            check_range(name, getattr(self, name), 0, 1)
        check_range("initial_value", self.initial_value, -1e15, 1e15)
        check_count("max_states", self.max_states, 1, 2**26)
        if self.traces not in KINDS:
            raise ValueError(f"unknown traces {self.traces!r}; choose from {', '.join(KINDS)}")
        if not callable(self.optimizer):
            raise ValueError(
                "optimizer takes the learning rate: pass optax.adam, not optax.adam(0.1)"
            )

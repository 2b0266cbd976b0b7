"""A factored MDP as plain arrays, so that models of one shape share a compiled program."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import add_terms, search_range, sum_in_order, take_rows
from fmdp_jax.core.protocols import Spec, TimeStep
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import Layout, Stack


class Place(NamedTuple):
    values: Array
    step: Array


def by_action(values: Any, applies: Any) -> Array:
    """From `[term, ...]` to `[action, ...]`, adding up the terms that apply to each action."""
    if values.ndim == 1:
        # In order, so that a learner's run does not depend on the batch around it.
        return sum_in_order(jnp.asarray(applies, values.dtype) * values[:, None])
    return jnp.matmul(jnp.transpose(applies).astype(values.dtype), values, precision="highest")


@pytree
class Terms:
    """A sum of local tables, each counting under the actions that `applies[term]` marks."""

    stack: Stack
    applies: Any
    tables: Any

    def at(self, values: Array) -> Array:
        """From `[variable, ...]` to `[action, ...]`."""
        return by_action(take_rows(self.tables, self.stack.rows(values)), self.applies)


@pytree
class Payoff:
    """`Terms` arranged for one action: most terms need no variable, or count under all actions.

    Attributes:
        constant: By action, the sum of the terms without variables.
        applies: By `[action, term]`, for the first terms of `stack`. The rest always count.
    """

    constant: Any
    stack: Stack
    applies: Any
    tables: Any

    @classmethod
    def of(cls, layout: Layout, applies: np.ndarray, tables: Any) -> Self:
        varies = np.array([bool(scope) for scope in layout.scopes])
        alike = (applies == applies[:, :1]).all(axis=1)
        selective, common = np.flatnonzero(varies & ~alike), np.flatnonzero(varies & alike)
        constant = (tables[np.array(layout.offsets[:-1])[~varies], None] * applies[~varies]).sum(0)
        tables = tables * np.repeat(applies.any(axis=1), np.diff(layout.offsets))
        stack = Stack.of(layout, np.concatenate([selective, common]))
        return cls(constant, stack, applies[selective].T, tables)

    def at(self, values: Array, action: Array) -> Array:
        terms, count = take_rows(self.tables, self.stack.rows(values)), self.applies.shape[1]
        parts = [jnp.where(take_rows(self.applies, action), terms[:count], 0), terms[count:]]
        return add_terms(
            [take_rows(self.constant, action), *(sum_in_order(x) for x in parts if len(x))]
        )


def thresholds(chances: Any) -> Any:
    """By `[row, value]`, the uniform number from which a draw passes that value."""
    later = chances[:, :0:-1].cumsum(axis=1)[:, ::-1]
    # Counted from the end, so that zeros there are out of reach whatever the rounding.
    return (1 - later) * (chances[:, :-1].cumsum(axis=1) > 0)


def _drawn(limits: Any, rows: Array, noise: Array) -> Array:
    """How many of its row's thresholds each uniform number passes."""
    width = limits.shape[1]
    first = rows * width
    return search_range(limits.ravel(), first, first + width, width, noise) - first


@pytree
class Network:
    """Under an action, each variable follows the factor `choice[action, variable]`.

    Attributes:
        probabilities: By `[row of a factor, next value]`.
        owners: Each factor's variable.
        thresholds, payoff: The probabilities and the rewards, arranged for `step`.
        bans: Positive where an action is illegal.
        start: Thresholds, with a row per variable.
    """

    factors: Stack
    probabilities: Any
    owners: Any
    choice: Any
    rewards: Terms
    thresholds: Any
    payoff: Payoff
    bans: Terms | None
    start: Any
    horizon: Any
    spec: Spec = static()

    @property
    def draws(self) -> int:
        return len(self.spec.names)

    def legal(self, values: Array) -> Array | None:
        return None if self.bans is None else self.bans.at(values) == 0

    def rows(self, values: Array, action: Array) -> Array:
        """The row that each variable's next value is drawn from."""
        return take_rows(self.factors.rows(values), take_rows(self.choice, action))

    def marginals(self, values: Array) -> Array:
        """From `[variable, run]` to each factor's chances, by `[factor, next value, run]`."""
        return take_rows(self.probabilities, self.factors.rows(values)).swapaxes(1, 2)

    def outcome(self, values: Any, actions: Any) -> tuple[Any, Any]:
        """Each run's reward, and its chances by `[variable, next value, run]`, in NumPy or JAX."""
        xp, terms = values.__array_namespace__(), self.rewards
        rewards = (terms.tables[terms.stack.rows(values)] * terms.applies[:, actions]).sum(axis=0)
        rows = xp.take_along_axis(self.factors.rows(values), self.choice[actions].T, axis=0)
        return rewards, self.probabilities[rows].swapaxes(1, 2)

    def reset(self, noise: Array) -> tuple[Place, TimeStep]:
        values = _drawn(self.start, jnp.arange(self.draws), noise)
        return Place(values, jnp.int32(0)), TimeStep(values, legal=self.legal(values))

    def step(self, state: Place, action: Array, noise: Array) -> tuple[Place, TimeStep]:
        reward, rows = self.payoff.at(state.values, action), self.rows(state.values, action)
        values, step = _drawn(self.thresholds, rows, noise), state.step + 1
        over = False if self.horizon is None else step >= self.horizon
        return Place(values, step), TimeStep(values, reward, False, over, self.legal(values))

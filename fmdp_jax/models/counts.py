"""A factored transition model learned by counting, and expectations under it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import add_terms, reduce_in_order
from fmdp_jax.core.protocols import Scope, Spec
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import Layout


@pytree
class FactoredCounts:
    """How often each variable took each next value, by `[parents' row, next value, action]`."""

    counts: Array
    variables: tuple[int, ...] = static()
    parents: Layout = static()

    @classmethod
    def empty(cls, spec: Spec, parents: Sequence[tuple[str, Scope]]) -> Self:
        variables = tuple(spec.names.index(name) for name, _ in parents)
        layout = Layout.over_states(spec, [scope for _, scope in parents])
        levels = max(spec.sizes[variable] for variable in variables)
        layout.check_size(levels * spec.actions)
        return cls(jnp.zeros((layout.size, levels, spec.actions), jnp.int32), variables, layout)

    def record(self, observation: Array, action: Array, next_observation: Array) -> FactoredCounts:
        rows, next_values = (
            self.parents.rows(observation),
            next_observation[np.array(self.variables)],
        )
        counts = self.counts.at[rows, next_values, action].add(1)
        return FactoredCounts(counts, self.variables, self.parents)

    def predict(self, observation: Array) -> Prediction:
        blocks = jnp.unstack(self.counts[self.parents.rows(observation)])
        return Prediction(jnp.unstack(observation), dict(zip(self.variables, blocks, strict=True)))


class Prediction(NamedTuple):
    """What follows one state: for each modelled variable, its counts by `[next value, action]`."""

    observation: Sequence[Array]
    counts: dict[int, Array]

    def expect(self, layout: Layout, weights: Array) -> Array:
        """For each action, the expected sum of local tables over the transition.

        `layout` is over transitions. Each table is averaged over its own next variables, one at a
        time, so joint next states never appear.
        """
        variable_count, terms = len(self.observation), []
        for scope, table in zip(layout.scopes, layout.list_tables(weights), strict=True):
            # Variables are numbered as current, then next, then the action.
            table = table.transpose(np.argsort(scope).tolist())
            table = table[tuple(self.observation[v] for v in sorted(scope) if v < variable_count)]
            table = table if 2 * variable_count in scope else table[..., None]
            for variable in sorted(v - variable_count for v in scope):
                if 0 <= variable < variable_count:
                    table = _average(table, self.counts[variable], self.observation[variable])
            terms.append(table)
        return jnp.broadcast_to(add_terms(terms), layout.sizes[-1:])


def _average(table: Array, counts: Array, current_value: Array) -> Array:
    """Average out the first axis of `table`, whose last is the action.

    An action that was never tried predicts no change.
    """

    def add_level(sums: tuple[Array, Array], row: Array, count: Array) -> tuple[Array, Array]:
        return sums[0] + count * row, sums[1] + count

    action_count = counts.shape[1]
    zeros = jnp.zeros((*table.shape[1:-1], action_count)), jnp.zeros(action_count)
    weighted, total = reduce_in_order(
        add_level, zeros, table, counts[: len(table)].astype(table.dtype)
    )
    return jnp.where(total > 0, weighted / jnp.maximum(total, 1), table[current_value])

"""Numbers that learn through optax, one optimiser state each."""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array
from jax.typing import ArrayLike

from fmdp_jax.core.arrays import select_tree


class Weights(NamedTuple):
    values: Array
    optimizer: Any

    @staticmethod
    def create(optimizer: optax.GradientTransformation, values: Array) -> Weights:
        return Weights(values, jax.vmap(optimizer.init)(values))

    def read(self, entries: Any) -> Weights:
        selected: Weights = jax.tree.map(lambda table: table[entries], self)
        return selected

    def write(self, entries: Array, new: Weights) -> Weights:
        """An entry beyond the table is dropped."""
        updated: Weights = jax.tree.map(lambda table, x: table.at[entries].set(x), self, new)
        return updated

    def descend(
        self,
        optimizer: optax.GradientTransformation,
        direction: Array,
        is_active: Array,
        scale: ArrayLike,
    ) -> Weights:
        """Move the active weights by `scale` times the optimiser's step along `direction`."""
        update = optimizer.update
        for _ in direction.shape:
            update = jax.vmap(update)
        change, state = update(-direction, self.optimizer, self.values)
        return select_tree(is_active, Weights(self.values + change * scale, state), self)

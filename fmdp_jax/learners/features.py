"""From an observation to the active table rows: one per scope, or one per visited state."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.protocols import Scope, Spec
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import Layout, Stack, pack, words

UNVISITED = 0


@pytree
class LocalFeatures:
    """Every combination of each scope's variables has its row."""

    layout: Layout = static()

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def overflowed(self) -> bool:
        return False

    def find(self, observation: Array) -> Array:
        return self.layout.rows(observation)

    def enter(self, observation: Array) -> tuple[Self, Array]:
        return self, self.find(observation)


@pytree
class StackedFeatures:
    """`LocalFeatures` for many scopes, as one array of rows. Idle scopes share a spare row."""

    stack: Stack
    live: Any

    @property
    def size(self) -> int:
        return self.stack.size + 1

    @property
    def live_rows(self) -> Array:
        return jnp.where(self.live, self.stack.size, self.stack.offsets).min()

    @property
    def overflowed(self) -> bool:
        return False

    def find(self, observation: Array) -> Array:
        return jnp.where(self.live, self.stack.rows(observation), self.stack.size)

    def enter(self, observation: Array) -> tuple[Self, Array]:
        return self, self.find(observation)


class Probe(NamedTuple):
    slot: Array
    row: Array
    collides: Array


@pytree
class VisitedFeatures:
    """One scope whose rows are handed out on first visit, through an open-addressing hash table.

    A slot of `directory` holds a row, then the state packed into 31-bit words.
    """

    directory: Array
    used: Array
    layout: Layout = static()
    size: int = static()

    @classmethod
    def empty(cls, layout: Layout, capacity: int) -> Self:
        slots = 1 << (capacity + capacity // 2).bit_length()
        directory = jnp.zeros((slots, 1 + len(words(layout.scopes[0], layout.sizes))), jnp.int32)
        return cls(directory, jnp.int32(0), layout, capacity + 1)

    @property
    def overflowed(self) -> Array:
        return self.used >= self.size

    def find(self, observation: Array) -> Array:
        return self._probe(pack(observation, self.layout.scopes[0], self.layout.sizes)).row[None]

    def enter(self, observation: Array) -> tuple[VisitedFeatures, Array]:
        key = pack(observation, self.layout.scopes[0], self.layout.sizes)
        probe = self._probe(key)
        new = probe.row == UNVISITED
        used = jnp.minimum(self.used + new, self.size)
        row = jnp.where(new & (used < self.size), used, probe.row)
        directory = self.directory.at[probe.slot].set(jnp.append(row, key))
        return VisitedFeatures(directory, used, self.layout, self.size), row[None]

    def in_state_order(self, rows: Array) -> Array:
        """The full table, with initial values at states never visited."""
        self.layout.check_size(rows[0].size)
        slots = self.directory[self.directory[:, 0] != UNVISITED]
        row_of_state = jnp.full(self.layout.size, UNVISITED).at[slots[:, 1]].set(slots[:, 0])
        return rows[row_of_state]

    def _probe(self, key: Array) -> Probe:
        def look(slot: Array) -> Probe:
            stored = self.directory[slot]
            return Probe(slot, stored[0], (stored[0] != UNVISITED) & (stored[1:] != key).any())

        slots = len(self.directory)
        mixed = jnp.uint32(0)
        for word in key:
            mixed = (mixed ^ mixed >> 15 ^ word.astype(jnp.uint32)) * jnp.uint32(0x9E3779B1)
        first = look((mixed >> 33 - slots.bit_length()).astype(jnp.int32))
        return jax.lax.while_loop(
            lambda probe: probe.collides, lambda probe: look(probe.slot + 1 & slots - 1), first
        )


Features = LocalFeatures | StackedFeatures | VisitedFeatures


def features(spec: Spec, scopes: Sequence[Scope], columns: int, capacity: int) -> Features:
    """One scope with more states than a run can visit is stored by visited state."""
    layout = Layout.over_states(spec, scopes)
    if len(scopes) == 1 and layout.size > 2 * capacity:
        return VisitedFeatures.empty(layout, capacity)
    layout.check_size(columns)
    return LocalFeatures(layout)

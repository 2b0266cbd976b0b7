"""A tabular transition and reward model that stores only the successors it has seen."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.arrays import sum_in_order
from fmdp_jax.core.pytree import pytree

BLOCK_SIZE = 8
MAX_SPARE_BLOCKS = 2**20


@pytree
class SuccessorCounts:
    """Each state owns a linked list of blocks of edges; its first block has its own row number.

    Attributes:
        edges: `1 + successor * actions + action`, or 0 in a free slot. Slots fill in order.
        counts: How often each edge was taken without ending the episode.
        links: The next block in the list, or 0.
        tries, rewards: By `[state, action]`, how often it was tried and its mean reward.
        used: The number of blocks in use.
    """

    edges: Array
    counts: Array
    links: Array
    tries: Array
    rewards: Array
    used: Array

    @classmethod
    def empty(cls, states: int, actions: int, steps: int) -> Self:
        blocks = states + min(min(steps, states * states * actions) // BLOCK_SIZE, MAX_SPARE_BLOCKS)
        return cls(
            edges=jnp.zeros((blocks, BLOCK_SIZE), jnp.int32),
            counts=jnp.zeros((blocks, BLOCK_SIZE), jnp.int32),
            links=jnp.zeros(blocks, jnp.int32),
            tries=jnp.zeros((states, actions), jnp.int32),
            rewards=jnp.zeros((states, actions), jnp.float32),
            used=jnp.int32(states),
        )

    @property
    def overflowed(self) -> Array:
        return self.used > len(self.links)

    def record(
        self, state: Array, action: Array, reward: Array, successor: Array, terminated: Array | bool
    ) -> SuccessorCounts:
        edge = 1 + successor * self.tries.shape[1] + action

        def search_block(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """The block, the slot in it that holds the edge or is free, and the next block."""
            edges = self.edges[block := search[2]]
            slot = jnp.where(
                (edges == edge) | (edges == 0), jnp.arange(BLOCK_SIZE), BLOCK_SIZE
            ).min()
            return block, slot, self.links[block]

        last_block, slot, _ = jax.lax.while_loop(
            lambda search: (search[1] == BLOCK_SIZE) & (search[2] != 0),
            search_block,
            search_block((state, state, state)),
        )
        is_full, block_count = slot == BLOCK_SIZE, len(self.links)
        index = jnp.where(is_full, self.used, last_block), jnp.where(is_full, 0, slot)
        link = jnp.where(is_full & (self.used < block_count), self.used, 0)
        tries, mean = self.tries[state, action] + 1, self.rewards[state, action]
        return SuccessorCounts(
            edges=self.edges.at[index].set(edge),
            counts=self.counts.at[index].add(jnp.where(terminated, 0, 1)),
            links=self.links.at[last_block].add(link),
            tries=self.tries.at[state, action].set(tries),
            rewards=self.rewards.at[state, action].set(mean + (reward - mean) / tries),
            used=jnp.minimum(self.used + is_full, block_count + 1),
        )

    def look_ahead(self, state: Array, values: Array, discount: float, untried: float) -> Array:
        """For each action, the mean reward plus the discounted mean value of its successors."""
        action_count = self.tries.shape[1]

        def add_block(walk: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            block, sums, _ = walk
            successors, actions = jnp.divmod(jnp.maximum(self.edges[block] - 1, 0), action_count)
            terms = self.counts[block] * values[successors]
            by_action = jnp.where(actions[:, None] == jnp.arange(action_count), terms[:, None], 0)
            return self.links[block], sums + sum_in_order(by_action), self.links[block] != 0

        initial = state, jnp.zeros(action_count, jnp.float32), jnp.asarray(True)
        _, sums, _ = jax.lax.while_loop(lambda walk: walk[2], add_block, initial)
        tries = self.tries[state]
        means = jnp.where(tries > 0, sums / jnp.maximum(tries, 1), untried)
        return self.rewards[state] + discount * means

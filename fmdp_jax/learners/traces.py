"""A table of weights with its eligibility trace: one per entry, or a queue of recent visits.

Both forms give the same weights, bit for bit.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.learners.weights import Weights

KINDS = ("replacing", "accumulating", "dutch")
# A slot of the queue costs about as much as this many entries in a pass over the table.
DENSE_ADVANTAGE = 4


class Rule(NamedTuple):
    """One step of a TD rule, in terms that suit either form.

    Attributes:
        decay_trace: From eligibilities to their values one step later.
        increment_trace: From the visited entries' decayed eligibilities to their new ones.
        update_weights: From weights, their eligibilities and a mask of those visited, to new
            weights.
    """

    decay_trace: Callable[[Array], Array]
    increment_trace: Callable[[Array], Array]
    update_weights: Callable[[Weights, Array, Array], Weights]


class DenseTrace(NamedTuple):
    """An eligibility for every entry."""

    table: Weights
    eligibility: Array

    def read_rows(self, rows: Array, column_count: int) -> Array:
        """From a row for each scope to the values by `[scope, column]`."""
        return self.table.values.reshape(-1, column_count)[rows]

    def read_weights(self, entries: Array) -> Weights:
        return self.table.read(entries)

    def flush(self) -> DenseTrace:
        return self

    def visit(self, entries: Array, current: Weights, rule: Rule) -> DenseTrace:
        """Apply `rule` at one entry per scope. `current` is their `read_weights`."""
        eligibility = rule.decay_trace(self.eligibility)
        eligibility = eligibility.at[entries].set(rule.increment_trace(eligibility[entries]))
        is_visited = jnp.zeros(eligibility.shape, bool).at[entries].set(True)
        return DenseTrace(rule.update_weights(self.table, eligibility, is_visited), eligibility)


class SparseTrace(NamedTuple):
    """The recent visits by `[scope, slot]`, oldest first, each holding its entry's weight.

    A weight learns in the queue and returns to the table when it leaves, so a step writes one entry
    per scope however long the trace is. A vacant slot names an entry beyond the table.
    """

    table: Weights
    entries: Array
    held: Weights
    eligibility: Array

    def read_rows(self, rows: Array, column_count: int) -> Array:
        stored = self.table.values.reshape(-1, column_count)[rows]
        return self._overlay(rows * column_count, stored, self.held.values)

    def read_weights(self, entries: Array) -> Weights:
        look_up = functools.partial(self._look_up, entries)
        weights: Weights = jax.tree.map(look_up, self.table.read(entries), self.held)
        return weights

    def flush(self) -> SparseTrace:
        """The same trace, with every weight in `table`."""
        return self._replace(table=self.table.write(self.entries, self.held))

    def visit(self, entries: Array, current: Weights, rule: Rule) -> SparseTrace:
        previous = self._look_up(entries, jnp.zeros(entries.shape, jnp.float32), self.eligibility)
        others = jnp.where(self.entries == entries[:, None], len(self.table.values), self.entries)
        slots, held, eligibility = jax.tree.map(
            lambda queue, new: jnp.concatenate([queue, new[:, None]], axis=1),
            (others, self.held, rule.decay_trace(self.eligibility)),
            (entries, current, rule.increment_trace(rule.decay_trace(previous))),
        )
        is_newest = jnp.arange(slots.shape[1]) == self.entries.shape[1]
        held = rule.update_weights(held, eligibility, is_newest)
        table = self.table.write(slots[:, 0], held.read(jnp.s_[:, 0]))
        return SparseTrace(table, slots[:, 1:], held.read(jnp.s_[:, 1:]), eligibility[:, 1:])

    def _look_up(self, entries: Array, default: Array, queue: Array) -> Array:
        return self._overlay(entries, default[:, None], queue)[:, 0]

    def _overlay(self, first_entries: Array, rows: Array, queue: Array) -> Array:
        """`rows` by `[scope, column]`, with what `queue` holds for those entries in their place."""
        return _write_columns(rows, self.entries - first_entries[:, None], queue)


@jax.jit
@jax.vmap
def _write_columns(row: Array, columns: Array, values: Array) -> Array:
    return row.at[columns].set(values, mode="drop", wrap_negative_indices=False)


type Trace = DenseTrace | SparseTrace


def get_trace_length(decay: float, cutoff: float, steps: int, kind: str) -> int:
    """For how many steps an entry can stay at or above `cutoff`."""
    if decay == 0:
        return 1
    if decay >= 1 or cutoff == 0:
        return steps
    peak = 1 if kind == "replacing" else 1 / (1 - decay)
    # The margin covers rounding in repeated float32 products.
    return min(steps, 1 + int(math.log(cutoff / peak) / math.log(decay) * 1.001))


def create_trace(table: Weights, scope_count: int, length: int, is_dense: bool) -> Trace:
    size = len(table.values)
    if is_dense or size <= DENSE_ADVANTAGE * scope_count * length:
        return DenseTrace(table, jnp.zeros_like(table.values))
    shape = scope_count, length - 1
    held = jax.tree.map(lambda x: jnp.zeros(shape + x.shape[1:], x.dtype), table)
    return SparseTrace(table, jnp.full(shape, size, jnp.int32), held, jnp.zeros(shape, jnp.float32))

"""Features that test a few variables each, and their exact expectations after every action."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sum_in_order, take_rows
from fmdp_jax.core.pytree import pytree
from fmdp_jax.core.scopes import Layout
from fmdp_jax.models.network import by_action

# The (variable, value) pairs that must all hold. The empty one is the constant feature.
Feature = tuple[tuple[int, int], ...]
MAX_LOOKAHEAD = 2**28


def spanning_features(layout: Layout) -> list[Feature]:
    """The fewest features that can express any sum of the layout's tables; the constant first."""
    found = {
        tuple(sorted((v, value) for v, value in zip(scope, values, strict=True) if value))
        for scope, shape in zip(layout.scopes, layout.shapes, strict=True)
        for values in np.ndindex(shape)
    }
    return sorted(found | {()}, key=lambda feature: (len(feature), feature))


def feature_slots(features: Sequence[Feature], levels: int, width: int = 1) -> np.ndarray:
    """By `[position, feature]`, where each test lies for `conjoin`."""
    slots = np.zeros((max(width, *map(len, features)), len(features)), np.int32)
    for column, feature in enumerate(features):
        slots[: len(feature), column] = [1 + v * levels + value for v, value in feature]
    return slots


def conjoin(marginals: Any, slots: Any) -> Any:
    """The chance that each feature holds, given independent `[variable, value, ...]` marginals."""
    xp, rest = marginals.__array_namespace__(), marginals.shape[2:]
    # Slot 0 is for the positions that test nothing.
    flat = xp.concatenate([xp.ones((1, *rest), marginals.dtype), marginals.reshape(-1, *rest)])
    return functools.reduce(operator.mul, (xp.take(flat, x, axis=0, mode="clip") for x in slots))


def one_hot(values: Any, levels: int) -> Any:
    """From `[variable, state]` to marginals `[variable, value, state]`."""
    return (values[:, None] == np.arange(levels)[:, None]).astype(np.float32)


@pytree
class Expectation:
    """The expected weighted sum of features at the next step, for every action at once.

    Most actions treat a scope alike, so each distinct way is a term that is computed once.

    Attributes:
        slots: By `[position, feature, term]`, a place in the factors' marginals.
        entries: By `[feature, term]`, a place in the weights, or -1 for padding.
        applies: By `[term, kind of action]`.
        kinds: Actions of one kind have the same dynamics.
    """

    slots: Any
    entries: Any
    applies: Any
    kinds: Any

    @classmethod
    def of(cls, blocks: Iterable[Sequence[Feature]], choice: np.ndarray, levels: int) -> Self:
        """Each block's features test the same variables. Weights follow the blocks in order."""
        _, examples, kinds = np.unique(_keys(choice), return_index=True, return_inverse=True)
        terms, first, choice = [], 0, choice[examples]
        for block in blocks:
            variables = [variable for variable, _ in block[0]]
            values = np.array([[value for _, value in feature] for feature in block], np.int32)
            varied = choice[:, variables]
            _, examples, kind = np.unique(_keys(varied), return_index=True, return_inverse=True)
            terms += [
                ((1 + varied[example] * levels + values).T, first, kind == number)
                for number, example in enumerate(examples)
            ]
            first += len(block)
        shape = np.max([(1, 1), *(term[0].shape for term in terms)], axis=0)
        if (size := len(terms) * max(shape.prod(), len(choice))) > MAX_LOOKAHEAD:
            raise ValueError(f"a lookahead needs {size:,} entries; the limit is {MAX_LOOKAHEAD:,}")
        slots = np.zeros((*shape, len(terms)), np.int32)
        entries = np.full(slots.shape[1:], -1, np.int32)
        for index, (own, start, _) in enumerate(terms):
            slots[: len(own), : own.shape[1], index] = own
            entries[: own.shape[1], index] = start + np.arange(own.shape[1])
        return cls(slots, entries, np.stack([term[2] for term in terms]), kinds)

    @classmethod
    def of_tables(cls, layout: Layout, choice: np.ndarray, levels: int) -> Self:
        blocks = (
            [tuple(zip(scope, values, strict=True)) for values in np.ndindex(shape)]
            for scope, shape in zip(layout.scopes, layout.shapes, strict=True)
        )
        return cls.of(blocks, choice, levels)

    def padded(self, width: int, terms: int) -> Self:
        """The same function in larger arrays, so that a growing basis seldom recompiles."""
        more = (0, terms - len(self.applies))
        return dataclasses.replace(
            self,
            slots=np.pad(self.slots, ((0, width - len(self.slots)), (0, 0), more)),
            entries=np.pad(self.entries, ((0, 0), more), constant_values=-1),
            applies=np.pad(self.applies, (more, (0, 0))),
        )

    def __call__(self, weights: Array, marginals: Array) -> Array:
        """From each factor's `[factor, next value, ...]` to `[action, ...]`."""
        scale = jnp.where(self.entries >= 0, take_rows(weights, self.entries), 0)
        scale = scale.reshape(scale.shape + (1,) * (marginals.ndim - 2))
        terms = sum_in_order(scale * conjoin(marginals, self.slots))
        return take_rows(by_action(terms, self.applies), self.kinds)


def _keys(rows: np.ndarray) -> np.ndarray:
    """Equal rows get equal numbers. This is far quicker than `np.unique` along an axis."""
    keys = np.zeros(len(rows), np.int64)
    for column in rows.T:
        keys = np.unique(keys * (column.max() + 1) + column, return_inverse=True)[1]
    return keys

"""A factored model whose start reaches few states, as a flat one over just those."""

import dataclasses

import numpy as np
import pandas as pd

from fmdp_jax.core.scopes import words
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.network import Terms
from fmdp_jax.models.tabular import TabularMDP
from fmdp_jax.planners.exact import Values, value_iteration
from fmdp_jax.planners.policies import TablePolicy

PAIRS_AT_ONCE = 2**17
# Looking at this many variables of a state and action costs about as much as one outcome.
VARIABLES_PER_OUTCOME = 10


class OutOfRoom(Exception):
    pass


class Explorer:
    """A breadth-first search. States are held packed, by `[word, state]`, in order of discovery."""

    def __init__(self, model: FactoredMDP, room: float) -> None:
        self.network, self.sizes, self.room = model.simulator, model.spec.sizes, room
        packing = words(range(len(self.sizes)), self.sizes)
        self.places = [(w, stride) for w, word in enumerate(packing) for stride in word.values()]
        self.known = np.zeros((len(packing), 0), np.int64)

    def outcomes(self, table: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Where each column of `rows[variable]` in `table` leads: its number, a state, a chance."""
        counts, sure = np.count_nonzero(table, axis=1), table.argmax(axis=1)
        branches = counts[rows]
        self.room -= branches.prod(axis=0, dtype=float).sum() + rows.size / VARIABLES_PER_OUTCOME
        if self.room < 0:
            raise OutOfRoom
        random = branches.max(axis=1, initial=1) > 1
        origin, chance = np.arange(rows.shape[1]), np.ones(rows.shape[1])
        packed = np.zeros((len(self.known), len(origin)), np.int64)
        for variable in np.argsort(random, kind="stable"):
            (word, stride), row = self.places[variable], rows[variable]
            values = sure[row]
            if random[variable]:
                options = table[row[origin]]
                kept, values = np.nonzero(options)
                origin, packed = origin[kept], packed[:, kept]
                chance = chance[kept] * options[kept, values]
            packed[word] += values * stride
        return origin, self._number(packed), chance

    def unpack(self, first: int, last: int) -> np.ndarray:
        pairs = zip(self.places, self.sizes, strict=True)
        return np.stack([self.known[w, first:last] // stride % size for (w, stride), size in pairs])

    def _number(self, packed: np.ndarray) -> np.ndarray:
        old, both = self.known.shape[1], np.hstack([self.known, packed])
        numbers = np.zeros(both.shape[1], np.int64)
        for word in both:
            numbers = pd.factorize(numbers << 31 | word)[0]
        self.known = np.empty((len(both), numbers.max() + 1), np.int64)
        self.known[:, numbers] = both
        return numbers[old:].astype(np.int32)


def by_pair(terms: Terms, states: np.ndarray) -> np.ndarray:
    """`Terms.at` on the host, by `[state, action]`."""
    return terms.tables[terms.stack.rows(states)].T @ terms.applies


def solve_reachable(model: FactoredMDP, most_outcomes: float) -> Values | None:
    """The optimum from the start, with `v` left out; `None` if there are too many outcomes."""
    explorer, actions = Explorer(model, most_outcomes), model.spec.actions
    network, parts, done = explorer.network, [], 0
    try:
        _, firsts, opening = explorer.outcomes(model.start, np.arange(len(model.start))[:, None])
        while done < explorer.known.shape[1]:
            states = explorer.unpack(done, done + max(PAIRS_AT_ONCE // actions, 1))
            rewards, legal = (
                by_pair(network.rewards, states),
                np.ones((states.shape[1], actions), bool),
            )
            if network.bans is not None:
                legal = by_pair(network.bans, states) == 0
            state, action = np.nonzero(legal)
            rows = network.factors.rows(states)[network.choice[action].T, state]
            origin, successors, chances = explorer.outcomes(model.probabilities, rows)
            pairs = ((done + state) * actions + action)[origin]
            parts.append((pairs, successors, chances, rewards[legal][origin], legal))
            done += states.shape[1]
    except OutOfRoom:
        return None
    pairs, successors, chances, rewards, legal = map(np.concatenate, zip(*parts, strict=True))
    flat = TabularMDP.of_outcomes(
        legal.shape,
        pairs,
        successors,
        chances,
        rewards,
        legal=legal,
        start=np.bincount(firsts, opening, done),
        discount=model.discount,
        horizon=model.horizon,
    )
    found, order = value_iteration(flat), np.lexsort(explorer.known[::-1])
    listed = explorer.known[:, order].astype(np.int32)
    policy = TablePolicy(found.policy.actions[:, order], model.spec, listed)
    return dataclasses.replace(found, v=None, policy=policy)

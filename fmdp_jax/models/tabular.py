"""A flat MDP, stored sparsely."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import search_range, take_rows
from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.protocols import Spec, TimeStep
from fmdp_jax.core.pytree import pytree, static, unprinted
from fmdp_jax.models.objective import Objective
from fmdp_jax.models.stochastic import checked_rows, normalised


class Position(NamedTuple):
    state: Array
    step: Array


@pytree
class Choices:
    """Discrete distributions, one per row, laid end to end. The longest has `width` entries."""

    firsts: Any
    cumulative: Any
    width: int = static()

    @classmethod
    def of(cls, rows: np.ndarray, chances: np.ndarray, count: int) -> Self:
        firsts = np.searchsorted(rows, np.arange(count + 1, dtype=rows.dtype)).astype(np.int32)
        cumulative, lengths = np.cumsum(chances), np.diff(firsts)
        cumulative -= np.repeat(np.where(firsts[:-1], cumulative[firsts[:-1] - 1], 0), lengths)
        return cls(firsts, cumulative, int(lengths.max()))

    def draw(self, row: Array, uniform: Array) -> Array:
        """The entry, counted over all rows, that a uniform number falls on."""
        first, last = take_rows(self.firsts, row), take_rows(self.firsts, row + 1) - 1
        entry = search_range(self.cumulative, first, last, self.width - 1, uniform)
        return jnp.minimum(entry, len(self.cumulative) - 1)


@pytree
class TabularMDP(Objective):
    """Outcomes of each state and action. `from_arrays` and `from_gymnasium` build one.

    Attributes:
        rows: Each outcome's `state * actions + action`, in order.
        successors, probabilities, rewards, ends: Each outcome's own; `ends` may be `None`.
        legal: By `[state, action]`, or `None`.
        start: The chance of starting in each state.
        outcomes: Where each row's outcomes lie, and their running chances.
        horizon: Where planning ends. Episodes are cut short here or at `time_limit`.
    """

    rows: Any = unprinted()
    successors: Any = unprinted()
    probabilities: Any = unprinted()
    rewards: Any = unprinted()
    ends: Any = unprinted()
    legal: Any = unprinted()
    start: Any = unprinted()
    discount: Any
    outcomes: Choices = unprinted()
    _openings: Choices = unprinted()
    _first_states: Any = unprinted()
    spec: Spec = static()
    horizon: int | None = static()
    time_limit: int | None = static()

    draws: ClassVar = 1

    @classmethod
    def of_outcomes(
        cls,
        shape: tuple[int, int],
        rows: np.ndarray,
        successors: np.ndarray,
        probabilities: np.ndarray,
        rewards: np.ndarray,
        ends: np.ndarray | None = None,
        legal: np.ndarray | None = None,
        start: Any = None,
        discount: float = 1.0,
        horizon: int | None = None,
        time_limit: int | None = None,
    ) -> Self:
        """Check and sort the outcomes of `shape`, which is the number of states and of actions."""
        states, actions = shape
        check_count("states × actions", states * actions, 1, 2**31 - 2)
        check_count("a next state", successors, 0, states - 1)
        legal = np.ones(shape, bool) if legal is None else legal
        for state in np.flatnonzero(~legal.any(axis=1))[:1]:
            raise ValueError(f"no action is legal in state {state}")
        order: Any = slice(None)
        if not (probabilities.all() and legal.all() and (rows[1:] >= rows[:-1]).all()):
            order = np.flatnonzero((probabilities != 0) & legal.ravel()[rows])
            order = order[np.argsort(rows[order], kind="stable")]
        rows = rows[order].astype(np.int32, copy=False)
        chances = normalised(
            probabilities[order],
            rows,
            legal.ravel(),
            lambda row: f"state {row // actions}, action {row % actions}",
        )
        check_range("a reward", rewards[order], -1e30, 1e30)
        opening = _opening(start, states)
        firsts = np.flatnonzero(opening).astype(np.int32)
        model = cls(
            rows,
            successors[order].astype(np.int32, copy=False),
            chances,
            rewards[order].astype(np.float64, copy=False),
            ends[order].astype(bool) if ends is not None and ends.any() else None,
            None if legal.all() else legal,
            opening,
            float(discount),
            Choices.of(rows, chances, states * actions),
            Choices.of(np.zeros_like(firsts), opening[firsts], 1),
            firsts,
            Spec(("state",), (int(states),), int(actions)),
            horizon,
            time_limit,
        )
        model.check()
        return model

    def reset(self, noise: Array) -> tuple[Position, TimeStep]:
        state = take_rows(self._first_states, self._openings.draw(jnp.int32(0), noise[0]))
        return Position(state, jnp.int32(0)), TimeStep(state[None], legal=self._legal(state))

    def step(self, state: Position, action: Array, noise: Array) -> tuple[Position, TimeStep]:
        outcome = self.outcomes.draw(state.state * self.spec.actions + action, noise[0])
        after = Position(take_rows(self.successors, outcome), state.step + 1)
        limit = self.horizon or self.time_limit
        return after, TimeStep(
            after.state[None],
            take_rows(self.rewards, outcome),
            False if self.ends is None else take_rows(self.ends, outcome),
            False if limit is None else after.step >= limit,
            self._legal(after.state),
        )

    def _legal(self, state: Array) -> Array | None:
        return None if self.legal is None else take_rows(self.legal, state)


def _opening(start: Any, states: int) -> np.ndarray:
    if start is None:
        return np.full(states, 1 / states)
    if np.ndim(start) == 0:
        check_count("the start state", start, 0, states - 1)
        return (np.arange(states) == start).astype(float)
    if np.shape(start) != (states,):
        raise ValueError(f"start is a state, or a chance for each of the {states:,} states")
    return checked_rows(np.asarray(start, float)[None], lambda _: "the start")[0]

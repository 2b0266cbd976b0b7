"""The grid world of Burdelis and Ikeda, whose passive dynamics keep going straight."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.status import is_traced
from fmdp_jax.models.linear import LinearMDP, check_terminal_costs

# As (dx, dy), each 45 degrees on from the last, so the odd ones are diagonal.
MOVES = ((1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1))
LENGTHS = np.hypot(*np.transpose(MOVES))
NO_PREFERENCE = 8
MAX_CELLS = 4096**2


class Moves(NamedTuple):
    """By `[move, y, x]`: whether it is `legal`, and the eighths of a `turn` preferred after it."""

    legal: Any
    turn: Any


@pytree
class Grid:
    """A map as a linearly-solvable MDP. A value function is indexed `[y, x, last move]`.

    Attributes:
        free, goals: Boolean masks, indexed `[y, x]` from the top left.
        cost: The cost q of a step, one number or one per cell.
        hp: The passive probability of the preferred move.
        absorptive: Whether walls absorb momentum. Otherwise they reflect it.
        step_cost: A further cost ρ per unit of distance moved.
        terminal_costs: Paid on ending in a cell, one number or one per cell.
        inertia: Without it all legal moves are equally likely, and values are indexed `[y, x]`.
        cut_corners: Whether a diagonal needs one of its side cells free, or both.
    """

    free: Any
    goals: Any
    cost: Any = 1.0
    hp: Any = 0.9
    absorptive: Any = False
    step_cost: Any = 0.0
    terminal_costs: Any = 0.0
    inertia: bool = static(default=True)
    cut_corners: bool = static(default=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*np.shape(self.free), 8) if self.inertia else np.shape(self.free)

    def check(self) -> None:
        size = np.shape(self.free)
        if len(size) != 2 or np.shape(self.goals) != size:
            raise ValueError("free and goals must be two-dimensional masks of one shape")
        check_count("the number of cells", size[0] * size[1], 1, MAX_CELLS)
        if any(np.asarray(mask).dtype != bool for mask in (self.free, self.goals, self.absorptive)):
            raise ValueError("free, goals and absorptive must be boolean")
        for name in ("cost", "terminal_costs"):
            if np.shape(getattr(self, name)) not in ((), size):
                raise ValueError(f"{name} must be one number or have the map's shape, {size}")
        for y, x in np.argwhere(self.goals & ~self.free)[:1]:
            raise ValueError(f"the goal at {x},{y} is in a wall")
        check_range("cost", self.cost, 0)
        check_range("step_cost", self.step_cost, 0)
        check_range("hp", self.hp, 0, 1)
        check_terminal_costs(self.terminal_costs)

    def with_goals(self, *cells: tuple[int, int]) -> Grid:
        """The same map with these goals, each `(x, y)`, in place of its own."""
        goals = np.zeros(np.shape(self.free), bool)
        for x, y in cells:
            if not (0 <= y < goals.shape[0] and 0 <= x < goals.shape[1]):
                raise ValueError(
                    f"the goal at {x},{y} is outside the {goals.shape[1]} × {goals.shape[0]} map"
                )
            goals[y, x] = True
        grid = dataclasses.replace(self, goals=goals)
        grid.check()
        return grid

    @property
    def is_state(self) -> Any:
        """Which entries of a value function are states. The others hold infinity."""
        if not self.inertia:
            return self._xp.asarray(self.free)
        return self._xp.moveaxis(self._xp.roll(self._legal()[0], 4, axis=0), 0, -1)

    @property
    def states(self) -> np.ndarray:
        """Each state's previous x, previous y, x and y; without inertia, its x and y."""
        y, x, *last = np.nonzero(self.is_state)
        cells = np.stack([x, y], axis=1).astype(np.int32)
        return np.hstack([cells - np.array(MOVES, np.int32)[last[0]], cells]) if last else cells

    def flatten(self, values: Any) -> Any:
        """Values in the order of `states` and of `to_mdp()`."""
        if is_traced(self):
            return values.reshape(*values.shape[: -len(self.shape)], -1)
        return values[..., np.asarray(self.is_state)]

    def unflatten(self, values: Any) -> Any:
        shape = (*values.shape[:-1], *self.shape)
        if is_traced(self):
            return jnp.where(self.is_state, values.reshape(shape), jnp.inf)
        full = np.full(shape, np.inf, values.dtype)
        full[..., self.is_state] = values
        return full

    def moves(self) -> Moves:
        xp, (legal, beside) = self._xp, self._legal()
        turns = []
        for move in range(8):
            turn = xp.where(self.absorptive, np.int8(NO_PREFERENCE), np.int8(4))
            for side in (1, -1) if move % 2 else ():
                glances = beside[(move + side) % 8] & ~beside[(move - side) % 8]
                for eighths, applies in (
                    (1, self.absorptive),
                    (2, xp.logical_not(self.absorptive)),
                ):
                    allowed = glances & applies & legal[(move + side * eighths) % 8]
                    turn = xp.where(allowed, np.int8(side * eighths % 8), turn)
            turns.append(xp.where(legal[move], np.int8(0), turn))
        uniform = (legal.sum(axis=0, dtype=np.int8) == 1) | (not self.inertia)
        return Moves(legal, xp.where(uniform, np.int8(NO_PREFERENCE), xp.stack(turns)))

    def passive(self, moves: Moves, y: np.ndarray, x: np.ndarray, last: np.ndarray) -> Any:
        """The chance of each move from each of the given states."""
        xp, options, turn = self._xp, moves.legal[:, y, x].T, moves.turn[last, y, x][:, None]
        count = options.sum(axis=1, keepdims=True)
        preferred = np.arange(8) == (last[:, None] + turn) % 8
        biased = xp.where(preferred, self.hp, (1 - self.hp) / xp.maximum(count - 1, 1))
        return options * xp.where(turn == NO_PREFERENCE, 1 / xp.maximum(count, 1), biased)

    def to_mdp(self) -> LinearMDP:
        """The same problem as a graph over `states`. Under tracing it has every entry instead."""
        xp, traced = self._xp, is_traced(self)
        kept = np.ones(self.shape, bool) if traced else self.is_state
        y, x, *heading = np.nonzero(kept)
        last = heading[0] if heading else np.zeros_like(y)
        terminal = xp.asarray(self.goals)[y, x]
        chances = xp.where(terminal[:, None], 0, self.passive(self.moves(), y, x, last))

        sources, move = np.nonzero(np.ones(chances.shape, bool) if traced else chances)
        number = (np.cumsum(kept, dtype=np.int32) - 1).reshape(self.shape)
        dx, dy = np.transpose(MOVES)
        ahead = ((y[sources] + dy[move]) % len(kept), (x[sources] + dx[move]) % kept.shape[1], move)
        costs, ends = (
            xp.broadcast_to(xp.asarray(values, float), self.shape[:2])[y, x]
            for values in (self.cost, self.terminal_costs)
        )
        return LinearMDP(
            sources.astype(np.int32),
            number[ahead[: kept.ndim]],
            chances[sources, move],
            self.step_cost * LENGTHS[move],
            costs,
            terminal,
            ends,
        )

    @property
    def _xp(self) -> Any:
        return jnp if is_traced(self) else np

    def _legal(self) -> tuple[Any, list[Any]]:
        """By `[move, y, x]`, whether the move is legal, and whether the cell it aims at is free."""
        xp, (height, width) = self._xp, self.shape[:2]
        padded = xp.pad(self.free, 1)
        beside = [padded[1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width] for dx, dy in MOVES]
        sides = xp.logical_or if self.cut_corners else xp.logical_and
        legal = [
            target & sides(beside[move - 1], beside[(move + 1) % 8]) if move % 2 else target
            for move, target in enumerate(beside)
        ]
        return xp.stack(legal) & self.free, beside


def stack_grids(grids: Sequence[Grid]) -> Grid:
    """Maps of any sizes as one batch for `jax.vmap`, padded with wall to the right and below."""
    height, width = np.max([grid.shape[:2] for grid in grids], axis=0)

    def padded(grid: Grid) -> Grid:
        grid.check()
        size = grid.shape[:2]
        margins = ((0, height - size[0]), (0, width - size[1]))
        cells: dict[str, Any] = {
            name: np.pad(np.broadcast_to(getattr(grid, name), size), margins)
            for name in ("free", "goals", "cost", "terminal_costs")
        }
        return dataclasses.replace(grid, **cells)

    batch: Grid = jax.tree.map(lambda *leaves: np.stack(leaves), *map(padded, grids))
    return batch

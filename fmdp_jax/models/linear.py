"""Todorov's linearly-solvable MDP, as a list of edges."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.pytree import pytree
from fmdp_jax.models.stochastic import entries_of, normalised, values_at


@pytree
class LinearMDP:
    """Passive dynamics that a controller reshapes, paying the state's cost and a KL divergence.

    Attributes:
        sources, targets, probabilities, edge_costs: One entry per edge, sorted by source.
        costs: The cost q of a step from each state.
        terminal: Whether a state ends the task. Such a state has no edges.
        terminal_costs: Paid on ending in a state, at a terminal or at the horizon. May be infinite.
    """

    sources: Any
    targets: Any
    probabilities: Any
    edge_costs: Any
    costs: Any
    terminal: Any
    terminal_costs: Any

    @classmethod
    def create(
        cls,
        passive: Any,
        costs: ArrayLike,
        terminal: ArrayLike = (),  # type: ignore[assignment]
        terminal_costs: ArrayLike = 0.0,
        transition_costs: Any = None,
    ) -> Self:
        """Build and check a problem.

        Args:
            passive: `[state, next state]`, dense or sparse. Terminal states' rows are ignored.
            costs: One number, or one per state.
            terminal: State numbers, or a boolean mask.
            terminal_costs: One number, one per state, or one per listed terminal state.
            transition_costs: Like `passive`.
        """
        shape = np.shape(passive)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"passive dynamics must be square, not of shape {shape}")
        check_count("the number of states", shape[0], 1, 2**31 - 1)
        listed, ends = np.atleast_1d(terminal), np.asarray(terminal_costs, np.float64)
        if listed.dtype == bool:
            listed = np.flatnonzero(_per_state("terminal", listed, shape[0]))
        if listed.size:
            check_count("a terminal state", listed, 0, shape[0] - 1)
        mask = np.isin(np.arange(shape[0]), listed)
        if listed.size and ends.shape == listed.shape:
            ends, given = np.zeros(shape[0]), ends
            ends[listed.astype(int)] = given
        sources, targets, chances = entries_of(passive)
        sources, targets, chances = (x[~mask[sources]] for x in (sources, targets, chances))
        edge_costs = np.zeros(len(sources))
        if transition_costs is not None:
            if np.shape(transition_costs) != shape:
                raise ValueError(f"transition_costs must have shape {shape}")
            edge_costs = values_at(transition_costs, sources, targets)
        problem = cls(
            sources,
            targets,
            normalised(chances, sources, ~mask, "state {}".format),
            edge_costs,
            _per_state("costs", costs, shape[0]),
            mask,
            _per_state("terminal_costs", ends, shape[0]),
        )
        problem.check()
        return problem

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a value function."""
        return np.shape(self.terminal)

    def check(self) -> None:
        check_range("a state cost", _per_state("costs", self.costs, *self.shape), 0)
        check_range("a transition cost", self.edge_costs, 0)
        check_range("a probability", self.probabilities, 0, 1)
        check_count("a successor", self.targets, 0, self.shape[0] - 1)
        check_terminal_costs(self.terminal_costs)

    def to_mdp(self) -> Self:
        return self

    def flatten(self, values: Any) -> Any:
        return values

    def unflatten(self, values: Any) -> Any:
        return values

    def backup(self, v: Array, potential: Array | None = None) -> Array:
        """The Bellman operator, in the log domain.

        With `potential`, both `v` and the result are measured from it, which keeps them precise.
        """
        weights, peak = self._weights(v, potential)
        sums = self._by_source(jax.ops.segment_sum, weights)
        dead = sums == 0
        onward = jnp.where(dead, jnp.inf, self.costs - peak - jnp.log(jnp.where(dead, 1, sums)))
        ends = self.terminal_costs if potential is None else self.terminal_costs - potential
        return jnp.where(self.terminal, ends, onward)

    def control(self, v: Array) -> Array:
        """Each edge's probability under the control that is optimal when `v` follows."""
        weights, _ = self._weights(v, None)
        sums = self._by_source(jax.ops.segment_sum, weights)
        return weights / jnp.where(sums == 0, 1, sums)[self.sources]

    def _weights(self, v: Array, potential: Array | None) -> tuple[Array, Array]:
        """Each edge's p·exp(−cost − v) over its row's largest, and the log of that largest."""
        ahead = jnp.asarray(v)[self.targets] + self.edge_costs
        if potential is not None:
            ahead += potential[self.targets] - potential[self.sources]
        # Masking both inputs and outputs keeps gradients free of NaN.
        usable = (self.probabilities > 0) & (ahead != jnp.inf)
        logits = jnp.log(jnp.where(usable, self.probabilities, 1)) - jnp.where(usable, ahead, 0)
        logits = jnp.where(usable, logits, -jnp.inf)
        peak = self._by_source(jax.ops.segment_max, jax.lax.stop_gradient(logits))
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        return jnp.exp(logits - peak[self.sources]), peak

    def _by_source(self, reduction: Any, values: Array) -> Array:
        result: Array = reduction(values, self.sources, self.shape[0], indices_are_sorted=True)
        return result


def check_terminal_costs(costs: Any) -> None:
    if not np.all(np.asarray(costs) > -np.inf):
        raise ValueError("a terminal cost must be a number or +inf")


def _per_state(name: str, values: Any, states: int) -> np.ndarray:
    if np.shape(values) not in ((), (states,)):
        raise ValueError(f"{name} has shape {np.shape(values)}, and there are {states:,} states")
    return np.broadcast_to(np.asarray(values, np.float64), (states,)).copy()

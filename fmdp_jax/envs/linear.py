"""A first-exit linearly-solvable MDP as an environment."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sample_integer, take_rows
from fmdp_jax.core.protocols import Spec, TimeStep
from fmdp_jax.core.pytree import pytree
from fmdp_jax.models.grid import Grid
from fmdp_jax.models.linear import LinearMDP
from fmdp_jax.models.stochastic import padded_rows
from fmdp_jax.planners.linear.newton import shortest_paths
from fmdp_jax.planners.linear.solve import solve


@pytree
class LinearEnv:
    """The observation is the state's number, and an action picks one of its successors.

    An episode starts uniformly on the non-terminal states that can reach a goal, and ends on
    leaving them. The reward is minus the state's and the transition's cost.

    Attributes:
        successors, passive, costs: By `[state, action]`.
        starts: The states that episodes start from, padded; `live` counts them.
        ends: The value of each state that ends an episode, and NaN for the others.
        exact: The optimal values, for Eq. 10's error.
        scale: The summed cost of the cheapest deterministic paths, a measure of the problem's size.
    """

    successors: Any
    passive: Any
    costs: Any
    starts: Any
    live: Any
    ends: Any
    exact: Any
    scale: Any

    metric: ClassVar = "error"
    threshold: ClassVar = 0.05
    draws: ClassVar = 1

    @classmethod
    def of(cls, problem: Grid | LinearMDP) -> Self:
        exact, mdp = problem.flatten(solve(problem).v), problem.to_mdp()
        live = np.isfinite(exact) & ~mdp.terminal
        if not live.any():
            raise ValueError("no state can reach a goal")
        costs = mdp.costs[mdp.sources] + mdp.edge_costs
        successors, passive, costs = padded_rows(
            mdp.sources, len(exact), mdp.targets, mdp.probabilities, costs
        )
        return cls(
            successors,
            passive,
            costs,
            np.argsort(~live, kind="stable"),
            int(live.sum()),
            np.where(live, np.nan, exact),
            exact,
            float(abs(shortest_paths(mdp)[live]).sum()),
        )

    @property
    def spec(self) -> Spec:
        states, actions = self.successors.shape
        return Spec(("state",), (states,), actions)

    def reset(self, noise: Array) -> tuple[Array, TimeStep]:
        state = take_rows(self.starts, sample_integer(noise[0], self.live))
        return state, TimeStep(state[None], legal=take_rows(self.passive, state) > 0)

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, TimeStep]:
        cost = jnp.asarray(self.costs)[state, action]
        state = jnp.asarray(self.successors)[state, action]
        terminated, legal = (
            ~jnp.isnan(take_rows(self.ends, state)),
            take_rows(self.passive, state) > 0,
        )
        return state, TimeStep(state[None], -cost, terminated, legal=legal)

    def score(self, values: Array) -> dict[str, Array]:
        """Eq. 10."""
        is_live = jnp.isnan(self.ends)
        return {
            "error": abs(values - self.exact).sum(where=is_live)
            / abs(self.exact).sum(where=is_live)
        }

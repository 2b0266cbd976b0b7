"""A solved linearly-solvable MDP: its values, its optimal dynamics and mixtures of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.status import Status, is_traced
from fmdp_jax.models.grid import Grid
from fmdp_jax.models.linear import LinearMDP
from fmdp_jax.planners.linear.iteration import SMALL


@pytree
class Solution:
    """Values with a certificate.

    Attributes:
        v: The optimal cost to go; infinite where no goal can be reached. With a horizon, its first
            axis is the step. For average cost it is relative, with least value 0. It is NaN unless
            the status is `CONVERGED`.
        error_bound: On the relative error in `v`.
    """

    problem: Grid | LinearMDP
    v: Any
    status: Any
    error_bound: Any
    average_cost: Any = None
    method: str = static(default="")

    @property
    def converged(self) -> Any:
        return self.status == Status.CONVERGED

    def controlled(self, step: int = 0) -> Any:
        """The optimal dynamics, as a sparse matrix over the states of `problem.to_mdp()`.

        Under tracing it is the probability of each of that graph's edges.
        """
        mdp, v = self.problem.to_mdp(), self.problem.flatten(self.v)
        if v.ndim > 1:
            check_count("step", step, 0, len(v) - 2)
            v = v[step + 1]
        if is_traced(self):
            return mdp.control(v)
        with jax.enable_x64(True):
            chances = np.asarray(jax.jit(LinearMDP.control)(mdp, np.asarray(v, float)))
        return scipy.sparse.csr_array((chances, (mdp.sources, mdp.targets)), mdp.shape * 2)


def compose(solutions: Sequence[Solution], weights: Any) -> Solution:
    """The task whose exp(−terminal cost) is the weighted sum of the given tasks', with no solve.

    The tasks must differ only in their terminal costs.
    """
    if np.shape(weights) != (len(solutions),) or not solutions:
        raise ValueError(f"{len(solutions)} solutions need as many weights")
    first, traced = solutions[0], is_traced((solutions, weights))
    if first.average_cost is not None or any(s.v.shape != first.v.shape for s in solutions):
        raise ValueError("only first-exit tasks, or tasks of one horizon, compose")
    shared = [dataclasses.replace(s.problem, terminal_costs=0.0) for s in solutions]
    if not is_traced(weights):
        check_range("a weight", weights, 0)
    if not is_traced(shared) and not all(
        jax.tree.all(jax.tree.map(np.array_equal, problem, shared[0])) for problem in shared
    ):
        raise ValueError(
            "tasks compose only if they differ in nothing but terminal costs; "
            "give each every goal, at infinite cost where it is not wanted"
        )

    def mix(costs: Sequence[Any]) -> Array:
        stacked = jnp.stack(jnp.broadcast_arrays(*costs), axis=-1).astype(float)
        return -jax.nn.logsumexp(jnp.log(jnp.asarray(weights, float)) - stacked, axis=-1)

    with jax.enable_x64(jax.config.jax_enable_x64 or not traced):  # type: ignore[attr-defined]
        v, ends = mix([s.v for s in solutions]), mix([s.problem.terminal_costs for s in solutions])
        # Mixing is monotone, so the worst case is that every task errs the same way.
        worst = mix([s.v + s.error_bound * _magnitude(s.v) for s in solutions])
        bound = jnp.where(jnp.isinf(v), 0, (worst - v) / _magnitude(v)).max()
        status = jnp.max(jnp.array([s.status for s in solutions]))
    if not traced:
        v, ends, status, bound = jax.device_get((v, ends, status, bound))
    problem = dataclasses.replace(first.problem, terminal_costs=ends)
    return Solution(problem, v, status, bound, method="composition")


def _magnitude(v: Any) -> Array:
    return jnp.where(jnp.isinf(v), 0, jnp.maximum(v - jnp.minimum(v.min(), 0), SMALL))

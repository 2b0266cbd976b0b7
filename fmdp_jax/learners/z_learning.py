"""Z-learning with importance sampling, held as v = −log z so that nothing underflows."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sample_index, sum_in_order, take_rows
from fmdp_jax.core.checks import check_range
from fmdp_jax.core.protocols import Environment, Situation, Spec, Transition
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.selection import compute_probabilities
from fmdp_jax.envs.linear import LinearEnv

# Each policy's default c, as a multiple of the environment's scale.
RATES = {"passive": 4.0, "random": 1.0, "egreedy": 1.0, "greedy": 1e9}


class ZState(NamedTuple):
    """`weight` is p/u for the move under way."""

    v: Array
    steps: Array
    weight: Array


@pytree
class ZLearning:
    """Eq. 9: z ← (1 − η) z + η exp(−q) z' p/u, with η = c / (c + t), from z = 1.

    Attributes:
        policy: How successors are drawn: `"passive"` by p, `"random"` uniformly, `"egreedy"` by
            the largest z, or `"greedy"` in proportion to p·z, as Todorov does.
        c: By default it grows with the problem; for the greedy policy it keeps η at 1.
        epsilon: The chance of a uniform move under `"egreedy"`.
    """

    policy: str = static(default="greedy")
    c: Any = None
    epsilon: float = 0.2
    _world: Any = None

    draws: ClassVar = 1

    def prepare(self, env: Environment, steps: int) -> Self:
        if self.policy not in RATES:
            raise ValueError(f"unknown policy {self.policy!r}; choose from {', '.join(RATES)}")
        if not isinstance(env, LinearEnv):
            raise ValueError(f"Z-learning needs a map or a LinearEnv, not {type(env).__name__}")
        c = RATES[self.policy] * max(env.scale, env.live) if self.c is None else self.c
        check_range("c", c, 1e-6, 1e30)
        # Importance sampling is biased unless every successor can be drawn.
        check_range("epsilon", self.epsilon, 1e-6 if self.policy == "egreedy" else 0, 1)
        world = dataclasses.replace(env, exact=None, ends=np.where(np.isnan(env.ends), 0, env.ends))
        return dataclasses.replace(self, c=float(c), _world=world)

    def init(self, spec: Spec) -> ZState:
        return ZState(jnp.asarray(self._world.ends, jnp.float32), jnp.int32(0), jnp.float32(1))

    def values(self, state: ZState) -> Array:
        return state.v

    def action_values(self, state: ZState, observation: Array) -> Array:
        """The log of z after each move, less the move's cost."""
        costs, successors = (
            take_rows(x, observation[0]) for x in (self._world.costs, self._world.successors)
        )
        return -costs - state.v[successors]

    def act(self, state: ZState, situation: Situation, noise: Array) -> tuple[ZState, Array]:
        passive = take_rows(self._world.passive, situation.observation[0])
        if self.policy == "passive":
            return state, sample_index(passive, noise[0])
        is_legal = passive > 0
        log_z = jnp.where(is_legal, self.action_values(state, situation.observation), -jnp.inf)
        if self.policy == "random":
            weights = is_legal.astype(jnp.float32)
        elif self.policy == "egreedy":
            weights = compute_probabilities(log_z, self.epsilon, is_legal)
        else:
            weights = passive * jnp.exp(log_z - log_z.max())
        action = sample_index(weights, noise[0])
        weight = passive[action] * sum_in_order(weights) / weights[action]
        return state._replace(weight=weight), action

    def update(self, state: ZState, transition: Transition, noise: Array) -> ZState:
        index, next_index = transition.observation[0], transition.next_observation[0]
        steps = state.steps + 1
        log_old, log_target = -state.v[index], transition.reward - state.v[next_index]
        # Both terms are divided by the larger, and the weight falls on the target alone.
        log_scale = jnp.maximum(log_old, log_target)
        ratio, is_growing = (
            jnp.exp(jnp.minimum(log_old, log_target) - log_scale),
            log_old < log_target,
        )
        old, target = jnp.where(is_growing, ratio, 1), jnp.where(is_growing, 1, ratio)
        z = (steps * old + self.c * state.weight * target) / (self.c + steps)
        return ZState(state.v.at[index].set(-log_scale - jnp.log(z)), steps, state.weight)

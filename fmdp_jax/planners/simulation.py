"""Episodes under a fixed policy, many at once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.noise import Stream, draw_noise, draw_uniforms
from fmdp_jax.core.protocols import Environment, Policy, check_policy, endings
from fmdp_jax.core.selection import epsilon_greedy
from fmdp_jax.planners.policies import Blind
from fmdp_jax.runtime.episodes import run_episodes

MAX_EPISODES, MAX_LENGTH = 10**7, 100_000
# A discounted episode ends when this share of its weight is left.
NEGLIGIBLE = 1e-6


class Returns(NamedTuple):
    """Each episode's discounted return, their mean, and its standard error."""

    returns: np.ndarray
    mean: float
    standard_error: float


def simulate(
    env: Environment,
    policy: Policy | None = None,
    episodes: int = 1000,
    seed: int = 0,
    horizon: int | None = None,
    discount: float | None = None,
    *,
    backend: str = "auto",
) -> Returns:
    """Run a policy, by default the uniform one. The horizon and discount default to the model's.

    Under one seed, every policy meets the same noise. `backend` is as in `sweep`.
    """
    check_count("episodes", episodes, 1, MAX_EPISODES)
    check_count("seed", seed, 0, 2**31 - 1)
    policy = Blind.uniform(env.spec) if policy is None else policy
    check_policy(policy, env.spec)
    discount = float(getattr(env, "discount", 1) if discount is None else discount)
    check_range("discount", discount, 0, 1)
    with jax.enable_x64(False):
        limit = getattr(env, "horizon", None) if horizon is None else horizon
        if limit is None and discount < 1:
            limit = math.ceil(math.log(NEGLIGIBLE) / math.log(max(discount, NEGLIGIBLE)))
        if limit is None and not endings(env):
            raise ValueError("these episodes never end; give a horizon or a discount below 1")
        check_count("horizon", MAX_LENGTH if limit is None else limit, 1, 2**31 - 1)
        if horizon is not None and hasattr(env, "replace"):
            env = env.replace(horizon=horizon)
    arguments = getattr(env, "simulator", env), policy, limit or MAX_LENGTH, discount, seed
    returns, is_unfinished = run_episodes(_play_episode, (), arguments, episodes, backend)
    if limit is None and is_unfinished.any():
        raise ValueError(f"an episode was still going after {MAX_LENGTH:,} steps; give a horizon")
    returns = returns.astype(np.float64)
    error = returns.std(ddof=1) / episodes**0.5 if episodes > 1 else math.nan
    return Returns(returns, float(returns.mean()), float(error))


def _play_episode(
    env: Any, policy: Any, step_limit: Array, discount: Array, seed: Array, episode: Array
) -> tuple[Array, Array]:
    """The discounted return, and whether `step_limit` cut the episode short."""

    def advance_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        step, total, _, state, observation, legal = carry
        values = policy.action_values(observation[None], step)[0]
        uniform = draw_uniforms(1, seed, Stream.ACT, step, episode)[0]
        noise = draw_noise(env, seed, Stream.STEP, step, episode)
        state, timestep = env.step(state, epsilon_greedy(values, 0.0, uniform, legal), noise)
        total += discount**step * timestep.reward
        is_running = jnp.logical_not(timestep.terminated | timestep.truncated)
        return step + 1, total, is_running, state, timestep.observation, timestep.legal

    state, timestep = env.reset(draw_noise(env, seed, Stream.RESET, 0, episode))
    initial = 0, jnp.float32(0), True, state, timestep.observation, timestep.legal
    final = jax.lax.while_loop(lambda x: (x[0] < step_limit) & x[2], advance_step, initial)
    return final[1], jnp.asarray(final[2])

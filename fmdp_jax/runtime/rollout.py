"""One run, from a seed to its metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.noise import Stream, draw_noise
from fmdp_jax.core.protocols import Environment, Learner, Situation, Spec, Transition, Weighted


class Run(NamedTuple):
    """Everything that a run carries from one step to the next; `action` is the one now due."""

    env_state: Any
    learner_state: Any
    observation: Array
    action: Array
    episode_return: Array


def start_run(env: Environment, learner: Learner, spec: Spec, seed: Array) -> Run:
    index = jnp.int32(0)
    env_state, timestep = env.reset(draw_noise(env, seed, Stream.RESET, index))
    situation = Situation(jnp.asarray(timestep.observation, jnp.int32), timestep.legal, first=True)
    noise = draw_noise(learner, seed, Stream.ACT, index)
    state, action = learner.act(learner.init(spec), situation, noise)
    action = jnp.asarray(action, jnp.int32)
    return Run(env_state, state, situation.observation, action, jnp.float32(0))


def step_run(
    env: Environment, learner: Learner, seed: Array, run: Run, index: Array
) -> tuple[Run, dict[str, Weighted]]:
    """Take step number `index`, counted from 1. Metrics come weighted, ready to add up."""
    noise = draw_noise(env, seed, Stream.STEP, index)
    env_state, timestep = env.step(run.env_state, run.action, noise)
    observation = jnp.asarray(timestep.observation, jnp.int32)
    reward, legal = jnp.asarray(timestep.reward, jnp.float32), timestep.legal
    endings = timestep.terminated, timestep.truncated
    transition = Transition(run.observation, run.action, reward, observation, legal, *endings)
    noise = draw_noise(learner, seed, Stream.UPDATE, index)
    state = learner.update(run.learner_state, transition, noise)
    metrics: dict[str, Any] = {"reward": reward, **(timestep.metrics or {})}
    is_last, episode_return = transition.last, run.episode_return
    if is_last is not False:
        episode_return = episode_return + reward
        metrics["episode_return"] = Weighted(episode_return, is_last)
        initial_state, initial = env.reset(draw_noise(env, seed, Stream.RESET, index))
        env_state, observation, legal, episode_return = jax.tree.map(
            lambda new, old: jnp.where(is_last, new, old),
            (initial_state, jnp.asarray(initial.observation, jnp.int32), initial.legal, 0),
            (env_state, observation, legal, episode_return),
        )
    noise = draw_noise(learner, seed, Stream.ACT, index)
    state, action = learner.act(state, Situation(observation, legal, is_last), noise)
    run = Run(env_state, state, observation, jnp.asarray(action, jnp.int32), episode_return)
    return run, {name: _apply_weight(metric) for name, metric in metrics.items()}


def _apply_weight(metric: Any) -> Weighted:
    value, weight = metric if isinstance(metric, Weighted) else (metric, 1)
    value, weight = (jnp.asarray(x, jnp.float32) for x in (value, weight))
    return Weighted(value * weight, weight)

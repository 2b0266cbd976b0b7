"""States to fit values on, and their features now and in expectation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sample_integer
from fmdp_jax.core.noise import Stream, draw_noise, draw_uniforms
from fmdp_jax.core.scopes import all_states
from fmdp_jax.core.selection import epsilon_greedy
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.network import Place
from fmdp_jax.planners.lookahead import Lookahead
from fmdp_jax.runtime.episodes import run_episodes

# With this few states, samples can cover them all.
FEW_STATES = 4096
LENGTH = 40
# Consecutive episodes cycle through this many exploration rates.
RATE_COUNT = 128


class Paths(NamedTuple):
    """By `[episode, step]`: each state, its greedy action, and whether that was the one taken."""

    states: Any
    greedy: Any
    followed: Any


def walk(model: FactoredMDP, policy: Lookahead, episodes: int, epsilon: float, seed: int) -> Paths:
    """Episodes that explore at rates up to `epsilon`. With few states, half start anywhere."""
    length = min(model.horizon or LENGTH, 5 * LENGTH)
    static_arguments = length, model.spec.states <= FEW_STATES
    paths: Paths = run_episodes(_walk_episode, static_arguments, (policy, epsilon, seed), episodes)
    return paths


def spread(model: FactoredMDP, policy: Lookahead, count: int, seed: int) -> np.ndarray:
    """By `[variable, sample]`: all states if they fit; else half uniform and half met at random."""
    if model.spec.states <= max(count, FEW_STATES):
        return np.asarray(all_states(model.spec.sizes))
    random, variables = np.random.default_rng(seed), len(model.spec.sizes)
    met = walk(model, policy, max(count // LENGTH, 128), 1.0, seed).states.reshape(-1, variables)
    uniform = random.integers(model.spec.sizes, size=(count // 2, variables), dtype=np.int32)
    return np.concatenate([random.choice(met, count - count // 2), uniform]).T


def _walk_episode(
    length: int,
    starts_anywhere: bool,
    policy: Lookahead,
    epsilon: Array,
    seed: Array,
    episode: Array,
) -> Paths:
    network = policy.network
    rate = epsilon * ((episode - 1) % RATE_COUNT / (RATE_COUNT - 1)) ** 3

    def advance_step(state: Array, step: Array) -> tuple[Array, Paths]:
        q = policy.q(state[:, None], policy.discount)[:, 0]
        uniform = draw_uniforms(1, seed, Stream.ACT, step, episode)[0]
        action = epsilon_greedy(q, rate, uniform, q > -jnp.inf)
        is_greedy = q[action] == q.max()
        noise = draw_noise(network, seed, Stream.STEP, step, episode)
        next_state = network.step(Place(state, jnp.int32(0)), action, noise)[0].values
        return next_state, Paths(state, jnp.where(is_greedy, action, q.argmax()), is_greedy)

    state = network.reset(draw_noise(network, seed, Stream.RESET, 0, episode))[0].values
    if starts_anywhere:
        uniforms = draw_noise(network, seed, Stream.RESET, 1, episode)
        random_state = sample_integer(uniforms, np.array(network.spec.sizes))
        state = jnp.where(episode % 2 == 1, random_state, state)
    return jax.lax.scan(advance_step, state, jnp.arange(length))[1]

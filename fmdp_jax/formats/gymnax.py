"""gymnax environments, with continuous observations binned or tile-coded."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import add_terms
from fmdp_jax.core.checks import check_count
from fmdp_jax.core.extras import require
from fmdp_jax.core.protocols import Scope, Spec, Structure, TimeStep
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import MAX_LEVELS

# The default resolution keeps a tiling to about this many tiles.
TILES, MOST_BINS = 4096, 8
UNBOUNDED = 1e9


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    env: Any
    params: Any


@pytree
class GymnaxEnv:
    """With one tiling, a variable per dimension. With more, one per tiling: its active tile."""

    low: Any
    high: Any
    source: Source = static()
    bins: int = static()
    tilings: int = static()

    @property
    def spec(self) -> Spec:
        actions, dimensions = int(self.source.env.action_space(self.source.params).n), len(self.low)
        if self.tilings == 1:
            return Spec(
                tuple(f"x{i}" for i in range(dimensions)), (self.bins,) * dimensions, actions
            )
        names = tuple(f"tile{i}" for i in range(self.tilings))
        return Spec(names, ((self.bins + 1) ** dimensions,) * self.tilings, actions)

    @property
    def scopes(self) -> list[Scope]:
        names = self.spec.names
        return [names] if self.tilings == 1 else [(name,) for name in names]

    @property
    def structure(self) -> Structure:
        parents = {name: scope for scope in self.scopes for name in scope}
        return Structure(parents, [(*scope, "action") for scope in self.scopes], self.scopes)

    def reset(self, noise: Array) -> tuple[Any, TimeStep]:
        observation, state = self.source.env.reset_env(noise, self.source.params)
        return state, TimeStep(self.encode(observation))

    def step(self, state: Any, action: Array, noise: Array) -> tuple[Any, TimeStep]:
        env, params = self.source.env, self.source.params
        observation, after, reward, done, _ = env.step_env(noise, state, action, params)
        # gymnax has one flag for both endings. It is a truncation if only the clock raised it.
        late = after.time >= getattr(params, "max_steps_in_episode", jnp.inf)
        truncated = done & late & ~env.is_terminal(after.replace(time=0 * after.time), params)
        seen = TimeStep(self.encode(observation), reward, done & ~truncated, truncated)
        return jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), after, state
        ), seen

    def encode(self, observation: Array) -> Array:
        """Values beyond the bounds count as the bounds."""
        place = (
            jnp.clip((jnp.ravel(observation) - self.low) / (self.high - self.low), 0, 1) * self.bins
        )
        if self.tilings == 1:
            return jnp.minimum(place.astype(jnp.int32), self.bins - 1)
        # Dimensions shift by 1, 3, 5, ... steps between tilings, so that tilings never align.
        return add_terms(
            (x + np.arange(self.tilings) * (2 * axis + 1) % self.tilings / self.tilings).astype(
                jnp.int32
            )
            * (self.bins + 1) ** axis
            for axis, x in enumerate(place)
        )


def from_gymnax(
    env: Any,
    params: Any = None,
    bins: int | None = None,
    tilings: int = 8,
    low: Any = None,
    high: Any = None,
) -> GymnaxEnv:
    """A gymnax environment with discrete actions, or its ID.

    Args:
        bins: Per dimension. The default is 8, or fewer in many dimensions.
        tilings: 1 bins each dimension by itself.
        low, high: The bounds of the observation. The default is its space's; where that has none,
            twice the range that random play covers.
    """
    if isinstance(env, str):
        env = require("gymnax", "gym").make(env)[0]
    source = Source(env, env.default_params if params is None else params)
    if not hasattr(env.action_space(source.params), "n"):
        raise ValueError(f"{type(env).__name__} has continuous actions")
    low, high = _bounds(source, low, high)
    bins = int(np.clip(TILES ** (1 / len(low)) + 1e-9, 2, MOST_BINS)) if bins is None else bins
    check_count("bins", bins, 1, MAX_LEVELS)
    check_count("tilings", tilings, 1, 256)
    if tilings > 1 and (bins + 1) ** len(low) > MAX_LEVELS:
        raise ValueError(f"{len(low)} dimensions are too many to tile; bin them with tilings=1")
    return GymnaxEnv(low, high, source, bins, tilings)


def _bounds(source: Source, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    env, params = source.env, source.params
    space, key = env.observation_space(params), jax.random.key(0)
    shape = jax.eval_shape(lambda: env.reset_env(key, params)[0]).shape
    given = (
        getattr(space, "low", -np.inf) if low is None else low,
        getattr(space, "high", np.inf) if high is None else high,
    )
    low, high = (np.broadcast_to(np.asarray(bound, float), shape).ravel() for bound in given)
    if (unbounded := high - low > UNBOUNDED).any():

        def play(state: Any, key: Array) -> tuple[Any, Array]:
            first, second = jax.random.split(key)
            observation, state, *_ = env.step(
                first, state, env.action_space(params).sample(second), params
            )
            return state, jnp.ravel(observation)

        seen = np.asarray(
            jax.lax.scan(play, env.reset(key, params)[1], jax.random.split(key, 10_000))[1]
        )
        margin = np.ptp(seen, axis=0) / 2 + 1e-6
        low, high = np.where(
            unbounded, [seen.min(axis=0) - margin, seen.max(axis=0) + margin], [low, high]
        )
    if not (low < high).all():
        raise ValueError("low must be below high in every dimension")
    return low, high

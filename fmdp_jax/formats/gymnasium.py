"""Gymnasium's toy-text tables coming in, and any environment going out."""

from typing import Any

import jax
import numpy as np

from fmdp_jax.core.extras import require
from fmdp_jax.core.protocols import Environment, TimeStep, on_device, sample_noise
from fmdp_jax.models.tabular import TabularMDP

gymnasium: Any = require("gymnasium", "gym")


def from_gymnasium(env: Any, discount: float = 1.0, **options: Any) -> TabularMDP:
    """An environment with a transition table `P`, or its ID. Its time limit truncates episodes."""
    try:
        env = gymnasium.make(env, **options) if isinstance(env, str) else env
    except gymnasium.error.Error as error:
        raise ValueError(str(error)) from error
    inner = env.unwrapped
    if not hasattr(inner, "P"):
        raise ValueError(f"{type(inner).__name__} has no transition table")
    if getattr(inner, "fickle_passenger", False):
        raise ValueError("a fickle passenger is not in Taxi's transition table")
    shape = int(inner.observation_space.n), int(inner.action_space.n)
    outcomes = [
        (state * shape[1] + action, *outcome)
        for state, action in np.ndindex(shape)
        for outcome in inner.P[state][action]
    ]
    rows, chances, successors, rewards, ends = map(np.array, zip(*outcomes, strict=True))
    return TabularMDP.of_outcomes(
        shape,
        rows,
        successors,
        chances,
        rewards,
        ends,
        start=getattr(inner, "initial_state_distrib", None),
        discount=discount,
        time_limit=env.spec and env.spec.max_episode_steps,
    )


class GymnasiumEnv(gymnasium.Env):
    """One of this library's environments behind Gymnasium's interface.

    Where some actions are illegal, `info["action_mask"]` marks the others, and an illegal action
    stands for the first legal one.
    """

    def __init__(self, env: Environment) -> None:
        getattr(env, "check", lambda: None)()
        self.observation_space = gymnasium.spaces.MultiDiscrete(env.spec.sizes)
        self.action_space = gymnasium.spaces.Discrete(env.spec.actions)
        env = on_device(env)
        self._reset = jax.jit(lambda seed: env.reset(sample_noise(env, jax.random.key(seed))))
        self._step = jax.jit(
            lambda state, action, seed: env.step(
                state, action, sample_noise(env, jax.random.key(seed))
            )
        )
        self._seen: Any = None

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._show(*self._reset(self._seed()))

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._seen is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        if self._seen.legal is not None and not self._seen.legal[action]:
            action = int(self._seen.legal.argmax())
        observation, info = self._show(*self._step(self._state, np.int32(action), self._seed()))
        seen = self._seen
        return observation, float(seen.reward), bool(seen.terminated), bool(seen.truncated), info

    def _seed(self) -> np.uint32:
        return np.uint32(self.np_random.integers(2**32))

    def _show(self, state: Any, seen: TimeStep) -> tuple[np.ndarray, dict[str, Any]]:
        self._state, self._seen = state, jax.device_get(seen)
        info = {} if seen.legal is None else {"action_mask": np.array(seen.legal, np.int8)}
        return np.array(seen.observation, np.int64), info


def to_gymnasium(env: Environment) -> GymnasiumEnv:
    return GymnasiumEnv(env)

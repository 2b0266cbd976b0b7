"""Checks for your own environments and learners. Each raises `AssertionError` naming the fault."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from fmdp_jax.core.protocols import (
    Environment,
    Learner,
    Situation,
    Spec,
    Transition,
    on_device,
    sample_noise,
)
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.selection import epsilon_greedy
from fmdp_jax.runtime import rollout
from fmdp_jax.sweeps.cells import make_cell

__all__ = ["check_environment", "check_learner"]

SEEDS = 4


def check_environment(env: Environment, steps: int = 200) -> None:
    """Under random play: shapes, bounds of observations and indices, and agreement under `vmap`."""
    make_cell(env, RandomPlay(), steps)
    spec, env = env.spec, on_device(env)
    _require(len(spec.names) == len(spec.sizes) > 0, "spec needs one size for each name")
    noise = sample_noise(env, jax.random.key(0))
    state, opening = jax.eval_shape(env.reset, noise)
    after, seen = jax.eval_shape(env.step, state, jnp.int32(0), noise)
    _same_form(state, after, "step")
    for name, step in (("reset", opening), ("step", seen)):
        _require(
            step.observation.shape == (len(spec.names),)
            and jnp.issubdtype(step.observation.dtype, jnp.integer),
            f"{name} must observe {len(spec.names)} integers, not {step.observation}",
        )
        _require(
            all(x.shape == () for x in jax.tree.leaves(step[1:4] + step[5:])),
            f"{name} must give a scalar reward, flags and metrics",
        )
        _require(
            step.legal is None or (step.legal.shape, step.legal.dtype) == ((spec.actions,), bool),
            f"{name} must give legal as {spec.actions} booleans",
        )
    _require((opening.legal is None) == (seen.legal is None), "reset and step must both give legal")
    _check_runs(env, RandomPlay(spec.actions), steps)


def check_learner(learner: Learner, env: Environment, steps: int = 200) -> None:
    """In `env`: shapes, legal actions, index bounds, agreement under `vmap`, and padding.

    A sweep may give `init` larger variables than the environment has, which must change nothing.
    """
    cell = make_cell(env, learner, steps)
    alone = _check_runs(cell.env, cell.learner, steps, cell.spec)
    padded = dataclasses.replace(cell.spec, sizes=tuple(size + 1 for size in cell.spec.sizes))
    run = jax.jit(functools.partial(_record, cell.env, cell.learner, padded, steps))(0)
    _require(np.array_equal(run.actions, alone.actions), "the run changes when sizes are padded")


@pytree
class RandomPlay:
    actions: int = static(default=0)
    draws = 1

    def init(self, spec: Spec) -> tuple[()]:
        return ()

    def act(self, state: Any, situation: Situation, noise: Array) -> tuple[Any, Array]:
        return state, epsilon_greedy(jnp.zeros(self.actions), 0.0, noise[0], situation.legal)

    def update(self, state: Any, transition: Transition, noise: Array) -> Any:
        return state


class Seen(NamedTuple):
    """A learner's state, with what the check needs to know of its last step."""

    state: Any
    allowed: Array
    reached: Array


class Watched:
    def __init__(self, learner: Any) -> None:
        self.learner, self.draws = learner, getattr(learner, "draws", None)

    def init(self, spec: Spec) -> Seen:
        return Seen(
            self.learner.init(spec), jnp.asarray(True), jnp.zeros(len(spec.names), jnp.int32)
        )

    def act(self, seen: Seen, situation: Situation, noise: Array) -> tuple[Seen, Array]:
        state, action = self.learner.act(seen.state, situation, noise)
        _same_form(seen.state, state, "act")
        _require(
            jnp.shape(action) == () and jnp.issubdtype(jnp.result_type(action), jnp.integer),
            "an action must be one integer",
        )
        allowed = True if situation.legal is None else situation.legal.at[action].get(mode="clip")
        return Seen(state, jnp.asarray(allowed), seen.reached), action

    def update(self, seen: Seen, transition: Transition, noise: Array) -> Seen:
        state = self.learner.update(seen.state, transition, noise)
        _same_form(seen.state, state, "update")
        return Seen(state, seen.allowed, transition.next_observation)


class Record(NamedTuple):
    observations: Array
    actions: Array
    allowed: Array
    rewards: Array


def _record(env: Any, learner: Any, spec: Spec, steps: int, seed: Array) -> Record:
    env, watched = on_device(env), Watched(on_device(learner))

    def step(run: rollout.Run, index: Array) -> tuple[rollout.Run, Record]:
        after, metrics = rollout.step_run(env, watched, seed, run, index + 1)
        observations = jnp.stack([run.observation, after.learner_state.reached])
        reward = jnp.asarray(metrics["reward"].value)
        return after, Record(observations, run.action, run.learner_state.allowed, reward)

    return jax.lax.scan(step, rollout.start_run(env, watched, spec, seed), jnp.arange(steps))[1]


def _check_runs(env: Any, learner: Any, steps: int, spec: Spec | None = None) -> Record:
    spec = spec or env.spec
    record = functools.partial(_record, env, learner, spec, steps)
    checked = jax.jit(checkify.checkify(record, checkify.index_checks))
    errors, runs = zip(*(checked(seed) for seed in range(SEEDS)), strict=True)
    together = jax.jit(jax.vmap(record))(jnp.arange(SEEDS))
    for seed, (error, run) in enumerate(zip(errors, jax.device_get(runs), strict=True)):
        for name, size, values in zip(spec.names, spec.sizes, run.observations.T, strict=True):
            outside = values[(values < 0) | (values >= size)]
            _require(not len(outside), f"{name} reached {outside[:1]}, outside range({size})")
        inside = (run.actions >= 0) & (run.actions < spec.actions)
        _require(inside.all(), f"an action is outside range({spec.actions})")
        _require(run.allowed.all(), "an illegal action was taken, or none was legal")
        _require(np.isfinite(run.rewards).all(), "a reward is not finite")
        _require(error.get() is None, f"an index is out of bounds: {error.get()}")
        agree = (np.allclose(x, y[seed], 1e-5, 1e-6) for x, y in zip(run, together, strict=True))
        _require(all(agree), "a run under vmap differs from the same run alone")
    first: Record = runs[0]
    return first


def _same_form(before: Any, after: Any, method: str) -> None:
    def form(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [
            (jnp.shape(x), getattr(x, "dtype", None) or jnp.result_type(x)) for x in leaves
        ]

    _require(
        form(before) == form(after), f"{method} changes its state's structure, shapes or types"
    )


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)

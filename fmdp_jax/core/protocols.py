"""What environments and learners look like. Every method handles one run; `sweep` batches them.

`noise` is a JAX key, fresh for each call. A class that sets `draws = n` gets n uniform numbers in
[0, 1) in its place, which the engine draws in bulk and several times faster.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Scope = Sequence[str]


@dataclasses.dataclass(frozen=True)
class Spec:
    """An observation is one integer in `range(size)` per named variable."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    actions: int

    @property
    def states(self) -> int:
        return math.prod(self.sizes)


@dataclasses.dataclass(frozen=True)
class Structure:
    """The scopes that an environment suggests to factored learners.

    In a reward scope, `"x'"` is the next value of `x` and `"action"` is the action. The last `idle`
    value scopes only pad the list to a common length.
    """

    parents: Mapping[str, Scope]
    rewards: Sequence[Scope]
    values: Sequence[Scope]
    idle: int = 0


class Weighted(NamedTuple):
    """A metric whose average over steps is weighted."""

    value: ArrayLike
    weight: ArrayLike


class TimeStep(NamedTuple):
    """What the agent sees after a reset or a step.

    Leave `terminated` and `truncated` at the literal `False` where they cannot happen, and no reset
    is compiled. `legal` is a mask over actions, or `None` if all are legal.
    """

    observation: Array
    reward: ArrayLike = 0.0
    terminated: Array | bool = False
    truncated: Array | bool = False
    legal: Array | None = None
    metrics: Mapping[str, ArrayLike | Weighted] | None = None


class Situation(NamedTuple):
    """Where a decision is due. `first` opens an episode; it is the literal `False` if none can."""

    observation: Array
    legal: Array | None
    first: Array | bool


class Transition(NamedTuple):
    """One step of experience. `next_observation` is the one before any reset."""

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    next_legal: Array | None = None
    terminated: Array | bool = False
    truncated: Array | bool = False

    @property
    def last(self) -> Array | bool:
        return self.terminated | self.truncated


class Environment(Protocol):
    """`docs/extending.md` lists the optional members."""

    @property
    def spec(self) -> Spec: ...

    def reset(self, noise: Array) -> tuple[Any, TimeStep]: ...

    def step(self, state: Any, action: Array, noise: Array) -> tuple[Any, TimeStep]: ...


class Learner(Protocol):
    """`docs/extending.md` lists the optional members."""

    def init(self, spec: Spec) -> Any: ...

    def act(self, state: Any, situation: Situation, noise: Array) -> tuple[Any, Array]: ...

    def update(self, state: Any, transition: Transition, noise: Array) -> Any: ...


class Policy(Protocol):
    """Takes a legal action of greatest value, ties broken at random."""

    def action_values(self, observations: Array, step: Array) -> Array:
        """From `[run, variable]` to `[run, action]`."""
        ...


def sample_noise(owner: Any, key: Array) -> Array:
    """The `noise` argument for one call to an environment or a learner."""
    draws = getattr(owner, "draws", None)
    return key if draws is None else jax.random.uniform(key, (draws,), jnp.float32)


def on_device(tree: Any) -> Any:
    """NumPy fields as JAX arrays, as a sweep has them, so that tracers can index them."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree)


def endings(env: Environment) -> set[str]:
    """Which of `"terminated"` and `"truncated"` a step can be."""

    def flags() -> Any:
        noise = sample_noise(env, jax.random.key(0))
        world = on_device(env)
        step = world.step(world.reset(noise)[0], jnp.int32(0), noise)[1]._asdict()
        return {name: 0 for name in ("terminated", "truncated") if step[name] is not False}

    return set(jax.eval_shape(flags))


def structure_of(env: Environment, wanted: str) -> Structure:
    structure: Structure | None = getattr(env, "structure", None)
    if structure is None:
        raise ValueError(
            f"{type(env).__name__} suggests no structure, so give the learner {wanted}"
        )
    return structure


def check_policy(policy: Any, spec: Spec) -> None:
    if not hasattr(policy, "action_values"):
        raise ValueError(f"{type(policy).__name__} is not a policy: it has no action_values")
    own = getattr(policy, "spec", spec)
    if (own.sizes, own.actions) != (spec.sizes, spec.actions):
        raise ValueError("the policy was made for other variables or actions than these")

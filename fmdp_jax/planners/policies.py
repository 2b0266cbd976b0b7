"""Policies that need no value function."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import take_rows
from fmdp_jax.core.checks import check_count
from fmdp_jax.core.protocols import Spec
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import pack


@pytree
class Blind:
    """The same preferences in every state."""

    preferences: Any

    stationary: ClassVar = True

    @classmethod
    def uniform(cls, spec: Spec) -> Blind:
        """A legal action at random."""
        return cls(np.zeros(spec.actions, np.float32))

    @classmethod
    def always(cls, spec: Spec, action: int) -> Blind:
        """This action wherever it is legal."""
        check_count("action", action, 0, spec.actions - 1)
        return cls((np.arange(spec.actions) == action).astype(np.float32))

    def action_values(self, observations: Array, step: Array | int = 0) -> Array:
        return jnp.broadcast_to(self.preferences, (*observations.shape[:-1], len(self.preferences)))


@pytree
class TablePolicy:
    """An action by `[step, state]`; the last step's row repeats.

    States are in row-major order, or else those `listed` by `[word, state]`, packed and sorted. In
    any other state the policy has no preference.
    """

    actions: Any
    spec: Spec = static()
    listed: Any = None

    def table(self, step: int = 0) -> Any:
        """The position of each state's action, with an axis per variable."""
        if self.listed is not None:
            raise ValueError("this policy covers only the reachable states; use action_values")
        return self.actions[min(step, len(self.actions) - 1)].reshape(self.spec.sizes)

    def action_values(self, observations: Array, step: Array | int = 0) -> Array:
        sizes = self.spec.sizes
        key = pack(jnp.asarray(observations), range(len(sizes)), sizes)
        row = jnp.asarray(self.actions)[jnp.minimum(step, len(self.actions) - 1)]
        if self.listed is None:
            action = take_rows(row, key[..., 0])
        else:
            place = jnp.vectorize(self._find, signature="(w)->()")(key)
            action = jnp.where(
                (take_rows(self.listed.T, place) == key).all(axis=-1), take_rows(row, place), -1
            )
        return (action[..., None] == jnp.arange(self.spec.actions)).astype(jnp.float32)

    def _find(self, key: Array) -> Array:
        """The last listed state that is not after `key`."""
        count = self.listed.shape[1]

        def halve(done: Array, place: Array) -> Array:
            ahead = jnp.minimum(place + (1 << count.bit_length() - 1 - done), count - 1)
            other = take_rows(self.listed.T, ahead)
            first = (other != key).argmax()
            return jnp.where(other[first] <= key[first], ahead, place)

        found: Array = jax.lax.fori_loop(0, count.bit_length(), halve, jnp.int32(0))
        return found

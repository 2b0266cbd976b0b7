"""What one run has learned."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.protocols import Environment, Learner, Spec
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.sweeps.batching import agent_bytes, batches
from fmdp_jax.sweeps.cells import MAX_STEPS, Cell, Given, make_cell, seed_list
from fmdp_jax.sweeps.program import assign_backend, build_program
from fmdp_jax.sweeps.resources import Resources
from fmdp_jax.sweeps.segments import run_segment


@pytree
class Agent:
    """A learner and its state after a run. It is also that run's greedy policy."""

    state: Any
    learner: Any
    steps: int = static()
    _given: Given = static()

    stationary: ClassVar = True

    @property
    def spec(self) -> Spec:
        spec: Spec = self._given.env.spec
        return spec

    @property
    def weights(self) -> dict[tuple[str, ...], Array]:
        """Each scope's table, with an axis per variable and, for Q, one for the action."""
        tables: dict[tuple[str, ...], Array] = self._given.learner.weights(
            self.state, self._given.env
        )
        return tables

    @property
    def values(self) -> Array:
        """The value of every state, from a learner that estimates them all."""
        values: Array = self.learner.values(self.state)
        return values

    @property
    def model(self) -> FactoredMDP:
        """What a model-based learner believes of its environment, ready for `plan`."""
        model: FactoredMDP = self.learner.learned_model(self.state, self._given.env)
        return model

    def action_values(self, observations: Array, step: Array | int = 0) -> Array:
        """For one observation, or for a batch of them."""
        one = functools.partial(self.learner.action_values, self.state)
        values: Array = jnp.vectorize(one, signature="(v)->(a)")(jnp.asarray(observations))
        return values


def train(
    env: Environment, learner: Learner, steps: int, seed: int = 0, *, backend: str = "auto"
) -> Agent:
    """Run one seed, just as `sweep` would, and return what it learned."""
    check_count("steps", steps, 1, MAX_STEPS)
    with jax.enable_x64(False):
        return replay(make_cell(env, learner, steps), steps, seed, backend)


def replay(cell: Cell, steps: int, seed: int, backend: str) -> Agent:
    with jax.enable_x64(False):
        batch = batches([cell])[0].in_full()
        Resources.detect(1, None).check_room(2 * agent_bytes(batch.signature))
        chunk = assign_backend(batch, backend).chunk([(0, seed_list([seed])[0])], lanes=1)
        record = run_segment(chunk, [steps], None, math.inf, keep_final_state=True)
        layout = build_program(batch.signature).run_layout
        run = layout.unflatten([jax.device_put(leaf[0]) for leaf in record.state])
        return Agent(run.learner_state, cell.learner, steps, cell.given)

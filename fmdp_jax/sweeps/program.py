"""The functions that start, advance and check one run of a signature."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.protocols import Weighted
from fmdp_jax.runtime.backends import INTEGER, RunFunction, select_backend
from fmdp_jax.runtime.fingerprint import hash_program
from fmdp_jax.runtime.leaves import TreeLayout, flatten_tree
from fmdp_jax.runtime.rollout import Run, start_run, step_run
from fmdp_jax.sweeps.batching import Batch, Signature, digest, tree_bytes

# The most spans of steps that one call of `advance` takes.
MAX_SPANS = 128

# The leaves of a `Run`, with each random key as its bits.
type State = list[Any]


class Span(NamedTuple):
    """Each averaged metric's sum and weight over some steps, and each score at their end."""

    sums: dict[str, Weighted]
    scores: dict[str, Array]


class Program:
    """One run's functions.

    Attributes:
        start: From the settings and the seed to the state.
        advance: From those, the state and `MAX_SPANS + 1` ascending steps, to the state, its `Span`
            by span, and whether the learner has overflowed. A repeated step ends the list.
        inspect: From the state, to whether the learner holds a NaN or a number beyond its limit,
            and the return so far of the current episode.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        settings, is_batched = signature.arguments, [not x.shared for x in signature.leaves]
        self.start = RunFunction(self._start_run, (settings, INTEGER), (is_batched, True))
        self.state_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.start.output_types]
        bounds = jax.ShapeDtypeStruct((MAX_SPANS + 1,), np.int32)
        types, roles = (
            (settings, INTEGER, self.state_types, bounds),
            (is_batched, True, True, False),
        )
        self.advance = RunFunction(self._advance_run, types, roles, donated=(2,))
        self.inspect = RunFunction(self._inspect_run, (self.state_types,), (True,))
        self.span_types: Span = self.advance.output_types[1]

    @property
    def run_bytes(self) -> int:
        """A run's state, as much again for its checkpoint, and an allowance for intermediates."""
        return 2 * tree_bytes(self.state_types) + 2**14

    def compute_fingerprint(self) -> str:
        """Changes with any code or constant that a run depends on."""
        return digest(hash_program(self.start.traced), hash_program(self.advance.traced))

    def _start_run(self, settings: list[Array], seed: Array) -> State:
        env, learner = self.signature.tree.unflatten(settings)
        run = jax.tree.map(jnp.asarray, start_run(env, learner, self.signature.spec, seed))
        self.run_layout = TreeLayout.from_tree(run)
        return flatten_tree(run)

    def _advance_run(
        self, settings: list[Array], seed: Array, state: State, bounds: Array
    ) -> tuple[State, Span, Array]:
        env, learner = self.signature.tree.unflatten(settings)
        step = jax.jit(functools.partial(step_run, env, learner, seed))

        @jax.jit
        def compute_scores(learner_state: Any) -> dict[str, Array]:
            is_scored = hasattr(env, "score") and hasattr(learner, "values")
            return env.score(learner.values(learner_state)) if is_scored else {}

        def advance_step(index: Array, carry: tuple[Run, Any]) -> tuple[Run, Any]:
            run, metrics = step(carry[0], index + 1)
            return run, jax.tree.map(jnp.add, carry[1], metrics)

        def advance_span(number: Array, carry: tuple[Run, Span]) -> tuple[Run, Span]:
            begin, end = bounds[number], bounds[number + 1]
            run, sums = jax.lax.fori_loop(begin, end, advance_step, (carry[0], zeros))
            span = Span(sums, compute_scores(run.learner_state))
            write = jax.lax.dynamic_update_index_in_dim
            return run, jax.tree.map(lambda log, x: write(log, x, number, 0), carry[1], span)

        run = self.run_layout.unflatten(state)
        types = Span(
            step.eval_shape(run, bounds[0])[1], compute_scores.eval_shape(run.learner_state)
        )
        zeros = jax.tree.map(lambda _: np.float32(0), types.sums)
        logs = jax.tree.map(lambda x: jnp.zeros(MAX_SPANS, x.dtype), types)
        span_count = (bounds[1:] > bounds[:-1]).sum()
        run, logs = jax.lax.fori_loop(0, span_count, advance_span, (run, logs))
        has_overflowed = hasattr(learner, "overflowed") and learner.overflowed(run.learner_state)
        return flatten_tree(run), logs, jnp.asarray(has_overflowed)

    def _inspect_run(self, state: State) -> tuple[Array, Array]:
        run = self.run_layout.unflatten(state)
        leaves = jax.tree.leaves((run.learner_state, run.episode_return))
        floats = (x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating))
        is_bounded = jnp.stack([(abs(x) <= self.signature.limit).all() for x in floats]).all()
        return ~is_bounded, run.episode_return


build_program = functools.lru_cache(maxsize=64)(Program)


def assign_backend(batch: Batch, backend: str) -> Batch:
    program = build_program(batch.signature)
    env, learner = (type(owner).__name__ for owner in batch.signature.template)
    functions = program.start, program.advance, program.inspect
    return batch._replace(backend=select_backend(backend, functions, f"{learner} in {env}"))

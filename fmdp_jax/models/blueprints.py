"""The two shapes that a learned factored model can have. Each works on the tables that it makes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import take_rows
from fmdp_jax.core.protocols import Scope, Spec, Transition, sample_noise
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.core.scopes import Layout, freeze
from fmdp_jax.models.basis import Expectation
from fmdp_jax.models.counts import FactoredCounts
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.network import Network
from fmdp_jax.models.tables import ACTION, Table

NO_NUMBERS: dict[str, Any] = dict.fromkeys(
    ["probabilities", "thresholds", "payoff", "start", "bans"]
)


@pytree
class ScopeModel:
    transitions: FactoredCounts
    rewards: Layout = static()
    next_values: Layout = static()


@pytree
class ScopeBlueprint:
    """Named scopes, with a table per action for each variable that some scope looks ahead to."""

    parents: tuple[tuple[str, Scope], ...] = static()
    rewards: tuple[Scope, ...] = static()
    next_values: tuple[Scope, ...] = static()

    @classmethod
    def of(
        cls,
        spec: Spec,
        parents: Mapping[str, Scope],
        rewards: Sequence[Scope],
        values: Sequence[Scope],
    ) -> Self:
        ahead = tuple(tuple(f"{name}'" for name in scope) for scope in values)
        looked_at = {name for scope in (*ahead, *rewards) for name in scope}
        modelled = [name for name in spec.names if f"{name}'" in looked_at]
        if missing := [name for name in modelled if name not in parents]:
            raise ValueError(f"parents has no entry for {missing[0]!r}")
        pairs = zip(modelled, freeze(parents[name] for name in modelled), strict=True)
        return cls(tuple(pairs), tuple(rewards), ahead)

    def empty(self, spec: Spec) -> tuple[ScopeModel, int]:
        """The model before any experience, and the size of its reward table."""
        rewards, values = (
            Layout.over_transitions(spec, s) for s in (self.rewards, self.next_values)
        )
        rewards.check_size()
        return ScopeModel(FactoredCounts.empty(spec, self.parents), rewards, values), rewards.size

    def predict(
        self, model: ScopeModel, rewards: Array, values: Array, discount: Any, observation: Array
    ) -> Array:
        """Each action's expected reward plus its discounted expected next value."""
        expect = model.transitions.predict(observation).expect
        return expect(model.rewards, rewards) + discount * expect(model.next_values, values)

    def reward_entries(self, model: ScopeModel, step: Transition) -> tuple[Array, Any]:
        entries = model.rewards.rows(
            jnp.hstack([step.observation, step.next_observation, step.action])
        )
        return entries, np.ones(len(entries), bool)

    def record(self, model: ScopeModel, step: Transition) -> ScopeModel:
        counts = model.transitions.record(step.observation, step.action, step.next_observation)
        return dataclasses.replace(model, transitions=counts)

    def believed(
        self, model: ScopeModel, rewards: np.ndarray, env: Any, discount: float
    ) -> FactoredMDP:
        """Variables without a table stay as they are. Rewards are averaged over next values."""
        spec, layout = env.spec, model.transitions.parents
        sizes = dict(zip((*spec.names, ACTION), (*spec.sizes, spec.actions), strict=True))
        transitions = {name: Table([name], np.eye(sizes[name])) for name in spec.names}
        counts = np.asarray(model.transitions.counts, float).swapaxes(1, 2)
        for (name, parents), first, shape in zip(
            self.parents, layout.offsets, layout.shapes, strict=False
        ):
            seen = counts[first : first + np.prod(shape, dtype=int), :, : sizes[name]]
            seen = seen.reshape(*shape, spec.actions, -1)
            if name not in parents:
                parents, seen = (name, *parents), np.stack([seen] * sizes[name])
            own = np.indices(seen.shape[:-1])[parents.index(name)]
            transitions[name] = Table([*parents, ACTION], _shares(seen, own))
        terms = []
        for scope, table in model.rewards.split(rewards).items():
            number = {name: i for i, name in enumerate((*sizes, *(n for n in scope if "'" in n)))}
            operands = [(table, scope)] + [
                (transitions[name[:-1]].values, (*transitions[name[:-1]].scope, name))
                for name in scope
                if name not in sizes
            ]
            kept = [name for name in sizes if any(name in axes for _, axes in operands)]
            listed = [x for array, axes in operands for x in (array, [number[n] for n in axes])]
            terms.append(Table(kept, np.einsum(*listed, [number[name] for name in kept])))
        opening = env.reset(sample_noise(env, jax.random.key(0)))[1].observation
        start = dict(zip(spec.names, np.asarray(opening).tolist(), strict=True))
        actions = sizes.pop(ACTION)
        return FactoredMDP.create(sizes, actions, transitions, terms, start, float(discount))


@pytree
class NetworkBlueprint:
    """A `FactoredMDP`'s structure without its numbers. The model counts by row and value."""

    network: Network
    next_values: Expectation

    @classmethod
    def of(cls, env: FactoredMDP, values: Layout) -> Self:
        network = env.simulator
        rewards = dataclasses.replace(network.rewards, tables=None)
        blank = dataclasses.replace(network, rewards=rewards, **NO_NUMBERS)
        # Idle tables are never written, so they add zero.
        return cls(blank, Expectation.of_tables(values, network.choice, max(env.spec.sizes)))

    def empty(self, spec: Spec) -> tuple[Array, int]:
        counts = jnp.zeros((self.network.factors.size, max(self.network.spec.sizes)), jnp.int32)
        return counts, self.network.rewards.stack.size

    def predict(
        self, counts: Array, rewards: Array, values: Array, discount: Any, observation: Array
    ) -> Array:
        network = self.network
        seen = counts[network.factors.rows(observation)].astype(jnp.float32)
        chances = _shares(seen, observation[network.owners])
        terms = dataclasses.replace(network.rewards, tables=rewards)
        return terms.at(observation) + discount * self.next_values(values, chances)

    def reward_entries(self, counts: Array, step: Transition) -> tuple[Array, Array]:
        terms = self.network.rewards
        return terms.stack.rows(step.observation), take_rows(terms.applies.T, step.action)

    def record(self, counts: Array, step: Transition) -> Array:
        rows = self.network.rows(step.observation, step.action)
        return counts.at[rows, step.next_observation].add(1)

    def believed(
        self, counts: Array, rewards: np.ndarray, env: FactoredMDP, discount: float
    ) -> FactoredMDP:
        """An untried row of a table that lacks the variable itself is uniform."""
        skeleton, seen = env.skeleton, np.asarray(counts, float)
        layout, rows = skeleton.factors, []
        for owner, scope, shape, first in zip(
            skeleton.owners, layout.scopes, layout.shapes, layout.offsets, strict=False
        ):
            block = seen[first : first + np.prod(shape, dtype=int)]
            if owner in scope:
                rows.append(_shares(block, np.indices(shape)[scope.index(owner)].ravel()))
            else:
                block = block + 1e-9 * (np.arange(block.shape[1]) < env.spec.sizes[owner])
                rows.append(block / block.sum(axis=1, keepdims=True))
        return env.replace(probabilities=np.concatenate(rows), rewards=rewards[: len(env.rewards)])


def _shares(counts: Any, current: Any) -> Any:
    """Counts as chances along the last axis. An untried row predicts no change."""
    xp = counts.__array_namespace__()
    tries = counts.sum(axis=-1, keepdims=True)
    unchanged = current[..., None] == np.arange(counts.shape[-1])
    return xp.where(tries > 0, counts / xp.maximum(tries, 1), unchanged)

"""The largest Bellman error of a sum of features over all states, by variable elimination."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmdp_jax.core.scopes import Layout
from fmdp_jax.models.basis import Feature
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.skeleton import Positions, Skeleton

# Over all the tables of one pass, and all actions.
MAX_ENTRIES = 2**24


class Factor(NamedTuple):
    """A table over sorted variables, after an axis for the action that may have length 1."""

    scope: Positions
    table: np.ndarray

    def over(self, scope: Positions) -> np.ndarray:
        sizes = dict(zip(self.scope, self.table.shape[1:], strict=True))
        return self.table.reshape(len(self.table), *(sizes.get(v, 1) for v in scope))


def elimination_order(skeleton: Skeleton, features: Sequence[Feature]) -> list[int] | None:
    """Smallest table first; `None` if the tables would be too large."""
    tested = [[variable for variable, _ in feature] for feature in features]
    ahead = list(map(skeleton.parents_of, tested))
    linked = {variable: {variable} for variable in range(len(skeleton.parents))}
    for scope in (*tested, *ahead, *skeleton.rewards.scopes, *skeleton.bans.scopes):
        for variable in scope:
            linked[variable].update(scope)
    room, order = MAX_ENTRIES // skeleton.spec.actions - sum(map(skeleton.size_of, ahead)), []
    while linked and room >= 0:
        order.append(min(linked, key=lambda variable: skeleton.size_of(linked[variable])))
        clique = linked.pop(order[-1])
        room -= skeleton.size_of(clique)
        for variable in clique - {order[-1]}:
            linked[variable] = (linked[variable] | clique) - {order[-1]}
    return order if room >= 0 else None


class Eliminator:
    def __init__(self, model: FactoredMDP, features: Sequence[Feature], order: list[int]) -> None:
        skeleton, self.sizes, self.actions = model.skeleton, model.spec.sizes, model.spec.actions
        self.order = order
        rows = list(_tables(skeleton.factors, model.probabilities))

        @functools.cache
        def chance(variable: int, value: int) -> Factor:
            scope = skeleton.parents[variable]
            shape = (1, *(self.sizes[parent] for parent in scope))
            own, which = np.unique(skeleton.choice[:, variable], return_inverse=True)
            tables = (Factor(rows[f].scope, rows[f].table[..., value]).over(scope) for f in own)
            return Factor(scope, np.concatenate([np.broadcast_to(t, shape) for t in tables])[which])

        def holds(variable: int, value: int) -> Factor:
            return Factor((variable,), 1.0 * (np.arange(self.sizes[variable]) == value)[None])

        one = Factor((), np.ones(1))
        self.now = [_join([one, *(holds(*test) for test in f)], operator.mul) for f in features]
        self.ahead = [_join([one, *(chance(*test) for test in f)], operator.mul) for f in features]
        self.fixed = list(_under(skeleton.rewards, model.rewards, skeleton.paid))
        if model.bans is not None:
            self.fixed += _under(skeleton.bans, np.where(model.bans, -np.inf, 0), skeleton.banned)

    def worst(self, weights: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray]:
        """For each action, the greatest R + γ·E[V'] − V, and its state by `[variable, action]`."""
        terms = [
            *self.fixed,
            *_scaled(self.ahead, discount * weights),
            *_scaled(self.now, -weights),
        ]
        return self._maximise(terms)

    def least_value(self, weights: np.ndarray) -> float:
        return -float(self._maximise(_scaled(self.now, -weights))[0][0])

    def _maximise(self, terms: Iterable[Factor]) -> tuple[np.ndarray, np.ndarray]:
        rank = {variable: position for position, variable in enumerate(self.order)}
        buckets = [[Factor((v,), np.zeros((1, self.sizes[v])))] for v in self.order]
        buckets.append([Factor((), np.zeros(self.actions))])

        def file(factor: Factor) -> None:
            buckets[min(map(rank.__getitem__, factor.scope), default=-1)].append(factor)

        for term in terms:
            file(term)
        choices = []
        for variable, bucket in zip(self.order, buckets, strict=False):
            scope, table = _join(bucket, operator.add)
            rest, axis = tuple(v for v in scope if v != variable), 1 + scope.index(variable)
            choices.append((variable, Factor(rest, table.argmax(axis))))
            file(Factor(rest, table.max(axis)))
        states = np.zeros((len(self.sizes), self.actions), np.int32)
        for variable, (scope, best) in reversed(choices):
            states[variable] = best[(np.arange(self.actions) % len(best), *states[list(scope)])]
        return _join(buckets[-1], operator.add).table, states


def _join(factors: Sequence[Factor], combine: Callable[[Any, Any], Any]) -> Factor:
    scope = tuple(sorted({variable for factor in factors for variable in factor.scope}))
    tables = sorted((factor.over(scope) for factor in factors), key=np.size)
    return Factor(scope, functools.reduce(combine, tables))


def _scaled(factors: Sequence[Factor], weights: np.ndarray) -> list[Factor]:
    return [Factor(f.scope, f.table * weight) for f, weight in zip(factors, weights, strict=True)]


def _tables(layout: Layout, flat: np.ndarray) -> Iterable[Factor]:
    for scope, shape, first, last in zip(
        layout.scopes, layout.shapes, layout.offsets[:-1], layout.offsets[1:], strict=True
    ):
        table = np.asarray(flat[first:last]).reshape(shape + flat.shape[1:])
        axes = (*np.argsort(scope).tolist(), *range(len(scope), table.ndim))
        yield Factor(tuple(sorted(scope)), table.transpose(axes)[None])


def _under(layout: Layout, flat: np.ndarray, applies: np.ndarray) -> Iterable[Factor]:
    for (scope, table), mask in zip(_tables(layout, flat), applies, strict=True):
        yield Factor(
            scope, table if mask.all() else np.where(mask.reshape(-1, *[1] * len(scope)), table, 0)
        )

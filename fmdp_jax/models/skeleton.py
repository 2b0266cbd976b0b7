"""Which variables depend on which in a factored MDP, and the value scopes that follow from it."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable

import numpy as np

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.protocols import Spec
from fmdp_jax.core.scopes import Layout

Positions = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """The static part of a `FactoredMDP`. `Network` describes `owners` and `choice`.

    `paid` and `banned` mark, by `[term, action]`, where each reward and each ban applies.
    """

    spec: Spec
    actions: tuple[str, ...]
    factors: Layout
    owners: np.ndarray
    choice: np.ndarray
    rewards: Layout
    paid: np.ndarray
    bans: Layout
    banned: np.ndarray

    @functools.cached_property
    def _key(self) -> bytes:
        parts = (getattr(self, field.name) for field in dataclasses.fields(self))
        text = (x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in parts)
        return hashlib.sha256(b"|".join(text)).digest()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __repr__(self) -> str:
        return f"<{len(self.spec.names)} variables, {len(self.actions)} actions>"

    @functools.cached_property
    def parents(self) -> list[Positions]:
        """Each variable's parents under any action."""
        found: list[set[int]] = [set() for _ in self.spec.names]
        for owner, scope in zip(self.owners, self.factors.scopes, strict=True):
            found[owner].update(scope)
        return [tuple(sorted(parents)) for parents in found]

    def parents_of(self, scope: Iterable[int]) -> Positions:
        return tuple(sorted({parent for variable in scope for parent in self.parents[variable]}))

    def size_of(self, scope: Iterable[int]) -> int:
        return math.prod(self.spec.sizes[variable] for variable in scope)

    def named(self, scope: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.spec.names[variable] for variable in scope)

    def backproject(self, seeds: Iterable[Positions], depth: int, budget: int) -> list[Positions]:
        """Grow scopes by their parents `depth` times, keeping each table within `budget` entries.

        A scope that cannot take all its parents takes them one at a time. Every other ancestor gets
        a table of its own.
        """
        check_count("depth", depth, 0, 1000)
        check_count("budget", budget, 1)
        seeds = [tuple(sorted(scope)) for scope in seeds if scope]
        scopes = _maximal(
            part
            for scope in seeds
            for part in ([scope] if self.size_of(scope) <= budget else [(v,) for v in scope])
        )
        for _ in range(depth):
            grown = list(scopes)
            for scope in scopes:
                parents = self.parents_of(scope)
                options = [parents] if self.size_of(parents) <= budget else []
                options = options or [tuple(sorted({*scope, parent})) for parent in parents]
                grown += [option for option in options if self.size_of(option) <= budget]
            scopes = _maximal(grown)
        ancestors = {variable for scope in seeds for variable in scope}
        while more := set(self.parents_of(ancestors)) - ancestors:
            ancestors |= more
        return _maximal([*scopes, *((variable,) for variable in sorted(ancestors))])


def _maximal(scopes: Iterable[Positions]) -> list[Positions]:
    """Without repeats, and without those that another contains."""
    distinct = [scope for scope in dict.fromkeys(scopes) if scope]
    holding: dict[int, set[Positions]] = {}
    for scope in distinct:
        for variable in scope:
            holding.setdefault(variable, set()).add(scope)
    return [s for s in distinct if len(set.intersection(*(holding[v] for v in s))) == 1]

"""A factored MDP: one model to simulate, to learn and to solve."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax import Array

from fmdp_jax.core.protocols import Spec, Structure, TimeStep
from fmdp_jax.core.pytree import pytree, static, unprinted
from fmdp_jax.core.scopes import Stack
from fmdp_jax.models.network import Network, Payoff, Place, Terms, thresholds
from fmdp_jax.models.objective import Objective
from fmdp_jax.models.skeleton import Skeleton
from fmdp_jax.models.stochastic import checked_rows
from fmdp_jax.models.tables import ACTION, Domain, Piece, Table


@pytree
class FactoredMDP(Objective):
    """Variables that move independently given their parents, and a sum of local rewards.

    Build one with `create`. Models of one structure can be stacked for `jax.vmap`.
    """

    probabilities: Any = unprinted()
    rewards: Any = unprinted()
    bans: Any = unprinted()
    start: Any = unprinted()
    discount: Any
    horizon: int | None = static()
    skeleton: Skeleton = static()

    @classmethod
    def create(
        cls,
        variables: Mapping[str, int | Sequence[Any]],
        actions: int | Sequence[Any],
        transitions: Mapping[str, Table | Sequence[Table]],
        rewards: Table | Sequence[Table],
        start: Mapping[str, Any] | None = None,
        discount: float = 1.0,
        horizon: int | None = None,
        illegal: Table | Sequence[Table] = (),
    ) -> Self:
        """Build and check a model.

        Args:
            variables, actions: How many values each has, or the values themselves.
            transitions: Each variable's table. In a list, later tables override earlier ones under
                the actions that they name.
            start: Per variable a value, or chances as a dict or list. The default is its first.
            illegal: Tables that are true where an action may not be taken.
        """
        domain, start = Domain(variables, actions), start or {}
        spec, levels = domain.spec, max(domain.spec.sizes)
        for name in {*transitions, *start} - set(variables):
            raise ValueError(f"{name!r} is not a variable; they are {', '.join(variables)}")
        factors: list[Piece] = []
        owners, choice = [], np.zeros((spec.actions, len(variables)), np.int32)
        for index, name in enumerate(variables):
            given = transitions.get(name, ())
            pieces = _pieces(domain, given, f"the transition table of {name}", name)
            chosen = np.full(spec.actions, -1)
            for number, piece in enumerate(pieces):
                chosen[piece.actions] = number
            if chosen.min() < 0:
                action = domain.labels[ACTION][int(chosen.argmin())]
                raise ValueError(f"{name} has no transition table for action {action!r}")
            used, rank = np.unique(chosen, return_inverse=True)
            choice[:, index] = len(factors) + rank
            factors += [pieces[number] for number in used]
            owners += [index] * len(used)

        def widened(rows: np.ndarray) -> np.ndarray:
            return np.pad(rows, ((0, 0), (0, levels - rows.shape[1])))

        terms = _pieces(domain, rewards, "a reward") or _pieces(domain, Table((), 0), "")
        bans = _pieces(domain, illegal, "a table of illegal actions")
        layout = domain.pack(factors)[0]
        layout.check_size(levels)
        opening = [
            widened(domain.distribution(name, start.get(name, domain.labels[name][0]))[None])
            for name in variables
        ]
        model = cls(
            np.concatenate([widened(piece.rows) for piece in factors]),
            np.concatenate([piece.rows for piece in terms]),
            np.concatenate([piece.rows != 0 for piece in bans], dtype=np.float32) if bans else None,
            checked_rows(np.concatenate(opening), lambda row: f"the start of {spec.names[row]}"),
            float(discount),
            horizon,
            Skeleton(
                spec,
                tuple(map(str, domain.labels[ACTION])),
                layout,
                np.array(owners, np.int32),
                choice,
                *domain.pack(terms),
                *domain.pack(bans),
            ),
        )
        model.check()
        _check_some_action_is_legal(domain, bans)
        return model

    @property
    def spec(self) -> Spec:
        return self.skeleton.spec

    @property
    def actions(self) -> tuple[str, ...]:
        return self.skeleton.actions

    def backproject(self, depth: int = 1, budget: int | None = None) -> list[tuple[str, ...]]:
        """Value scopes: the reward scopes, grown `depth` times by their parents.

        No table of several variables has more than `budget` entries. The default allows any pair of
        variables, or four binary ones.
        """
        skeleton = self.skeleton
        budget = max(16, max(self.spec.sizes) ** 2) if budget is None else budget
        seeds = itertools.compress(skeleton.rewards.scopes, map(np.any, skeleton.paid))
        return list(map(skeleton.named, skeleton.backproject(seeds, depth, budget) or [(0,)]))

    @property
    def structure(self) -> Structure:
        skeleton = self.skeleton
        unpaid = itertools.compress(skeleton.rewards.scopes, map(np.all, ~skeleton.paid))
        idle = [skeleton.named(skeleton.parents_of(scope)) for scope in unpaid if scope]
        return Structure(
            dict(zip(self.spec.names, map(skeleton.named, skeleton.parents), strict=True)),
            [(*skeleton.named(scope), ACTION) for scope in dict.fromkeys(skeleton.rewards.scopes)],
            self.backproject() + idle,
            len(idle),
        )

    @property
    def simulator(self) -> Network:
        skeleton = self.skeleton
        return Network(
            Stack.of(skeleton.factors),
            self.probabilities,
            skeleton.owners,
            skeleton.choice,
            Terms(Stack.of(skeleton.rewards), skeleton.paid, self.rewards),
            thresholds(self.probabilities),
            Payoff.of(skeleton.rewards, skeleton.paid, self.rewards),
            None
            if self.bans is None
            else Terms(Stack.of(skeleton.bans), skeleton.banned, self.bans),
            thresholds(self.start),
            self.horizon,
            self.spec,
        )

    @property
    def draws(self) -> int:
        return len(self.spec.names)

    def reset(self, noise: Array) -> tuple[Place, TimeStep]:
        return self.simulator.reset(noise)

    def step(self, state: Place, action: Array, noise: Array) -> tuple[Place, TimeStep]:
        return self.simulator.step(state, action, noise)


def _pieces(domain: Domain, tables: Any, title: str, child: str | None = None) -> list[Piece]:
    tables = tables if isinstance(tables, list | tuple) else [tables]
    return [piece for table in tables for piece in domain.pieces(table, title, child)]


def _check_some_action_is_legal(domain: Domain, bans: Sequence[Piece]) -> None:
    """Exhaustive, unless some action is never banned."""
    sizes, names = domain.spec.sizes, domain.spec.names
    bans = [ban for ban in bans if ban.rows.any()]
    if not bans or not np.any([ban.actions for ban in bans], axis=0).all():
        return
    tested = sorted({variable for ban in bans for variable in ban.scope})
    shape = [sizes[variable] for variable in tested]
    if np.prod(shape, dtype=float) * domain.spec.actions > 2**26:
        raise ValueError("with bans on so many variables, leave one action legal everywhere")
    barred = np.zeros((*shape, domain.spec.actions), bool)
    for ban in bans:
        table = (ban.rows != 0).reshape([sizes[variable] for variable in ban.scope])
        spread = [sizes[variable] if variable in ban.scope else 1 for variable in tested]
        barred |= table.transpose(np.argsort(ban.scope)).reshape(*spread, 1) & ban.actions
    for values in np.argwhere(barred.all(axis=-1))[:1]:
        where = (
            f"{names[v]}={domain.labels[names[v]][x]!r}"
            for v, x in zip(tested, values.tolist(), strict=True)
        )
        raise ValueError(f"no action is legal at {', '.join(where) or 'any state'}")

"""One entry point for planning: exact where that is cheap, else the best approximation in time."""

import dataclasses
import math
import time as clock
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.machine import free_memory
from fmdp_jax.core.protocols import Policy, Scope
from fmdp_jax.core.scopes import Layout, freeze
from fmdp_jax.models.basis import Feature, spanning_features
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.tabular import TabularMDP
from fmdp_jax.planners.bellman import Model, cost
from fmdp_jax.planners.exact import Values, value_iteration
from fmdp_jax.planners.fitted import factored_value_iteration
from fmdp_jax.planners.linear_program import approximate_lp
from fmdp_jax.planners.lookahead import Lookahead
from fmdp_jax.planners.policies import Blind
from fmdp_jax.planners.policy_iteration import improvements, room_for
from fmdp_jax.planners.reachable import solve_reachable
from fmdp_jax.planners.simulation import simulate

METHODS = ("auto", "exact", "fvi", "alp", "api")
MAX_FEATURES = 8192
# Rough rates on a CPU, to foresee what fits in the time.
SECONDS_PER_ENTRY, SECONDS_PER_PRODUCT, OUTCOMES_PER_SECOND, BYTES_PER_OUTCOME = (
    5e-9,
    0.05,
    1e6,
    150,
)
SWEEPS, TRIAL_EPISODES, PATIENCE = 100, 512, 12
# With fewer seconds left than this, policy iteration makes better use of them.
FVI_NEEDS = 15
# Trials and samples draw on seeds from here up, apart from the small ones that users report on.
PRIVATE_SEEDS = 2**30


class Plan(NamedTuple):
    """A policy, and what is known of it.

    Attributes:
        value: The optimal expected return from the start, where that is exact.
        upper_bound: On that return, where one is proved.
        trials: Each candidate's name and its mean return on the seeds used to choose.
    """

    method: str
    policy: Policy
    value: float | None = None
    upper_bound: float | None = None
    trials: Sequence[tuple[str, float]] = ()


def plan(
    model: Model,
    method: str = "auto",
    time: float = 20.0,
    scopes: Sequence[Scope] | None = None,
    features: int = 1536,
    seed: int = 0,
) -> Plan:
    """Plan for the model's own horizon and discount.

    Args:
        method: `"exact"`; factored value iteration, `"fvi"`; the approximate linear program,
            `"alp"`; approximate policy iteration, `"api"`; or `"auto"`.
        time: Seconds to spend, compilation included. `"exact"` and `"fvi"` run to their end.
        scopes: Where the approximate value starts from. The default is `model.backproject()` with
            tables over at most two variables.
        features: How many features policy iteration may grow the value to.
    """
    began = clock.monotonic()
    if not isinstance(model, FactoredMDP | TabularMDP):
        raise ValueError(
            f"planning needs a FactoredMDP or a TabularMDP, not {type(model).__name__}"
        )
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    check_range("time", time, 0, 1e6)
    check_count("features", features, 1, MAX_FEATURES)
    check_count("seed", seed, 0, 2**19)
    model.check()
    if method in ("auto", "exact") and (
        found := _exactly(model, time if method == "auto" else None)
    ):
        return Plan("exact", found.policy, found.value, found.value)
    if not isinstance(model, FactoredMDP):
        raise ValueError(f"{method} needs a factored model; a flat one is solved exactly")
    if model.horizon is None and model.discount == 1:
        raise ValueError("approximate planning needs a horizon, or a discount below 1")
    scopes = model.backproject(1, max(model.spec.sizes) ** 2) if scopes is None else freeze(scopes)
    layout = Layout.over_states(model.spec, scopes)
    check_count("the number of entries in the scopes", layout.size, 1, 4 * MAX_FEATURES)
    basis = spanning_features(layout)
    check_count("the number of features in the scopes", len(basis), 1, MAX_FEATURES)
    with jax.enable_x64(False):
        contest = Contest(model, PRIVATE_SEEDS + (seed << 10), began + time)
        return contest.run(method, basis, max(features, len(basis)))


def _exactly(model: Model, seconds: float | None) -> Values | None:
    """With no limit on the seconds, this returns the optimum or raises."""
    if isinstance(model, TabularMDP):
        return value_iteration(model)
    room = free_memory() / BYTES_PER_OUTCOME
    try:
        memory, work, products = cost(model)
        foreseen = (
            work * (model.horizon or SWEEPS) * SECONDS_PER_ENTRY + products * SECONDS_PER_PRODUCT
        )
    except ValueError:
        memory = foreseen = math.inf
    if memory < free_memory() and foreseen < (seconds if seconds is not None else 20) / 2:
        return value_iteration(model)
    found = solve_reachable(
        model, min(room, OUTCOMES_PER_SECOND * (60 if seconds is None else seconds))
    )
    return found or (value_iteration(model) if seconds is None else None)


class Contest:
    """Candidate policies, compared on the same simulated episodes."""

    def __init__(self, model: FactoredMDP, seed: int, deadline: float) -> None:
        self.model, self.seed, self.deadline = model, seed, deadline
        self.trials: list[tuple[str, float]] = []
        self.best: Any = None
        # With a horizon, a discount stands in for the steps that are left.
        self.discount = (
            min(model.discount, max(1 - 2 / model.horizon, 0.5))
            if model.horizon
            else model.discount
        )

    @property
    def left(self) -> float:
        return self.deadline - clock.monotonic()

    def run(self, method: str, basis: list[Feature], budget: int) -> Plan:
        model, spec, bound = self.model, self.model.spec, None
        room = room_for(len(basis), budget) if method in ("auto", "api") else 0
        blank = Lookahead.of(model, basis, np.zeros(len(basis)), self.discount, room)
        if method == "fvi":
            return Plan(method, factored_value_iteration(model, basis, blank, self.seed))
        if method == "alp":
            policy, bound = approximate_lp(model, basis, blank, self.deadline, self.seed)
            return Plan(method, policy, upper_bound=bound)
        if method == "auto":
            self.enter("first action", Blind.always(spec, 0))
            self.enter("random", Blind.uniform(spec))
            if self.left > 0:
                soon = clock.monotonic() + self.left / 10
                policy, bound = approximate_lp(model, basis, blank, soon, self.seed)
                self.enter("alp", policy)
            if self.left > FVI_NEEDS:
                self.enter("fvi", factored_value_iteration(model, basis, blank, self.seed))
        self._iterate(basis, budget)
        return Plan(self.best[1], self.best[2], upper_bound=bound, trials=self.trials)

    def enter(self, name: str, policy: Policy) -> bool:
        """Whether this is the best so far."""
        mean = self._score(policy, TRIAL_EPISODES)
        self.trials.append((name, mean))
        if wins := self.best is None or mean > self.best[0]:
            self.best = mean, name, policy
        return wins

    def _score(self, policy: Policy, episodes: int) -> float:
        horizon = self.model.horizon or math.ceil(5 / (1 - self.model.discount))
        return simulate(self.model, policy, episodes, self.seed, horizon).mean

    def _iterate(self, basis: list[Feature], budget: int) -> None:
        """Improve for as long as another round leaves time to try a deeper lookahead."""
        reserve, started, stale = self.left / 5, clock.monotonic(), 0
        for policy in improvements(self.model, basis, self.discount, budget, self.seed + 1):
            stale = 0 if self.enter("api", policy) else stale + 1
            lasted, started = clock.monotonic() - started, clock.monotonic()
            if self.left < reserve + lasted or stale > PATIENCE:
                break
        _, name, policy = self.best
        if not isinstance(policy, Lookahead):
            return
        episodes, started = TRIAL_EPISODES // 2, clock.monotonic()
        plain = self._score(policy, episodes)
        each = (clock.monotonic() - started) * min(policy.candidates, self.model.spec.actions)
        if samples := [count for count in (16, 8, 4) if count * each < self.left - 1]:
            deeper = dataclasses.replace(policy, samples=samples[0])
            gain = self._score(deeper, episodes) - plain
            self.trials.append((f"{name}, two steps ahead", self.best[0] + gain))
            if gain > 0:
                self.best = self.trials[-1][1], name, deeper

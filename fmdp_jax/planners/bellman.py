"""Either kind of model as the arrays and the expectation that dynamic programming needs."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fmdp_jax.core.arrays import add_terms, take_rows
from fmdp_jax.core.scopes import all_states
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.tabular import TabularMDP
from fmdp_jax.planners.contraction import expectation, schedule

Model = FactoredMDP | TabularMDP

MAX_STATES, MAX_PRODUCTS = 2**30, 2000
# Copies of an [action, state] array, and of the largest intermediate, that a solve holds.
TABLES, INTERMEDIATES = 8, 8
# Short rows are padded to one length, unless that makes them this many times larger.
MAX_PADDED_WIDTH, PADDING = 16, 2


class Bellman(NamedTuple):
    """Arrays are by `[action, state]`. `leaks` says that an outcome can end the episode."""

    rewards: Array
    legal: Array
    expect: Callable[[Array], Array]
    start: Array
    discount: Array
    leaks: bool

    def q(self, v: Array) -> Array:
        return jnp.where(self.legal, self.rewards + self.discount * self.expect(v), -jnp.inf)


class Cost(NamedTuple):
    """Bytes for a solve in float64, entries touched by a sweep, and products to compile."""

    memory: float
    work: float
    products: int


def bellman(model: Model) -> Bellman:
    states, actions = model.spec.states, model.spec.actions
    discount = jnp.asarray(model.discount, float)
    if isinstance(model, FactoredMDP):
        network, values = model.simulator, all_states(model.spec.sizes)
        rewards, legal = network.rewards.at(values), network.legal(values)
        marginals = (row[:size] for row, size in zip(model.start, model.spec.sizes, strict=True))
        start = functools.reduce(jnp.kron, marginals)
        legal = jnp.ones_like(rewards, bool) if legal is None else legal
        return Bellman(rewards, legal, expectation(model), start, discount, False)

    weigh = _weighing(model)
    onward = model.probabilities if model.ends is None else model.probabilities * ~model.ends
    return Bellman(
        weigh(model.probabilities, jnp.arange(len(model.rows)))(model.rewards),
        jnp.ones((actions, states), bool) if model.legal is None else model.legal.T,
        weigh(onward, model.successors),
        model.start,
        discount,
        model.ends is not None,
    )


def _weighing(model: TabularMDP) -> Callable[[Array, Array], Callable[[Array], Array]]:
    """From the outcomes' weights and indices, to a function from a table to `[action, state]`."""
    shape, choices = (model.spec.states, model.spec.actions), model.outcomes

    def scattered(weights: Array, index: Array) -> Callable[[Array], Array]:
        add = functools.partial(jax.ops.segment_sum, indices_are_sorted=True)
        return lambda v: add(weights * v[index], model.rows, math.prod(shape)).reshape(shape).T

    def padded(weights: Array, index: Array) -> Callable[[Array], Array]:
        firsts, lasts = (x.reshape(shape).T for x in (choices.firsts[:-1], choices.firsts[1:]))
        places = [jnp.minimum(firsts + slot, len(index) - 1) for slot in range(choices.width)]
        shares = [jnp.where(firsts + slot < lasts, weights[x], 0) for slot, x in enumerate(places)]
        slots = list(zip(shares, (index[x] for x in places), strict=True))
        return lambda v: add_terms(share * take_rows(v, x) for share, x in slots)

    even = choices.width <= MAX_PADDED_WIDTH and choices.width * math.prod(shape) <= PADDING * len(
        model.rows
    )
    return padded if even else scattered


def cost(model: Model) -> Cost:
    """What exact planning would take. Raises where it is out of reach on any machine."""
    states, actions = model.spec.states, model.spec.actions
    if states > MAX_STATES:
        raise ValueError(
            f"exact planning takes at most {MAX_STATES:,} states, and this model has "
            f"about 10^{len(str(states)) - 1}; use an approximate method"
        )
    # Each step keeps its values and its actions.
    memory = 8.0 * states * (TABLES * actions + 2 * (model.horizon or 0))
    if isinstance(model, TabularMDP):
        return Cost(memory + 80 * model.rows.shape[-1], model.rows.shape[-1], 0)
    plan = schedule(model.skeleton)
    if plan.products > MAX_PRODUCTS:
        raise ValueError(f"the {actions:,} actions differ too much for exact planning")
    terms = len(model.spec.names) + 2 * len(model.skeleton.paid)
    memory += 8 * (INTERMEDIATES * plan.largest + states * terms)
    return Cost(memory, plan.work + states * actions, plan.products)

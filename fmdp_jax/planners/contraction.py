"""E[v(x') | x, a] for every state and action of a factored model, with no flat matrix.

The next variables are summed out of v in turn, each bringing in its parents. Neighbouring steps
with a small joint table are taken together, as one matrix product, and actions share the work for
as long as their tables agree.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.skeleton import Skeleton

# The most joint values that one product sums over, and the most entries in its table.
BLOCK_VALUES, BLOCK_ENTRIES = 32, 2**15


class Step(NamedTuple):
    """Sum out the next values of the variables that `factors` govern, then go on by `branches`."""

    factors: tuple[int, ...]
    actions: np.ndarray
    branches: list[Step]


class Schedule(NamedTuple):
    """`largest` is the most entries in any intermediate; `work` adds up those of all `products`."""

    steps: list[Step]
    largest: float
    work: float
    products: int


@functools.lru_cache(maxsize=32)
def schedule(skeleton: Skeleton) -> Schedule:
    blocks, sizes = list(_blocks(skeleton)), []

    def branch(depth: int, actions: np.ndarray, present: set[int]) -> list[Step]:
        if depth == len(blocks):
            return []
        ahead = skeleton.size_of(variable for block in blocks[depth + 1 :] for variable in block)
        kinds, kind = np.unique(
            skeleton.choice[actions][:, blocks[depth]], axis=0, return_inverse=True
        )
        steps = []
        for number, factors in enumerate(kinds.tolist()):
            held = present.union(*(skeleton.factors.scopes[factor] for factor in factors))
            sizes.append(float(ahead * skeleton.size_of(held)))
            alike = actions[kind.ravel() == number]
            steps.append(Step(tuple(factors), alike, branch(depth + 1, alike, held)))
        return steps

    return Schedule(
        branch(0, np.arange(skeleton.spec.actions), set()), max(sizes), sum(sizes), len(sizes)
    )


def expectation(model: FactoredMDP) -> Callable[[Array], Array]:
    """A function from values by state to their expectations by `[action, state]`."""
    skeleton, sizes = model.skeleton, model.spec.sizes
    layout, count = skeleton.factors, len(sizes)
    offsets, shapes = layout.offsets, layout.shapes

    # Axis i is variable i, and axis count + i its next value.
    @functools.cache
    def table(factors: tuple[int, ...]) -> tuple[Array, list[int]]:
        operands: list[Any] = []
        for factor in factors:
            owner = int(skeleton.owners[factor])
            rows = model.probabilities[offsets[factor] : offsets[factor + 1], : sizes[owner]]
            operands += [rows.reshape(*shapes[factor], -1), [*layout.scopes[factor], count + owner]]
        axes = sorted({axis for axes in operands[1::2] for axis in axes})
        return jnp.einsum(*operands, axes, precision="highest"), axes

    def prepare(steps: list[Step]) -> None:
        for step in steps:
            table(step.factors)
            prepare(step.branches)

    def expect(v: Array) -> Array:
        results: dict[int, Array] = {}

        def descend(values: Array, axes: list[int], steps: list[Step]) -> None:
            for step in steps:
                chances, own = table(step.factors)
                shared = [axis for axis in axes if axis in own and axis < count]
                summed = [axis for axis in axes if axis in own and axis >= count]
                added = [axis for axis in own if axis not in axes]
                others = [axis for axis in axes if axis not in own]
                left = _arrange_axes(chances, own, [shared, added, summed], sizes)
                right = _arrange_axes(values, axes, [shared, summed, others], sizes)
                product, kept = (
                    jnp.matmul(left, right, precision="highest"),
                    shared + added + others,
                )
                descend(product, kept, step.branches)
                if not step.branches:
                    absent = [axis for axis in range(count) if axis not in kept]
                    copies = jnp.tile(product.ravel(), math.prod(sizes[axis] for axis in absent))
                    whole = _arrange_axes(copies, absent + kept, [list(range(count))], sizes)
                    results.update(dict.fromkeys(step.actions.tolist(), whole))

        descend(v, list(range(count, 2 * count)), schedule(skeleton).steps)
        return jnp.stack([results[action] for action in range(len(results))])

    # The joint tables are made here, outside the caller's loop.
    prepare(schedule(skeleton).steps)
    return expect


def _arrange_axes(
    array: Array, axes: list[int], groups: list[list[int]], sizes: Sequence[int]
) -> Array:
    """The elements of `array`, which are ordered by `axes`, with one axis for each of `groups`.

    Axes that stay adjacent move as one, as a GPU's compile time grows steeply with an array's rank.
    """

    def get_size(group: Sequence[int]) -> int:
        return math.prod(sizes[axis % len(sizes)] for axis in group)

    order = [axis for group in groups for axis in group]
    runs = [list(x) for _, x in itertools.groupby(axes, lambda x: order.index(x) - axes.index(x))]
    permutation = np.argsort([order.index(run[0]) for run in runs]).tolist()
    merged = array.reshape(list(map(get_size, runs))).transpose(permutation)
    return merged.reshape(list(map(get_size, groups)))


def _blocks(skeleton: Skeleton) -> Iterator[list[int]]:
    """Greedily, the variable that leaves the smallest intermediate goes next."""
    left, present, block = list(range(len(skeleton.parents))), set[int](), list[int]()
    while left:
        chosen = min(
            left,
            key=lambda v: (
                math.log(skeleton.size_of(set(skeleton.parents[v]) - present))
                - math.log(skeleton.spec.sizes[v])
            ),
        )
        left.remove(chosen)
        present.update(skeleton.parents[chosen])
        values = skeleton.size_of([*block, chosen])
        entries = values * skeleton.size_of(skeleton.parents_of([*block, chosen]))
        if block and (values > BLOCK_VALUES or entries > BLOCK_ENTRIES):
            yield block
            block = []
        block.append(chosen)
    yield block

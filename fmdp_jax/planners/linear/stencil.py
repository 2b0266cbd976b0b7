"""First-exit values of a grid, on the device.

z = exp(−v) is a float32 mantissa per state times a power of two per cell, so it cannot underflow.
A passive row is uniform but for one move, so a cell's eight states share one sum. The map lies
flat, with a border of wall, so that a neighbour is a fixed offset away.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import add_terms
from fmdp_jax.core.status import Status
from fmdp_jax.models.grid import LENGTHS, MOVES, NO_PREFERENCE, Grid
from fmdp_jax.planners.linear.certificate import Answer, certify, iterate

ZERO = -(2**30)
LARGEST_COST = 1e8
# Beyond this, states of one cell could differ by more than a mantissa spans.
HP_MARGIN = 1e-6
ROUNDING = 6e-7
# A sweep costs less than the check that follows it.
JACOBI_SWEEPS = 8


class Z(NamedTuple):
    mantissas: list[Array]
    exponent: Array


class Cells(NamedTuple):
    """`legal` has a bit per move and `turns` four. `scale` is exp(−q), or a goal's z.

    `other` is the passive probability of each move but the preferred one.
    """

    legal: Array
    turns: Array
    degree: Array
    other: Array
    goal: Array
    scale: Array
    shift: Array


def solve_grid(grid: Grid, tolerance: float, max_sweeps: int) -> Answer:
    with jax.enable_x64(False):
        answer: Answer = _solve(grid, np.float32(tolerance), np.int32(max_sweeps))
    return answer


@jax.jit
def _solve(grid: Grid, tolerance: float, max_sweeps: int) -> Answer:
    grid = jax.tree.map(lambda x: x.astype(bool if x.dtype == bool else jnp.float32), grid)
    size, goals = grid.free.shape, grid.goals & grid.free
    height, width = size[0] + 2, size[1] + 2
    legal, turn = grid.moves()
    costs = jnp.broadcast_to(jnp.where(goals, grid.terminal_costs, grid.cost), size)
    degree = legal.sum(axis=0).astype(jnp.float32)
    cells = Cells(
        jnp.where(goals, 0, add_terms(legal[k].astype(jnp.int32) << k for k in range(8))),
        add_terms(turn[k].astype(jnp.int32) << 4 * k for k in range(8)),
        degree,
        (1 - grid.hp) / jnp.maximum(degree - 1, 1),
        goals,
        *_split(costs),
    )
    cells, step_cost, is_state = jax.tree.map(
        lambda x: jnp.pad(x, 1).ravel(),
        (cells, costs + grid.step_cost, list(jnp.moveaxis(jnp.atleast_3d(grid.is_state), -1, 0))),
    )
    inner = slice(width + 1, (height - 1) * width - 1)
    # With hp below 1/8, the preferred move's share is a difference of larger terms.
    rounding = ROUNDING * (jnp.maximum(1, 0.5 / grid.hp) if grid.inertia else 1)
    update = functools.partial(_update, hp=grid.hp, step_cost=grid.step_cost)

    def jacobi(z: Z) -> Z:
        return update(z, cells, (1, width), inner.start, inner.stop - inner.start)

    def there_and_back(z: Z, cells: Cells, strides: tuple[int, int], lines: int) -> Z:
        """Gauss-Seidel by lines, which carries values across the whole map in one pass."""
        length = max(strides)

        def line(index: Array, z: Z) -> Z:
            return update(
                z, cells, strides, (lines - abs(lines - 1 - index)) * length + 1, length - 2
            )

        result: Z = jax.lax.fori_loop(0, 2 * lines - 1, line, z)
        return result

    def transposed(tree: Any, rows: int) -> Any:
        return jax.tree.map(lambda x: x.reshape(rows, -1).T.ravel(), tree)

    def by_lines(z: Z) -> Z:
        z = transposed(there_and_back(z, cells, (1, width), size[0]), height)
        z = transposed(there_and_back(z, columns, (height, 1), size[1]), width)
        return z

    def all_at_once(z: Z) -> Z:
        z = jax.lax.fori_loop(0, JACOBI_SWEEPS, lambda _, z: jacobi(z), z)
        return z

    def sweep(z: Z) -> tuple[Z, Any]:
        z = jax.lax.platform_dependent(z, cpu=by_lines, default=all_at_once)
        new = jacobi(z)
        factor = _power_of_two(jnp.clip(z.exponent - new.exponent, -127, 64))
        changes = (
            jnp.where(state & (after > 0), abs(after / (before * factor) - 1), 0)
            for before, after, state in zip(z.mantissas, new.mantissas, is_state, strict=True)
        )
        counted = ~cells.goal & (new.exponent > ZERO)
        return new, certify(functools.reduce(jnp.maximum, changes), rounding, step_cost, counted)

    columns = transposed(cells, height)
    start = jnp.where(cells.goal, cells.scale, 0)
    start_z = Z([start] * len(is_state), jnp.where(start > 0, cells.shift, ZERO))
    usable = jnp.where(goals, (abs(costs) < LARGEST_COST) | (costs == jnp.inf), costs >= 0)
    valid = (
        jnp.all(~grid.free | (usable & (goals | (costs < LARGEST_COST))))
        & (grid.step_cost >= 0)
        & (grid.step_cost < LARGEST_COST)
        & ((abs(grid.hp - 0.5) <= 0.5 - HP_MARGIN) | (not grid.inertia))
    )
    z, status, bound = iterate(sweep, start_z, valid, tolerance, max_sweeps)
    exponent = z.exponent.astype(jnp.float32)
    v = jnp.stack([-jnp.log(mantissa) - exponent * math.log(2) for mantissa in z.mantissas], -1)
    v = jnp.where(goals[..., None], costs[..., None], v.reshape(height, width, -1)[1:-1, 1:-1])
    overflows = jnp.any((z.exponent > ZERO) & (z.exponent < ZERO // 2))
    v = jnp.where(grid.is_state, v.reshape(grid.shape), jnp.inf)
    return Answer(v, jnp.where(overflows, Status.INVALID, status), bound)


def _update(
    z: Z,
    cells: Cells,
    strides: tuple[int, int],
    start: Any,
    length: int,
    hp: Array,
    step_cost: Array,
) -> Z:
    """Apply the Bellman operator to `length` cells from `start`."""

    def read(values: Array, offset: int = 0) -> Array:
        return jax.lax.dynamic_slice_in_dim(
            values, start + offset, length, allow_negative_indices=False
        )

    def write(values: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(
            values, new, start, 0, allow_negative_indices=False
        )

    here = jax.tree.map(read, cells)
    offsets = [dx * strides[0] + dy * strides[1] for dx, dy in MOVES]
    scales, shifts = zip(
        *(_split(step_cost * float(distance)) for distance in LENGTHS[:2]), strict=True
    )
    exponents = [
        jnp.where(here.legal & 1 << move, read(z.exponent, offset) + shifts[move % 2], ZERO)
        for move, offset in enumerate(offsets)
    ]
    # The floor keeps an illegal move 128 below the top, where its weight is zero.
    top = jnp.stack(exponents).max(axis=0, initial=ZERO + 128)
    weights = [
        read(z.mantissas[move % len(z.mantissas)], offset)
        * scales[move % 2]
        / _power_of_two(jnp.minimum(top - exponents[move], 128))
        for move, offset in enumerate(offsets)
    ]
    whole = add_terms(weights)
    spill = (jax.lax.bitcast_convert_type(whole, jnp.int32) >> 23) - 127
    unit = jnp.where(whole > 0, _power_of_two(spill), 1)
    base = here.scale * jnp.where(here.goal, 1, whole * here.other) / unit
    boost = here.scale * jnp.where(whole > 0, hp - here.other, 0) / unit
    plain = jnp.where(
        here.goal, here.scale, here.scale * whole / (unit * jnp.maximum(here.degree, 1))
    )
    mantissas = []
    for move in range(len(z.mantissas)):
        turn, preferred = here.turns >> 4 * move & 15, weights[move]
        for eighths in (1, 2, 4, 6, 7) if move % 2 else (4,):
            preferred = jnp.where(turn == eighths, weights[(move + eighths) % 8], preferred)
        mantissas.append(jnp.where(turn == NO_PREFERENCE, plain, base + boost * preferred))
    exponent = jnp.where(whole > 0, jnp.maximum(top + spill + here.shift, ZERO + 1), ZERO)
    exponent = jnp.where(here.goal, here.shift, exponent)
    result: Z = jax.tree.map(write, z, Z(mantissas, exponent))
    return result


def _split(cost: Array) -> tuple[Array, Array]:
    """exp(−cost) as a mantissa and a power of two."""
    power = -cost / math.log(2)
    whole, finite = jnp.round(power), jnp.isfinite(cost)
    return (
        jnp.where(finite, jnp.exp2(power - whole), 0),
        jnp.where(finite, whole, ZERO).astype(jnp.int32),
    )


def _power_of_two(exponent: Array) -> Array:
    """For exponents from -127, which gives zero, to 128, which gives infinity."""
    return jax.lax.bitcast_convert_type(exponent + 127 << 23, jnp.float32)

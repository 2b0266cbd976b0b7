"""Loops and branches whose lanes diverge, and tables that are updated in place inside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.llvm_backend.comparison import LANE_COUNTS, assert_matches_xla, trace_program

RUN_COUNT = 21


def count_collatz_steps(table, n):
    def take_step(carry):
        n, table = carry
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), table.at[n % 50].add(1)

    return lax.while_loop(lambda carry: carry[0] > 1, take_step, (n, table))


def nest_divergent_loops(table, n):
    def visit_row(i, table):
        return lax.fori_loop(0, (n + i) % 4, lambda j, x: x.at[(i + j * n) % len(x)].add(j), table)

    return lax.cond(n % 3 > 0, lambda: lax.fori_loop(0, n % 7, visit_row, table), lambda: -table)


def switch_between_updates(table, n):
    branches = [
        lambda x: (x, 0),
        lambda x: (x.at[n].set(9), x[1]),
        lambda x: (x[::-1], x.sum()),
        lambda x: (jnp.zeros_like(x), n),
    ]
    return lax.fori_loop(
        0, n % 9, lambda i, c: lax.switch((n + i) % 5 - 1, branches, c[0] + c[1]), (table, 0)
    )


def skip_an_endless_loop(table, n):
    def loop_forever():
        return lax.while_loop(lambda i: i >= 0, lambda i: i % 5 + 1, 0)

    return lax.cond(n < 0, loop_forever, lambda: n)


def scan_in_both_directions(table, n):
    def take_step(carry, x):
        total, table = carry
        return (total + x, table.at[(x + n) % len(table)].add(total % 3)), (total, table[:2], table)

    forward = lax.scan(take_step, (n, table), table)
    return (
        forward,
        lax.scan(take_step, (n, table), table[:3], reverse=True),
        lax.map(abs, table[:0]),
    )


def swap_and_shift_carries(table, n):
    def take_step(i, carry):
        a, b, c, d = carry
        return b, a, jnp.roll(c, 1) + a, c - d[::-1]

    return lax.fori_loop(0, n % 5, take_step, (table, table * 2, table, table))


def read_old_versions(table, n):
    def take_step(i, carry):
        old, total = carry
        new = old.at[(n + i) % len(old)].add(5).at[i].set(total)
        total += old[(n + i) % len(old)] - new[n % len(old)] + old[1:4].sum()
        return jnp.where((n + i) % 3 == 0, new, old.at[n % 5].multiply(2)), total % 11

    return lax.fori_loop(0, n % 13, take_step, (table, 0)), table


def scatter_a_table_into_itself(table, n):
    def take_step(i, table):
        return table.at[table[::-1][:40] + n % 3].add(table[:40]) % 7

    return lax.fori_loop(0, n % 4, take_step, table)


def pick_a_costly_operand(table, n):
    def take_step(i, carry):
        table, state = carry
        key = jax.random.key(state)
        fresh = table[jax.random.randint(key, (), 0, len(table))], jax.random.bits(key) >> 9
        table = table.at[i % len(table)].add(state % 5)
        is_done = (state + i) % 11 == 0
        return table, jnp.where(is_done, fresh[0], state + 1) + jnp.where(
            is_done, fresh[1], 0
        ).astype(int)

    return lax.fori_loop(0, 30, take_step, (table, n))


def branch_on_a_shared_value(table, n):
    def take_step(i, table):
        return lax.cond(
            i % 3 == 0, lambda: table.at[n].add(i), lambda: table + jnp.arange(len(table))
        )

    counts = lax.fori_loop(0, 40, lambda i, x: x.at[i * i % 30].add(1), jnp.zeros(30, int))
    return lax.fori_loop(0, 50, take_step, table), counts[n % 30]


@pytest.mark.parametrize("size", [6, 50, 700])
@pytest.mark.parametrize(
    "function",
    [
        count_collatz_steps,
        nest_divergent_loops,
        switch_between_updates,
        scan_in_both_directions,
        swap_and_shift_carries,
        read_old_versions,
        scatter_a_table_into_itself,
        pick_a_costly_operand,
        branch_on_a_shared_value,
    ],
)
def test_control_flow_matches_xla(function, size):
    random = np.random.default_rng(size)
    table, n = (
        random.integers(9, size=(RUN_COUNT, size), dtype=np.int32),
        random.permutation(RUN_COUNT),
    )
    lane_counts = LANE_COUNTS if size == 50 else (8,)
    assert_matches_xla(function, table, np.int32(n), lane_counts=lane_counts, donate=size != 6)


@pytest.mark.parametrize("lane_count", LANE_COUNTS)
def test_a_loop_that_no_run_enters_is_skipped(lane_count):
    n = np.arange(RUN_COUNT, dtype=np.int32)
    kernel = trace_program(skip_an_endless_loop, n, n).compile_for_cpu(lane_count)
    np.testing.assert_array_equal(kernel([n.copy(), n.copy()], RUN_COUNT), [n])


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i: x.at[i].add(x[i + 1]),
        lambda x, i: x.at[i].add(1).at[i + 1].set(x[i]),
        lambda x, i: jnp.where(x[i] > 0, x.at[i].set(0), x),
        lambda x, i: lax.cond(x[i] > 0, lambda: x.at[i].set(0), lambda: x),
        lambda x, i: lax.fori_loop(0, i, lambda j, y: y.at[j].add(1), x),
        lambda x, i: x.at[i + jnp.arange(99)].add(x[:99]),
        lambda x, i: (0.9 * x).at[i].set(1),
    ],
)
def test_a_donated_table_is_updated_in_place(update):
    table = np.ones((3, 100_000), np.float32)

    def run_steps(table, count):
        return lax.fori_loop(0, count, lambda i, x: update(x, i), table)

    program, counts = trace_program(run_steps, table, np.int32([2, 3, 4])), np.int32([2, 3, 4])
    expected = jax.vmap(run_steps)(table.copy(), counts).block_until_ready()
    module = program.emit_cpu_module(8)
    # The scratch memory holds at most the table's own interleaved copy.
    assert module.scratch_bytes - sum(32 * buffer.size for buffer in module.staged) < 100_000
    (result,) = program.compile_for_cpu(8)([table, counts], 3)
    assert np.shares_memory(result, table)
    np.testing.assert_allclose(result, expected, 1e-6)

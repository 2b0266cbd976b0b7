"""Seeded random programs on integers, whose results are exact, against XLA.

A program is a list of instructions over three arrays and three scalars, with nested control flow.
"""

import functools
import os

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from fmdp_jax.llvm_backend.builder import Builder
from fmdp_jax.llvm_backend.folding import cast_number, fold_constants
from fmdp_jax.llvm_backend.ir import ACTIVE_BUILDER, Value
from tests.llvm_backend.comparison import LANE_COUNTS, assert_matches_xla

EXAMPLE_COUNT = int(os.environ.get("FMDP_TEST_EXAMPLES", "40"))

# From two arrays, two scalars and a constant, to a scalar or to an array.
SCALAR_FUNCTIONS = [
    lambda a, b, i, j, k: i + j * k,
    lambda a, b, i, j, k: (i ^ k) % len(a),
    lambda a, b, i, j, k: i // j + (j << k),
    lambda a, b, i, j, k: jnp.clip(i, -k, k + 3) * 3 - 2,
    lambda a, b, i, j, k: jnp.where(i > j, a[i], b[j & 7]),
    lambda a, b, i, j, k: a[i % len(a)] - b[k],
    lambda a, b, i, j, k: (a * b).sum(),
    lambda a, b, i, j, k: (a - b).argmax(),
    lambda a, b, i, j, k: a.reshape(-1, 2)[i].max(),
    lambda a, b, i, j, k: i.astype(jnp.int8).astype(jnp.uint16).astype(jnp.int32) >> 2,
    lambda a, b, i, j, k: jnp.where(i % 3 == 0, a[b[a[b[a[b[a[j]]]]]]], i),
    lambda a, b, i, j, k: jnp.int32(k),
]
ARRAY_FUNCTIONS = [
    lambda a, b, i, j, k: b,
    lambda a, b, i, j, k: a + b * i,
    lambda a, b, i, j, k: (a[::-1] - b) % 13,
    lambda a, b, i, j, k: a.at[i].set(j),
    lambda a, b, i, j, k: a.at[i % len(a)].add(b[j]),
    lambda a, b, i, j, k: a.at[b[:3]].add(a[:3] + k),
    lambda a, b, i, j, k: a.at[b % len(a)].max(a - k),
    lambda a, b, i, j, k: a.reshape(-1, 2).at[i % len(a)].set(b[:2]).ravel(),
    lambda a, b, i, j, k: jnp.where(i < j, a.at[j % len(a)].add(k), a),
    lambda a, b, i, j, k: jnp.where(i % 2 == 0, a, b),
    lambda a, b, i, j, k: jnp.where(a > k, a, b[i]),
    lambda a, b, i, j, k: a[b],
    lambda a, b, i, j, k: a.reshape(2, -1).T.ravel(),
    lambda a, b, i, j, k: jnp.concatenate([a[1:], i[None]]),
    lambda a, b, i, j, k: lax.dynamic_update_slice(a, b[:3], (i,)),
    lambda a, b, i, j, k: jnp.cumsum(a),
    lambda a, b, i, j, k: jnp.full_like(a, i),
    lambda a, b, i, j, k: jnp.arange(len(a)) * k,
]

REGISTER = st.integers(0, 2)
ASSIGNMENTS = st.tuples(
    st.sampled_from(["scalar", "array", "array"]),
    st.integers(0, len(SCALAR_FUNCTIONS) * len(ARRAY_FUNCTIONS)),
    st.tuples(*[REGISTER] * 5),
    st.integers(0, 5),
)


def build_blocks(depth):
    instructions = ASSIGNMENTS
    if depth:
        inner, kinds = build_blocks(depth - 1), st.sampled_from(["cond", "while", "fori", "scan"])
        instructions |= st.tuples(kinds, REGISTER, inner, inner)
    return st.lists(instructions, min_size=depth, max_size=4 + depth)


def run_block(block, state):
    for kind, *fields in block:
        arrays, scalars = map(list, state)
        if kind in ("scalar", "array"):
            number, (target, a, b, i, j), constant = fields
            functions, registers = (
                (SCALAR_FUNCTIONS, scalars) if kind == "scalar" else (ARRAY_FUNCTIONS, arrays)
            )
            function = functions[number % len(functions)]
            registers[target] = function(arrays[a], arrays[b], scalars[i], scalars[j], constant)
            state = arrays, scalars
            continue
        register, first, second = fields

        def run_iteration(item, state, block=first):
            return run_block(block, (state[0], [item, *state[1][1:]]))

        if kind == "cond":
            branches = (functools.partial(run_block, x) for x in (first, second))
            state = lax.cond(scalars[register] % 2 == 0, *branches, state)
        elif kind == "scan":
            state, items = lax.scan(
                lambda x, item: (run_iteration(item, x), x[1][1]), state, arrays[register][:4]
            )
            state[1][register] += items.sum()
        else:
            count = scalars[register] % 4 if kind == "while" else 2 + register
            state = lax.fori_loop(0, count, run_iteration, state)
    return state


@settings(max_examples=EXAMPLE_COUNT, derandomize=True, deadline=None, database=None)
@given(
    build_blocks(2),
    st.sampled_from([6, 18, 40, 230]),
    st.sampled_from(LANE_COUNTS),
    st.sets(st.integers(1, 4)),
    st.booleans(),
)
def test_random_programs_match_xla(block, size, lane_count, shared, donate):
    random = np.random.default_rng(size)
    shapes = [(size,)] * 3 + [()] * 3
    arguments = [
        np.asarray(random.integers(-3, size + 3, shape if n in shared else (11, *shape)), np.int32)
        for n, shape in enumerate(shapes)
    ]

    def run_program(*registers):
        return run_block(block, (list(registers[:3]), list(registers[3:])))

    assert_matches_xla(
        run_program, *arguments, shared=shared, lane_counts=(lane_count,), donate=donate
    )


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [
            "add",
            "sub",
            "mul",
            "div",
            "rem",
            "and",
            "or",
            "xor",
            "shl",
            "shr",
            "min",
            "max",
            "eq",
            "lt",
            "le",
        ]
    ),
    st.sampled_from([np.int8, np.uint8]).map(np.dtype),
    st.lists(st.integers(-128, 255) | st.integers(-2, 9), min_size=6, max_size=6),
)
def test_an_inferred_range_holds_every_result(operation, dtype, numbers):
    """Bounds checks are omitted on the strength of these ranges."""
    numbers, builder = [cast_number(number, dtype) for number in numbers], Builder()
    triples = sorted(numbers[:3]), sorted(numbers[3:])
    operands = [Value("load", dtype, (), builder.root, (low, high)) for low, _, high in triples]
    token = ACTIVE_BUILDER.set(builder)
    result = builder.apply(operation, *operands)
    ACTIVE_BUILDER.reset(token)
    for left in triples[0]:
        for right in triples[1]:
            if operation not in ("shl", "shr") or 0 <= right < 8:
                constants = [builder.create_constant(number, dtype) for number in (left, right)]
                number = cast_number(
                    fold_constants(operation, constants, result.dtype), result.dtype
                )
                assert result.low <= number <= result.high

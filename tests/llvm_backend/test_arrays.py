"""Shape, indexing, reduction and random primitives against XLA, unrolled and as loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.llvm_backend.comparison import LANE_COUNTS, assert_matches_xla, run_on_llvm

RUN_COUNT = 19
# In registers; in memory but unrolled; in loops with a remainder.
SHAPES = [(2, 3), (5, 7), (37, 19)]


def draw_array(shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(-4, 5, (RUN_COUNT, *shape)).astype(dtype) + dtype(0)


def draw_indices(shape):
    """Indices in bounds, negative, just beyond the bounds and far beyond."""
    random = np.random.default_rng(1)
    indices = random.integers(-max(shape) - 2, max(shape) + 2, (RUN_COUNT, 40))
    extremes = random.choice([-(2**31), 2**31 - 1, 2**30], indices.shape)
    return np.where(random.random(indices.shape) < 0.1, extremes, indices).astype(np.int32)


def rearrange(x):
    return [
        (x.T, x[::-1], x[1:, ::2], x.T.reshape(x.shape), (x + 1).reshape(-1, 1, len(x))),
        (lax.reshape(x, (x.size,), (1, 0)), jnp.tile(x, (2, 3)), x[:, None, :] * x[None]),
        (
            jnp.concatenate([x, -x[:1], x[:0]]),
            jnp.stack([x, x * 2], 1),
            jnp.unstack(x, axis=1)[1:3],
        ),
        (jnp.split(x, [1], 1), jnp.pad(x, 1), lax.pad(x, x[0, 0], [(-1, 2, 1), (2, -2, 2)])),
        (jnp.roll(x, 2), jnp.tril(x), jnp.eye(*x.shape), x + jnp.empty_like(x) * 0, x[:0].sum(0)),
        (lax.broadcast_in_dim(x, (x.shape[1], 2, len(x)), (2, 0)), jnp.pad(x[0, 0], 0)),
    ]


def reduce_axes(x):
    functions = [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.all, jnp.any]
    signs, bits = jnp.where(x > 0, 1, -1).astype(x.dtype), x.astype(jnp.int32)
    return [
        [function(x, axis) for function in functions for axis in (0, 1, None)],
        [
            f(x, 1, reverse)
            for f in (lax.cumsum, lax.cummax, lax.cummin)
            for reverse in (False, True)
        ],
        (
            signs.prod(0),
            lax.cumprod(signs, 0),
            lax.reduce_xor(bits, (0,)),
            lax.reduce_and(bits, (1,)),
        ),
    ]


def multiply_matrices(x):
    batched = jnp.stack([x, x[::-1] + 1])
    return (
        x @ x.T,
        x[0] @ x[1],
        x.T @ x[:, 0],
        jnp.einsum("bij,bkj->ibk", batched, batched),
        jnp.vdot(x, x),
    )


def sort_axes(x):
    pairs = lax.sort((x, x[::-1], jnp.arange(x.size).reshape(x.shape)), 0, num_keys=2)
    return (
        jnp.sort(x),
        jnp.argsort(x, 0),
        pairs,
        lax.top_k(x, 2),
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("function", [rearrange, reduce_axes, multiply_matrices, sort_axes])
def test_array_functions_match_xla(function, shape):
    lane_counts = LANE_COUNTS if shape == (5, 7) else (8,)
    assert_matches_xla(function, draw_array(shape, np.int32), lane_counts=lane_counts)
    assert_matches_xla(function, draw_array(shape), rtol=0)


def test_reductions_and_sorts_order_nan_and_zeros_as_xla_does():
    cases = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1])
    x = np.random.default_rng(0).choice(cases, (200, 4))

    def reduce_row(x):
        # XLA leaves the sign of an extreme zero to its vectoriser.
        extremes = jnp.stack([x.max(), x.min()])
        extremes = jnp.where(extremes == 0, 0, extremes)
        return extremes, x.argmax(), x.argmin(), jnp.argsort(x), lax.top_k(x, 3)

    assert_matches_xla(reduce_row, x, lane_counts=LANE_COUNTS)


def gather_elements(x, i):
    reads = [
        x[i[0]],
        x[:, i[1]],
        x[i[2], i[3]],
        x[i[:3]],
        x[i[:20], i[20:]],
        x[i[:2, None], i[2:5]],
    ]
    return [
        reads,
        [x.at[i[:6]].get(mode=mode) for mode in ("clip", "fill")],
        (
            x.at[i[0], i[:4]].get(mode="fill", fill_value=1),
            x[i[0].astype(jnp.uint32)],
            x[i[:2].astype(jnp.uint8)],
        ),
        (lax.dynamic_slice(x, (i[0], i[1]), (2, 2)), jnp.take_along_axis(x, i[: len(x), None], 1)),
        (jax.vmap(lambda row, j: row[j])(x, i[: len(x)]), jnp.asarray(np.arange(99) ** 2)[i]),
    ]


def scatter_elements(x, i):
    updates = jnp.arange(20).astype(x.dtype)
    operations = ("set", "max", "min", "add", "multiply", "subtract")[: 3 if x.dtype == bool else 6]
    return [
        [getattr(x.at[i[0], i[1]], name)(x[0, 1]) for name in operations],
        [x.at[i[:20], i[20:]].max(updates, mode=mode) for mode in ("clip", "drop")],
        (
            x.at[i[0]].set(x[1]),
            x.at[:, i[1]].set(x[:, 0]),
            x.at[i[:3]].max(x[0]),
            x.at[i[0]].apply(jnp.flip),
        ),
        (lax.dynamic_update_slice(x, x[:2, 1:], (i[0], i[1])), x.at[i[:20], i[20:]].set(updates)),
        jax.vmap(lambda row, j: row.at[j].set(row[0]))(x, i[: len(x)]),
    ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.int16])
@pytest.mark.parametrize("function", [gather_elements, scatter_elements])
def test_indexing_matches_xla_in_and_out_of_bounds(function, dtype, shape):
    lane_counts = LANE_COUNTS if (shape, dtype) == ((5, 7), np.float32) else (8,)
    assert_matches_xla(
        function, draw_array(shape, dtype), draw_indices(shape), lane_counts=lane_counts
    )


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6, 7, 8, 11])
def test_rows_of_a_table_are_transposed_at_every_lane_count(length):
    table = np.random.default_rng(0).normal(size=(RUN_COUNT, 500, length)).astype(np.float32)
    rows = np.random.default_rng(1).integers(0, 600, RUN_COUNT, np.int32)

    def read_rows(table, shared_table, row):
        return table[row], shared_table[row], table[row // 2, ::2], table[row // 3, 1:]

    assert_matches_xla(read_rows, table, table[0], rows, shared=(1,), lane_counts=LANE_COUNTS)


@pytest.mark.parametrize("shape", [(), (3,), (7, 9)])
def test_random_numbers_match_xla(shape):
    random = jax.random

    def draw_exactly(seed, words):
        key, keys = random.key(seed), random.split(random.wrap_key_data(words), (2, 9))
        folded = jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(20))
        chosen = jnp.where(seed > 0, keys[1, seed % 9], folded.at[seed % 20].set(key)[3])
        return [
            [random.bits(key, shape, dtype) for dtype in (jnp.uint8, jnp.uint16, jnp.uint32)],
            [random.key_data(x) for x in (keys, folded, chosen, random.split(random.key(7)))],
            (random.uniform(chosen, shape), random.randint(key, shape, -3, seed % 50)),
            (
                random.bernoulli(key, 0.3, shape),
                random.permutation(key, 9),
                random.uniform(words, shape),
            ),
        ]

    def draw_approximately(seed):
        key, logits = random.key(seed), jnp.arange(5.0)
        return [
            [draw(key, shape) for draw in (random.normal, random.exponential, random.gumbel)],
            (
                random.truncated_normal(key, -2, 2, shape),
                random.categorical(key, logits, shape=shape),
            ),
            random.choice(key, 5, shape, p=logits / 10),
        ]

    seeds = np.arange(-9, 10, dtype=np.int32) * 99_991
    words = np.random.default_rng(0).integers(2**32, size=(RUN_COUNT, 2), dtype=np.uint32)
    assert_matches_xla(draw_exactly, seeds, words, lane_counts=LANE_COUNTS if shape == () else (8,))
    assert_matches_xla(draw_approximately, seeds, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop", "adagrad", "lamb"])
def test_training_a_network_with_optax_matches_xla(name):
    schedule = optax.cosine_decay_schedule(0.01, 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), getattr(optax, name)(schedule))

    def train_network(hidden, output, batches):
        def compute_loss(parameters, x):
            return ((jnp.tanh(x @ parameters[0]) @ parameters[1] - x[:, 0]) ** 2).mean()

        def take_step(carry, x):
            loss, gradient = jax.value_and_grad(compute_loss)(carry[0], x)
            updates, state = optimizer.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), loss

        return lax.scan(take_step, ((hidden, output), optimizer.init((hidden, output))), batches)

    random = np.random.default_rng(0)
    arrays = (random.normal(size=(5, *x)).astype(np.float32) for x in [(4, 18), (18,), (6, 3, 4)])
    assert_matches_xla(train_network, *arrays, rtol=2e-3, atol=1e-4)


def test_a_sum_runs_in_index_order_whatever_its_padding():
    x = np.random.default_rng(0).normal(size=(RUN_COUNT, 13)).astype(np.float32)
    sums = run_on_llvm(lambda x: [jnp.pad(x, (0, count)).sum() for count in (0, 9, 999)], x)
    np.testing.assert_array_equal(sums, [np.add.accumulate(x, axis=1)[:, -1]] * 3)

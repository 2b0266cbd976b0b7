"""Small array functions that environments, learners and planners share."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# The largest float32 below 1. Its product with a positive number is below that number.
BELOW_ONE = 1 - 2.0**-24


def add_terms(terms: Iterable[Any]) -> Array:
    result: Array = functools.reduce(operator.add, terms)
    return result


def reduce_in_order[T](function: Callable[..., T], initial: T, *arrays: Array) -> T:
    """`functools.reduce` over the first axis of `arrays`."""
    return jax.lax.scan(lambda x, rows: (function(x, *rows), None), initial, arrays, unroll=16)[0]


@jax.jit
def sum_in_order(terms: Array) -> Array:
    """The sum over the first axis.

    Unlike that of `jnp.sum`, its rounding depends neither on the batch size nor on trailing zeros.
    """
    return reduce_in_order(operator.add, terms[0], terms[1:])


def take_rows(table: ArrayLike, indices: ArrayLike) -> Array:
    """`table[indices]`, where `table` may be a NumPy array and `indices` traced."""
    return jnp.take(table, indices, axis=0, mode="clip")


def select_tree[T](mask: Array, if_true: T, if_false: T) -> T:
    """`where` on every leaf. `mask` matches the leading axes of `if_false`."""
    selected: T = jax.tree.map(
        lambda x, y: jnp.where(jnp.expand_dims(mask, range(mask.ndim, y.ndim)), x, y),
        if_true,
        if_false,
    )
    return selected


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_key(leaf: Any) -> Any:
    """A random key's bits, or any other array unchanged."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def cast_to_float64(leaf: Any) -> np.ndarray:
    """A host array, in float64 if it holds floats."""
    array = np.asarray(leaf)
    return array.astype(float, copy=False) if array.dtype.kind == "f" else array


def sample_integer(uniform: ArrayLike, count: ArrayLike) -> Array:
    """The integer in `range(count)` that a uniform number falls on."""
    return jnp.minimum(jnp.multiply(uniform, count).astype(jnp.int32), jnp.subtract(count, 1))


def sample_index(weights: Array, uniform: Array) -> Array:
    """The index that a uniform number falls on, in proportion to non-negative `weights`."""
    # Unlike `jnp.cumsum`, a sequential sum stays level across zeros, which are then never drawn.
    total, sums = jax.lax.scan(lambda x, y: (x + y, x + y), jnp.float32(0), weights, unroll=16)
    return (sums[:-1] <= jnp.minimum(uniform, BELOW_ONE) * total).sum(dtype=jnp.int32)


def search_range(limits: Array, first: Array, end: Array, max_length: int, value: Array) -> Array:
    """`first`, plus how many of the ascending `limits[first:end]` are at most `value`."""
    for power in reversed(range(max_length.bit_length())):
        probe = jnp.minimum(first + 2**power, end)
        first = jnp.where(take_rows(limits, probe - 1) <= value, probe, first)
    return first

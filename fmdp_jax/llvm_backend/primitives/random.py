"""JAX's Threefry keys, which give the same bits here as under XLA."""

import jax

from fmdp_jax.llvm_backend.arrays import Array, Index, Lazy, ravel_index
from fmdp_jax.llvm_backend.frames import Frame, count_reads_by_size, register_rule
from fmdp_jax.llvm_backend.graph import Equation
from fmdp_jax.llvm_backend.ir import (
    KEY,
    UINT32,
    Value,
    apply_operation,
    create_constant,
    get_builder,
    is_equal,
    select_value,
)
from fmdp_jax.llvm_backend.primitives.elementwise import map_elements

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA
HASH_COST = 100


def hash_counter(first: Value, second: Value, left: Value, right: Value) -> tuple[Value, Value]:
    """Threefry-2x32 (Salmon et al., 2011) of the counter (left, right) under (first, second)."""
    schedule = (first, second, first ^ second ^ PARITY)
    left, right = left + first, right + second
    for group in range(1, 6):
        for bit_count in ROTATIONS[1 - group % 2]:
            left += right
            right = _rotate_left(right, bit_count) ^ left
        left, right = left + schedule[group % 3], right + (schedule[(group + 1) % 3] + group)
    return left, right


def _rotate_left(x: Value, bit_count: int) -> Value:
    if x.is_constant:
        return x << bit_count | x >> 32 - bit_count
    return apply_operation("rotate", x, bit_count)


def _pack_key(first: Value, second: Value) -> Value:
    return get_builder().apply("pack", first, second, dtype=KEY)


def _unpack_key(key: Value) -> list[Value]:
    return [get_builder().apply("word", key, index, dtype=UINT32) for index in (0, 1)]


def _hash_number(key: Value, number: Value | int) -> tuple[Value, Value]:
    zero = create_constant(0, UINT32)
    counter = number.astype(UINT32) if isinstance(number, Value) else zero + number
    first, second = _unpack_key(key)
    return hash_counter(first, second, zero, counter)


@register_rule("threefry2x32", count_reads=count_reads_by_size)
def lower_threefry(frame: Frame, equation: Equation, *operands: Array) -> list[Array]:
    return [
        map_elements(output, lambda *x, word=word: hash_counter(*x)[word], operands, HASH_COST)
        for word, output in enumerate(equation.outputs)
    ]


@register_rule("random_seed")
def lower_seed(frame: Frame, equation: Equation, seeds: Array) -> Array:
    zero = create_constant(0, UINT32)
    return map_elements(equation.outputs[0], lambda x: _pack_key(zero, x.astype(UINT32)), [seeds])


@register_rule("random_fold_in", count_reads=count_reads_by_size)
def lower_fold_in(frame: Frame, equation: Equation, *operands: Array) -> Array:
    return map_elements(
        equation.outputs[0], lambda *x: _pack_key(*_hash_number(*x)), operands, HASH_COST
    )


@register_rule("random_wrap")
def lower_wrap(frame: Frame, equation: Equation, words: Array) -> Array:
    def read_key(index: Index) -> Value:
        return _pack_key(words.read((*index, 0)), words.read((*index, 1)))

    return Lazy(equation.outputs[0].shape, KEY, read_key, [words, words])


@register_rule("random_unwrap", count_reads=count_reads_by_size)
def lower_unwrap(frame: Frame, equation: Equation, keys: Array) -> Array:
    def read_word(index: Index) -> Value:
        return select_value(is_equal(index[-1], 0), *_unpack_key(keys.read(index[:-1])))

    return Lazy(equation.outputs[0].shape, UINT32, read_word, [keys], 1)


def _find_unsupported_draw(equation: Equation) -> str | None:
    if not jax.config.jax_threefry_partitionable:
        return "with jax_threefry_partitionable=False"
    is_plain = len(equation.outputs) == 1 and "order" not in equation.parameters
    return None if is_plain else "with several streams or a given order"


@register_rule(
    "random_bits",
    "random_split",
    count_reads=count_reads_by_size,
    find_unsupported=_find_unsupported_draw,
)
def lower_draw(frame: Frame, equation: Equation, keys: Array) -> Array:
    """Each element is the hash of its own offset: both words for a key, else their xor."""
    (output,), key_rank = equation.outputs, len(keys.shape)

    def read_element(index: Index) -> Value:
        offset = ravel_index(index[key_rank:], output.shape[key_rank:])
        left, right = _hash_number(keys.read(index[:key_rank]), offset)
        return (
            _pack_key(left, right) if output.dtype == KEY else (left ^ right).astype(output.dtype)
        )

    return Lazy(output.shape, output.dtype, read_element, [keys], HASH_COST)

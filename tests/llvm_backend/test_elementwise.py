"""Each elementwise primitive against XLA, on every pair of edge cases and on random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.llvm_backend.comparison import (
    LANE_COUNTS,
    assert_identical,
    assert_matches_xla,
    run_on_llvm,
    run_on_xla,
)

INTEGER_DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
DTYPES = [np.bool_, *INTEGER_DTYPES, np.float32]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.min, lax.max]
BITWISE = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, y: ~x]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem]
UNARY = [lax.neg, lax.sign, jnp.abs, lax.square, lambda x: x**3, lambda x: x**0]


def list_edge_cases(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype == np.float32:
        magnitudes = [0, 2e-38, 1e-7, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 127.5, 255.5, 256, 65536]
        magnitudes += [8388609, 2**31 - 128, 2**31, 2**32, 3e38, np.inf]
        return np.float32([*magnitudes, *(-float(x) for x in magnitudes), np.nan])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, high - 1, high]
    return np.unique(np.array(numbers).astype(dtype))


def list_pairs(dtype):
    random, cases = np.random.default_rng(0), list_edge_cases(dtype)
    noise = (
        random.normal(0, 9, (2, 99))
        if dtype == np.float32
        else random.integers(2**32, size=(2, 99))
    )
    return np.hstack([np.reshape(np.meshgrid(cases, cases), (2, -1)), noise.astype(dtype)])


def list_exact_functions(dtype):
    if dtype == np.bool_:
        return [*COMPARISONS, *BITWISE, jnp.add, jnp.multiply]
    unary = [*UNARY, lax.population_count, lax.clz]
    binary = [*COMPARISONS, *ARITHMETIC, *BITWISE, *SHIFTS, jnp.floor_divide, jnp.remainder]
    if dtype == np.float32:
        unary = [*UNARY, lax.floor, lax.ceil, lax.round, jnp.round, lax.sqrt, lax.is_finite]
        unary.append(lambda x: x**-2)
        binary = [*COMPARISONS, *ARITHMETIC, lax.nextafter]
    return [
        *binary,
        lambda x, y: lax.clamp(y, x, 3 + 0 * y),
        *(lambda x, y, f=f: f(x) for f in unary),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_functions_match_xla(dtype):
    def apply_functions(x, y):
        conversions = [x.astype(target) for target in DTYPES]
        return [function(x, y) for function in list_exact_functions(dtype)], conversions

    assert_matches_xla(apply_functions, *list_pairs(dtype), lane_counts=LANE_COUNTS)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int32, np.uint32, np.float32])
def test_constant_operands_give_the_results_of_variables(dtype):
    """Constants take other paths: they are folded, and their ranges remove checks."""
    cases, functions = list_edge_cases(dtype), list_exact_functions(dtype)
    constants = cases[:: 1 + len(cases) // 8]
    constants = (
        np.append(constants, np.float32([-0.0, np.inf, -np.inf, np.nan]))
        if dtype == np.float32
        else constants
    )

    def apply_functions(x, constants):
        pairs = [(jnp.full_like(constants, x), constants), (constants, jnp.full_like(constants, x))]
        pairs.append((constants, constants[::-1]))
        converted = [lax.convert_element_type(constants, target) for target in DTYPES]
        return [function(*pair) for function in functions for pair in pairs], converted

    folded = run_on_llvm(lambda x: apply_functions(x, jnp.asarray(constants)), cases)
    for actual, expected in zip(
        folded, run_on_llvm(apply_functions, cases, constants, shared=(1,)), strict=True
    ):
        assert_identical(actual, expected)


def test_bitcasts_selects_and_total_order_match_xla():
    def apply_functions(x, y, which):
        bits = lax.bitcast_convert_type(x, jnp.int32)
        order = [getattr(lax, f"{name}_to_p").bind(x, y) for name in ("lt", "le", "eq")]
        restored = lax.bitcast_convert_type(bits.astype(jnp.uint32), jnp.float32)
        return bits, restored, order, lax.select_n(which, x, y, -x), lax.select(x < y, x, y)

    x, y = list_pairs(np.float32)
    assert_matches_xla(apply_functions, x, y, np.arange(len(x), dtype=np.int32) % 3)


def test_subnormals_are_flushed_as_in_xla_and_only_inside_a_kernel():
    x = np.float32([1e-39, -1e-39, 2e-38, -2e-38])
    assert_matches_xla(lambda x, y: (x * y, x + x, x > 0), x, np.full(4, 0.25, np.float32))
    assert (x * np.float32(0.25)).all()


# Each function, its float64 reference, and the greatest error in units in the last place.
APPROXIMATIONS = {
    "exp": (lax.exp, np.exp, 2),
    "exp2": (lax.exp2, np.exp2, 2),
    "expm1": (lax.expm1, np.expm1, 3),
    "log": (lax.log, np.log, 2),
    "log2": (jnp.log2, np.log2, 2),
    "log1p": (lax.log1p, np.log1p, 2),
    "logistic": (lax.logistic, scipy.special.expit, 3),
    "tanh": (lax.tanh, np.tanh, 4),
    "sinh": (lax.sinh, np.sinh, 4),
    "cosh": (lax.cosh, np.cosh, 4),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "cbrt": (lax.cbrt, np.cbrt, 2),
    "sin": (lax.sin, np.sin, 2),
    "cos": (lax.cos, np.cos, 2),
    "tan": (lax.tan, np.tan, 4),
    "atan": (lax.atan, np.arctan, 2),
    "asin": (lax.asin, np.arcsin, 3),
    "acos": (lax.acos, np.arccos, 3),
    "erf": (lax.erf, scipy.special.erf, 1),
    "erf_inv": (lax.erf_inv, scipy.special.erfinv, 70),
}


def assert_within_ulps(actual, expected, ulps):
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.float32)
        is_normal = np.isfinite(rounded) & (abs(rounded) > 3e-38)
        errors = abs(actual - expected)[is_normal] / np.spacing(abs(rounded[is_normal]))
    assert errors.max() <= ulps
    np.testing.assert_allclose(actual[~is_normal], rounded[~is_normal], 0, 3e-38)


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_elementary_functions_are_accurate(name):
    function, reference, ulps = APPROXIMATIONS[name]
    random = np.random.default_rng(0)
    any_magnitude = random.choice([-1, 1], 50_000) * 10 ** random.uniform(-37, 38, 50_000)
    ordinary = random.uniform(-1, 1, (3, 50_000)) * [[1], [10], [130]]
    edge_cases = list_edge_cases(np.float32)
    x = np.float32([*edge_cases, *any_magnitude, *ordinary.ravel()])
    (actual,) = run_on_llvm(function, x, lane_counts=(1, 8))
    with np.errstate(all="ignore"):
        assert_within_ulps(actual, reference(x.astype(float)), ulps)
    # Where XLA's result is a zero, an infinity or a NaN, so is ours, with the same sign.
    (expected,), actual = run_on_xla(function, edge_cases), actual[: len(edge_cases)]
    is_special = (~np.isfinite(expected) | (expected == 0)) & (abs(edge_cases) != np.float32(2e-38))
    assert_identical(actual[is_special], expected[is_special])


@pytest.mark.parametrize(("function", "reference"), [(lax.pow, np.power), (lax.atan2, np.arctan2)])
def test_binary_functions_are_accurate(function, reference):
    x, y = np.hstack([list_pairs(np.float32), np.random.default_rng(1).normal(5, 9, (2, 50_000))])
    x, y = np.float32(x), np.float32(y)
    (actual,) = run_on_llvm(function, x, y, lane_counts=(1, 8))
    with np.errstate(all="ignore"):
        assert_within_ulps(actual, reference(x.astype(float), y.astype(float)), 2)


def test_whole_powers_and_logarithms_are_exact():
    n = np.arange(-20, 11, dtype=np.int32)
    powers, logarithms, cubes = run_on_llvm(
        lambda n: (2.0**n, jnp.log2(2.0**n), (-3.0) ** abs(n // 2)), n
    )
    np.testing.assert_array_equal([powers, logarithms, cubes], [2.0**n, n, (-3.0) ** abs(n // 2)])


def test_activations_and_their_gradients_match_xla():
    functions = [jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.softmax, jnp.tanh, jax.nn.silu]
    functions += [jax.checkpoint(jnp.sin), lambda x: jnp.polyval(jnp.arange(4.0), x)]

    def apply_functions(x):
        return [jax.value_and_grad(lambda x, f=f: f(x) @ x)(x) for f in functions]

    x = np.random.default_rng(0).normal(size=(9, 20)).astype(np.float32)
    assert_matches_xla(apply_functions, x, rtol=1e-4, atol=1e-5)

"""Elementary functions in float32, within a few units in the last place.

They use only IEEE operations in a fixed order, so they give the same bits on every processor.
"""

import math
from collections.abc import Sequence

from fmdp_jax.llvm_backend.ir import (
    FLOAT32,
    FLOAT64,
    INT32,
    Value,
    apply_operation,
    is_equal,
    multiply_add,
    select_value,
)
from fmdp_jax.llvm_backend.primitives.arithmetic import copy_sign, is_nan

LN2 = math.log(2)
# LN2_HIGH has 9 significant bits, so its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = LN2 - LN2_HIGH
SQRT_HALF_BITS = 0x3F35_04F3
SMALLEST_NORMAL = 2.0**-126
# 2/π in units of 2^-224.
TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB
# Giles (2011), "Approximating the erfinv function", in ascending powers.
ERF_INV_CENTRE = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
ERF_INV_TAIL = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)


def evaluate_polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """Estrin's scheme, whose dependency chain is shorter than Horner's. Powers ascend."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [
            multiply_add(x, high, low) for low, high in zip(terms[::2], terms[1::2], strict=False)
        ]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    assert isinstance(terms[0], Value)
    return terms[0]


def compute_exp(x: Value) -> Value:
    exponent, excess = _reduce_exponential(_clamp_float(x, -104, 89))
    return _scale_float(1 + excess, exponent)


def compute_exp2(x: Value) -> Value:
    x = _clamp_float(x, -150, 129)
    exponent = apply_operation("roundeven", x)
    return _scale_float(1 + _expand_expm1((x - exponent) * LN2), exponent)


def compute_expm1(x: Value) -> Value:
    result = select_value(x > 20, compute_exp(x), _compute_bounded_expm1(_clamp_float(x, -20, 20)))
    return select_value(is_equal(x, 0), x, result)


def compute_tanh(x: Value) -> Value:
    excess = _compute_bounded_expm1(2 * abs(x))
    return copy_sign(excess / (excess + 2), x)


def compute_sinh(x: Value) -> Value:
    excess, root = _compute_bounded_expm1(abs(x)), compute_exp(abs(x) * 0.5)
    small = (excess + excess / (excess + 1)) * 0.5
    return copy_sign(select_value(abs(x) > 20, root * 0.5 * root, small), x)


def compute_cosh(x: Value) -> Value:
    root = compute_exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def compute_log(x: Value) -> Value:
    exponent, fraction = _split_float(x)
    logarithm = multiply_add(
        exponent, LN2_HIGH, multiply_add(exponent, LN2_LOW, _expand_log1p(fraction))
    )
    return _handle_log_limits(x, logarithm)


def compute_log2(x: Value) -> Value:
    exponent, fraction = _split_float(x)
    return _handle_log_limits(x, exponent + _expand_log1p(fraction) * (1 / LN2))


def compute_log1p(x: Value) -> Value:
    # The second term is the first-order correction for the rounding of 1 + x.
    rounded = 1 + x
    correction = select_value(abs(x) < 1, (x - (rounded - 1)) / rounded, 0)
    return select_value(is_equal(rounded, 1), x, compute_log(rounded) + correction)


def compute_power(x: Value, y: Value) -> Value:
    """The logarithm is taken in float64, as its error is multiplied by `y`."""
    y, magnitude = y.astype(FLOAT32), abs(x)
    exponent, fraction = (part.astype(FLOAT64) for part in _split_float(magnitude))
    logarithm = _handle_log_limits(magnitude, exponent + _expand_log1p(fraction) * (1 / LN2))
    product = _clamp_float(logarithm * y.astype(FLOAT64), -150, 129)
    exponent = apply_operation("roundeven", product)
    mantissa = 1 + _expand_expm1((product - exponent) * LN2)
    result = _scale_float(mantissa.astype(FLOAT32), exponent.astype(FLOAT32))
    is_integer = is_equal(apply_operation("floor", y), y)
    is_odd = is_integer & (apply_operation("floor", y * 0.5) < y * 0.5)
    is_one = is_equal(y, 0) | is_equal(magnitude, 1) & ~(is_nan(y) & (x < 0))
    result = select_value(is_one, 1, result)
    result = select_value(is_odd, copy_sign(abs(result), x), result)
    return select_value((x < 0) & (x > -math.inf) & ~is_integer, math.nan, result)


def compute_sine(x: Value, quarter_turns: int = 0) -> Value:
    """sin(x + quarter_turns π/2), with a range reduction that is accurate for every float32."""
    wide, turns = x.astype(FLOAT64), None
    for shift in range(196, -1, -28):
        # With 28 bits of 1/2π at a time, the product and its fractional part are exact.
        product = wide * ((TWO_OVER_PI >> shift & 2**28 - 1) * 2.0 ** (shift - 226))
        fraction = product - apply_operation("roundeven", product)
        turns = fraction if turns is None else turns + fraction
    assert turns is not None
    nearest = apply_operation("roundeven", turns * 4)
    angle = ((turns * 4 - nearest) * (math.pi / 2)).astype(FLOAT32)
    quadrant, square = nearest.astype(INT32) + quarter_turns, angle * angle
    sine_terms, cosine_terms = (
        [(-1) ** k / math.factorial(2 * k + odd) for k in range(1, 6 - odd)] for odd in (1, 0)
    )
    sine = angle + angle * square * evaluate_polynomial(square, sine_terms)
    cosine = 1 + square * evaluate_polynomial(square, cosine_terms)
    result = select_value(is_equal(quadrant & 1, 0), sine, cosine)
    result = select_value(is_equal(quadrant & 2, 0), result, -result)
    return result if quarter_turns else select_value(abs(x) < 2.0**-12, x, result)


def compute_atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    ratio = (select_value(is_steep, x, y) / select_value(is_steep, y, x)).astype(FLOAT64)
    ratio = select_value(is_equal(abs(x), abs(y)), (abs(x) > 0).astype(FLOAT64), abs(ratio))
    # Halving the angle brings its tangent below 0.42, where the series converges quickly.
    half = ratio / (1 + apply_operation("sqrt", 1 + ratio * ratio))
    angle = half * evaluate_polynomial(half * half, [2 * (-1) ** k / (2 * k + 1) for k in range(9)])
    angle = select_value(is_steep, math.pi / 2 - angle, angle)
    angle = select_value(x.view(INT32) < 0, math.pi - angle, angle)
    return copy_sign(abs(angle.astype(FLOAT32)), y)


def compute_erf(x: Value) -> Value:
    """The Maclaurin series in float64. Beyond 4, erf rounds to 1."""
    wide = _clamp_float(x, -4, 4).astype(FLOAT64)
    terms = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(60)]
    series = wide * evaluate_polynomial(wide * wide, terms) * (2 / math.sqrt(math.pi))
    return _clamp_float(series.astype(FLOAT32), -1, 1)


def compute_erf_inv(x: Value) -> Value:
    w = -compute_log1p(-x * x)
    centre = evaluate_polynomial(w - 2.5, ERF_INV_CENTRE)
    tail = evaluate_polynomial(apply_operation("sqrt", w) - 3, ERF_INV_TAIL)
    return x * select_value(is_equal(abs(x), 1), math.inf, select_value(w < 5, centre, tail))


def _clamp_float(x: Value, low: float, high: float) -> Value:
    """A NaN passes through."""
    x = select_value(x < low, low, x)
    return select_value(x > high, high, x)


def _reduce_exponential(x: Value) -> tuple[Value, Value]:
    """n and e, for which exp(x) = 2^n (1 + e)."""
    exponent = apply_operation("roundeven", x * (1 / LN2))
    remainder = multiply_add(exponent, -LN2_LOW, multiply_add(exponent, -LN2_HIGH, x))
    return exponent, _expand_expm1(remainder)


def _expand_expm1(x: Value) -> Value:
    """The Maclaurin series, for |x| up to log(2) / 2."""
    degree = 7 if x.dtype == FLOAT32 else 9
    terms = [1 / math.factorial(k) for k in range(2, degree + 1)]
    return multiply_add(x * x, evaluate_polynomial(x, terms), x)


def _compute_bounded_expm1(x: Value) -> Value:
    """expm1 of the lesser of `x` and 20, for `x` from -20."""
    exponent, excess = _reduce_exponential(select_value(x > 20, 20, x))
    scale = _build_power_of_two(exponent.astype(INT32))
    return multiply_add(scale, excess, scale - 1)


def _build_power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view(FLOAT32)


def _scale_float(x: Value, exponent: Value) -> Value:
    """x 2^exponent, in two factors so that overflow and underflow come out right."""
    whole = exponent.astype(INT32)
    return x * _build_power_of_two(whole >> 1) * _build_power_of_two(whole - (whole >> 1))


def _split_float(x: Value) -> tuple[Value, Value]:
    """n and f, for which x = 2^n (1 + f) with 1 + f in [√½, √2)."""
    bits = x.view(INT32)
    exponent = bits - SQRT_HALF_BITS >> 23
    return exponent.astype(FLOAT32), (bits - (exponent << 23)).view(FLOAT32) - 1


def _expand_log1p(f: Value) -> Value:
    """2 atanh(s) with s = f / (2 + f). Its leading term 2s is written f - sf, which rounds less."""
    s, term_count = f / (2 + f), 4 if f.dtype == FLOAT32 else 6
    tail = evaluate_polynomial(s * s, [2 / (2 * k + 3) for k in range(term_count)])
    return multiply_add(s, multiply_add(s * s, tail, -f), f)


def _handle_log_limits(x: Value, logarithm: Value) -> Value:
    wide = x.astype(logarithm.dtype)
    limit = select_value(abs(x) < SMALLEST_NORMAL, -math.inf, select_value(x < 0, math.nan, wide))
    return select_value((x >= SMALLEST_NORMAL) & (x < math.inf), logarithm, limit)

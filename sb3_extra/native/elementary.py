"""The exponential, the logarithm and the sine in float32, from arithmetic alone, so that they run on whole vectors."""

import math

from sb3_extra.native.values import Value, as_value

# Adding this rounds a float32 to an integer, which is then in its lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# The first part of ln 2 is so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """By Horner's rule, from the constant term on."""
    result = as_value(coefficients[-1], "float")
    for coefficient in reversed(coefficients[:-1]):
        result = result.apply("fmuladd", x, coefficient)
    return result


def _exponential(x: Value) -> tuple[Value, Value, Value]:
    """exp(x) = 2^k exp(r), with an integer k and |r| <= ln(2) / 2. Returns k, exp(r) - 1 and exp(x)."""
    x = x.unless(x < -104, -104)
    x = x.unless(x > 89, 89)
    rounded = x.apply("fmuladd", 1 / math.log(2), _ROUNDER)
    real_k, k = rounded - _ROUNDER, rounded.bits("i32") - _ROUNDER_BITS
    r = real_k.apply("fmuladd", -_LN2_LOW, real_k.apply("fmuladd", -_LN2_HIGH, x))
    series = r * _polynomial(r, [1 / math.factorial(n) for n in range(1, 8)])
    # In two factors, 2^k overflows and underflows where the result does.
    half = k >> 1
    first, second = (((part + 127) << 23).bits("float") for part in (half, k - half))
    return k, series, series.apply("fmuladd", first, first) * second


def exp(x: Value) -> Value:
    return _exponential(x)[2]


def expm1(x: Value) -> Value:
    k, series, whole = _exponential(x)
    return series.where(k.eq(0), whole - 1)


def log(x: Value) -> Value:
    """log(2^e m) = e ln(2) + 2 atanh((m - 1) / (m + 1)), with m from sqrt(1/2) to sqrt(2)."""
    is_subnormal = x < 2.0**-126
    bits = (x * 2**23).where(is_subnormal, x).bits("i32")
    e = (bits - _SQRT_HALF_BITS) >> 23
    m = (bits - (e << 23)).bits("float")
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / n for n in range(1, 10, 2)])
    result = (e - 23).where(is_subnormal, e).to("float").apply("fmuladd", math.log(2), series)
    return result.where(x < math.inf, x).unless(x < 0, math.nan).unless(x.eq(0), -math.inf)


def _sine(half_turns: Value) -> Value:
    """sin(pi (k + t)) = (-1)^k sin(pi t). The whole turns are taken off in float64, which is exact enough up to 1e9."""
    k = half_turns.apply("rint")
    r = ((half_turns - k) * math.pi).to("float")
    series = r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return series.where((k * 0.5).apply("floor").eq(k * 0.5), -series)


def sin(x: Value) -> Value:
    return _sine(x.to("double") * (1 / math.pi))


def cos(x: Value) -> Value:
    return _sine(x.to("double").apply("fmuladd", 1 / math.pi, 0.5))


FUNCTIONS = {"exp": exp, "expm1": expm1, "log": log, "sin": sin, "cos": cos}

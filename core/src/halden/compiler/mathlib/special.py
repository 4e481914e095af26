"""The error and gamma functions."""

import math
from fractions import Fraction

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, polynomial, select
from halden.compiler.mathlib.exponential import exp, exp_of_pair
from halden.compiler.mathlib.floats import at_most, copysign, flip_sign, is_odd, sign_bit
from halden.compiler.mathlib.logarithmic import precise_log
from halden.compiler.mathlib.pairs import Pair, exact_product, exact_sum

#: erfc is zero from here on, even in float64.
_ERFC_VANISHES = 28
#: Where Stirling's series takes over.
_STIRLING_FROM = 8


def _erf_near_zero(x: Value) -> Value:
    return x + x * polynomial(x * x, tables.ERF)


def _scaled_erfc(x: Value) -> Value:
    """erfc(x) exp(x**2), from 1/2 up."""
    return (0.625 + polynomial((x - 3) / (x + 3), tables.ERFC)) / (x + 0.5)


def erf(x: Value) -> Value:
    size = at_most(abs(x), 6)
    far = 1.0 - _scaled_erfc(size) * exp(-size * size)
    # For the least numbers the second term is subnormal, and a device may drop it.
    least = size < 2.0 ** (4 - x.builder.bias)
    near = select(least, size * (2 / math.sqrt(math.pi)), _erf_near_zero(size))
    return flip_sign(select(size < 1, near, far), sign_bit(x))


def erfc(x: Value) -> Value:
    size = at_most(abs(x), _ERFC_VANISHES)
    tail = exp_of_pair(-exact_product(size, size), _scaled_erfc(size))
    return select(size < 0.5, 1.0 - _erf_near_zero(x), select(x < 0, 2.0 - tail, tail))


def _log_of_pair(x: Pair) -> Pair:
    return precise_log(x.high) + select(x.low.eq(0), 0.0, x.low / x.high)


def _log_gamma_above(x: Value) -> Pair:
    """log |gamma(x)| from -1/2 up, for a moderate `x` other than zero."""
    b = x.builder
    zero, one = x.like(0), x.like(1)
    large = x >= _STIRLING_FROM

    # For a small x = n + t, gamma(x) is gamma(2 + t) times or over a product of a few factors.
    n = x.apply("rint")
    t = x - n
    # The halves of a tiny x are subnormal, so a device may drop them, and 1 + x does not count.
    two_factors = (n < 1) & (abs(x) > 2.0 ** (2 * b.precision - b.bias))
    product = Pair.select(two_factors, exact_sum(x, one) * x, Pair(select(n < 2, x, one), zero))
    product = Pair.select(x < 0, -product, product).variable()
    factor = (x - 1).variable()
    with b.loop() as leave_if:
        leave_if(large | ~(factor > t + 1.5))
        product.assign(product * factor)
        factor.assign(factor - 1)
    log = _log_of_pair(Pair.select(large, Pair(x, zero), product))
    slope = Pair.constant(b, tables.LGAMMA_SLOPE) + t * polynomial(t, tables.LGAMMA)
    near = slope * t + Pair.select(n < 2, -log, log)

    reciprocal = 1.0 / x
    series = reciprocal * polynomial(reciprocal * reciprocal, tables.STIRLING)
    offset = Pair.constant(b, tables.LOG_ROOT_TWO_PI - Fraction(1, 2)) + series
    far = (log + x.like(-1)) * exact_sum(x, x.like(-0.5)) + offset

    # Further up, the product's halves could overflow, and its other terms no longer count.
    huge = Pair(x * ((log.high - 1) + log.low), zero)
    return Pair.select(x > 2.0 ** (2 * b.precision), huge, Pair.select(large, far, near))


def _log_gamma(x: Value) -> Pair:
    """log |gamma(x)|, except at the poles and for arguments that are not finite."""
    reflects = x < -0.5
    result = _log_gamma_above(select(reflects, -x, x)).variable()
    with x.builder.when(reflects):
        # |gamma(x) gamma(-x)| = pi / |x sin(pi x)|
        t = abs(x - x.apply("rint"))
        log_sinc = t * t * polynomial(t * t, tables.LOG_SINC)
        result.assign(-(result + _log_of_pair(exact_product(-x, t)) + log_sinc))
    return result


def _is_pole(x: Value) -> Value:
    # A device may take a subnormal number for zero when it compares, but not when it rounds.
    return x.eq(0) | (x < 0) & x.apply("floor").eq(x)


def lgamma(x: Value) -> Value:
    return select(_is_pole(x), math.inf, select(x < math.inf, _log_gamma(x).rounded(), x))


def tgamma(x: Value) -> Value:
    size = exp_of_pair(_log_gamma(x))
    result = select((x < 0) & (is_odd(x.apply("floor")) | (x > -1)), -size, size)
    at_pole = select(x.eq(0), copysign(x.like(math.inf), x), math.nan)
    return select(_is_pole(x), at_pole, select(x < math.inf, result, x))

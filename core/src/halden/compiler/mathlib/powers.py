"""pow, cbrt and hypot."""

import math

from halden.compiler.mathlib import tables
from halden.compiler.mathlib.builder import Value, polynomial, select
from halden.compiler.mathlib.exponential import exp_of_pair
from halden.compiler.mathlib.floats import (
    at_least,
    at_most,
    decompose,
    flip_sign,
    is_odd,
    power_of_two,
    sign_bit,
    to_float,
    to_integer,
)
from halden.compiler.mathlib.logarithmic import precise_log
from halden.compiler.mathlib.pairs import high_half


def power(x: Value, y: Value) -> Value:
    b = x.builder
    size = abs(x)
    # Even the neighbours of one overflow or vanish at this power, which is even, like infinity.
    limit = 2.0 ** (b.precision + b.exponent_bits)
    exponent = at_least(at_most(y, limit), -limit)
    result = exp_of_pair(precise_log(size) * exponent)

    zero, infinite = size.eq(0), size.eq(math.inf)
    result = select(zero | infinite, select(zero ^ (y > 0), math.inf, 0.0), result)
    whole = exponent.apply("floor").eq(exponent)
    result = flip_sign(result, select(whole & is_odd(exponent), sign_bit(x), 0))
    undefined = ((x < 0) & ~infinite & ~whole) | x.ne(x) | y.ne(y)
    return select(x.eq(1) | y.eq(0), 1.0, select(undefined, math.nan, result))


def cbrt(x: Value) -> Value:
    size = flip_sign(x, sign_bit(x))  # `abs` may flush a subnormal number.
    significand, exponent = decompose(size, math.sqrt(0.5))
    e = to_float(exponent)
    thirds = (e * (1 / 3)).apply("rint")
    spare = e - 3.0 * thirds
    cube = significand * power_of_two(to_integer(spare))
    spare_root = select(spare > 0, 1.259921, select(spare < 0, 0.7937005, 1.0))
    guess = high_half(polynomial(significand - 1, tables.CBRT) * spare_root)

    # With an exact h = 1 - guess**3 / cube, the root is guess (1 - h) ** (-1/3).
    square = guess * guess
    square_high = high_half(square)
    h = ((cube - square_high * guess) - (square - square_high) * guess) / cube
    root = guess + guess * h * (1 / 3 + h * (2 / 9 + h * (14 / 81)))
    result = flip_sign(root * power_of_two(to_integer(thirds)), sign_bit(x))
    return select((size.bits() > 0) & (size < math.inf), result, x)


def hypot(x: Value, y: Value) -> Value:
    x, y = abs(x), abs(y)
    larger = select(x > y, x, y)
    # Scaling keeps the larger square, and all that matters of the smaller, normal and finite.
    limit = 2.0 ** (x.builder.bias * 2 // 5)
    huge, tiny = larger > limit, larger < 1 / limit
    shrink = select(huge, limit**-2, select(tiny, limit**2, 1.0))
    grow = select(huge, limit**2, select(tiny, limit**-2, 1.0))
    across, up = x * shrink, y * shrink
    result = (across * across + up * up).apply("sqrt") * grow
    return select(x.eq(math.inf) | y.eq(math.inf), math.inf, result)

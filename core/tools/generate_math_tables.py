"""Derives the math library's constants and polynomials, and prints `mathlib/tables.py`.

    python core/tools/generate_math_tables.py > core/src/halden/compiler/mathlib/tables.py

Each polynomial is a weighted least-squares fit at Chebyshev nodes, which is close to minimax. It
has the fewest terms that meet its tolerance once the coefficients are rounded.
"""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpmath import mp  # type: ignore[import-untyped]

mp.prec = 400
NODES = 96
PRECISIONS = {"F32": 24, "F64": 53}

Function = Callable[[Any], Any]


class Fit(NamedTuple):
    """`weight` turns an error of the polynomial into the relative error of the whole function."""

    name: str
    meaning: str
    target: Function
    weight: Function
    low: Any
    high: Any
    #: The weighted error stays below 2 ** -(the type's precision + this).
    extra_bits: int = 3


def odd(name: str, meaning: str, function: Function, reach: Any, extra_bits: int = 3) -> Fit:
    """For a function that is x + x**3 P(x**2)."""
    return Fit(
        name,
        f"{meaning} = x + x**3 P(x**2)",
        lambda z: (function(mp.sqrt(z)) - mp.sqrt(z)) / z**1.5,
        lambda z: z**1.5 / function(mp.sqrt(z)),
        0,
        mp.mpf(reach) ** 2,
        extra_bits,
    )


def scaled_erfc(t: Any) -> Any:
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


def stirling_rest(z: Any) -> Any:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def fits(precision: int) -> Iterator[Fit]:
    # A reduced argument can pass its ideal range a little, since the quotient is rounded.
    quarter_turn, half_ln2 = mp.pi / 4 * 1.002, mp.ln2 / 2 * 1.002
    log_reach = 3 - 2 * mp.sqrt(2)
    yield Fit(
        "EXP",
        "exp(x) = 1 + x + x**2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        -half_ln2,
        half_ln2,
        2,
    )
    yield odd("SINH", "sinh(x)", mp.sinh, 1)
    yield odd("TANH", "tanh(x)", mp.tanh, 0.625)
    yield odd("ATANH", "atanh(x)", mp.atanh, log_reach, 4)
    yield Fit(
        "ATANH_PRECISE",
        "atanh(x) = x + x**3 / 3 + x**5 P(x**2)",
        lambda z: (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2,
        0,
        log_reach**2,
        12,
    )
    yield Fit(
        "CBRT",
        "cbrt(1 + x) = P(x), to a third of the precision",
        lambda x: mp.cbrt(1 + x),
        lambda x: 1,
        mp.sqrt(0.5) - 1,
        mp.sqrt(2) - 1,
        4 - 2 * precision // 3,
    )
    yield odd("SIN", "sin(x)", mp.sin, quarter_turn)
    yield Fit(
        "COS",
        "cos(x) = 1 - x**2 / 2 + x**4 P(x**2)",
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
        lambda z: z**2 / mp.cos(mp.sqrt(z)),
        0,
        quarter_turn**2,
    )
    yield odd("ASIN", "asin(x)", mp.asin, 0.5)
    yield odd("ATAN", "atan(x)", mp.atan, 0.5)
    yield Fit(
        "ERF",
        "erf(x) = x + x P(x**2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        0,
        1,
    )
    erfc_reach = mp.sqrt((precision + {24: 127, 53: 1023}[precision]) * mp.ln2)
    yield Fit(
        "ERFC",
        "erfc(x) = exp(-x**2) (5/8 + P((x - 3) / (x + 3))) / (x + 1/2)",
        lambda t: scaled_erfc(t) - 0.625,
        lambda t: 1 / scaled_erfc(t),
        mp.mpf(-5) / 7,
        (erfc_reach - 3) / (erfc_reach + 3),
        1,
    )
    yield Fit(
        "LGAMMA",
        "lgamma(2 + x) = x (LGAMMA_SLOPE + x P(x))",
        lambda x: (mp.loggamma(2 + x) / x - (1 - mp.euler)) / x,
        lambda x: 4 * x,
        -0.5,
        0.5,
        1,
    )
    yield Fit(
        "STIRLING",
        "lgamma(x) = (x - 1/2) log(x) - x + LOG_ROOT_TWO_PI + P(1 / x**2) / x",
        stirling_rest,
        mp.sqrt,
        0,
        mp.mpf(1) / 64,
    )
    yield Fit(
        "LOG_SINC",
        "log(sin(pi x) / (pi x)) = x**2 P(x**2)",
        lambda z: mp.log(mp.sincpi(mp.sqrt(z))) / z,
        lambda z: z,
        0,
        0.25,
        2,
    )


def solve(fit: Fit, precision: int) -> list[float]:
    """Coefficients from the constant term up. Each is fitted with the earlier ones rounded."""
    middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * n + 1) / (2 * NODES)) for n in range(NODES)]
    samples = [(x, fit.target(x), fit.weight(x)) for x in nodes]
    moments = [mp.fsum(w * w * x**n for x, _, w in samples) for n in range(64)]
    products = [mp.fsum(w * w * y * x**n for x, y, w in samples) for n in range(32)]

    def extend(known: list[Any], terms: int) -> list[Any]:
        free = range(len(known), terms)
        matrix = mp.matrix([[moments[i + j] for j in free] for i in free])
        wanted = [products[i] - mp.fdot(known, moments[i : i + len(known)]) for i in free]
        return list(mp.lu_solve(matrix, wanted))

    def good(coefficients: list[Any]) -> bool:
        worst = max(
            abs(w * (mp.fsum(c * x**n for n, c in enumerate(coefficients)) - y))
            for x, y, w in samples
        )
        return bool(worst < mp.ldexp(1, -precision - fit.extra_bits))

    for terms in range(1, 32):
        if good(extend([], terms)):
            rounded: list[Any] = []
            for _ in range(terms):
                rounded.append(mp.fadd(extend(rounded, terms)[0], 0, prec=precision))
            if good(rounded):
                return [float(c) for c in rounded]
    raise ArithmeticError(f"{fit.name} cannot meet its tolerance at {precision} bits")


def wrapped(items: list[str], indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(
        ", ".join(items) + ",", 100, initial_indent=margin, subsequent_indent=margin
    )


def main() -> None:
    print('"""Generated by core/tools/generate_math_tables.py. Do not edit."""\n')
    print("from fractions import Fraction\n")
    print("from halden.compiler.signature import Type\n")
    print("# fmt: off")
    constants = {
        "PI": mp.pi,
        "LN2": mp.ln2,
        "LN10": mp.ln10,
        "LGAMMA_SLOPE": 1 - mp.euler,
        "LOG_ROOT_TWO_PI": mp.log(2 * mp.pi) / 2,
    }
    for name, value in constants.items():
        print(f'{name} = Fraction("{mp.nstr(+value, 60)}")')

    count = 37
    with mp.workprec(32 * count + 64):
        bits = int(mp.ldexp(2 / mp.pi, 32 * count))
    words = [f"0x{bits >> 32 * n & 0xFFFF_FFFF:08X}" for n in reversed(range(count + 1))]
    print("\n#: 2 / pi in base 2**32, from its integer part on.")
    print(f"TWO_OVER_PI = (\n{wrapped(words, 4)}\n)")

    print("\n# Polynomials P, from the constant term up.")
    columns = (zip(itertools.repeat(kind), fits(bits)) for kind, bits in PRECISIONS.items())
    for versions in zip(*columns, strict=True):
        first = versions[0][1]
        print(f"\n#: {first.meaning}\n{first.name} = {{")
        for kind, fit in versions:
            coefficients = [repr(c) for c in solve(fit, PRECISIONS[kind])]
            print(f"    Type.{kind}: (\n{wrapped(coefficients, 8)}\n    ),")
        print("}")


if __name__ == "__main__":
    main()

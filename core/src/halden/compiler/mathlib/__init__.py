"""The functions of `ir.LIBRARY_MATH` as low-level IR, for backends without good ones of their own.

The code is made to vectorise: it touches no memory, and branches only around rare, costly work.
It is made to be portable too. Float32 functions use no float64, sums may fuse with products or
not, and division and square root may be a few units in the last place off. Subnormal numbers
may be flushed to zero. It does rely on sums being evaluated as written, so a backend must not let
its compiler reassociate.
"""

from collections.abc import Callable

from halden.compiler import ir
from halden.compiler.mathlib import (
    exponential,
    floats,
    logarithmic,
    powers,
    special,
    trigonometric,
)
from halden.compiler.mathlib.builder import Builder, Value
from halden.compiler.signature import Type

__all__ = ["expand"]

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log2": logarithmic.log2,
    "log10": logarithmic.log10,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "tgamma": special.tgamma,
    "lgamma": special.lgamma,
    "fmod": floats.fmod,
    "copysign": floats.copysign,
    "nextafter": floats.nextafter,
}


def expand(
    name: str, args: tuple[ir.Expr, ...], fresh: Callable[[Type], ir.Var]
) -> tuple[ir.Block, ir.Expr]:
    """Statements that compute `Math(name, args)`, and the result. They are safe for any value.

    They assign only variables from `fresh`, and every loop in them is short and bounded.
    """
    builder = Builder(args[0].type, fresh)
    result = _FUNCTIONS[name](*(builder.let(arg) for arg in args))
    return tuple(builder.statements), result.expr

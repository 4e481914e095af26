"""The element-wise functions: NumPy's ufuncs, which the kernel language has, in a table."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _map, _updates
from halden.numpy._dtypes import BOOL, DType, convert, kind_of
from halden.numpy._operands import as_array, as_operand, placed, this_thread

_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
_MAX_SHORTCUTS = 4096


# These are in the kernel language, where its ufunc is missing or raises. Fused functions give them
# whole rows, so they choose with `np.where`.
def _floor_divide(a: Any, b: Any) -> Any:
    return np.where(b == 0, b, a // (b + (b == 0))) if a.dtype.kind in ("i", "u") else a // b


def _remainder(a: Any, b: Any) -> Any:
    return a % (b + (b == 0)) if a.dtype.kind in ("i", "u") else a % b


def _reciprocal(x: Any) -> Any:
    return np.where(x * np.sign(x) == 1, x, 0) if x.dtype.kind in ("i", "u") else np.reciprocal(x)


def _logaddexp(a: Any, b: Any) -> Any:
    if a.dtype.itemsize == 2:
        a, b = a.astype(np.float32), b.astype(np.float32)
    # Equal infinities have no difference.
    return np.where(a == b, a + math.log(2), np.maximum(a, b) + np.log1p(np.exp(-np.abs(a - b))))


def _nextafter(a: Any, b: Any) -> Any:
    if a.dtype.itemsize > 2:
        return np.nextafter(a, b)
    bits, toward = a.view(np.uint16), b.view(np.uint16)
    moved = np.where((a < b) == (a > 0), bits + 1, bits - 1)
    moved = np.where(a == 0, toward & 0x8000 | 1, moved)
    return np.where((a != a) | (b != b), a + b, np.where(a == b, toward, moved).view(a.dtype))


def _half_power(x: Any) -> Any:
    return np.where(x == -np.inf, np.abs(x), np.abs(np.sqrt(x)))


_STAND_INS: dict[np.ufunc, Callable[..., Any]] = {
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.reciprocal: _reciprocal,
    np.logaddexp: _logaddexp,
    np.nextafter: _nextafter,
}
#: What `x ** n` of real floats is, for a number `n`. Each is exact, and much cheaper.
_POWERS: dict[float, Any] = {2: np.square, 1: np.positive, -1: np.reciprocal, 0.5: _half_power}


@functools.cache
def _typed(function: Callable[..., Any], *dtypes: DType) -> _map.Function:
    """The function, on operands that are converted first."""

    def typed(*values: Any) -> Any:
        return function(*(convert(v, dtype) for v, dtype in zip(values, dtypes)))  # noqa: B905

    typed.__name__ = function.__name__
    # It checks its exponents, so it must not meet the padding of a row.
    typed.may_raise = function is np.power and dtypes[0].kind == "i"  # type: ignore[attr-defined]
    return typed


class _Loop(NamedTuple):
    function: _map.Function
    inputs: tuple[DType, ...]
    output: DType


def _loop(ufunc: np.ufunc, operands: list[Any], out: hal.Array | None) -> _Loop:
    """NumPy's choice of types, or its error."""
    given = [BOOL if type(x) is bool else getattr(x, "dtype", type(x)) for x in operands]
    arrays = [x.dtype for x in operands if isinstance(x, hal.Array)]
    if all(isinstance(each, type) for each in given):
        given = [np.dtype(each) for each in given]
    _dtypes.require_numbers(ufunc.__name__, *(x for x in given if isinstance(x, np.dtype)))
    found = ufunc.resolve_dtypes((*given, None if out is None else out.dtype), casting="same_kind")
    *inputs, output = [_dtypes.supported(dtype, *arrays) for dtype in found]
    _dtypes.require_numbers(ufunc.__name__, *inputs)
    return _Loop(_typed(_STAND_INS.get(ufunc, ufunc), *inputs), tuple(inputs), output)


def _general(ufunc: np.ufunc, given: tuple[Any, ...], out: Any) -> tuple[hal.Array, _Loop | None]:
    """Also gives the loop, if it was used just as it is."""
    if not (out is None or isinstance(out, hal.Array)):
        raise TypeError(f"out must be a halden Array, not {type(out).__name__}")
    operands = [as_operand(each) for each in given]
    function, inputs, output = loop = _loop(ufunc, operands, out)
    try:
        operands = [
            x if isinstance(x, hal.Array) else dtype.type(x)
            for x, dtype in zip(operands, inputs, strict=True)
        ]
    except OverflowError:
        if ufunc not in _COMPARISONS or inputs[0].kind not in "iu":
            raise
        # The number is beyond every element, so any of them gives the answer.
        x = next(each for each in operands if type(each) is not int)
        answer = ufunc(*(x.dtype.type(0) if each is x else each for each in operands))
        function, operands = _second, [x, answer]
    if ufunc is np.power and isinstance(exponent := operands[1], np.generic):
        if output.kind == "i" and exponent < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        cheap = kind_of(output) == "f" or (output.kind in "iuc" and exponent == 2)
        if cheap and exponent.item() in _POWERS:
            function, operands = _typed(_POWERS[exponent.item()], inputs[0]), operands[:1]
    if out is None:
        result = _map.elementwise(function, output, *operands)
    else:
        result = _map.elementwise_into(out, function, *operands)
    plain = function is loop.function and _map.takes_as_they_are(result, operands)
    return result, loop if plain else None


def _second(first: Any, second: Any) -> Any:
    return second


#: For calls that need nothing but their launch: the kernel, the numbers' types, and the result.
_shortcuts: dict[Any, tuple[hal.Kernel, Any, Any, DType, int]] = {}
_placed_general = placed(lambda *operands, ufunc, out: _general(ufunc, operands, out))


def apply(ufunc: np.ufunc, operands: tuple[Any, ...], out: hal.Array | None = None) -> hal.Array:
    """Small operations cost what this does, so it remembers all that it decided the last time."""
    if out is not None or this_thread.recorder is not None:
        return _placed_general(*operands, ufunc=ufunc, out=out)[0]
    key: list[Any] = [ufunc, hal.device()]
    for x in operands:
        key += (x.device, x.dtype, x.shape, x.strides) if type(x) is hal.Array else (type(x),)
    known = _shortcuts.get(tuple(key))
    if known is not None:
        kernel, types, shape, dtype, size = known
        try:
            if types:
                operands = tuple([t(x) if t else x for t, x in zip(types, operands, strict=True)])
        except OverflowError:
            pass
        else:
            out = hal.empty(shape, dtype)
            kernel((out,), operands, over=size)
            return out
    result, loop = _placed_general(*operands, ufunc=ufunc, out=None)
    arrays = [type(x) is hal.Array and x.device is key[1] for x in operands]
    numbers = [isinstance(x, (int, float, complex, np.generic)) for x in operands]
    # What a power does depends on the value of a number.
    simple = sum(arrays) + sum(numbers) * (ufunc is not np.power) == len(operands)
    if loop and simple:
        if len(_shortcuts) >= _MAX_SHORTCUTS:
            _shortcuts.clear()
        types = [dtype.type if n else None for dtype, n in zip(loop.inputs, numbers, strict=True)]
        kernel = _map.kernel_for(loop.function)
        found = kernel, any(numbers) and types, result.shape, loop.output, result.size
        _shortcuts[tuple(key)] = found
    return result


def _named(function: Any, name: str, ufunc: np.ufunc) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "halden.numpy"
    function.__doc__ = f"`np.{ufunc.__name__}`, on the device."
    function.ufunc = ufunc
    return function


def _unary(name: str, ufunc: np.ufunc | None = None) -> Callable[..., hal.Array]:
    chosen = ufunc or getattr(np, name)

    def function(x: Any, /, out: hal.Array | None = None) -> hal.Array:
        return apply(chosen, (x,), out)

    return _named(function, name, chosen)  # type: ignore[no-any-return]


def _binary(name: str) -> Any:
    ufunc = getattr(np, name)

    def function(x1: Any, x2: Any, /, out: hal.Array | None = None) -> hal.Array:
        return apply(ufunc, (x1, x2), out)

    if ufunc in _updates.UPDATES:
        function.at = functools.partial(_updates.update_at, ufunc)  # type: ignore[attr-defined]
    return _named(function, name, ufunc)


abs, negative, positive, sign = map(_unary, ["abs", "negative", "positive", "sign"])
conj, reciprocal, square, sqrt = map(_unary, ["conj", "reciprocal", "square", "sqrt"])
exp, expm1, log, log1p = map(_unary, ["exp", "expm1", "log", "log1p"])
log2, log10 = map(_unary, ["log2", "log10"])
sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh = map(_unary, ["sinh", "cosh", "tanh"])
asinh, acosh, atanh = map(_unary, ["asinh", "acosh", "atanh"])
ceil, floor, trunc = map(_unary, ["ceil", "floor", "trunc"])
isfinite, isinf, isnan, signbit = map(_unary, ["isfinite", "isinf", "isnan", "signbit"])
bitwise_invert, logical_not = map(_unary, ["bitwise_invert", "logical_not"])
add, subtract, multiply, divide = map(_binary, ["add", "subtract", "multiply", "divide"])
floor_divide, remainder, pow = map(_binary, ["floor_divide", "remainder", "pow"])
atan2, copysign, hypot = map(_binary, ["atan2", "copysign", "hypot"])
logaddexp, nextafter = map(_binary, ["logaddexp", "nextafter"])
maximum, minimum = map(_binary, ["maximum", "minimum"])
equal, less, greater = map(_binary, ["equal", "less", "greater"])
not_equal, less_equal, greater_equal = map(_binary, ["not_equal", "less_equal", "greater_equal"])
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ["bitwise_and", "bitwise_or", "bitwise_xor"])
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_right_shift = _binary("bitwise_right_shift")
logical_and, logical_or, logical_xor = map(_binary, ["logical_and", "logical_or", "logical_xor"])


@placed
def round(x: Any, /, decimals: int = 0) -> hal.Array:
    """To the nearest multiple of `10**-decimals`, and to the even one of two."""
    x = as_array(x)
    whole = x.dtype.kind in "iu"
    if whole and decimals >= 0:
        return hal.array(x)
    if not decimals:
        return apply(np.rint, (x,))
    scale = 10.0 ** max(decimals, -decimals)
    if decimals > 0:
        return divide(apply(np.rint, (multiply(x, scale),)), scale)  # type: ignore[no-any-return]
    result: hal.Array = multiply(apply(np.rint, (divide(x, scale),)), scale)
    return _map.converted(result, x.dtype) if whole else result


@placed
def real(x: Any, /) -> hal.Array:
    """A view of the real parts."""
    x = as_array(x)
    return x[..., None].view(_dtypes.part(x.dtype))[..., 0] if x.dtype.kind == "c" else x


@placed
def imag(x: Any, /) -> hal.Array:
    """A view of the imaginary parts. Those of a real array are read-only zeros."""
    x = as_array(x)
    if x.dtype.kind == "c":
        return x[..., None].view(_dtypes.part(x.dtype))[..., 1]
    return hal.zeros((), x.dtype).as_strided(x.shape, (0,) * x.ndim)


def _common(name: str, *given: Any) -> tuple[DType, list[Any]]:
    """The dtype that the operands promote to, and they with their numbers in it."""
    operands = [as_operand(each) for each in given]
    dtype = _dtypes.promoted(*operands)
    _dtypes.require_numbers(name, dtype)
    return dtype, [x if isinstance(x, hal.Array) else dtype.type(x) for x in operands]


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


@placed
def where(condition: Any, x1: Any, x2: Any, /) -> hal.Array:
    """`x1` where the condition holds, and `x2` elsewhere."""
    dtype, choices = _common("where", x1, x2)
    function = _typed(_where, BOOL, dtype, dtype)
    return _map.elementwise(function, dtype, as_array(condition), *choices)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


@placed
def clip(x: Any, /, min: Any = None, max: Any = None) -> hal.Array:
    """Each element, or the bound that it lies beyond. A nan in any of the three wins."""
    x = as_array(x)
    if x.dtype.kind in "iu":  # A Python int that no element can pass is no bound.
        min = None if type(min) is int and min <= np.iinfo(x.dtype).min else min
        max = None if type(max) is int and max >= np.iinfo(x.dtype).max else max
    if min is None and max is None:
        return hal.array(x)
    if min is None or max is None:
        return apply(np.minimum, (x, max)) if min is None else apply(np.maximum, (x, min))
    dtype, operands = _common("clip", x, min, max)
    return _map.elementwise(_typed(_clip, dtype, dtype, dtype), dtype, *operands)


def _isclose(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    near = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b)
    return near | (a == b) | (equal_nan & (a != a) & (b != b))


@placed
def isclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> hal.Array:
    """Whether each `abs(a - b)` is at most `atol + rtol * abs(b)`."""
    dtype, (a, b, _) = _common("isclose", a, b, 1.0)
    part = _dtypes.part(dtype)
    function = _typed(_isclose, dtype, dtype, part, part, BOOL)
    tolerances = [x if isinstance(x, hal.Array) else part.type(x) for x in (rtol, atol)]
    return _map.elementwise(function, BOOL, a, b, *tolerances, np.bool(equal_nan))

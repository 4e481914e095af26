"""The element-wise functions: NumPy's ufuncs, which the kernel language has, in a table."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, overload

import numpy as np

import halden as hal
from halden.numpy import _dtypes, _gather, _indexing, _map, _shortcuts, _updates
from halden.numpy._dtypes import BOOL, DType, convert, kind_of
from halden.numpy._operands import as_array, as_operand, placed, require_here

_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal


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


def _expm1(x: Any) -> Any:
    """Complex zeros and infinities give what the standard requires, and not NumPy's nans."""
    if x.dtype.kind != "c":
        return np.expm1(x)
    return np.where(np.isfinite(x) & (x != 0), np.expm1(x), np.exp(x) - 1)


def _tanh(x: Any) -> Any:
    """At an infinity, the standard gives the zero the sign of the imaginary part, unlike NumPy."""
    y = np.tanh(x)
    if x.dtype.kind != "c":
        return y
    return np.where(np.isinf(x.real) & (np.signbit(y.imag) != np.signbit(x.imag)), np.conj(y), y)


def _half_power(x: Any) -> Any:
    """Of -0 and -inf, the standard asks for the power, where NumPy gives the square root."""
    if x.dtype.kind == "c":
        return np.sqrt(x)
    return np.where(x == -np.inf, np.abs(x), np.abs(np.sqrt(x)))


_STAND_INS: dict[np.ufunc, Callable[..., Any]] = {
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.reciprocal: _reciprocal,
    np.logaddexp: _logaddexp,
    np.nextafter: _nextafter,
    np.expm1: _expm1,
    np.tanh: _tanh,
}
#: What `x ** n` of floats is, for a number `n`. Each is much cheaper, and NumPy uses them too.
_POWERS: dict[complex, Any] = {2: np.square, 1: np.positive, -1: np.reciprocal, 0.5: _half_power}


@functools.cache
def _typed(function: Callable[..., Any], *dtypes: DType) -> _map.Function:
    """The function, on operands that are converted first."""

    def typed(*values: Any) -> Any:
        return function(*(convert(v, dtype) for v, dtype in zip(values, dtypes, strict=True)))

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
    _dtypes.require_numbers(ufunc.__name__, *arrays, *([] if out is None else [out.dtype]))
    found = ufunc.resolve_dtypes((*given, None if out is None else out.dtype), casting="same_kind")
    *inputs, output = [_dtypes.supported(dtype, *arrays) for dtype in found]
    _dtypes.require_numbers(ufunc.__name__, *inputs)
    return _Loop(_typed(_STAND_INS.get(ufunc, ufunc), *inputs), tuple(inputs), output)


@placed
def _general(ufunc: np.ufunc, *arguments: Any) -> hal.Array:
    """An output may follow the operands."""
    given, out = arguments[: ufunc.nin], (*arguments, None)[ufunc.nin]
    if not (out is None or isinstance(out, hal.Array)):
        raise TypeError(f"out must be a halden Array, not {type(out).__name__}")
    operands = [as_operand(each) for each in given]
    function, inputs, output = _loop(ufunc, operands, out if out is None else require_here(out))
    try:
        operands = [
            x if isinstance(x, hal.Array) else dtype.type(x)
            for x, dtype in zip(operands, inputs, strict=True)
        ]
    except OverflowError:
        if ufunc not in _COMPARISONS or inputs[0].kind not in "iu":
            raise
        _shortcuts.forget()
        # The number is beyond every element, so any of them gives the answer.
        left, right = (x if type(x) is int else x.dtype.type(0) for x in operands)
        arrays = [x for x in operands if isinstance(x, hal.Array)]
        function, operands = _last, [*arrays, ufunc(left, right)]
    if ufunc is np.power and isinstance(operands[1], np.generic):
        exponent = operands[1].item()
        if output.kind == "i" and exponent < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        if exponent in _POWERS:
            function, operands = _typed(_POWERS[exponent], inputs[0]), operands[:1]
    if out is None:
        return _map.elementwise(function, output, *operands)
    return _map.elementwise_into(out, function, *operands)


def _last(*values: Any) -> Any:
    return values[-1]


def _power_of(exponent: tuple[type, Any], x: Any) -> hal.Array:
    return _general(np.power, x, exponent[1])


def apply(ufunc: np.ufunc, operands: tuple[Any, ...], out: hal.Array | None = None) -> hal.Array:
    if ufunc is not np.power or isinstance(operands[1], hal.Array):
        return _shortcuts.call(_general, ufunc, operands if out is None else (*operands, out))
    # What a power does depends on the value of a number.
    if out is None and isinstance(operands[1], (int, float, np.number)):
        return _shortcuts.call(_power_of, (type(operands[1]), operands[1]), operands[:1])
    _shortcuts.forget()
    return _general(ufunc, *operands, out)


def _describe(function: Any, name: str, ufunc: np.ufunc) -> None:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "halden.numpy"
    function.__doc__ = f"`np.{ufunc.__name__}`, on the device."
    function.ufunc = ufunc
    if ufunc in _updates.UPDATES:
        function.at = functools.partial(_updates.update_at, ufunc)


def _unary(name: str, ufunc: np.ufunc | None = None) -> Callable[..., hal.Array]:
    chosen = ufunc or getattr(np, name)

    def function(x: Any, /, out: hal.Array | None = None) -> hal.Array:
        return apply(chosen, (x,), out)

    _describe(function, name, chosen)
    return function


def _binary(name: str) -> Any:
    ufunc = getattr(np, name)

    def function(x1: Any, x2: Any, /, out: hal.Array | None = None) -> hal.Array:
        return apply(ufunc, (x1, x2), out)

    _describe(function, name, ufunc)
    return function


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
    x, decimals = as_array(x), operator.index(decimals)
    whole = x.dtype.kind in "iu"
    if whole and decimals >= 0:
        return hal.array(x)
    if not decimals:
        return apply(np.rint, (x,))
    if x.dtype.kind == "c":  # Complex arithmetic would spread an infinity to both parts.
        return round(_parts(_map.contiguous(x)), decimals).view(x.dtype)[..., 0]
    scale = float(f"1e{max(decimals, -decimals)}")
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    result = apply(back, (apply(np.rint, (apply(there, (x, scale)),)), scale))
    return _map.converted(result, x.dtype) if whole else result


def _parts(x: hal.Array) -> hal.Array:
    """A view with a last axis for the two parts of complex numbers."""
    return x[..., None].view(_dtypes.part(x.dtype))


@placed
def real(x: Any, /) -> hal.Array:
    """A view of the real parts."""
    array = as_array(x)
    return _parts(array)[..., 0] if array.dtype.kind == "c" else array


@placed
def imag(x: Any, /) -> hal.Array:
    """A view of the imaginary parts. Those of a real array are read-only zeros."""
    x = as_array(x)
    if x.dtype.kind == "c":
        return _parts(x)[..., 1]
    return hal.zeros((), x.dtype).as_strided(x.shape, (0,) * x.ndim)


def _common(name: str, *given: Any) -> tuple[DType, list[Any]]:
    """The dtype that the operands promote to, and they with their numbers in it."""
    operands = [as_operand(each) for each in given]
    dtype = _dtypes.promoted(*operands)
    _dtypes.require_numbers(name, dtype)
    return dtype, _in_dtype(operands, dtype)


def _in_dtype(operands: Iterable[Any], dtype: DType) -> list[Any]:
    """Arrays are left for the kernel to convert."""
    return [x if isinstance(x, hal.Array) else dtype.type(x) for x in operands]


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


@overload
def where(condition: Any, /) -> tuple[hal.Array, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> hal.Array: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere. Without either, it is `nonzero`."""
    if (x1 is None) != (x2 is None):
        raise ValueError("either both or neither of x and y should be given")
    return _indexing.nonzero(condition) if x1 is None else _choose(condition, x1, x2)


@placed
def _choose(condition: Any, x1: Any, x2: Any) -> hal.Array:
    condition, choices = as_array(condition), (as_operand(x1), as_operand(x2))
    _dtypes.require_numbers("where", condition.dtype)
    if kind_of(dtype := _dtypes.promoted(*choices)) in "biufc":
        _dtypes.require_numbers("where", dtype)
        function = _typed(_where, BOOL, dtype, dtype)
        return _map.elementwise(function, dtype, condition, *_in_dtype(choices, dtype))
    # Records and times move as words.
    arrays = [_gather.cast(as_array(each), dtype) for each in choices]
    out = hal.empty(np.broadcast_shapes(condition.shape, *(x.shape for x in arrays)), dtype)
    word = _gather.word_for(*arrays)
    result, *words = (_gather.as_words(x, word) for x in (out, *arrays))
    _map.launch(_typed(_where, BOOL, word, word), [result], [condition[..., None], *words])
    return out


def _clip(x: Any, low: Any, high: Any) -> Any:
    if x.dtype.kind in ("b", "i", "u", "c"):
        return np.minimum(np.maximum(x, low), high)
    # A zero that equals a bound keeps its sign.
    x = np.where((x < low) | (low != low), low, x)
    return np.where((x > high) | (high != high), high, x)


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
    tolerances = _in_dtype(map(as_operand, (rtol, atol)), part)
    return _map.elementwise(function, BOOL, a, b, *tolerances, np.bool(equal_nan))

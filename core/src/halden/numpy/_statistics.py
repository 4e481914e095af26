"""Reductions and running totals."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

import halden as hal
from halden.numpy import _dtypes, _elementwise, _map, _reduce, _reducers, _scan
from halden.numpy._axes import Shape
from halden.numpy._dtypes import BOOL, FLOAT64, INT64, DType, accumulator, convert, kind_of
from halden.numpy._map import copy
from halden.numpy._operands import as_array, as_operand, placed
from halden.numpy._shortcuts import remembered

Axes = int | tuple[int, ...] | None


def _numbers(name: str, x: Any) -> hal.Array:
    array = as_array(x)
    _dtypes.require_numbers(name, array.dtype)
    return array


def axes_among(x: hal.Array, axis: Axes) -> Shape:
    if axis is None:
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _with_ufunc(
    ufunc: np.ufunc, x: hal.Array, dtype: DType, axis: Axes, keepdims: bool, empty: Any = None
) -> hal.Array:
    reducer, axes = _reducers.of_ufunc(ufunc, dtype), axes_among(x, axis)
    return _reduce.reduce(reducer, dtype, copy, (x,), x.shape, axes, keepdims, empty=empty)


def _total_dtype(name: str, x: hal.Array, dtype: DTypeLike | None) -> DType:
    given = x.dtype
    wide = INT64 if given.kind in "bi" else np.dtype("uint64") if given.kind == "u" else given
    return _dtypes.chosen(name, dtype, wide)


def inexact(dtype: DType) -> DType:
    """The dtype of a mean."""
    return dtype if kind_of(dtype) in "fc" else _dtypes.supported(FLOAT64)


@remembered
def sum(
    x: Any, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> hal.Array:
    """The sum, in pairs. Small integers are added as 64-bit ones."""
    x = _numbers("sum", x)
    return _with_ufunc(np.add, x, _total_dtype("sum", x, dtype), axis, keepdims, 0)


@remembered
def prod(
    x: Any, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> hal.Array:
    """The product. Small integers are multiplied as 64-bit ones."""
    x = _numbers("prod", x)
    return _with_ufunc(np.multiply, x, _total_dtype("prod", x, dtype), axis, keepdims, 1)


@remembered
def max(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> hal.Array:
    """The greatest element, or nan if there is one."""
    x = _numbers("max", x)
    return _with_ufunc(np.maximum, x, x.dtype, axis, keepdims)


@remembered
def min(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> hal.Array:
    """The least element, or nan if there is one."""
    x = _numbers("min", x)
    return _with_ufunc(np.minimum, x, x.dtype, axis, keepdims)


@remembered
def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> hal.Array:
    """Whether some element is not zero."""
    return _with_ufunc(np.maximum, _numbers("any", x), BOOL, axis, keepdims, False)


@remembered
def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> hal.Array:
    """Whether no element is zero."""
    return _with_ufunc(np.minimum, _numbers("all", x), BOOL, axis, keepdims, True)


def allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. It waits, and gives a Python bool as NumPy does."""
    return bool(all(_elementwise.isclose(a, b, rtol, atol, equal_nan)))


def _is_nonzero(value: Any) -> Any:
    return convert(value, BOOL)


@remembered
def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> hal.Array:
    """How many elements are not zero."""
    x = _numbers("count_nonzero", x)
    reducer, axes = _reducers.of_ufunc(np.add, _dtypes.counter(x.size)), axes_among(x, axis)
    return _reduce.reduce(reducer, INT64, _is_nonzero, (x,), x.shape, axes, keepdims, empty=0)


def _place_of(ufunc: np.ufunc, x: hal.Array, axis: int | None, keepdims: bool) -> hal.Array:
    if axis is not None and not x.ndim and axis in (0, -1):
        axis = None
    axes = axes_among(x, None if axis is None else normalize_axis_index(axis, x.ndim))
    reducer = _reducers.of_place(ufunc, x.dtype, _dtypes.counter(x.size))
    return _reduce.reduce(reducer, INT64, copy, (x,), x.shape, axes, keepdims)


@remembered
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> hal.Array:
    """The index of the first nan, or else of the first greatest element."""
    return _place_of(np.maximum, _numbers("argmax", x), axis, keepdims)


@remembered
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> hal.Array:
    """The index of the first nan, or else of the first least element."""
    return _place_of(np.minimum, _numbers("argmin", x), axis, keepdims)


def _average(
    finish: Any,
    held: DType,
    dtype: DType,
    function: Any,
    operands: tuple[hal.Array, ...],
    axes: Shape,
    keepdims: bool,
    correction: float = 0,
) -> hal.Array:
    shape = operands[0].shape
    count = builtins.max(math.prod([shape[axis] for axis in axes]) - correction, 0)
    reducer, divisor = _reducers.of_ufunc(np.add, held, finish), _dtypes.part(held).type(count)
    empty = complex(math.nan, math.nan) if dtype.kind == "c" else math.nan
    return _reduce.reduce(reducer, dtype, function, operands, shape, axes, keepdims, divisor, empty)


@remembered
def mean(
    x: Any, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> hal.Array:
    """The sum over the count. That of no elements is nan."""
    x = _numbers("mean", x)
    result = _dtypes.chosen("mean", dtype, inexact(x.dtype))
    held = accumulator(inexact(result))
    return _average(_reducers.mean, held, result, copy, (x,), axes_among(x, axis), keepdims)


def squared(value: Any) -> Any:
    """In a kernel, the square of a magnitude."""
    if value.dtype.kind == "c":
        return value.real * value.real + value.imag * value.imag
    return value * value


def _squared_deviation(value: Any, centre: Any) -> Any:
    return squared(convert(value, centre.dtype) - centre)


def _spread(
    name: str,
    finish: Any,
    given: Any,
    axis: Axes,
    dtype: Any,
    correction: float,
    ddof: float,
    keepdims: bool,
) -> hal.Array:
    if correction and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    x = _numbers(name, given)
    axes, dtype = axes_among(x, axis), _dtypes.chosen(name, dtype, inexact(x.dtype))
    held = accumulator(inexact(dtype))
    held = np.result_type(held, 1j) if x.dtype.kind == "c" else held
    centre = _average(_reducers.mean, held, held, copy, (x,), axes, True)
    real = _dtypes.part(held), _dtypes.part(dtype)
    return _average(
        finish, *real, _squared_deviation, (x, centre), axes, keepdims, correction or ddof
    )


@placed
def var(
    x: Any,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> hal.Array:
    """The sum of squared deviations, over the count less `correction`, which is NumPy's `ddof`."""
    return _spread("var", _reducers.mean, x, axis, dtype, correction, ddof, keepdims)


@placed
def std(
    x: Any,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> hal.Array:
    """The square root of `var`."""
    return _spread("std", _reducers.root_mean, x, axis, dtype, correction, ddof, keepdims)


def _cumulative(
    name: str, ufunc: np.ufunc, given: Any, axis: int | None, dtype: Any, include_initial: bool
) -> hal.Array:
    x = _numbers(name, given)
    x = x if x.ndim else x[None]
    if axis is None and x.ndim > 1:
        raise ValueError(
            "For arrays which have more than one dimension ``axis`` argument is required."
        )
    axis, dtype = normalize_axis_index(axis or 0, x.ndim), _total_dtype(name, x, dtype)
    shape = tuple(n + (include_initial and k == axis) for k, n in enumerate(x.shape))
    body = out = hal.empty(shape, dtype)
    if include_initial:
        before = (slice(None),) * axis
        out[(*before, 0)] = dtype.type(ufunc.identity)
        body = out[(*before, slice(1, None))]
    if x.size:
        held = accumulator(dtype)
        source = x if held == dtype else _map.converted(x, dtype)
        _scan.scan_into([body], _reducers.running(ufunc, held), [source], axis)
    return out


@placed
def cumulative_sum(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> hal.Array:
    """The running sums along an axis, which only an array of one axis may leave out."""
    return _cumulative("cumulative_sum", np.add, x, axis, dtype, include_initial)


@placed
def cumulative_prod(
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> hal.Array:
    """The running products along an axis, which only an array of one axis may leave out."""
    return _cumulative("cumulative_prod", np.multiply, x, axis, dtype, include_initial)


@placed
def cumsum(x: Any, /, axis: int | None = None, dtype: DTypeLike | None = None) -> hal.Array:
    """`cumulative_sum`, by default of the flattened array."""
    x = as_array(x)
    return cumulative_sum(_map.flattened(x) if axis is None else x, axis=axis, dtype=dtype)


@placed
def cumprod(x: Any, /, axis: int | None = None, dtype: DTypeLike | None = None) -> hal.Array:
    """`cumulative_prod`, by default of the flattened array."""
    x = as_array(x)
    return cumulative_prod(_map.flattened(x) if axis is None else x, axis=axis, dtype=dtype)


def _with_initial(name: str, function: Any, x: hal.Array, initial: Any) -> tuple[DType, Any]:
    if not callable(function):
        raise TypeError(f"{name} takes a function of two values first, not {function!r}")
    initial = as_operand(initial)
    if isinstance(initial, hal.Array):
        initial = initial.numpy()[()]
    if np.ndim(initial):
        raise ValueError(f"initial must be one number, not an array of shape {np.shape(initial)}")
    dtype = _dtypes.promoted(x, initial)
    # A function that only wraps one of ours has been given its attributes too.
    own = function if hasattr(function, "__wrapped__") else getattr(function, "ufunc", function)
    return dtype, (own, dtype.type(initial))


@placed
def reduce(
    function: Callable[[Any, Any], Any], x: Any, initial: Any, axis: Axes = None
) -> hal.Array:
    """Combines `initial` and the elements, in order, with an associative function.

    The function is written in the kernel language. The result has the dtype of `x + initial`.
    """
    x = _numbers("reduce", x)
    dtype, extra = _with_initial("reduce", function, x, initial)
    axes = axes_among(x, axis)
    out = hal.empty(_reduce.reduced_shape(x.shape, axes, False), dtype)
    if x.size:
        reducer = _reducers.of_function(dtype)
        _reduce.Reduction(reducer, copy, (x,), axes, out.shape, dtype, extra, x.shape).launch(
            out, (x,), extra
        )
    else:
        out[...] = extra[1]
    return out


@placed
def scan(
    function: Callable[[Any, Any], Any], x: Any, initial: Any, axis: int | None = None
) -> hal.Array:
    """For each element, what `reduce` gives for it and those before it along an axis.

    Without an axis it scans the flattened array.
    """
    x = _numbers("scan", x)
    dtype, extra = _with_initial("scan", function, x, initial)
    x = _map.flattened(x) if axis is None else x
    axis, out = normalize_axis_index(axis or 0, x.ndim), hal.empty(x.shape, dtype)
    if x.size:
        _scan.scan_into([out], _reducers.running_function(dtype), [x], axis, extra)
    return out

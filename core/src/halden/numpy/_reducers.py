"""The table of reductions and scans, in the kernel language."""

import functools
import math
from typing import Any

import numpy as np

from halden.numpy._dtypes import DType, accumulator, convert, kind_of
from halden.numpy._reduce import Reducer, total
from halden.numpy._scan import Scanner

_NAMES: dict[np.ufunc, str] = {np.add: "sum", np.multiply: "prod"}
_OF_ROW: dict[np.ufunc, Any] = {
    np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min,
}  # fmt: skip


def _identity(ufunc: np.ufunc, dtype: DType) -> Any:
    if ufunc.identity is not None:
        return dtype.type(ufunc.identity)
    if dtype.kind == "b":
        return np.bool(ufunc is np.minimum)
    if kind_of(dtype) in "iu":
        return dtype.type(np.iinfo(dtype).max if ufunc is np.minimum else np.iinfo(dtype).min)
    far = math.inf if ufunc is np.minimum else -math.inf
    return dtype.type(complex(far, far) if dtype.kind == "c" else far)


def mean(state: Any, count: Any) -> Any:
    if state[0].dtype.kind == "c":  # A complex divisor would spread an infinity to both parts.
        return state[0].dtype.type(state[0].real / count, state[0].imag / count)
    return state[0] / count


def root_mean(state: Any, count: Any) -> Any:
    return np.sqrt(state[0] / count)


@functools.cache
def of_ufunc(ufunc: np.ufunc, dtype: DType, finish: Any = total) -> Reducer:
    """For `add`, `multiply`, `maximum` or `minimum` of elements that are converted to a dtype."""
    held = accumulator(dtype)

    def start(value: Any) -> Any:
        return (convert(convert(value, dtype), held),)

    def combine(a: Any, b: Any, extra: Any) -> Any:
        return (ufunc(a[0], b[0]),)

    identity = (_identity(ufunc, held),)
    return Reducer(
        _NAMES.get(ufunc, ufunc.__name__),
        (held,),
        start,
        combine,
        finish,
        combine,
        identity,
        of_row=_OF_ROW[ufunc],
    )


@functools.cache
def of_place(ufunc: np.ufunc, dtype: DType, index: DType) -> Reducer:
    """The place of the first maximum or minimum, or of the first nan."""
    held = accumulator(dtype)
    no_better = np.less_equal if ufunc is np.maximum else np.greater_equal

    def start(element: Any) -> Any:
        return convert(element[0], held), convert(element[1], index)

    def combine(a: Any, b: Any, extra: Any) -> Any:
        later = (a[0] == a[0]) & ~no_better(b[0], a[0])
        return np.where(later, b[0], a[0]), np.where(later, b[1], a[1])

    def merge(a: Any, b: Any, extra: Any) -> Any:
        first, second = (a, b) if a[1] <= b[1] else (b, a)
        return combine(first, second, extra)

    # If no element beats the identity, then all equal it, and so its place of 0 is right.
    identity = _identity(ufunc, held), index.type(0)
    name = "argmax" if ufunc is np.maximum else "argmin"
    return Reducer(
        name, (held, index), start, combine, lambda state, _: state[1], merge, identity, True
    )


@functools.cache
def of_function(dtype: DType) -> Reducer:
    """Its `extra` is a user's function and initial value. The function need not commute."""

    def combine(a: Any, b: Any, extra: Any) -> Any:
        return (convert(extra[0](a[0], b[0]), dtype),)

    def finish(state: Any, extra: Any) -> Any:
        return combine(extra[1:], state, extra)[0]

    return Reducer("reduce", (dtype,), lambda value: (convert(value, dtype),), combine, finish)


@functools.cache
def running(ufunc: np.ufunc, dtype: DType, finish: Any = None) -> Scanner:
    return Scanner(f"cumulative_{_NAMES[ufunc]}", dtype, lambda a, b, _: ufunc(a, b), finish)


@functools.cache
def running_function(dtype: DType) -> Scanner:
    """Like `of_function`."""

    def combine(a: Any, b: Any, extra: Any) -> Any:
        return convert(extra[0](a, b), dtype)

    return Scanner("scan", dtype, combine, lambda total, extra, _: combine(extra[1], total, extra))

"""NumPy's reductions and running sums along the axes of an array."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from halden.compiler import fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import (
    conversions,
    elements,
    elementwise,
    extents,
    iteration,
    shapes,
    ufuncs,
)
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import ONE, ZERO, Exprs, Round
from halden.compiler.frontend.products import summed_in
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Kind,
    Number,
    Scalar,
    Tuple,
    Value,
    is_none,
    kind_of,
    literal,
    number,
)
from halden.compiler.signature import Type

_FALSE = literal(False)
#: The longest axis whose running sum is one loop. Longer ones are cut into runs.
_SERIAL_SCAN = 32


class _Axes:
    """An array as the axes that a reduction keeps, and those that it runs along."""

    def __init__(self, b: Builder, value: Value, axis: Value, keepdims: Value) -> None:
        self._b = b
        self._array = array = elementwise.as_array(b, value)
        elements.require_number(array)
        extents.specialise(b, *array.shape)
        every = range(len(array.shape))
        self._along = list(every) if is_none(axis) else sorted(shapes.axes(b, axis, len(every)))
        self._kept = [n for n in every if n not in self._along]
        self._keepdims = shapes.flag(b, keepdims, "keepdims")
        self.dtype = array.dtype
        self.inner = tuple(array.shape[n] for n in self._along)

    def require_elements(self, message: str) -> None:
        for extent in self.inner:
            if extent == ZERO:
                raise Refusal(message)
            self._b.check(fold.compare("ne", extent, 0), ValueError, message)

    def load(self, place: Round, inner: Exprs) -> Number:
        indices = dict(zip(self._kept + self._along, place.indices + inner, strict=True))
        at = iteration.at(self._array, [indices[n] for n in sorted(indices)])
        return elements.load(self._b, at)

    def reduce(self, element: Callable[[Round], Number]) -> Value:
        b, array = self._b, self._array
        shape = [ONE if n in self._along else extent for n, extent in enumerate(array.shape)]
        known = extents.fixed(b, array.part(ZERO, tuple(shape), array.strides))
        result = iteration.generate(b, [extents.shape_of(known)[n] for n in self._kept], element)
        if not elementwise.is_in_order(b, array):
            b.unordered.add(result.memory)
        if self._keepdims:
            strides = dict(zip(self._kept, result.strides, strict=True))
            result = result.part(
                ZERO, known.shape, tuple(strides.get(n, ZERO) for n in range(len(shape)))
            )
        return elements.element(b, result)


def _constant(kind: Kind, value: float) -> Exprs:
    return (fold.const(value, kind.type), fold.const(0, kind.type))[: 1 + kind.is_complex]


def _worst(kind: Kind, greatest: bool) -> Exprs:
    """What any element replaces in a search for the `greatest`, or else for the least."""
    if kind.is_complex:
        raise Refusal("a kernel does not order complex numbers", "take their .real or their abs()")
    low, high = (-math.inf, math.inf) if kind.type.is_float else fold.limits(kind.type)
    return _constant(kind, low if greatest else high)


def _fold(b: Builder, axes: _Axes, ufunc: np.ufunc, dtype: DType, start: Exprs) -> Value:
    kind, wide = kind_of(dtype, False), kind_of(summed_in(dtype), False)

    def element(place: Round) -> Number:
        def term(inner: Exprs) -> Exprs:
            value = conversions.convert(b, axes.load(place, inner), kind)
            return conversions.convert(b, value, wide).exprs

        def merge(totals: Exprs, terms: Exprs) -> Exprs:
            return ufuncs.apply(b, ufunc, number(wide, *totals), number(wide, *terms)).exprs

        totals = iteration.accumulate(b, place, axes.inner, start, term, merge)
        return conversions.convert(b, number(wide, *totals), kind)

    return axes.reduce(element)


def _result_dtype(function: Callable[..., Any], given: DType, dtype: Value) -> DType:
    if not is_none(dtype):
        return conversions.dtype(dtype)
    found: DType = function(np.zeros(1, given)).dtype
    return conversions.canonical(found)


def _arithmetic(function: Callable[..., Any], ufunc: np.ufunc) -> Handler:
    def handler(
        b: Builder,
        a: Value,
        /,
        axis: Value = NONE,
        dtype: Value = NONE,
        *,
        keepdims: Value = _FALSE,
    ) -> Value:
        axes = _Axes(b, a, axis, keepdims)
        result = _result_dtype(function, axes.dtype, dtype)
        start = _constant(kind_of(summed_in(result), False), ufunc.identity)
        return _fold(b, axes, ufunc, result, start)

    return handler


def _extreme(ufunc: np.ufunc) -> Handler:
    def handler(b: Builder, a: Value, /, axis: Value = NONE, *, keepdims: Value = _FALSE) -> Value:
        axes = _Axes(b, a, axis, keepdims)
        name = ufunc.__name__
        axes.require_elements(
            f"zero-size array to reduction operation {name} which has no identity"
        )
        start = _worst(kind_of(summed_in(axes.dtype), False), ufunc is np.maximum)
        return _fold(b, axes, ufunc, axes.dtype, start)

    return handler


def _logical(ufunc: np.ufunc) -> Handler:
    def handler(b: Builder, a: Value, /, axis: Value = NONE, *, keepdims: Value = _FALSE) -> Value:
        start = (fold.const(ufunc.identity, Type.BOOL),)
        return _fold(b, _Axes(b, a, axis, keepdims), ufunc, Type.BOOL.dtype, start)

    return handler


def _position(name: str, better: ir.CompareOp) -> Handler:
    """The first of equal elements wins, and a nan beats any number."""

    def handler(b: Builder, a: Value, /, axis: Value = NONE, *, keepdims: Value = _FALSE) -> Value:
        if isinstance(axis, Tuple):
            raise Refusal(f"{name} takes one axis, not a tuple")
        axes = _Axes(b, a, axis, keepdims)
        axes.require_elements(f"attempt to get {name} of an empty sequence")
        kind = kind_of(np.dtype(np.uint8) if axes.dtype == bool else summed_in(axes.dtype), False)
        is_short = math.prod(extents.numbers(axes.inner) or (1 << 31,)) < 1 << 31
        index = Type.I32 if is_short else Type.I64
        start = (*_worst(kind, better == "gt"), fold.const(fold.limits(index)[1], index))

        def merge(totals: Exprs, terms: Exprs) -> Exprs:
            (best, at), (other, other_at) = totals, terms
            earlier, had_nan = fold.compare("lt", other_at, at), fold.is_nan(best)
            ties = fold.binary("and", fold.compare("eq", other, best), earlier)
            beats = fold.binary("or", fold.compare(better, other, best), ties)
            first_nan = fold.binary("or", fold.negation(had_nan), earlier)
            wins = b.bind(fold.select(fold.is_nan(other), first_nan, beats))
            return fold.select(wins, other, best), fold.select(wins, other_at, at)

        def element(place: Round) -> Number:
            def term(inner: Exprs) -> Exprs:
                flat: ir.Expr = ZERO
                for counter, extent in zip(inner, axes.inner, strict=True):
                    flat = fold.binary("add", fold.binary("mul", flat, extent), counter)
                value = conversions.convert(b, axes.load(place, inner), kind)
                return *value.exprs, fold.cast(flat, index)

            totals = iteration.accumulate(b, place, axes.inner, start, term, merge)
            return Scalar(fold.cast(totals[1], Type.I64))

        return axes.reduce(element)

    return handler


def _running(function: Callable[..., Any], ufunc: np.ufunc) -> Handler:
    def handler(b: Builder, a: Value, /, axis: Value = NONE, dtype: Value = NONE) -> Value:
        array = extents.fixed(b, elementwise.as_array(b, a))
        elements.require_number(array)
        result = _result_dtype(function, array.dtype, dtype)
        sums = elementwise.converted(b, array, result)
        if summed_in(result) != result:
            sums = elementwise.converted(b, sums, summed_in(result))
        if is_none(axis) or not sums.shape:
            sums = shapes.dense_view(b, sums, (math.prod(extents.shape_of(sums)),))
        (along,) = shapes.axes(b, literal(0) if is_none(axis) else axis, len(sums.shape), one=True)
        order = [n for n in range(len(sums.shape)) if n != along]
        _scan(b, ufunc, shapes.permuted(sums, [*order, along]))
        return sums if sums.dtype == result else elementwise.converted(b, sums, result)

    return handler


def _scan(b: Builder, ufunc: np.ufunc, array: Array) -> None:
    """In place, along the last axis. Each run is scanned, and then takes in those before it."""
    *outer, length = extents.shape_of(array)
    # An odd width starts each run in another bank of shared memory.
    width = length if length <= _SERIAL_SCAN else min(math.isqrt(length), _SERIAL_SCAN) | 1
    runs = -(-length // max(width, 1))

    def take_in(rest: Exprs, position: ir.Expr, earlier: Number) -> None:
        place = iteration.at(array, (*rest, position))
        elements.store(b, place, ufuncs.apply(b, ufunc, earlier, elements.load(b, place)))

    with iteration.each(b, (*array.shape[:-1], fold.index(runs))) as place:
        *rest, run = place.indices
        with iteration.loops(b, (fold.index(max(width - 1, 0)),)) as (step,):
            before = b.bind(fold.binary("add", fold.binary("mul", run, width), step))
            with iteration.when(b, fold.compare("lt", before, length - 1)):
                earlier = elements.load(b, iteration.at(array, (*rest, before)))
                take_in(tuple(rest), fold.binary("add", before, 1), earlier)
    if runs < 2:
        return
    last = iteration.at(array, [*[ZERO] * len(outer), fold.index(width - 1)]).offset
    strides = *array.strides[:-1], fold.binary("mul", array.strides[-1], width)
    ends = iteration.copy(b, array.part(last, (*array.shape[:-1], fold.index(runs - 1)), strides))
    _scan(b, ufunc, ends)
    with iteration.each(b, (*array.shape[:-1], fold.index(length - width))) as place:
        *rest, position = place.indices
        end = iteration.at(ends, (*rest, fold.binary("floordiv", position, width)))
        take_in(tuple(rest), fold.binary("add", position, width), elements.load(b, end))


#: By the name that NumPy gives both the function and the method.
REDUCTIONS: dict[str, Handler] = {
    "sum": _arithmetic(np.sum, np.add),
    "prod": _arithmetic(np.prod, np.multiply),
    "min": _extreme(np.minimum),
    "max": _extreme(np.maximum),
    "any": _logical(np.logical_or),
    "all": _logical(np.logical_and),
    "argmin": _position("argmin", "lt"),
    "argmax": _position("argmax", "gt"),
    "cumsum": _running(np.cumsum, np.add),
    "cumprod": _running(np.cumprod, np.multiply),
}

"""`@`: NumPy's `matmul`."""

from __future__ import annotations

import numpy as np

from halden.compiler import dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import conversions, elements, elementwise, extents, iteration, ufuncs
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.iteration import ONE, ZERO, Exprs, Round
from halden.compiler.frontend.values import Array, Number, Scalar, Tuple, Value, kind_of, number
from halden.compiler.tiles.nests import Product


def summed_in(dtype: DType) -> DType:
    """Sums of 16-bit floats are rounded only at their end, as NumPy's products are."""
    is_short = dtype == np.float16 or dtypes.is_bfloat16(dtype)
    return np.dtype(np.float32) if is_short else dtype


def matmul(b: Builder, x: Value, y: Value, dtype: DType | None = None) -> Value:
    left, right = _operand(b, x, 0), _operand(b, y, 1)
    extents.specialise(b, *left.shape, *right.shape)
    if len(left.shape) > 1 or len(right.shape) > 1:
        left, right = extents.fixed(b, left), extents.fixed(b, right)
    _check_inner(b, left.shape[-1], right.shape[-min(len(right.shape), 2)])
    if dtype is None:
        dtype = ufuncs.resolve(np.matmul, tuple(kind_of(a.dtype, False) for a in (left, right)))[2]
    product = _multiply(b, _as_factor(b, left, dtype), _as_factor(b, right, dtype), dtype)
    if product.dtype != dtype:
        product = elementwise.converted(b, product, dtype)
    # A vector stood for a matrix of one row, or of one column.
    kept = [True] * (len(product.shape) - 2) + [len(left.shape) > 1, len(right.shape) > 1]
    shape, strides = (
        tuple(each for each, stays in zip(exprs, kept, strict=True) if stays)
        for exprs in (product.shape, product.strides)
    )
    return elements.element(b, product.part(ZERO, shape, strides))


def _operand(b: Builder, value: Value, position: int) -> Array:
    array = elementwise.as_array(b, value) if isinstance(value, Tuple) else value
    if not elementwise.has_axes(array):
        raise Refusal(
            f"matmul: input operand {position} does not have enough dimensions: it is "
            f"{describe(array)}",
            "use * to multiply by a number",
        )
    elements.require_number(array)
    return array


def _check_inner(b: Builder, columns: ir.Expr, rows: ir.Expr) -> None:
    text = "matmul: input operand 1 has a mismatch in its core dimension 0 (size "
    if isinstance(columns, ir.Const) and isinstance(rows, ir.Const) and columns != rows:
        raise Refusal(f"{text}{rows.value} is different from {columns.value})")
    sizes = Scalar(rows, weak=True), " is different from ", Scalar(columns, weak=True)
    b.check(fold.compare("eq", columns, rows), ValueError, text, *sizes, ")")


def _as_factor(b: Builder, array: Array, dtype: DType) -> Array:
    """One whose elements need no rounding to `dtype` on their way to the sum."""
    if np.can_cast(array.dtype, dtype, "safe"):
        return array
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise Refusal(f"cannot cast matmul's input from {array.dtype} to {dtype} with 'same_kind'")
    return elementwise.converted(b, array, dtype)


def _multiply(b: Builder, left: Array, right: Array, dtype: DType) -> Array:
    if len(left.shape) == 1:
        left = left.part(left.offset, (ONE, *left.shape), (ZERO, *left.strides))
    if len(right.shape) == 1:
        right = right.part(right.offset, (*right.shape, ONE), (*right.strides, ZERO))
    stacks = [each.part(ZERO, each.shape[:-2], each.strides[:-2]) for each in (left, right)]
    batch = tuple(map(fold.index, elementwise.common_shape(stacks)))
    left, right = (
        elementwise.broadcast_to(b, each, (*batch, *each.shape[-2:])) for each in (left, right)
    )
    kind = kind_of(summed_in(dtype), False)
    factors = iteration.strided(b, left), iteration.strided(b, right)

    def element(place: Round) -> Number:
        *stack, row, column = place.indices

        def term(inner: Exprs) -> Exprs:
            places = (
                iteration.at(left, (*stack, row, *inner)),
                iteration.at(right, (*stack, *inner, column)),
            )
            numbers = (conversions.convert(b, elements.load(b, each), kind) for each in places)
            return ufuncs.apply(b, np.multiply, *numbers).exprs

        def merge(totals: Exprs, terms: Exprs) -> Exprs:
            return ufuncs.apply(b, np.add, number(kind, *totals), number(kind, *terms)).exprs

        zero = (fold.const(0, kind.type),) * (1 + kind.is_complex)
        return number(kind, *iteration.accumulate(b, place, left.shape[-1:], zero, term, merge))

    shape = extents.numbers((*batch, left.shape[-2], right.shape[-1]))
    assert shape is not None
    result = iteration.generate(b, shape, element)
    is_plain = kind.dtype.kind in "iuf" and all(map(_is_one_unit, (left, right)))
    if is_plain and not batch and min(shape) > 1 and (inner := extents.shape_of(left)[1]):
        assert isinstance(result.memory, ir.Scratch)
        product = Product(*factors, result.memory, (shape[0], shape[1], inner))
        iteration.annotate(b, product=product)
    return result


def _is_one_unit(array: Array) -> bool:
    return array.dtype.kind != "c" and array.memory.type is dtypes.stored_type(array.dtype)

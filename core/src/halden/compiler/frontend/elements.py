"""Elements in memory: loads and stores of any number, and the fields of structured arrays.

An element may be a run of the memory's units, as `halden.compiler.dtypes` describes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from halden.compiler import bfloat16, dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Array, Number, Value, kind_of, number
from halden.compiler.signature import Type


def dense_strides(b: Builder, shape: Sequence[ir.Expr], units: int = 1) -> tuple[ir.Expr, ...]:
    """For elements of so many `units` each."""
    strides: list[ir.Expr] = [fold.index(units)] if shape else []
    for extent in reversed(shape[1:]):
        strides.insert(0, b.bind(fold.binary("mul", strides[0], extent), "stride"))
    return tuple(strides)


def scratch_type(dtype: DType) -> Type:
    """The one type of a scratch array's units, which must serve each of its fields."""
    if dtype.names is None:
        return dtypes.unit_type(dtype, dtypes.natural_unit(dtype))
    fields = [(scratch_type(inner.base), offset) for _, inner, offset in dtypes.fields(dtype)]
    unit = math.gcd(8, dtype.itemsize, *(math.gcd(each.size, offset) for each, offset in fields))
    types = {each for each, _ in fields}
    alike = len(types) == 1 and fields[0][0].size == unit
    return types.pop() if alike else Type(f"uint{8 * unit}")


def field(b: Builder, array: Array, name: str) -> Array:
    """`array[name]`, as a view."""
    found = [each for each in dtypes.fields(array.dtype) if each[0] == name]
    if not found:
        names = ", ".join(map(repr, array.dtype.names or ()))
        has = f"its fields are {names}" if names else f"it holds {array.dtype}"
        raise Refusal(f"'{array.name}' has no field {name!r}; {has}")
    _, dtype, offset = found[0]
    axes = tuple(map(fold.index, dtype.shape))
    view = reinterpret(b, array, dtype.base, offset)
    strides = dense_strides(b, axes, dtype.base.itemsize // view.memory.type.size)
    label = f"{array.name}[{name!r}]"
    return attrs.evolve(view, name=label, shape=view.shape + axes, strides=view.strides + strides)


def reinterpret(b: Builder, array: Array, dtype: DType, offset: int = 0) -> Array:
    """The `dtype` that lies `offset` bytes into each element."""
    memory = array.memory
    if isinstance(memory, ir.Global):
        unit = math.gcd(memory.type.size, offset, dtypes.natural_unit(dtype))
        memory = ir.Global(memory.address, dtypes.unit_type(dtype, unit))
    scale = array.memory.type.size // memory.type.size
    start = fold.binary("add", fold.binary("mul", array.offset, scale), offset // memory.type.size)
    strides = tuple(b.bind(fold.binary("mul", stride, scale)) for stride in array.strides)
    return Array(array.name, memory, start, array.shape, strides, dtype)


def require_number(place: Array) -> None:
    if not dtypes.is_number(place.dtype):
        raise Refusal(
            f"'{place.name}' holds {place.dtype}, which a kernel cannot compute with",
            "pass a view of it as integers, such as x.view(np.int64)",
        )


def _parts(b: Builder, place: Array) -> tuple[Type, list[list[ir.Expr]]]:
    """The type in memory of each part of a number, and the offsets of that part's units."""
    require_number(place)
    stored, unit = dtypes.stored_type(place.dtype), place.memory.type.size
    units, each = place.dtype.itemsize // unit, stored.size // unit
    first = b.bind(place.offset) if units > 1 else place.offset
    offsets = [fold.binary("add", first, n) for n in range(units)]
    return stored, [offsets[n : n + each] for n in range(0, units, each)]


def _as_type(value: ir.Expr, type: Type) -> ir.Expr:
    return fold.cast(value, type) if Type.BOOL in (type, value.type) else fold.bitcast(value, type)


def load(b: Builder, place: Array) -> Number:
    """The one number of a view that has no axes."""
    stored, parts = _parts(b, place)
    unit, whole, exprs = place.memory.type, fold.unsigned(stored), []
    for offsets in parts:
        pieces = [b.variable(unit, place.name) for _ in offsets]
        for piece, offset in zip(pieces, offsets, strict=True):
            b.emit(ir.Load(piece, place.memory, offset))
        bits: ir.Expr = pieces[0]
        for n, piece in enumerate(pieces[1:], 1):
            shifted = fold.binary("shl", fold.cast(piece, whole), n * unit.bits)
            bits = b.bind(fold.binary("or", fold.cast(bits, whole), shifted))
        expr = _as_type(bits, stored)
        exprs.append(bfloat16.from_bits(expr) if dtypes.is_bfloat16(place.dtype) else expr)
    return number(kind_of(place.dtype, False), *exprs)


def store(b: Builder, place: Array, value: Number) -> None:
    """Writes a number that already has the dtype of `place`, which has no axes."""
    stored, parts = _parts(b, place)
    unit = place.memory.type
    for expr, offsets in zip(value.exprs, parts, strict=True):
        bits = bfloat16.to_bits(expr) if value.kind.is_bfloat16 else expr
        if len(offsets) == 1:
            b.emit(ir.Store(place.memory, offsets[0], _as_type(bits, unit)))
            continue
        bits = b.bind(fold.bitcast(bits, fold.unsigned(stored)))
        for n, offset in enumerate(offsets):
            piece = fold.cast(fold.binary("shr", bits, n * unit.bits), unit)
            b.emit(ir.Store(place.memory, offset, piece))


def element(b: Builder, place: Array) -> Value:
    """What indexing gives: a view if any axes are left or it is a record, and else the number."""
    if place.shape:
        return place
    return load(b, place) if place.dtype.names is None else attrs.evolve(place, is_void=True)


def operand(b: Builder, value: Value) -> Value:
    """An array without axes stands for its element wherever a number is needed."""
    if isinstance(value, Array) and not value.shape and value.dtype.names is None:
        return load(b, value)
    return value

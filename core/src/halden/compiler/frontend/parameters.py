"""A kernel's arguments: their launch words, and the values that those make."""

from __future__ import annotations

import functools
from types import MethodType

from halden.compiler import arguments, fold, ir
from halden.compiler.arguments import (
    Argument,
    ConstantType,
    NumberType,
    RecordType,
    RefusedType,
    TupleType,
    UnitArrayType,
)
from halden.compiler.frontend import elements
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.captured import constant
from halden.compiler.frontend.values import (
    Array,
    Bound,
    Record,
    Refused,
    Tuple,
    Value,
    kind_of,
    number,
)
from halden.compiler.signature import ArgumentType, ArrayType, Parameter, ScalarType, Type


def declare_launch(b: Builder) -> None:
    """The words that come before those of the arguments."""
    b.words.append(b.variable(Type.U64, "status"))
    b.words += [b.variable(Type.I64, "launch") for _ in range(b.signature.rank)]


def declare(b: Builder, name: str, kind: Argument) -> Value:
    """Adds a parameter for each leaf of an argument. `name` is the path to it."""
    match kind:
        case ScalarType():
            return number(kind_of(kind.type.dtype, kind.weak), _scalar(b, name, kind))
        case NumberType():
            parts = [_scalar(b, name, leaf) for leaf in arguments.leaves(kind)]
            return number(kind_of(kind.dtype, kind.weak), *parts)
        case ArrayType():
            whole = UnitArrayType(kind.type.dtype, kind.ndim, kind.layout, kind.type.size)
            return _array(b, name, whole)
        case UnitArrayType():
            return _array(b, name, kind)
        case TupleType():
            paths = [f".{field}" for field in getattr(kind.cls, "_fields", ())]
            paths += [f"[{n}]" for n in range(len(paths), len(kind.items))]
            pairs = zip(paths, kind.items, strict=False)
            return Tuple(tuple(declare(b, name + path, item) for path, item in pairs), kind.cls)
        case RecordType():
            return _record(b, name, kind)
        case ConstantType():
            b.stand_ins.update(map(id, kind.stand_ins))
            return constant(kind.value, name)
        case RefusedType():
            return Refused(f"'{name}' {kind.reason}")


def _words(b: Builder, name: str, kind: ArgumentType) -> list[ir.Var]:
    b.parameters.append(Parameter(name, kind))
    stem = name.rpartition(".")[2]
    hints = [stem]
    if isinstance(kind, ArrayType):
        hints += [f"{stem[:8]}shape"] * kind.ndim + [f"{stem[:8]}stride"] * kind.stride_words
    words = list(map(b.variable, kind.word_types, hints))
    b.words += words
    return words


def _scalar(b: Builder, name: str, kind: ArgumentType) -> ir.Expr:
    return fold.cast(_words(b, name, kind)[0], kind.type)


def _array(b: Builder, name: str, kind: UnitArrayType) -> Array:
    leaf = kind.leaf
    address, *words = _words(b, name, leaf)
    shape = tuple(_extent(b, axis, word) for axis, word in enumerate(words[: kind.ndim]))
    # The layout may fix a stride that the leaf, with its extra axis, has to pass.
    given = tuple(words[leaf.ndim :][: ArrayType(leaf.type, kind.ndim, kind.layout).stride_words])
    strides = given + elements.dense_strides(b, shape[len(given) :], kind.units)
    return Array(name, ir.Global(address, leaf.type), fold.index(0), shape, strides, kind.dtype)


def _extent(b: Builder, axis: int, word: ir.Var) -> ir.Expr:
    """That of the newest parameter."""
    number = len(b.parameters) - 1
    if number >= len(b.shapes) or axis >= len(b.shapes[number]):
        return word
    if (number, axis) in b.fixed_extents:
        return fold.index(b.shapes[number][axis])
    b.extent_words[word] = number, axis
    return word


def _record(b: Builder, name: str, kind: RecordType) -> Value:
    def path(field: str) -> str:
        return f"{name}[{field!r}]" if kind.cls is dict else f"{name}.{field}"

    @functools.cache
    def discover(field: str) -> Value | None:
        found = kind.discover(field) if kind.discover else None
        return None if found is None else declare(b, path(field), found)

    pairs = zip(kind.names, kind.items, strict=True)
    items = {field: b.keep(declare(b, path(field), item), field) for field, item in pairs}
    if kind.cls is MethodType:
        return Bound(items["__func__"], (items["__self__"],))
    return Record(kind.cls, kind.names, tuple(items.values()), discover if kind.discover else None)

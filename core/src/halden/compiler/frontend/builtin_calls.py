"""The built-in functions that a kernel may call, and those of the `operator` module."""

from __future__ import annotations

import abc
import functools
import operator
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any

import numpy as np

from halden.compiler import fold, ir
from halden.compiler.frontend import (
    comparisons,
    conversions,
    elements,
    flow,
    messages,
    objects,
    operators,
    sequences,
    ufuncs,
)
from halden.compiler.frontend.builder import Builder, Handler
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.sequences import ONE, ZERO
from halden.compiler.frontend.values import (
    MAX_TUPLE,
    NONE,
    Either,
    Iterator,
    Range,
    Scalar,
    Static,
    Tuple,
    Value,
    is_big,
    is_none,
    number,
    weak,
)
from halden.compiler.prelude import reductions
from halden.compiler.signature import Type

_PYTHON_ZERO = weak(ZERO)
_EMPTY = Tuple(())
_OPERATOR_NAMES = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply,
    "truediv": np.true_divide, "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power,
    "and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def to_int(method: str, rounding: str = "") -> Handler:
    def convert(b: Builder, value: Scalar) -> Value:
        if not value.type.is_float:
            return weak(fold.cast(value.expr, Type.I64))
        expr = conversions.as_float32(b, value.expr) or conversions.widen(value.expr)
        return weak(
            conversions.truncate(b, fold.call(rounding, expr) if rounding else expr, Type.I64)
        )

    def handler(b: Builder, x: Value, /) -> Value:
        if own := objects.call_special(b, x, method):
            return weak(conversions.integer(b, own, "int()")) if method == "__int__" else own
        return x if is_big(x) else flow.on_numbers(b, functools.partial(convert, b), x)

    return handler


def _round(b: Builder, /, number: Value, ndigits: Value = NONE) -> Value:
    if not is_none(ndigits):
        raise Refusal("round() takes no digits in a kernel", "write round(x * 100) / 100")
    return to_int("__round__", "rint")(b, number)


def to_float(b: Builder, x: Value, /) -> Value:
    x = objects.call_special(b, x, "__float__") or x
    if isinstance(x, Static) and isinstance(x.value, str):
        try:
            return weak(fold.const(float(x.value), Type.F64))
        except ValueError as error:
            raise Refusal(str(error)) from None
    return weak(conversions.construct(b, x, Type.F64))


def is_long(source: Iterator) -> bool:
    """Whether its items take a loop, because they cannot be listed."""
    return not isinstance(source.count, ir.Const) or source.count.value > MAX_TUPLE


def _extreme(op: ir.BinaryOp) -> Handler:
    def better(b: Builder, best: Value, other: Value) -> Value:
        match best, other:
            case Scalar(x), Scalar(y) if best.kind == other.kind and x.type.is_integer:
                return number(best.kind, fold.binary(op, x, y))
        best, other = b.keep(best), b.keep(other)
        wins = comparisons.compare(b, "lt" if op == "min" else "gt", other, best)
        return flow.pick(b, conversions.truth(b, wins), other, best)

    def handler(b: Builder, first: Value, /, *others: Value) -> Value:
        if not others and is_long(first := sequences.iterator(b, first)):
            return b.call(Static(reductions.least if op == "min" else reductions.greatest), [first])
        values = (first, *others) if others else sequences.items_of(b, first)
        if not values:
            raise Refusal(f"{op}() was given an empty sequence")
        values = tuple(elements.operand(b, value) for value in values)
        return functools.reduce(lambda x, y: b.keep(better(b, x, y)), values)

    return handler


def _sum(b: Builder, iterable: Value, /, start: Value = _PYTHON_ZERO) -> Value:
    if is_long(iterable := sequences.iterator(b, iterable)):
        return b.call(Static(reductions.total), [iterable, start])
    for item in sequences.items_of(b, iterable):
        start = b.keep(operators.binary(b, np.add, start, item))
    return start


def _quantifier(op: ir.BinaryOp) -> Handler:
    def handler(b: Builder, iterable: Value, /) -> Value:
        if is_long(iterable := sequences.iterator(b, iterable)):
            return b.call(Static(reductions.every if op == "and" else reductions.some), [iterable])

        def decides(item: Value) -> ir.Expr:
            truth = conversions.truth(b, item)
            return fold.negation(truth) if op == "and" else truth

        items = sequences.items_of(b, iterable)
        found = flow.first_true(b, [functools.partial(decides, item) for item in items])
        return weak(fold.negation(found) if op == "and" else found)

    return handler


def _divmod(b: Builder, x: Value, y: Value, /) -> Value:
    if own := objects.call_special(b, x, "__divmod__", y):
        return own
    if objects.is_object(x) or objects.is_object(y):
        raise unexpected(x if objects.is_object(x) else y, "a number")
    x, y = b.keep(x), b.keep(y)
    return Tuple(tuple(operators.binary(b, op, x, y) for op in (np.floor_divide, np.remainder)))


def _len(b: Builder, sized: Value, /) -> Value:
    if own := objects.call_special(b, sized, "__len__"):
        return weak(conversions.length(b, own))
    if isinstance(sized, Tuple):
        return weak(fold.index(len(sized.items)))
    if isinstance(sized, Iterator) or objects.is_object(sized):
        raise unexpected(sized, "an array, a tuple or a range")
    count = sequences.iterator(b, sized).count
    if not isinstance(sized, Range):
        return weak(count)
    if sized.length != count:
        fits = fold.binary("or", fold.compare("le", count, 0), fold.compare("gt", sized.length, 0))
        b.check(fits, OverflowError, "the length of this range is past 2**63 - 1")
    return weak(fold.binary("max", count, 0))


def _range(
    b: Builder, first: Value, stop: Value | None = None, step: Value | None = None, /
) -> Value:
    what = "an argument of range()"
    if stop is None:
        first = b.keep(objects.call_special(b, first, "__index__") or elements.operand(b, first))
        count, length = (conversions.integer(b, first, what, saturate=s) for s in (True, False))
        return Range(ZERO, ONE, count, length)
    ends = [conversions.integer(b, end, what, checked=True) for end in (first, stop, step) if end]
    return sequences.counting(b, ends[0], ends[1], ends[2] if step else ONE)


def _enumerate(b: Builder, /, iterable: Value, start: Value = _PYTHON_ZERO) -> Value:
    source = sequences.iterator(b, iterable)
    first = conversions.integer(b, start, "the start of enumerate()", checked=True)
    return Iterator(
        source.count,
        lambda n: Tuple((weak(fold.binary("add", n, first)), source.item(n))),
        source.mixed,
    )


def _zip(b: Builder, first: Value, /, *others: Value, strict: Value = NONE) -> Value:
    sources = [sequences.iterator(b, value) for value in (first, *others)]
    count = sources[0].count
    for source in sources[1:]:
        equal = fold.compare(
            "eq", fold.binary("max", count, 0), fold.binary("max", source.count, 0)
        )
        lenient = fold.negation(conversions.truth(b, strict))
        b.check(fold.binary("or", lenient, equal), ValueError, "zip() arguments differ in length")
        count = b.bind(fold.binary("min", count, source.count))
    mixed = any(source.mixed for source in sources)
    return Iterator(count, lambda n: Tuple(tuple(source.item(n) for source in sources)), mixed)


def _reversed(b: Builder, sequence: Value, /) -> Value:
    if own := objects.call_special(b, sequence, "__reversed__"):
        return own
    overrides = (objects.special(b, sequence, f"__{name}__") for name in ("len", "getitem", "iter"))
    if isinstance(sequence, Iterator) or any(overrides):
        raise unexpected(sequence, "an array, a tuple or a range")
    source = sequences.iterator(b, sequence)
    length = sequence.length if isinstance(sequence, Range) else source.count
    last = b.bind(fold.binary("sub", length, 1))
    return Iterator(source.count, lambda n: source.item(fold.binary("sub", last, n)), source.mixed)


def _iter(b: Builder, iterable: Value, /) -> Value:
    if b.scope.name != "__iter__":
        raise Refusal("a kernel has iter() only as the result of an __iter__ method")
    return iterable


def _type(b: Builder, x: Value, /) -> Value:
    return _by_class(b, x, Static)


def _by_class(b: Builder, value: Value, result: Callable[[type], Value]) -> Value:
    if isinstance(value, Either):
        return flow.dispatch(b, lambda option: result(objects.class_of(option)), value)
    return result(objects.class_of(value))


def _isinstance(b: Builder, value: Value, classes: Value, /) -> Value:
    def plain(each: Value) -> Any:
        if isinstance(each, Tuple):
            return tuple(map(plain, each.items))
        if isinstance(each, Static) and isinstance(each.value, UnionType):
            return tuple(plain(Static(member)) for member in typing.get_args(each.value))
        if isinstance(each, Static) and isinstance(each.value, type):
            by_class = (type.__instancecheck__, abc.ABCMeta.__instancecheck__)
            if type(each.value).__instancecheck__ not in by_class:
                raise Refusal(f"{each.value.__name__} decides for itself what its instances are")
            return each.value
        raise unexpected(each, "a class or a tuple of classes")

    wanted = plain(classes)
    try:
        return _by_class(b, value, lambda cls: weak(fold.const(issubclass(cls, wanted), Type.BOOL)))
    except TypeError as error:
        raise Refusal(str(error)) from None


def _operator(ufunc: np.ufunc) -> Handler:
    return lambda b, x, y, /: operators.binary(b, ufunc, x, y)


def _comparison(op: ir.CompareOp) -> Handler:
    return lambda b, x, y, /: comparisons.compare(b, op, x, y)


FUNCTIONS: dict[object, Handler] = {
    abs: lambda b, x, /: operators.unary(b, np.absolute, x),
    all: _quantifier("and"),
    any: _quantifier("or"),
    bool: lambda b, x, /: weak(conversions.truth(b, x)),
    divmod: _divmod,
    enumerate: _enumerate,
    float: to_float,
    int: to_int("__int__"),
    isinstance: _isinstance,
    iter: _iter,
    len: _len,
    max: _extreme("max"),
    min: _extreme("min"),
    pow: _operator(np.power),
    print: messages.print_,
    range: _range,
    repr: lambda b, x, /: messages.text(messages.formatted(b, x, "r")),
    reversed: _reversed,
    round: _round,
    str: lambda b, x, /: messages.text(messages.formatted(b, x, "s")),
    sum: _sum,
    tuple: lambda b, x=_EMPTY, /: Tuple(sequences.items_of(b, x)),
    type: _type,
    zip: _zip,
    **{getattr(operator, name): _operator(ufunc) for name, ufunc in _OPERATOR_NAMES.items()},
    **{getattr(operator, op): _comparison(op) for op in ufuncs.COMPARISONS.values()},
    operator.neg: lambda b, x, /: operators.unary(b, np.negative, x),
}

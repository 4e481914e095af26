"""Text: f-strings, `print`, and the messages of `raise` and `assert`.

No text reaches the device. It sends a site's number and values, and the host formats them.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from halden.compiler import fold, ir, status
from halden.compiler.frontend import elements, extents, flow, iteration, objects
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import unexpected
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Array,
    Complex,
    Either,
    Number,
    Piece,
    Scalar,
    SomeTuple,
    Static,
    Text,
    Tuple,
    Value,
    is_none,
    options_of,
    tag_of,
)
from halden.compiler.signature import Field
from halden.errors import standard_exception

Conversion = Literal["", "r", "s", "a"]
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"": lambda x: x, "r": repr, "s": str, "a": ascii}
MAX_PRINTED_VALUES = 64
_MAX_PARTS = 4096
_MAX_SPLIT = 3


def text(parts: Iterable[str | Piece]) -> Static | Text:
    merged: list[str | Piece] = []
    for part in parts:
        if isinstance(part, str) and merged and isinstance(merged[-1], str):
            merged[-1] += part
        else:
            merged.append(part)
    if sum(len(part) if isinstance(part, str) else 1 for part in merged) > _MAX_PARTS:
        raise Refusal(f"this string is too long: a kernel takes at most {_MAX_PARTS} characters")
    if all(isinstance(part, str) for part in merged):
        return Static(merged[0] if merged else "")
    return Text(tuple(merged))


def constant_string(value: Value) -> str:
    if isinstance(value, Static) and isinstance(value.value, str):
        return str.__str__(value.value)
    raise unexpected(value, "a string that is known when the kernel is compiled")


def _parts(string: Value) -> list[str | Piece]:
    if isinstance(string, Text):
        return list(string.parts)
    if isinstance(string, Static) and isinstance(string.value, str):
        return [constant_string(string)]
    raise unexpected(string, "a string")


def concatenate(*strings: Value) -> Static | Text:
    return text(part for string in strings for part in _parts(string))


def _format(value: object, conversion: Conversion, spec: str) -> str:
    # Python would make the string first, however long it is.
    if any(int(digits) > _MAX_PARTS for digits in re.findall(r"\d+", spec)):
        raise Refusal(f"the width and the precision in {spec!r} may be at most {_MAX_PARTS}")
    try:
        return format(_CONVERSIONS[conversion](value), spec)
    except (TypeError, ValueError, OverflowError) as error:
        raise Refusal(f"this cannot be formatted with {spec!r}: {error}") from None


def _python_value(value: Number) -> object:
    """The number itself if it is a constant, else another of its type."""
    parts = [expr.value if isinstance(expr, ir.Const) else 0 for expr in value.exprs]
    number = value.kind.dtype.type(complex(*parts) if isinstance(value, Complex) else parts[0])
    return number.item() if value.weak else number


def formatted(
    b: Builder, value: Value, conversion: Conversion = "", spec: str = ""
) -> list[str | Piece]:
    """What `{value!conversion:spec}` gives in an f-string."""
    match value := elements.operand(b, value):
        case Scalar(ir.Const()) | Complex(ir.Const(), ir.Const()):
            return [_format(_python_value(value), conversion, spec)]
        case Scalar() | Complex() | Either():
            for option in options_of(value):
                _format(_python_value(option), conversion, spec)
                if option.kind.is_bfloat16 and conversion and spec:
                    raise Refusal("a bfloat16 takes a conversion or a format, but not both")
            return [Piece(value, conversion, spec)]
        case Static(None | str() | int() | type() | np.dtype() | enum.Enum()):
            return [_format(value.value, conversion, spec)]
        case Text() if conversion in ("", "s") and not spec:
            return list(value.parts)
        case Array() if value.shape and value.dtype.names is None:
            return [_whole_array(b, extents.fixed(b, value), conversion, spec)]
    if not conversion and (own := objects.call_special(b, value, "__format__", Static(spec))):
        return _parts(own)
    for method in ("__repr__",) if conversion in ("r", "a") else ("__str__", "__repr__"):
        if (conversion or not spec) and (own := objects.call_special(b, value, method)):
            parts = formatted(b, concatenate(own), "s", spec)
            return [_escaped(part) for part in parts] if conversion == "a" else parts
    if isinstance(value, Tuple) and value.cls is not SomeTuple and not spec:
        parts = ["("]
        for number, item in enumerate(value.items):
            parts += [
                ", " if number else "",
                *formatted(b, item, "a" if conversion == "a" else "r"),
            ]
        return [*parts, ",)" if len(value.items) == 1 else ")"]
    raise unexpected(value, "a number, a string, a tuple, an array or a record to format")


def _whole_array(b: Builder, array: Array, conversion: Conversion, spec: str) -> str | Piece:
    shape = extents.shape_of(array)
    if (size := math.prod(shape)) > MAX_PRINTED_VALUES:
        raise Refusal(
            f"this text has {size} run-time values, but the limit is {MAX_PRINTED_VALUES}",
            "show a slice of the array",
        )
    blank = _format(np.zeros(shape, array.dtype), conversion, spec)
    places = (iteration.at(array, tuple(map(fold.index, each))) for each in np.ndindex(shape))
    numbers = [elements.load(b, place) for place in places]
    return Piece(numbers[0], conversion, spec, shape, tuple(numbers[1:])) if numbers else blank


def _escaped(part: str | Piece) -> str | Piece:
    return part.encode("ascii", "backslashreplace").decode() if isinstance(part, str) else part


def _send(
    b: Builder,
    parts: Sequence[str | Piece],
    limit: int,
    statement: Callable[[int, tuple[ir.Expr, ...]], ir.Statement],
    exception: str = "",
) -> None:
    pieces = [part for part in parts if isinstance(part, Piece)]
    # Each combination of types is a site of its own, so that is only for the first few numbers
    # that have several. The others send every option, and the tag that chooses among them.
    split = [piece.value for piece in pieces if isinstance(piece.value, Either)][:_MAX_SPLIT]

    def send(*numbers: Number) -> Value:
        known = dict(zip(split, numbers, strict=True))
        fields: list[str | Field] = []
        sent: list[Scalar] = []
        for part in filter(None, parts):
            if isinstance(part, str):
                fields.append(part)
            elif isinstance(part.value, Either) and part.value not in known:
                sent.append(Scalar(part.value.tag))
                tag = len(sent) - 1
                for option in part.value.options:
                    when = tag, int(tag_of(option.kind).value)
                    fields.append(attrs.evolve(_field(part, option, sent), when=when))
            else:
                number = known[part.value] if isinstance(part.value, Either) else part.value
                fields.append(_field(part, number, sent))
        if len(sent) > limit:
            raise Refusal(f"this text has {len(sent)} run-time values, but the limit is {limit}")
        b.emit(statement(b.site(fields, sent, exception), tuple(each.expr for each in sent)))
        return NONE

    flow.dispatch(b, send, *split)


def _field(piece: Piece, number: Number, sent: list[Scalar]) -> Field:
    """Adds to `sent` the plain numbers from which the host makes the piece."""
    index = len(sent)
    if piece.shape:
        sent += (Scalar(expr) for each in (number, *piece.others) for expr in each.exprs)
        array = number.kind.dtype.name, piece.shape
        return Field(index, piece.conversion, piece.spec, number.kind.is_complex, array=array)
    if isinstance(number, Complex):
        sent += number.parts
        return Field(index, piece.conversion, piece.spec, is_complex=True)
    if not number.kind.is_bfloat16:
        sent.append(number)
        return Field(index, piece.conversion, piece.spec)
    # `ml_dtypes` formats it as a Python float, and shows six digits for `str` and `repr`.
    sent.append(Scalar(number.expr, weak=True))
    return Field(index, "", "g" if piece.conversion else piece.spec)


def print_(
    b: Builder, /, *values: Value, sep: Value = NONE, end: Value = NONE, flush: Value = NONE
) -> Value:
    separator = concatenate(Static(" ") if is_none(sep) else sep)
    parts: list[str | Piece] = []
    for number, value in enumerate(values):
        parts += _parts(separator) if number else []
        parts += formatted(b, value, "s")
    parts += _parts(Static("\n") if is_none(end) else end)
    _send(b, _parts(text(parts)), MAX_PRINTED_VALUES, ir.Print)
    return NONE


def fail(b: Builder, exception: type[BaseException], args: Sequence[Value]) -> None:
    """`raise exception(*args)`. The error is also the nearest standard class."""
    builtin = next(
        base
        for base in exception.__mro__
        if standard_exception(base.__name__) is base
        and UnicodeError not in base.__bases__  # Those cannot be made from one message.
    )
    name = exception.__name__
    parts: list[str | Piece] = [name]
    if args:
        parts = [] if builtin is exception else [f"{name}: "]
        parts += formatted(b, args[0] if len(args) == 1 else Tuple(tuple(args)), "s")

    def check(site: int, values: tuple[ir.Expr, ...]) -> ir.Check:
        return ir.Check(fold.FALSE, site, values)

    _send(b, _parts(text(parts)), status.MAX_VALUES, check, builtin.__name__)

"""Text: f-strings, `print`, and the messages of `raise` and `assert`.

No text reaches the device. It sends a site's number and values, and the host formats them.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from halden.compiler import ir, status
from halden.compiler.frontend import flow, fold
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    NONE,
    Either,
    Piece,
    Scalar,
    Static,
    Text,
    Tuple,
    Value,
    is_none,
    unexpected,
)
from halden.compiler.signature import Field

Conversion = Literal["", "r", "s", "a"]
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"": lambda x: x, "r": repr, "s": str, "a": ascii}
MAX_PRINTED_VALUES = 64
_MAX_PARTS = 4096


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


def concatenate(*strings: Value) -> Static | Text:
    for value in strings:
        if not isinstance(value, Text) and not isinstance(getattr(value, "value", None), str):
            raise unexpected(value, "a string")
    return text(part for value in strings for part in formatted(value))


def _format(value: object, conversion: Conversion, spec: str) -> str:
    try:
        return format(_CONVERSIONS[conversion](value), spec)
    except (TypeError, ValueError, OverflowError) as error:
        raise Refusal(f"this cannot be formatted with {spec!r}: {error}") from None


def _python_value(value: Scalar) -> object:
    """The number itself if it is a constant, else another of its type."""
    number = value.type.dtype.type(value.expr.value if isinstance(value.expr, ir.Const) else 0)
    return number.item() if value.weak else number


def formatted(value: Value, conversion: Conversion = "", spec: str = "") -> list[str | Piece]:
    """What `{value!conversion:spec}` gives in an f-string."""
    match value:
        case Scalar(ir.Const()):
            return [_format(_python_value(value), conversion, spec)]
        case Scalar() | Either():
            for option in value.options if isinstance(value, Either) else (value,):
                _format(_python_value(option), conversion, spec)
            return [Piece(value, conversion, spec)]
        case Static(None | str() | int() | type() | np.dtype()):
            return [_format(value.value, conversion, spec)]
        case Text() if conversion in ("", "s") and not spec:
            return list(value.parts)
        case Tuple(items, ()) if not spec:
            parts: list[str | Piece] = ["("]
            for number, item in enumerate(items):
                parts += [", " if number else "", *formatted(item, "r")]
            return [*parts, ",)" if len(items) == 1 else ")"]
    raise unexpected(value, "a number, a string or a tuple to format")


def _send(
    b: Builder,
    parts: Sequence[str | Piece],
    limit: int,
    statement: Callable[[int, tuple[ir.Expr, ...]], ir.Statement],
    exception: str = "",
) -> None:
    values: list[Value] = []
    fields: list[str | Field] = []
    for part in parts:
        if isinstance(part, str):
            fields += [part] if part else []
        else:
            fields.append(Field(len(values), part.conversion, part.spec))
            values.append(part.value)
    if len(values) > limit:
        raise Refusal(f"this text has {len(values)} run-time values, but the limit is {limit}")

    def send(*scalars: Scalar) -> Value:
        site = b.site(fields, [scalar.kind for scalar in scalars], exception)
        b.emit(statement(site, tuple(scalar.expr for scalar in scalars)))
        return NONE

    flow.dispatch(b, send, *values)


def print_(
    b: Builder, /, *values: Value, sep: Value = NONE, end: Value = NONE, flush: Value = NONE
) -> Value:
    separator = concatenate(Static(" ") if is_none(sep) else sep)
    parts: list[str | Piece] = []
    for number, value in enumerate(values):
        parts += formatted(separator) if number else []
        parts += formatted(value, "s")
    parts += formatted(concatenate(Static("\n") if is_none(end) else end))
    _send(b, formatted(text(parts)), MAX_PRINTED_VALUES, ir.Print)
    return NONE


def fail(b: Builder, exception: type[BaseException], args: Sequence[Value]) -> None:
    """`raise exception(*args)`. The error is also the nearest built-in class."""
    builtin = next(
        base
        for base in exception.__mro__
        if getattr(builtins, base.__name__, None) is base
        and UnicodeError not in base.__bases__  # Those cannot be made from one message.
    )
    name = exception.__name__
    parts: list[str | Piece] = [name]
    if args:
        parts = [] if builtin is exception else [f"{name}: "]
        parts += formatted(args[0] if len(args) == 1 else Tuple(tuple(args)), "s")

    def check(site: int, values: tuple[ir.Expr, ...]) -> ir.Check:
        return ir.Check(fold.FALSE, site, values)

    _send(b, formatted(text(parts)), status.MAX_VALUES, check, builtin.__name__)

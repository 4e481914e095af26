"""IR and calling conventions as JSON. Loading runs no code, and checks all that it is given.

A record is a list: its class's name, then its fields in order. A `Type` or `Feature` is its
value, and a float is `["float", its hex()]`, which keeps the sign of zero and needs no NaN token.
"""

import functools
import json
import operator
import reprlib
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, Literal

import attrs

from halden.compiler import ir
from halden.compiler.signature import ADDED, KernelInfo
from halden.compiler.verifier import verify, verify_info

MAX_BYTES = 64 << 20
#: Records inside records.
MAX_DEPTH = 256

_Decoder = Callable[[Any, int], Any]


def kernel_to_bytes(kernel: ir.Kernel) -> bytes:
    """The kernel as JSON text. Equal kernels give equal bytes in every process."""
    return json.dumps(_encode(kernel), separators=(",", ":")).encode("ascii")


def kernel_from_bytes(data: bytes) -> ir.Kernel:
    """Undoes `kernel_to_bytes`. Anything but a well-formed kernel raises ValueError."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"a serialised kernel has {len(data)} bytes; the limit is {MAX_BYTES}")
    try:
        kernel: ir.Kernel = _decoder(ir.Kernel)(json.loads(data), 0)
        verify(kernel)
    except RecursionError:
        raise ValueError(f"a serialised kernel is nested over {MAX_DEPTH} deep") from None
    return kernel


def info_to_json(info: KernelInfo) -> list[Any]:
    """The calling convention as values that `json.dumps` takes."""
    encoded: list[Any] = _encode(info)
    return encoded


def info_from_json(value: object) -> KernelInfo:
    """Undoes `info_to_json`. Anything but a well-formed `KernelInfo` raises ValueError."""
    info: KernelInfo = _decoder(KernelInfo)(value, 0)
    verify_info(info)
    return info


@functools.cache
def _fields(record: type) -> tuple["attrs.Attribute[Any]", ...]:
    return tuple(field for field in attrs.fields(record) if field.init)


def _encode(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return ["float", value.hex()]
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, frozenset):
        return sorted(map(_encode, value))
    record: type = type(value)
    fields = _fields(record)
    while fields and ADDED in fields[-1].metadata:
        if getattr(value, fields[-1].name) != fields[-1].default:
            break
        fields = fields[:-1]
    encoded = [record.__name__]
    for field in fields:
        encoded.append(_encode(getattr(value, field.name)))
    return encoded


def _malformed(expected: str, value: Any) -> ValueError:
    return ValueError(f"malformed kernel data: expected {expected}, found {reprlib.repr(value)}")


@functools.cache
def _decoder(hint: Any) -> _Decoder:
    """The function that checks a JSON value against a type annotation, and rebuilds it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return functools.partial(_decode_choice, {choice: choice for choice in arguments})
    if isinstance(hint, type) and issubclass(hint, Enum):
        return functools.partial(_decode_choice, {member.value: member for member in hint})
    if origin in (tuple, frozenset):
        return functools.partial(_decode_items, origin, arguments)
    options = arguments if origin in (typing.Union, types.UnionType) else (hint,)
    if options[-1] is types.NoneType:
        present = _decoder(functools.reduce(operator.or_, options[:-1]))
        return lambda value, depth: None if value is None else present(value, depth)
    return functools.partial(_decode_option, {option.__name__: option for option in options})


@functools.cache
def _field_decoders(record: type) -> tuple[_Decoder, ...]:
    hints = typing.get_type_hints(record)
    return tuple(_decoder(hints[field.name]) for field in _fields(record))


def _decode_choice(choices: dict[str, Any], value: Any, depth: int) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise _malformed(f"one of {list(choices)}", value)
    return choices[value]


def _decode_items(container: type, hints: tuple[Any, ...], value: Any, depth: int) -> Any:
    if not isinstance(value, list):
        raise _malformed("a list", value)
    if container is frozenset or hints[-1] is Ellipsis:
        decode = _decoder(hints[0])
        return container([decode(item, depth) for item in value])
    if len(value) != len(hints):
        raise _malformed(f"{len(hints)} items", value)
    return tuple(_decoder(hint)(item, depth) for hint, item in zip(hints, value, strict=True))


def _decode_option(options: dict[str, type], value: Any, depth: int) -> Any:
    """Decodes a bool, an int, a str, a float or a record, if it is among `options`."""
    if type(value) in (bool, int, str) and type(value).__name__ in options:
        return value
    tag = value[0] if isinstance(value, list) and value else None
    option = options.get(tag) if isinstance(tag, str) else None
    if option is float and len(value) == 2 and isinstance(value[1], str):
        try:
            return float.fromhex(value[1])
        except (ValueError, OverflowError):
            raise _malformed("a float", value) from None
    if option is None or not attrs.has(option):
        raise _malformed(" or ".join(options), value)
    if depth >= MAX_DEPTH:
        raise ValueError(f"a serialised kernel is nested over {MAX_DEPTH} deep")
    decoders = _field_decoders(option)
    required = sum(ADDED not in field.metadata for field in _fields(option))
    if not required <= len(value) - 1 <= len(decoders):
        raise _malformed(f"{tag} with {len(decoders)} fields", value)
    fields = []
    for decode, field in zip(decoders, value[1:], strict=False):
        fields.append(decode(field, depth + 1))
    if option is ir.Math and not fields[1]:
        # Its type is that of its first argument, which the enclosing record reads at once.
        raise _malformed("a function with arguments", value)
    if _fields(option)[:1] and _fields(option)[0].kw_only:
        names = (field.name for field in _fields(option))
        return option(**dict(zip(names, fields, strict=False)))
    return option(*fields)

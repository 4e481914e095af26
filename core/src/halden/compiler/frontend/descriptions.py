"""What refusals call a value, and the cure that fits one in the wrong place."""

from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import (
    Array,
    Bound,
    Closure,
    Complex,
    Conflict,
    Either,
    Instance,
    Iterator,
    Kind,
    Method,
    Partial,
    Record,
    Refused,
    Scalar,
    SomeTuple,
    Static,
    Text,
    Tuple,
    Value,
    is_big,
)


def describe(value: Value) -> str:
    """A noun phrase for an error message."""
    match value:
        case Scalar() | Complex():
            return describe_kind(value.kind)
        case Either():
            return " or ".join(describe(option) for option in value.options)
        case Tuple() if value.cls in (tuple, SomeTuple):
            return f"a tuple of {len(value.items)}"
        case Tuple() | Record():
            return f"a {value.cls.__name__}"
        case Instance():
            return f"a mutable {value.cls.__name__}"
        case Closure() | Bound() | Method():
            return "a function"
        case Array(is_void=True):
            return f"a record of '{value.name}'"
        case Array("<array>" | "<array>[...]"):
            return f"a {len(value.shape)}-d array"
        case Array():
            return f"the {len(value.shape)}-d array '{value.name}'"
        case Static(None):
            return "None"
        case Static(str()) | Text():
            return "a string"
        case Static() if is_big(value):
            return "an int past 64 bits"
        case Static():
            noun = f"an object of type {type(value.value).__name__}"
            return f"'{value.name}' ({noun})" if value.name else noun
        case Partial():
            return describe(value.value)
        case Conflict():
            return f"{value.first} on one path and {value.second} on another"
        case Iterator():
            return "an iterator"
        case _:
            return f"a {type(value).__name__.lower()}"


def describe_kind(kind: Kind) -> str:
    if kind.weak:
        return f"a Python {type(kind.zero).__name__}"
    return "a bfloat16" if kind.is_bfloat16 else f"an np.{kind.dtype.name}"


def unexpected(value: Value, wanted: str) -> Refusal:
    """The refusal for `value` where `wanted` is needed, with the cure that fits it."""
    message = f"expected {wanted}, but this is {describe(value)}"
    if isinstance(value, Refused):
        return Refusal(value.message)
    if isinstance(value, Complex):
        return Refusal(message, "take its .real, its .imag or its abs()")
    if isinstance(value, Array) and value.dtype.names and not value.shape:
        return Refusal(message, f"take one of its fields, as in [{value.dtype.names[0]!r}]")
    if isinstance(value, Array):
        return Refusal(message, "index every axis, or use a NumPy function that takes arrays")
    if isinstance(value, Conflict) and "a mutable" in value.first + value.second:
        return Refusal(
            message,
            "which mutable object a variable holds cannot depend on the path taken; change its "
            "attributes instead, give each object a name of its own, or make the class a named "
            "tuple or a frozen dataclass",
        )
    if isinstance(value, Conflict) and _is_array_or_number(value):
        return Refusal(
            message,
            "make it an array of one shape and dtype on every path; start a sum with np.zeros()",
        )
    if isinstance(value, Conflict) and not all(
        "-d array" in s for s in (value.first, value.second)
    ):
        return Refusal(
            message,
            "only numbers may depend on the path taken; keep an index or a flag instead, such as "
            "-1 for none",
        )
    if isinstance(value, Conflict):
        return Refusal(
            message,
            "on every path it must be a view of one array, or else have one shape and dtype and "
            "be a copy on some; to alternate between arrays, make them one with a leading axis and "
            "index that",
        )
    if is_big(value):
        return Refusal(
            message,
            "Python ints are int64 in a kernel; make the other operand an np.uint64 or a float",
        )
    if isinstance(value, Static) and is_mutable_data(value.value):
        return Refusal(
            f"{describe(value)} is mutable, so a kernel cannot capture it",
            "pass an array as an argument, or capture a tuple of numbers",
        )
    return Refusal(message)


def _is_array_or_number(conflict: Conflict) -> bool:
    sides = conflict.first, conflict.second
    has_number = any(side.startswith(("a Python ", "an np.")) for side in sides)
    return has_number and any("-d array" in side for side in sides)


def is_mutable_data(value: object) -> bool:
    kind = type(value)
    return kind is set or any(hasattr(kind, name) for name in ("__setitem__", "numpy"))

"""How a value of each class is passed to a kernel, and reading records without running code."""

import abc
import enum
import functools
from types import (
    BuiltinFunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import attrs
import numpy as np

from halden.compiler import dtypes
from halden.compiler.arguments import NumberType, field_names
from halden.runtime.commands.arguments import ScalarSlot, scalar_base
from halden.runtime.memory.elements import Memory
from halden.runtime.ordering.storage import View

#: How deep an argument may be nested, and how many parts the arguments of a call may have in all.
MAX_DEPTH, MAX_PARTS = 32, 4096
#: The value of an attribute that an instance does not have.
ABSENT = object()
_HEAP_TYPE = 1 << 9


class Kind(enum.Enum):
    #: One of our arrays.
    ARRAY = enum.auto()
    #: Another library's array, or a scalar slot. The caller replaces or refuses these.
    FOREIGN = enum.auto()
    #: A bool, integer or float, perhaps of a subclass.
    SCALAR = enum.auto()
    #: A complex number or a bfloat16, which is passed as its parts.
    NUMBER = enum.auto()
    TUPLE = enum.auto()
    #: An instance of a Python class, or a bound method.
    RECORD = enum.auto()
    #: `**keywords`, or a NumPy record.
    FIELDS = enum.auto()
    CONSTANT = enum.auto()
    REFUSED = enum.auto()


ARRAY, FOREIGN, SCALAR, NUMBER, TUPLE, RECORD, FIELDS, CONSTANT, REFUSED = Kind


@attrs.frozen(eq=False)
class Constant:
    """What `hal.constant` gives."""

    value: Any


@attrs.frozen(eq=False)
class Fields:
    """Stands for `**keywords` if `cls` is `dict`, and for a slot's NumPy record if `np.void`."""

    cls: type
    items: dict[str, Any]


@attrs.frozen(eq=False)
class NumberSlot:
    """Stands for a complex number or a bfloat16 that each submission supplies."""

    kind: NumberType
    parts: tuple[ScalarSlot, ...]


_CONSTANTS = NoneType, str, type, enum.Enum, np.dtype, np.finfo, np.iinfo, ModuleType, Constant


@functools.lru_cache(maxsize=1024)
def kind_of(cls: Any) -> Kind:
    is_scalar = scalar_base(cls) is not None
    if is_scalar or _number_type(cls):
        return REFUSED if dtypes.overrides_number(cls) else SCALAR if is_scalar else NUMBER
    if issubclass(cls, Memory | View):
        return ARRAY
    speaks_dlpack = _defines(cls, "__dlpack__") and _defines(cls, "__dlpack_device__")
    if issubclass(cls, np.ndarray | ScalarSlot) or speaks_dlpack:
        return FOREIGN
    if _defines(cls, "__cuda_array_interface__"):
        return FOREIGN
    if cls is NumberSlot:
        return NUMBER
    if cls is Fields or issubclass(cls, np.void):
        return FIELDS
    if issubclass(cls, _CONSTANTS):
        return CONSTANT
    if issubclass(cls, tuple):
        return TUPLE
    if cls is MethodType or _is_plain(cls):
        return RECORD
    return CONSTANT if _defines(cls, "__call__") else REFUSED


def refusal(cls: type) -> str:
    """Why an instance cannot be passed. It goes on from the instance's name."""
    found = f"is a {cls.__name__}"
    if scalar_base(cls) or _number_type(cls):
        return (
            f"{found}, whose class overrides arithmetic, comparison or conversion, which a kernel "
            "would lose; pass a plain number, or a record that holds one"
        )
    cure = ""
    if issubclass(cls, list | range):
        cure = "; pass hal.array(...), or a tuple"
    elif issubclass(cls, dict):
        cure = "; pass a named tuple or a dataclass"
    return f"{found}, but a kernel takes arrays, numbers, tuples, records and constants{cure}"


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__[:-1])


def _is_plain(cls: type) -> bool:
    """Whether all the state of an instance is in its attributes, and is read in the usual way."""
    bases = [base for base in cls.__mro__[:-1] if base is not SimpleNamespace]
    return cls is not object and all(
        base.__flags__ & _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        and "__getattribute__" not in vars(base)
        for base in bases
    )


def may_speak_for_an_array(cls: type) -> bool:
    """Whether only an instance can tell if it is a foreign array, since it may forward to one."""
    return _defines(cls, "__getattr__") or (cls is not SimpleNamespace and not _is_plain(cls))


# Numbers


@functools.lru_cache(maxsize=64)
def _number_type(cls: type) -> NumberType | None:
    for base in cls.__mro__:
        if base is complex:
            return NumberType(np.dtype(complex), weak=True)
        if issubclass(base, np.generic) and base.__name__ in (
            "complex64",
            "complex128",
            "bfloat16",
        ):
            return NumberType(np.dtype(base))
    return None


def split_number(value: Any) -> tuple[NumberType, tuple[Any, ...]]:
    """The type and the leaves of a value of the kind `NUMBER`."""
    if type(value) is NumberSlot:
        return value.kind, value.parts
    kind = _number_type(value.__class__)
    assert kind is not None
    return kind, (value.real, value.imag) if kind.dtype.kind == "c" else (np.float32(value),)


# Records


def fields_of(value: Any) -> Fields:
    """For a value of the kind `FIELDS`."""
    if type(value) is Fields:
        return value
    return Fields(np.void, {name: value[name] for name in value.dtype.names or ()})


def declared_fields(cls: type) -> tuple[str, ...]:
    return ("__func__", "__self__") if cls is MethodType else field_names(cls)


@functools.lru_cache(maxsize=1024)
def members(cls: type) -> dict[str, MemberDescriptorType]:
    """The descriptor of each name in the `__slots__` of a class and of its bases."""
    found = {name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()}
    slots = {name: each for name, each in found.items() if type(each) is MemberDescriptorType}
    return {name: each for name, each in slots.items() if name not in ("__dict__", "__weakref__")}


def has_dict(cls: type) -> bool:
    return cls.__dictoffset__ != 0


def attribute(value: Any, name: str) -> Any:
    """An attribute of the instance itself, or `ABSENT`."""
    cls: type = type(value)
    member = members(cls).get(name)
    if member is None:
        return vars(value).get(name, ABSENT) if has_dict(cls) else ABSENT
    try:
        return member.__get__(value)
    except AttributeError:
        return ABSENT


def attributes(value: Any) -> dict[str, Any]:
    """All those of the instance itself."""
    cls: type = type(value)
    names = *members(cls), *(vars(value) if has_dict(cls) else ())
    return {name: item for name in names if (item := attribute(value, name)) is not ABSENT}


def set_attribute(value: Any, name: str, item: Any) -> None:
    cls: type = type(value)
    if name in members(cls):
        members(cls)[name].__set__(value, item)
    else:
        object.__getattribute__(value, "__dict__")[name] = item


class _Quiet:
    """As a first base, it keeps a user's `__init_subclass__` and `__del__` from running."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def blank(cls: type, **overrides: Any) -> Any:
    """An instance with no attributes, made without a constructor.

    It is of a subclass if there are `overrides`, or if a finalizer would otherwise run on it and
    release what the original still holds.
    """
    if _defines(cls, "__del__"):
        overrides["__del__"] = lambda self: None
    if overrides:
        original, make = cls, abc.ABCMeta if isinstance(cls, abc.ABCMeta) else type
        namespace = {
            "__slots__": (),
            "__module__": cls.__module__,
            "__qualname__": cls.__qualname__,
            "__new__": lambda _, *args, **named: original(*args, **named),
        }
        cls = make.__new__(type(cls), cls.__name__, (_Quiet, cls), namespace | overrides)
    base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    return base.__new__(cls)


def items_of(value: Any) -> tuple[Any, ...]:
    """Those that a tuple holds, whatever its class overrides."""
    return tuple(tuple.__iter__(value))


def item_path(cls: type, index: int) -> str:
    """What follows the name of a tuple in that of an item."""
    fields = getattr(cls, "_fields", ())
    return f".{fields[index]}" if index < len(fields) else f"[{index}]"


def with_items(value: Any, items: list[Any]) -> Any:
    """A tuple of the same class, made without its constructor."""
    if all(new is old for new, old in zip(items, items_of(value), strict=True)):
        return value
    try:
        return tuple.__new__(type(value), items)
    except TypeError:  # Its class is written in C, like that of a PyTorch shape.
        return tuple(items)

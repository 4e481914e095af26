"""What a kernel is specialised on, for arguments that are more than an array or a plain number.

An argument is a tree, and only its *leaves* are passed: one `Parameter` each, depth first. So a
backend sees nothing but the `ScalarType` and `ArrayType` that it always has.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypeAlias

import attrs

from halden.compiler import dtypes
from halden.compiler.dtypes import DType
from halden.compiler.signature import ArgumentType, ArrayType, ScalarType


@attrs.frozen(cache_hash=True)
class UnitArrayType:
    """An array that is passed as its units: of complex numbers, bfloat16 or records, or unaligned.

    The address and the strides are multiples of `unit` bytes. `layout` is as in `ArrayType`.
    """

    dtype: DType
    ndim: int
    layout: Literal["c", "rows", "any"]
    unit: int

    @property
    def units(self) -> int:
        """How many an element has. If it is more than one, the leaf has a last axis over them."""
        return self.dtype.itemsize // self.unit

    @property
    def leaf(self) -> ArrayType:
        unit_type = dtypes.unit_type(self.dtype, self.unit)
        if self.units == 1:
            return ArrayType(unit_type, self.ndim, self.layout)
        return ArrayType(unit_type, self.ndim + 1, "c" if self.layout == "c" else "rows")


@attrs.frozen
class NumberType:
    """A bfloat16, passed as a float32, or a complex number, passed as its two parts.

    If `weak`, it is Python's `complex`.
    """

    dtype: DType
    weak: bool = False


@attrs.frozen
class TupleType:
    """A tuple, whose class may be a named tuple or another subclass."""

    items: tuple[Argument, ...]
    cls: type = tuple


@attrs.frozen
class RecordType:
    """An instance of `cls`, with those of its own attributes that are passed.

    For `**keywords` the class is `dict`, and for a NumPy record it is `np.void`. For a bound method
    it is `types.MethodType`, and the names are `__func__` and `__self__`.
    """

    cls: type
    names: tuple[str, ...]
    items: tuple[Argument, ...]
    #: Describes an attribute that is not among `names`, or gives None if the instance has none.
    #: A translation that got one only served to find it. Its parameters are in no usable order.
    discover: Callable[[str], Argument | None] | None = attrs.field(default=None, eq=False)


@attrs.frozen
class ConstantType:
    """A `value` that is known when compiling, like a captured one. Equal ones have one `key`."""

    key: Hashable
    value: Any = attrs.field(eq=False)
    #: The functions and records in it that stand for any equal ones, so their identity is unknown.
    stand_ins: tuple[Any, ...] = attrs.field(default=(), eq=False)


@attrs.frozen
class RefusedType:
    """Something inside a record that cannot be passed. It is an error only if the kernel reads it.

    The `reason` goes on from the name of the value, as in "is a list, but ...".
    """

    reason: str


Argument: TypeAlias = (
    ArgumentType | UnitArrayType | NumberType | TupleType | RecordType | ConstantType | RefusedType
)


def field_names(cls: type) -> tuple[str, ...]:
    """Those of a dataclass or an attrs class. Any other class has none."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(field.name for field in attrs.fields(cls)) if attrs.has(cls) else ()


def is_frozen(cls: type) -> bool:
    """Whether it is a frozen dataclass or attrs class."""
    if attrs.has(cls):
        setter: Any = cls.__setattr__
        return setter is RefusedType.__setattr__  # attrs gives every frozen class the same one.
    return bool(getattr(getattr(cls, "__dataclass_params__", None), "frozen", False))


def leaves(argument: Argument) -> Iterator[ArgumentType]:
    match argument:
        case ScalarType() | ArrayType():
            yield argument
        case UnitArrayType():
            yield argument.leaf
        case NumberType(dtype, weak):
            yield from [ScalarType(dtypes.held_type(dtype), weak)] * (1 + (dtype.kind == "c"))
        case TupleType() | RecordType():
            for item in argument.items:
                yield from leaves(item)


@attrs.frozen(cache_hash=True)
class Signature:
    """What a kernel is specialised on. `group_size` is in C order, and None for `over=`.

    There is an argument for each of the function's parameters, in the order of their definition.
    That for `*args` is a `TupleType`, and that for `**keywords` a `RecordType`.
    """

    arguments: tuple[Argument, ...]
    rank: int
    group_size: tuple[int, ...] | None = None

"""Checks the arguments and the shape of a kernel call."""

import math
import sys
from typing import Any

import numpy as np

from halden.compiler import dtypes
from halden.compiler.arguments import Argument
from halden.compiler.signature import MAX_RANK, ScalarType, Type
from halden.runtime.base.layout import Layout, Shape, check_shape
from halden.runtime.ordering.storage import View

INT64_RANGE = (-(1 << 63), (1 << 63) - 1)
_SCALARS: dict[type, ScalarType] = {
    bool: ScalarType(Type.BOOL, weak=True),
    int: ScalarType(Type.I64, weak=True),
    float: ScalarType(Type.F64, weak=True),
    **{kind.dtype.type: ScalarType(kind) for kind in Type},
    np.longlong: ScalarType(Type.I64),
    np.ulonglong: ScalarType(Type.U64),
}
#: For each of those types, what `Layout.key` is for an array.
SCALAR_KEYS = {kind: sys.intern(repr(scalar)) for kind, scalar in _SCALARS.items()}


class ScalarSlot:
    """Stands for a number that each submission of a command buffer supplies."""

    def __init__(self, owner: object, number: int, kind: ScalarType) -> None:
        self.owner, self.number, self.kind = owner, number, kind
        self.key = sys.intern(repr(kind))

    def __repr__(self) -> str:
        return f"<Slot {self.number} for a {self.kind.type.value}>"


def scalar_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in _SCALARS), None)


def scalar_type(value: Any) -> ScalarType | None:
    cls: Any = type(value)
    if cls in _SCALARS:
        return _SCALARS[cls]
    base = scalar_base(cls)
    return None if base is None or dtypes.overrides_number(cls) else _SCALARS[base]


def leaf_type(value: Any, name: str) -> Argument:
    if isinstance(value, View):
        if value.layout.kind is None:
            raise TypeError(f"{name} {array_refusal(value.layout)}")
        array: Argument = value.layout.kind
        return array
    kind = value.kind if isinstance(value, ScalarSlot) else scalar_type(value)
    if kind is None:
        raise TypeError(f"{name} is a {type(value).__name__} that does not export its memory")
    return kind


def array_refusal(layout: Layout) -> str:
    """Why it has no `kind`. The text is part of a key, so it leaves out the shape."""
    found = f"is a {len(layout.shape)}-d array of {layout.dtype}"
    if layout.dtype.kind in "mM":
        return f"{found}, but a kernel has no dates or durations; pass x.view(np.int64)"
    limit = MAX_RANK - (layout.unit < layout.dtype.itemsize)
    return f"{found}, but a kernel takes such arrays of at most {limit} axes; reshape it"


def launch_shape(name: str, over: Any, groups: Any, group_size: Any) -> tuple[Shape, Shape | None]:
    """The count of work items or of groups, and the group size if there is one."""
    if (over is None) == (groups is None) or (groups is None) != (group_size is None):
        raise TypeError(f"{name}: give either over=shape, or groups=shape and group_size=shape")
    if over is not None:
        shape, size = check_shape(over, f"{name}: over") or (1,), None
        if len(shape) > MAX_RANK:
            raise ValueError(f"{name}: over has {len(shape)} axes, and the limit is {MAX_RANK}")
    else:
        shape = check_shape(groups, f"{name}: groups")
        size = check_shape(group_size, f"{name}: group_size")
        if not 1 <= len(shape) == len(size) <= 3 or 0 in size:
            raise ValueError(
                f"{name}: groups is {shape} and group_size is {size}; both need the same one to "
                "three axes, and a group cannot be empty"
            )
    items = math.prod(shape) * math.prod(size or ())
    if max(items, *shape) > INT64_RANGE[1]:
        raise OverflowError(f"{name}: the launch has {items} items, and the limit is 2**63 - 1")
    return shape, size

"""NumPy's dtypes in terms of the IR's types: how each is stored, and how it is computed.

The IR has only the plain types of `Type`. Any other element is stored as a run of *units*, which
are plain numbers of one size, and the front end takes it apart and puts it together.
"""

import functools
import math
from typing import Any, TypeAlias

import numpy as np

from halden.compiler.signature import Type

DType: TypeAlias = np.dtype[Any]

PLAIN: dict[DType, Type] = {each.dtype: each for each in Type}
_COMPLEX: dict[DType, Type] = {np.dtype("complex64"): Type.F32, np.dtype("complex128"): Type.F64}
_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHERS = "neg pos abs invert round floor ceil trunc bool int float complex index eq ne lt le gt ge"
_ARITHMETIC = frozenset(
    [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _OTHERS.split()]
)


def is_bfloat16(dtype: DType) -> bool:
    """By name, so that only the programs that use `ml_dtypes` need it."""
    return dtype.type.__name__ == "bfloat16"


def is_number(dtype: DType) -> bool:
    return dtype in PLAIN or dtype in _COMPLEX or is_bfloat16(dtype)


@functools.lru_cache(maxsize=256)
def overrides_number(cls: type) -> bool:
    """Whether a subclass of a number changes its arithmetic, so that it cannot pass for its base.

    The classes of the `enum` module do not count: an `IntFlag` is a plain int in a kernel.
    """
    return any(
        getattr(method, "__module__", "builtins") not in ("builtins", "enum", "numpy")
        for base in cls.__mro__
        for name, method in vars(base).items()
        if name in _ARITHMETIC
    )


def stored_type(dtype: DType) -> Type:
    """The type in memory of a number, or of each part of a complex one."""
    if is_bfloat16(dtype):
        return Type.U16
    return PLAIN.get(dtype) or _COMPLEX[dtype]


def held_type(dtype: DType) -> Type:
    """The type of a variable that holds a number, or each part of a complex one."""
    return Type.F32 if is_bfloat16(dtype) else stored_type(dtype)


def fields(dtype: DType) -> list[tuple[str, DType, int]]:
    """The name, dtype and offset of each field of a structured dtype, in order."""
    described: Any = dtype.fields
    return [(name, described[name][0], described[name][1]) for name in dtype.names or ()]


def natural_unit(dtype: DType) -> int:
    """The largest unit, in bytes, that is of use in an array of `dtype`. It divides the item size.

    Unlike NumPy's `alignment`, it is 4 for a record of float32 that has no `align=True`.
    """
    if dtype.names is not None:
        units = (math.gcd(natural_unit(inner.base), offset) for _, inner, offset in fields(dtype))
        return math.gcd(max(units, default=1), dtype.itemsize)
    return stored_type(dtype).size if is_number(dtype) else math.gcd(dtype.itemsize, 8)


def unit_type(dtype: DType, unit: int) -> Type:
    """The type of the units of an array, which are `unit` bytes each."""
    if is_number(dtype) and stored_type(dtype).size == unit:
        return stored_type(dtype)
    return Type(f"uint{8 * unit}")

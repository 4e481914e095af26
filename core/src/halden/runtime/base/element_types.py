"""The dtypes that an array can have, and Python's values as elements of them."""

import functools
import importlib
import math
import struct
from typing import Any, cast

import numpy as np

from halden.compiler.dtypes import DType, fields, is_bfloat16

#: The `struct` format of each of NumPy's own numbers that an array can hold.
_FORMATS = {
    "bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint16": "H",
    "uint32": "I", "uint64": "Q", "float16": "e", "float32": "f", "float64": "d",
    "complex64": "2f", "complex128": "2d",
}  # fmt: skip
_PACKERS = {np.dtype(name): struct.Struct(f"={code}").pack for name, code in _FORMATS.items()}
_NUMBERS = {dtype: dtype for dtype in _PACKERS}


def as_dtype(dtype: Any) -> DType:
    """`np.dtype`, which knows the name "bfloat16" only once `ml_dtypes` is imported."""
    try:
        return cast("DType", np.dtype(dtype))
    except TypeError:
        if "bfloat16" not in repr(dtype):
            raise
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise TypeError(
                "bfloat16 is a dtype of the package ml_dtypes; run `pip install ml_dtypes`"
            ) from None
    return cast("DType", np.dtype(dtype))


def check_dtype(dtype: Any) -> DType:
    """The dtype that a device holds for a user's, which differs at most in its byte order."""
    checked = as_dtype(dtype)
    if checked in _NUMBERS:  # The lookup merges aliases such as longlong.
        return _NUMBERS[checked]
    if checked.names is not None:
        if checked.hasobject or not checked.itemsize:
            raise TypeError(
                f"arrays of {checked} are not supported; a record needs at least one byte, and no "
                "field of Python objects"
            )
        # The arrays of `np.rec` have a scalar type of their own.
        records: DType = np.dtype((np.void, checked.newbyteorder("=")))
        return records
    if checked.kind in "mM" or is_bfloat16(checked):
        return checked if checked.isnative else checked.newbyteorder("=")
    if checked.kind in "biufc" and not checked.isnative:
        return check_dtype(checked.newbyteorder())
    raise TypeError(
        f"arrays of {checked} are not supported; convert to bool, an integer of 8 to 64 bits, "
        "float16, bfloat16, float32, float64, complex64, complex128, datetime64, timedelta64 or a "
        "structured dtype"
    )


def unshared(dtype: DType) -> DType:
    """One to give to the user, who may rename a structured dtype's fields in place."""
    return dtype if dtype.names is None else dtype.newbyteorder("=")


def with_object_fields(dtype: DType) -> DType:
    """A structured dtype into which NumPy puts Python's values without converting them."""
    if dtype.names is None:
        return np.dtype(object)
    return np.dtype(
        [(name, with_object_fields(each.base), each.shape) for name, each, _ in fields(dtype)]
    )


@functools.lru_cache(maxsize=1024)
def field_runs(dtype: DType) -> tuple[tuple[int, int], ...]:
    """The start and end of each run of bytes in an element that is not padding."""
    if dtype.subdtype is not None:
        inner, step = field_runs(dtype.base), dtype.base.itemsize
        if inner == ((0, step),) or not dtype.itemsize:
            return ((0, dtype.itemsize),)
        spans = [(at + a, at + b) for at in range(0, dtype.itemsize, step) for a, b in inner]
    elif dtype.names is not None:
        spans = [(at + a, at + b) for _, field, at in fields(dtype) for a, b in field_runs(field)]
    else:
        return ((0, dtype.itemsize),)
    runs: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        elif start < end:
            runs.append((start, end))
    return tuple(runs)


def scalar_bytes(value: Any, dtype: DType, what: str = "the fill value") -> bytes:
    """A value as one element. Floats may round; nothing else about it may be lost."""
    pack = _PACKERS.get(dtype)
    if pack is None and not is_bfloat16(dtype):
        return (_time_bytes if dtype.kind in "mM" else _record_bytes)(value, dtype, what)
    if type(value) is not float and type(value) is not int:
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value if value.dtype.kind in "mM" else value.item()
        if not isinstance(value, int | float | complex):
            raise TypeError(f"{what} must be a number, not {type(value).__name__}")
        if isinstance(value, complex) and dtype.kind != "c":
            raise TypeError(f"{what} is complex, {value}, which {dtype} cannot hold")
    if isinstance(value, float) and dtype.kind in "iu":
        if not value.is_integer():
            raise ValueError(f"{what} is {value}, which {dtype} cannot hold; round it first")
        value = int(value)
    try:
        if pack is None:
            return _bfloat16_bytes(float(value), dtype)
        return pack(value.real, value.imag) if dtype.kind == "c" else pack(value)
    except (OverflowError, struct.error):
        raise OverflowError(f"{what} is {value}, which is out of range for {dtype}") from None


def _bfloat16_bytes(value: float, dtype: DType) -> bytes:
    with np.errstate(all="ignore"):
        element = np.array(value, dtype)
    if math.isinf(element.item()) and math.isfinite(value):
        raise OverflowError
    return element.tobytes()


def _time_bytes(value: Any, dtype: DType, what: str) -> bytes:
    """An integer counts the dtype's units, as in NumPy."""
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return scalar_bytes(value, np.dtype("int64"), what)
    try:
        given = dtype.type(value[()] if isinstance(value, np.ndarray) else value)
        element = given.astype(dtype, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be a {dtype}, not {value!r}") from None
    if not np.isnat(given) and element.astype(given.dtype) != given:
        raise ValueError(f"{what} is {given}, which {dtype} cannot hold; convert it with astype")
    return bytes(element.tobytes())


def _record_bytes(value: Any, dtype: DType, what: str) -> bytes:
    """As in NumPy, a tuple or a record goes by position, and anything else to every field."""
    if dtype.subdtype is not None:
        try:
            given = np.asarray(value, None if isinstance(value, np.ndarray) else object)
            values = np.broadcast_to(given, dtype.shape)
        except ValueError:
            raise ValueError(f"{what} must have the shape {dtype.shape}") from None
        return b"".join([scalar_bytes(each, dtype.base, what) for each in values.flat])
    if dtype.names is None:  # A field of text or raw bytes.
        return np.array(value, dtype).tobytes()
    if isinstance(value, np.void | np.ndarray) and value.dtype.names and not value.ndim:
        record: Any = value
        value = tuple(record[name] for name in value.dtype.names)
    parts = value if isinstance(value, tuple) else (value,) * len(dtype.names)
    if len(parts) != len(dtype.names):
        raise ValueError(f"{what} has {len(parts)} fields, but {dtype} has {len(dtype.names)}")
    data = bytearray(dtype.itemsize)
    for part, (name, field, at) in zip(parts, fields(dtype), strict=True):
        data[at : at + field.itemsize] = scalar_bytes(part, field, f"field {name!r} of {what}")
    return bytes(data)

"""Data types, their promotion and conversion, and the standard's inspection of them.

A device without float64 has float32 as its default. So wherever NumPy would choose float64 for
operands that have no such precision themselves, it gets float32.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import halden as hal

DType: TypeAlias = np.dtype[Any]
BOOL, INT32, INT64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
_NARROWER: dict[DType, DType] = {FLOAT64: FLOAT32, np.dtype("complex128"): np.dtype("complex64")}
_STANDARD = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float32", "float64", "complex64", "complex128",
)  # fmt: skip


def kind_of(dtype: DType) -> str:
    """NumPy's letter, with "f" for bfloat16 too."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def checked(dtype: DTypeLike) -> DType:
    """A user's dtype as arrays have it."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return hal.empty(0, dtype).dtype  # This loads the package that has it.
    found: DType = np.dtype(dtype)
    return found if found.isnative else found.newbyteorder("=")


def require_numbers(name: str, *dtypes: DType) -> None:
    """Refuses, in a function's name, the dtypes that are not `computable`."""
    for dtype in dtypes:
        if kind_of(dtype) not in "biufc":
            cure = "; pass a field, or x.view(np.int64)" if dtype.kind in "VmM" else ""
            raise TypeError(f"{name} takes numbers, not {dtype}{cure}")
        if supported(dtype) != dtype:
            raise hal.UnsupportedError(
                f"{name} cannot compute in {dtype}, since {hal.device().uri} lacks float64; ask "
                f"for {supported(dtype)}, or convert the array with astype"
            )


def computable(dtype: DType) -> bool:
    """Whether a kernel on the current device can compute with it."""
    return kind_of(dtype) in "biufc" and supported(dtype) == dtype


def chosen(name: str, dtype: DTypeLike | None, default: DType) -> DType:
    """The `dtype=` of a function that computes in it."""
    if dtype is None:
        return default
    require_numbers(name, found := checked(dtype))
    return found


def supported(dtype: DType, *operands: DType, device: hal.Device | None = None) -> DType:
    """The dtype to use where NumPy chooses one for arrays of the dtypes `operands`."""
    if dtype not in _NARROWER or hal.Feature.FLOAT64 in (device or hal.device()).features:
        return dtype
    return dtype if any(each in _NARROWER for each in operands) else _NARROWER[dtype]


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums and products of another are kept."""
    return FLOAT32 if kind_of(dtype) == "f" and dtype.itemsize == 2 else dtype


def part(dtype: DType) -> DType:
    """That of a complex number's parts, or else itself."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def counter(limit: int) -> DType:
    """The cheapest dtype for numbers up to a limit."""
    return INT32 if limit < 2**31 else INT64


def convert(value: Any, dtype: Any) -> Any:
    """`astype`, in a kernel. A Python int wraps, as an int64 would."""
    if isinstance(value, (int, float, complex)) and not isinstance(value, np.generic):
        return dtype.type(np.int64(value) if isinstance(value, int) else value)
    if value.dtype.kind == "c" and dtype.kind != "c":
        return value != 0 if dtype.kind == "b" else value.real.astype(dtype)
    return value.astype(dtype)


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, hal.Array) else value


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that NumPy promotes arrays, dtypes and Python numbers to."""
    found: DType = np.result_type(*map(_dtype_of, arrays_and_dtypes))
    return found


def promoted(*operands: Any) -> DType:
    """`result_type` of arrays and numbers, as the current device computes it."""
    arrays = [each.dtype for each in operands if isinstance(each, hal.Array)]
    return supported(result_type(*operands), *arrays)


def can_cast(from_: Any, to: DTypeLike, /, casting: Any = "safe") -> bool:
    """Whether NumPy's rules allow the conversion."""
    return np.can_cast(_dtype_of(from_), to, casting)


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether a dtype is of a kind, such as "integral", or of any in a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return bool(np.dtype(dtype) == kind)
    return np.isdtype(accumulator(np.dtype(dtype)), kind)  # type: ignore[call-overload,unused-ignore]


class FloatInfo(NamedTuple):
    """NumPy's `finfo`, in Python floats as the standard asks."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float or complex dtype, or of an array's."""
    dtype = np.dtype(_dtype_of(type))
    if dtype.name == "bfloat16":
        most = (2 - 2.0**-7) * 2.0**127
        return FloatInfo(16, 2.0**-7, most, -most, 2.0**-126, 2.0**-126, dtype)
    info = np.finfo(dtype)
    eps, most, tiny = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, most, -most, tiny, tiny, info.dtype)


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type))


class NamespaceInfo:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> hal.Device:
        return hal.device()

    def devices(self) -> tuple[hal.Device, ...]:
        """The current device, and all others but software ones."""
        others = [hal.device(info) for info in hal.devices() if info.kind != "software"]
        return tuple(dict.fromkeys([hal.device(), *others]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        real = supported(FLOAT64, device=hal.device(device))
        return {
            "real floating": real,
            "complex floating": np.result_type(real, 1j),
            "integral": INT64,
            "indexing": INT64,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard's dtypes that the device computes with."""
        return {
            dtype.name: dtype
            for dtype in map(np.dtype, _STANDARD)
            if supported(dtype, device=hal.device(device)) == dtype
            and (kind is None or isdtype(dtype, kind))
        }

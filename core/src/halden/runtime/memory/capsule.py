"""DLPack's capsules, versioned and legacy: making them, and taking over what they hold."""

import atexit
import ctypes
import weakref
from typing import Any

import numpy as np

from halden.compiler.dtypes import is_bfloat16
from halden.runtime.base.element_types import check_dtype
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.layout import MAX_NDIM, Layout, dense, strided
from halden.runtime.memory.elements import CUDA, HOST, Elements, Place
from halden.runtime.ordering.storage import KeepAlive

VERSION = (1, 0)

_PINNED_TYPES, _CUDA_MANAGED = (3, 11), 13
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
_ADDRESS_LIMIT = 1 << 62

_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED = {name: b"used_" + name for name in (_LEGACY, _VERSIONED)}
# A capsule keeps only a pointer to its name, and may outlive this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_USED.values())))


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own, since other libraries set the types on `pythonapi`'s."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_get_name = _python_api("PyCapsule_GetName", ctypes.c_char_p)
_set_name = _python_api("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
_get_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
#: Called with the GIL held, which some producers' deleters take for granted.
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_Capsule = type(np.empty(0).__dlpack__())


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Tenancy(weakref.ref[KeepAlive]):
    """Its callback is the deleter itself, which ctypes calls with `_as_parameter_`.

    So no Python code runs, in which a Ctrl-C would be lost.
    """

    __slots__ = ("_as_parameter_",)
    _as_parameter_: ctypes.c_void_p


_tenancies: WeakTable[KeepAlive, _Tenancy] = WeakTable()
atexit.register(_tenancies.clear)  # The device may still be using the memory.


def is_capsule(candidate: object) -> bool:
    return type(candidate) is _Capsule


def plain_place(device_type: int, device_id: int) -> Place:
    """Pinned memory counts as the host's, and managed memory as its GPU's."""
    if device_type == HOST[0] or device_type in _PINNED_TYPES:
        return HOST
    return CUDA if device_type == _CUDA_MANAGED else int(device_type), int(device_id)


def wrap(elements: Elements, versioned: bool, copied: bool) -> Any:
    """A capsule that keeps the owner alive.

    NumPy makes it, so that its destructor and its deleter are C functions that take the GIL, and
    do nothing once the interpreter is shutting down. A ctypes callback would crash there.
    """
    carrier: Any = elements.as_numpy()
    bfloat = is_bfloat16(carrier.dtype)
    if bfloat:  # NumPy cannot export it.
        carrier = carrier.view(np.uint16)
    capsule = carrier.__dlpack__(max_version=VERSION if versioned else None)
    managed = _managed(capsule, _VERSIONED if versioned else _LEGACY)
    tensor = managed.tensor
    tensor.device_type, tensor.device_id = elements.place
    if bfloat:
        tensor.code = _BFLOAT
    if elements.place != HOST:
        tensor.data = elements.address
    if versioned and copied:
        managed.flags |= _IS_COPIED
    return capsule


def consume(capsule: Any) -> Elements:
    """Takes over a capsule's tensor. One that is refused stays with the capsule."""
    if not is_capsule(capsule):
        raise TypeError(f"__dlpack__ must return a capsule, not {type(capsule).__name__}")
    name = _get_name(capsule)
    if name in _USED.values():
        raise ValueError("this DLPack capsule has been consumed already; export the array again")
    if name not in _USED:
        raise TypeError(f"a DLPack capsule is named 'dltensor', but this one is named {name!r}")
    managed = _managed(capsule, name)
    if name == _VERSIONED and managed.major != VERSION[0]:
        raise BufferError(
            f"the capsule has DLPack version {managed.major}.{managed.minor}, but halden reads "
            f"version {VERSION[0]}"
        )
    tensor = managed.tensor
    address, layout = (tensor.data or 0) + tensor.byte_offset, _layout(tensor)
    check_span(address if tensor.data else 0, layout)
    readonly = name == _VERSIONED and bool(managed.flags & _READ_ONLY)
    owner = KeepAlive()  # The producer's deleter runs once this is unreachable.
    _set_name(capsule, _USED[name])
    if managed.deleter:
        tenancy = _Tenancy(owner, _Deleter(managed.deleter))
        tenancy._as_parameter_ = ctypes.c_void_p(ctypes.addressof(managed))
        _tenancies.setdefault(owner, tenancy)
    place = plain_place(tensor.device_type, tensor.device_id)
    return Elements(place, address, layout, readonly, owner)


def check_span(address: int, layout: Layout) -> None:
    if layout.size and not 0 < address + layout.low < address + layout.high < _ADDRESS_LIMIT:
        raise BufferError(f"{layout.describe()} at {address:#x} does not lie within memory")


def _managed(capsule: Any, name: bytes) -> Any:
    kind = _Versioned if name == _VERSIONED else _Legacy
    return kind.from_address(_get_pointer(capsule, name))


def _layout(tensor: _Tensor) -> Layout:
    ndim, dtype = tensor.ndim, _dtype(tensor)
    if not 0 <= ndim <= MAX_NDIM:
        raise BufferError(f"the tensor has {ndim} axes, and the limit is {MAX_NDIM}")
    if ndim and not tensor.shape:
        raise BufferError(f"the tensor has {ndim} axes but no shape")
    try:
        layout = dense(tuple(tensor.shape[:ndim]) if ndim else (), dtype)
        if not (ndim and tensor.strides):
            return layout
        # The product wraps, as it does in C: CuPy divides negative strides as unsigned numbers.
        steps = (ctypes.c_int64(step * dtype.itemsize).value for step in tensor.strides[:ndim])
        return strided(layout.shape, tuple(steps), dtype)
    except (ValueError, OverflowError) as error:
        raise BufferError(f"the tensor cannot be imported: {error}") from None


def _dtype(tensor: _Tensor) -> np.dtype[Any]:
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if (code, bits, lanes) == (_BFLOAT, 16, 1):
        try:
            return check_dtype("bfloat16")
        except TypeError as error:
            raise BufferError(f"the tensor cannot be imported: {error}") from None
    if code in _KINDS and lanes == 1 and not bits % 8:
        try:
            return check_dtype(f"{_KINDS[code]}{bits // 8}")
        except TypeError:
            pass
    what = f"type code {code}, {bits} bits, {lanes} lanes"
    raise BufferError(
        f"the tensor's elements ({what}) are not supported; convert it to bool, an integer, "
        "float16, bfloat16, float32, float64, complex64 or complex128"
    )

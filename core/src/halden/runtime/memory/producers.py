"""What we need to know about another library's array.

No library is imported here: one that made an array is loaded already.
"""

import ctypes
import sys
from typing import Any

import numpy as np

from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.element_types import as_dtype, check_dtype
from halden.runtime.base.layout import MAX_UNIT, strided
from halden.runtime.memory import capsule
from halden.runtime.memory.elements import HOST, Elements, Place, is_foreign, speaks_dlpack
from halden.runtime.memory.regions import borrowed_view, known_views
from halden.runtime.ordering.storage import View

_libraries: dict[type, str] = {}
_first_byte = ctypes.c_char.from_buffer
_address_of = ctypes.addressof


def place_of(value: Any) -> Place | None:
    """None for the CUDA array interface, which names no device."""
    return capsule.plain_place(*value.__dlpack_device__()) if speaks_dlpack(value) else None


def is_on_device(value: Any) -> bool:
    """Whether it is a foreign array that is better not read through NumPy."""
    try:
        return is_foreign(value) and place_of(value) != HOST
    except (BufferError, TypeError):
        # It has no DLPack form, as when it is sharded, but may have a NumPy one.
        return False


def is_immutable(value: Any) -> bool:
    """JAX's capsules carry no flag to say so."""
    return _is_a(value, "jax", "Array")


def is_torch_bfloat16(value: Any) -> bool:
    return _is_a(value, "torch", "Tensor") and value.dtype is sys.modules["torch"].bfloat16


def request(value: Any, stream: int | None) -> Any:
    """Asks for a capsule of the array's own memory, which `stream` may use at once."""
    if _is_a(value, "torch", "Tensor") and value.is_neg():
        raise BufferError("the tensor's memory lacks its negation; pass x.resolve_neg()")
    options = {} if stream is None else {"stream": stream}
    try:
        return value.__dlpack__(max_version=capsule.VERSION, copy=False, **options)
    except TypeError:
        return value.__dlpack__(**options)


def current_stream(value: Any) -> int | None:
    """The stream that its library's next work on it goes to, if that can be known."""
    stream: int | None
    library = _libraries.get(type(value))
    if library == "torch" or (library is None and _is_a(value, "torch", "Tensor")):
        # What PyTorch's own generated code calls. The public function takes ten times as long.
        stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(value.get_device())
    elif library == "cupy" or _is_a(value, "cupy", "ndarray"):
        stream = sys.modules["cupy"].cuda.get_current_stream(value.data.device_id).ptr
    else:
        stream = getattr(value, "__cuda_array_interface__", {}).get("stream")
    return stream


def plain_view(device: DeviceState, value: Any) -> View | None:
    """For an ordinary NumPy, PyTorch or CuPy array that the device can use where it is.

    It reads the attributes, in a tenth of DLPack's time. Nothing is put in order, and the view does
    not keep the array alive. Whatever is in any way unusual gives None.
    """
    library = _libraries.get(type(value)) or _library_of(value)
    readonly, ordinal = False, -1
    if library == "numpy" and device.host_memory:
        try:  # A fifth of the time of `ctypes.data`, but only for contiguous and writable arrays.
            address = _address_of(_first_byte(value))
        except (TypeError, ValueError):
            address, readonly = value.ctypes.data, not value.flags.writeable
        strides = value.strides
    elif not (device.host_memory or device.native_streams):
        return None
    elif library == "cupy":
        address, ordinal, strides = value.data.ptr, value.data.device_id, value.strides
    elif library == "torch" and not (value.requires_grad or value.is_neg() or value.is_conj()):
        try:
            address, ordinal, strides = value.data_ptr(), value.get_device(), value.stride()
        except RuntimeError:  # It is sparse or nested.
            return None
    else:
        return None
    key = device, address, ordinal, value.shape, strides, value.dtype, readonly
    view: View | None = known_views.get(key)
    if view is None:
        elements = _describe(value, address, strides, readonly)
        if elements and elements.place == (HOST if device.host_memory else device.info.dlpack):
            view = borrowed_view(device, elements, key)
            if library == "numpy":  # It makes a broadcast array read-only unless the user insists.
                view.storage.readonly, view.storage.writes_repeats = readonly, True
    return view


def _library_of(value: Any) -> str:
    """The library whose very own class it has. A subclass may mean anything."""
    for library, name in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if type(value) is getattr(sys.modules.get(library), name, None):
            return _libraries.setdefault(type(value), library)
    return ""


def _describe(value: Any, address: int, strides: Any, readonly: bool) -> Elements | None:
    is_torch = _libraries[type(value)] == "torch"
    try:
        given = as_dtype(str(value.dtype).removeprefix("torch.") if is_torch else value.dtype)
        dtype = check_dtype(given)
        place = HOST if isinstance(value, np.ndarray) else place_of(value)
    except (BufferError, TypeError, ValueError):
        return None
    steps = [stride * dtype.itemsize if is_torch else stride for stride in strides]
    layout = strided(tuple(value.shape), tuple(steps), dtype, address % MAX_UNIT)
    # Unaligned numbers are better copied: a kernel could make no atomic update of them.
    uneven = dtype.names is None and layout.unit < dtype.alignment
    if uneven or not (place and address and layout.size and layout.kind and given == dtype):
        return None
    return Elements(place, address, layout, readonly, None)


def _is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))

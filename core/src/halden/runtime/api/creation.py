"""Making arrays."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from halden.runtime.api.array import Array
from halden.runtime.api.device import Device
from halden.runtime.base.element_types import check_dtype, scalar_bytes
from halden.runtime.base.layout import dense
from halden.runtime.commands import borrowing, creation, current, importing
from halden.runtime.commands.creation import queue_for
from halden.runtime.commands.opening import open_device
from halden.runtime.memory import capsule, producers
from halden.runtime.memory.elements import Memory, is_foreign, speaks_dlpack, view_of


def empty(shape: Any, dtype: DTypeLike = "float64", device: str | Device | None = None) -> Array:
    """An array with undefined contents, on the current device unless one is given."""
    return Array(creation.empty(queue_for(device), dense(shape, dtype)))


def zeros(shape: Any, dtype: DTypeLike = "float64", device: str | Device | None = None) -> Array:
    """An array of zeros."""
    return Array(creation.full(queue_for(device), dense(shape, dtype), b"\0"))


def full(
    shape: Any, value: Any, dtype: DTypeLike | None = None, device: str | Device | None = None
) -> Array:
    """An array of one value, by default of the type that NumPy gives that value."""
    layout = dense(shape, np.asarray(value).dtype if dtype is None else dtype)
    return Array(creation.full(queue_for(device), layout, scalar_bytes(value, layout.dtype)))


def array(obj: Any, dtype: DTypeLike | None = None, device: str | Device | None = None) -> Array:
    """A contiguous copy of host values, as they are now, or of an array on any device."""
    if producers.is_on_device(obj):
        with borrowing.anywhere(obj) as view:
            return array(Array(view), dtype, device)
    queue = queue_for(device)
    if isinstance(obj, Memory):
        view = view_of(obj)
        if dtype is None or check_dtype(dtype) == view.layout.dtype:
            return Array(creation.clone(view, queue.device))
    return Array(creation.from_host(queue, creation.host_array(obj, dtype)))


# Pickles name it, so it must not depend on where it is written.
array.__module__ = "halden"


def from_dlpack(
    x: Any, /, *, device: str | Device | None = None, copy: bool | None = None
) -> Array:
    """An array over another library's memory. Our work on it follows that library's work so far.

    It takes DLPack, the CUDA array interface, or a bare capsule, whose data must be ready. It
    copies only if `copy` is true, or if `device` is not where the memory is.
    """
    target = None if device is None else open_device(device)
    if capsule.is_capsule(x):
        x = Array(importing.from_capsule(x, target))
    if isinstance(x, Array):
        source = view_of(x).storage.home(target)
    elif speaks_dlpack(x) or is_foreign(x):
        source = importing.device_of(x, target)
    else:
        raise TypeError(
            f"a {type(x).__name__} has neither __dlpack__ nor __cuda_array_interface__; "
            "copy it with hal.array(x)"
        )
    if target not in (None, source) and copy is False:
        raise BufferError(f"the array is on {source.uri}, so {device} needs a copy of it")
    if copy or target not in (None, source):
        return array(x, device=(target or source).public)
    if isinstance(x, Array):
        return x
    return Array(importing.for_all_queues(x, current.queue_on(source).stream))

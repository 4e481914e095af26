"""Lending our arrays to other libraries, through DLPack and the CUDA array interface."""

import sys
from typing import Any

from halden.compiler.dtypes import is_number
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.layout import array_interface, dense
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import creation, transfer
from halden.runtime.memory import capsule, foreign_streams, regions
from halden.runtime.memory.elements import CUDA, HOST, ROCM, UNNAMED, Elements, Place
from halden.runtime.ordering.storage import READ, UPDATE, Storage, View

_UNORDERED = -1
#: The CUDA array interface has no deleter: its consumer keeps the array, which free() would empty.
_interface_owners: WeakTable[Storage, object] = WeakTable()


def place_of(array: View) -> Place:
    info = array.storage.home(None).info
    return info.dlpack or (UNNAMED, info.ordinal)


def to_capsule(
    array: View, stream: int | None, max_version: Any, dl_device: Place | None, copy: bool | None
) -> Any:
    array.storage.check_live("the array")
    versioned = max_version is not None and max_version[0] >= capsule.VERSION[0]
    device, own = array.storage.home(None), place_of(array)
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if not is_number(dtype := array.layout.dtype):
        cure = (
            "x.view(np.int64)" if dtype.names is None else f"a field, as in x[{dtype.names[0]!r}]"
        )
        raise BufferError(f"DLPack has no type for {dtype}; export {cure}")
    obstacle = _obstacle(array)
    if wanted == HOST and dl_device is not None and (obstacle or own != wanted):
        if copy is False:
            raise BufferError(f"the host needs a copy of an array on {array.storage.place()}")
        values = transfer.read(array, FOREVER)
        layout = dense(values.shape, values.dtype)
        host = Elements(wanted, values.ctypes.data, layout, False, values)
        return capsule.wrap(host, versioned, copied=True)
    if wanted != own:
        raise BufferError(
            f"the array is on {device.uri}, which is DLPack device {own}, not {wanted}; "
            "copy it there with .to(device)"
        )
    if obstacle and not (copy and device.info.dlpack):
        raise BufferError(obstacle)
    handles = _streams_to_hold(device, stream)
    storage = array.storage
    # What came to us without a flag can go on without one.
    unflagged = isinstance(storage, regions.ImportedStorage) and storage.unflagged
    if array.is_readonly() and not (versioned or copy or unflagged):
        raise BufferError(
            "the array is read-only, which a capsule from before DLPack 1.0 cannot say; "
            "export a copy, such as hal.array(x)"
        )
    if copy:
        array = creation.clone(array, device)
    elif copy is None:
        _spare_pytorch(array)
    elements = _lend(array, handles)
    elements.readonly = elements.readonly and versioned
    return capsule.wrap(elements, versioned, copied=bool(copy))


def to_cuda_interface(array: View) -> dict[str, Any]:
    """It waits on the host, since consumers either do that themselves or ignore the stream."""
    if place_of(array)[0] != CUDA or array.storage.device is not array.storage.home(None):
        raise AttributeError(
            f"__cuda_array_interface__ needs one CUDA device, not {array.storage.place()}"
        )
    if obstacle := _obstacle(array):
        raise AttributeError(obstacle)
    if array.layout.dtype.kind == "V":
        raise AttributeError(f"__cuda_array_interface__ has no type for {array.layout.dtype}")
    _spare_pytorch(array)
    elements = _lend(array, None)
    _interface_owners.setdefault(array.storage, elements.owner)
    address = elements.address if array.layout.size else 0
    return array_interface(array.layout, address, elements.readonly) | {"stream": None}


def _obstacle(array: View) -> str | None:
    """Why other libraries cannot have its memory."""
    storage = array.storage
    home = storage.home(None)
    if home.info.dlpack is None:
        return (
            f"other libraries cannot address the memory of {home.uri}; use numpy(), or copy it to "
            "another device with .to(device)"
        )
    if storage.device is not home:
        return "a context's array moves between devices; share a copy, such as x.to(device)"
    layout, address = array.layout, storage.block.address + array.offset
    uneven = [step for step in layout.strides if step % layout.dtype.itemsize]
    if layout.size and (uneven or address % layout.dtype.alignment):
        return (
            f"the array, {layout.describe()}, is unaligned or has strides of no whole number of "
            "elements, which other libraries cannot take; export a copy, hal.array(x)"
        )
    return None


def _spare_pytorch(array: View) -> None:
    """An exporter cannot tell who its consumer is, only who it could be."""
    if array.layout.low < 0 and "torch" in sys.modules:
        raise BufferError(
            f"the array has negative strides, {array.layout.strides}, on which PyTorch aborts the "
            "process; export a copy, hal.array(x), or pass copy=False to another library's "
            "from_dlpack"
        )


def _lend(array: View, handles: list[int] | None) -> Elements:
    storage, place = array.storage, place_of(array)
    keep_alive, mode = storage.check_live("the array"), READ if array.is_readonly() else UPDATE
    use = foreign_streams.foreign_use(array, mode)
    if handles != [_UNORDERED]:
        queue = transfer.reading_queue(array, storage.device, mode)
        foreign_streams.hand_over(queue, [use], handles)
    regions.note_export(place, use.block)
    return Elements(place, use.address, array.layout, array.is_readonly(), keep_alive)


def _streams_to_hold(device: DeviceState, stream: int | None) -> list[int] | None:
    """What the array API standard's `stream` stands for. None is the host."""
    if stream is not None and (not isinstance(stream, int) or isinstance(stream, bool)):
        raise TypeError(f"stream must be an int or None, not {stream!r}")
    if not device.native_streams:
        if stream not in (None, _UNORDERED):
            raise ValueError(f"{device.uri} has no streams, so stream must be None, not {stream}")
        return None
    is_rocm = device.info.dlpack is not None and device.info.dlpack[0] == ROCM
    if stream is not None and (stream < _UNORDERED or (is_rocm and stream in (1, 2))):
        valid = "0" if is_rocm else "1, 2"
        raise ValueError(
            f"on {device.uri}, stream must be None, -1, {valid} or a stream's handle, not {stream}"
        )
    # The standard forbids 0 on CUDA, but consumers do pass it for the legacy default stream.
    return [stream or (0 if is_rocm else 1)]

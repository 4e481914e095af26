"""Other libraries' arrays as ours, through DLPack and the CUDA array interface."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden import settings
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import dense, strided
from halden.runtime.commands import current
from halden.runtime.commands.opening import each_device, open_device
from halden.runtime.memory import capsule, foreign_streams, producers
from halden.runtime.memory.elements import CUDA, HOST, Elements, Place, speaks_dlpack
from halden.runtime.memory.regions import import_view
from halden.runtime.ordering.storage import View
from halden.runtime.ordering.stream_state import StreamState


def from_capsule(bare: Any, preferred: DeviceState | None) -> View:
    elements = capsule.consume(bare)
    return _as_view(_device_at(elements.place, preferred), elements, immutable=False)


def for_all_queues(value: Any, stream: StreamState) -> View:
    view = for_stream(value, stream)
    if stream.device.native_streams:
        foreign_streams.announce(stream, view)
    return view


def for_stream(value: Any, stream: StreamState) -> View:
    """Imports an array of the stream's device. Only this stream follows the producer's work."""
    device = stream.device
    if speaks_dlpack(value):
        handle = stream.native.handle if device.native_streams else None
        elements = capsule.consume(producers.request(value, handle))
    else:
        interface = value.__cuda_array_interface__
        elements = _read_interface(interface, device, value)
        if interface.get("stream") is not None:
            foreign_streams.join(stream, [operator.index(interface["stream"])], ours_waits=True)
    return _as_view(device, elements, producers.is_immutable(value))


def to_numpy(value: Any) -> NDArray[Any]:
    """A NumPy array over the memory of a foreign array on the host."""
    elements = capsule.consume(producers.request(value, None))
    if elements.place != HOST:
        raise BufferError(f"the array said it was on the host, but is on {elements.place}")
    elements.readonly = producers.is_immutable(value) or not elements.is_writable()
    return elements.as_numpy()


def device_of(value: Any, preferred: DeviceState | None) -> DeviceState:
    place = producers.place_of(value)
    if place is not None:
        return _device_at(place, preferred)
    address = operator.index(value.__cuda_array_interface__["data"][0])
    for info in itertools.chain((device.info for device in _in_use(preferred)), each_device()):
        if info.dlpack is not None and info.dlpack[0] == CUDA:
            device = _device_at(info.dlpack, preferred)
            if not address or device.call(device.native.owns, address):
                return device
    raise BufferError(f"no CUDA device has memory at {address:#x}; `halden info` lists devices")


def _device_at(place: Place, preferred: DeviceState | None) -> DeviceState:
    """One device can be open under several URIs, so those in use come first."""
    for device in _in_use(preferred):
        if device.info.dlpack == place:
            return device
    for info in each_device():
        if info.dlpack == place:
            return open_device(info)
    raise BufferError(
        f"no available device has the memory of DLPack device {place}; `halden info` lists the "
        "drivers and what they lack"
    )


def _in_use(preferred: DeviceState | None) -> Iterator[DeviceState]:
    if preferred is not None:
        yield preferred
    if current.chosen_device() or settings.read("HALDEN_DEVICE"):
        yield current.device()


def _as_view(device: DeviceState, elements: Elements, immutable: bool) -> View:
    layout, alignment = elements.layout, elements.layout.dtype.alignment
    if elements.place != device.info.dlpack:
        raise BufferError(f"the array said it was on {device.uri}, but is on {elements.place}")
    if layout.size and elements.address % alignment:
        raise BufferError(
            f"{layout.dtype} must start at a multiple of {alignment} bytes, but the array starts "
            f"at {elements.address:#x}; pass a copy"
        )
    device.check()
    return import_view(device, elements, immutable)


def _read_interface(interface: dict[str, Any], device: DeviceState, owner: object) -> Elements:
    if interface.get("mask") is not None:
        raise BufferError("a masked array would lose its mask; fill it first")
    dtype = np.dtype(interface["typestr"])
    if not dtype.isnative:
        raise BufferError(f"an array on a device needs the native byte order, not {dtype.str}")
    layout = dense(tuple(interface["shape"]), dtype)
    if interface.get("strides") is not None:
        steps = tuple(map(operator.index, interface["strides"]))
        if len(steps) != len(layout.shape) or any(step % dtype.itemsize for step in steps):
            raise BufferError(f"strides {steps} do not fit {layout.describe()}; pass a copy")
        layout = strided(layout.shape, steps, layout.dtype)
    address, readonly = operator.index(interface["data"][0]), bool(interface["data"][1])
    capsule.check_span(address, layout)
    assert device.info.dlpack is not None
    return Elements(device.info.dlpack, address, layout, readonly, owner)

"""Devices and their memory, as users see them."""

import os
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from halden import backend
from halden.records import DeviceInfo, Export, Feature, Limits, MemoryKind, MemoryStats, Priority
from halden.runtime.api import command_buffer as command_buffers
from halden.runtime.api import queue as queues
from halden.runtime.api.array import Buffer
from halden.runtime.api.bundle import layout as bundle_layout
from halden.runtime.api.bundle import loading as bundle_loading
from halden.runtime.base import interrupts, sizes
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import dense
from halden.runtime.commands import creation, current, executable, heaps, library_plans, opening
from halden.runtime.memory.pool import Pool, pools_of
from halden.runtime.ordering.streams import streams_of

#: DLPack's number for it.
_PER_THREAD_STREAM = 2


class Allocator:
    """Pooled, queue-ordered memory. Get it from `device.allocator`."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device
        self._pools = pools_of[device]

    def __repr__(self) -> str:
        return f"<Allocator of {self._device.uri}>"

    def allocate(self, nbytes: int, memory: MemoryKind = "device") -> Buffer:
        """A buffer with undefined contents, in "device", "pinned" or "mapped" memory."""
        self._pool(memory)
        layout = dense(sizes.check_count(nbytes, "nbytes"), "uint8")
        return Buffer(creation.empty(current.queue_on(self._device), layout, memory))

    @property
    def limit(self) -> int:
        """The most device memory to hold, in bytes. Set it to a number, "8GiB", "80%" or None."""
        return self._pools["device"].limit

    @limit.setter
    def limit(self, value: int | str | None) -> None:
        pool, total = self._pools["device"], self._device.info.limits.memory
        pool.set_limit(pool.default_limit if value is None else sizes.parse(value, total, "limit"))

    @property
    def heap_size(self) -> int:
        """The bytes that one launch of a kernel can allocate from. Set it like `limit`."""
        return heaps.size_of(self._device)

    @heap_size.setter
    def heap_size(self, value: int | str | None) -> None:
        total = self._device.info.limits.memory
        self._device.heap_size = None if value is None else sizes.parse(value, total, "heap_size")

    def stats(self, memory: MemoryKind = "device") -> MemoryStats:
        return self._pool(memory).stats()

    def trim(self) -> None:
        """Gives all cached memory back to the driver. It does not wait for pending blocks.

        It does wait for a GPU whose other libraries may still be using released exports.
        """
        for pool in self._pools.values():
            pool.trim()

    @interrupts.context_manager
    def scope(self) -> Iterator[creation.AllocationScope]:
        """Frees all that this thread or task allocates in the block, except what it keeps."""
        yield from creation.opened_scope(self._device)

    def _pool(self, memory: MemoryKind) -> Pool:
        if not isinstance(memory, str) or memory not in self._pools:
            raise ValueError(f"memory must be 'device', 'pinned' or 'mapped', not {memory!r}")
        return self._pools[memory]


class Device(opening.DeviceHandle):
    """An open device. Get one from `hal.device`."""

    def __init__(self, state: DeviceState) -> None:
        super().__init__(state)
        self._allocator = Allocator(state)

    def __repr__(self) -> str:
        return f"<Device {self.uri}: {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.uri,)

    @property
    def uri(self) -> str:
        """With those options that are not the defaults."""
        return self._state.uri

    @property
    def info(self) -> DeviceInfo:
        return self._state.info

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def limits(self) -> Limits:
        return self.info.limits

    @property
    def features(self) -> frozenset[Feature]:
        return self.info.features

    @property
    def allocator(self) -> Allocator:
        return self._allocator

    @property
    def backend(self) -> backend.Device:
        """The plugin's own object, for its tests and its native handles."""
        return self._state.native

    def libraries(self, routine: str) -> tuple[str, ...]:
        """The names of the libraries that `queue.routine` asks, in order. It loads them."""
        return tuple(each.name for each in library_plans.offering(self._state, routine))

    def queue(self, priority: Priority = "normal") -> queues.Queue:
        """A new queue. Queues share a bounded pool of native streams for each priority."""
        if priority not in typing.get_args(Priority):
            raise ValueError(f"priority must be 'low', 'normal' or 'high', not {priority!r}")
        return queues.Queue(streams_of[self._state].new_queue(priority, public=True), priority)

    def wrap_stream(self, handle: int) -> queues.Queue:
        """A queue on somebody else's native stream. Synchronize it before the stream is gone."""
        self._state.require(Feature.NATIVE_STREAMS, "wrap_stream")
        handle = sizes.check_count(handle, "handle")
        if handle == _PER_THREAD_STREAM:
            raise ValueError(
                "the per-thread default stream cannot be a queue, whose work may be issued by "
                "another thread; wrap a stream of its own"
            )
        return queues.Queue(streams_of[self._state].wrapping_queue(handle))

    def command_buffer(self) -> command_buffers.CommandBuffer:
        """An empty command buffer, ready to record."""
        return command_buffers.CommandBuffer(self._state)

    def load(
        self, binary: str | os.PathLike[str] | bytes, exports: Sequence[Export] | None = None
    ) -> executable.Executable:
        """Loads precompiled code from a file or from bytes. Loading a binary can run its code."""
        data = executable.read_binary(binary)
        if not bundle_layout.is_bundle(data):
            return executable.load(self._state, data, exports)
        if exports is not None:
            raise ValueError("a bundle describes its own kernels; leave out exports")
        return bundle_loading.load(self._state, data)

    def compile(
        self, source: str, exports: Sequence[Export] | None = None, options: Sequence[str] = ()
    ) -> executable.Executable:
        """Compiles and loads the backend's own source language, such as CUDA C++."""
        return executable.compile_source(self._state, source, exports, options)


opening.on_open.append(Device)


def device(uri: str | Device | DeviceInfo | None = None) -> Device:
    """The device with a URI, the same object each time, or else the current device."""
    found: Device = (current.device() if uri is None else opening.open_device(uri)).public
    return found

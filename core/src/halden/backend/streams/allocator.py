"""Device memory from the vendor, and page-locked host memory."""

from __future__ import annotations

from halden.backend.interfaces import Allocation, Allocator
from halden.backend.streams.device import StreamDevice
from halden.errors import OutOfMemoryError
from halden.records import MemoryKind


class PoolAllocator(Allocator):
    """`Vendor.free_device` must not wait: it frees into a pool, or through a `FreeingThread`."""

    def __init__(self, device: StreamDevice) -> None:
        self._device = device
        self._vendor = device.vendor

    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        if nbytes >= 1 << 62:
            raise OutOfMemoryError(f"{nbytes} bytes are more than any machine can address")
        if memory == "device":
            return Allocation(self._device.allocate(nbytes), nbytes, memory)
        address = self._vendor.allocate_host(max(nbytes, 1))
        return Allocation(address, nbytes, memory, host=address)

    def free(self, allocation: Allocation) -> None:
        if allocation.memory == "device":
            self._device.free(allocation.address)
        else:
            self._vendor.free_host(allocation.address)

    def trim(self) -> None:
        self._device.trim()

    def available(self) -> int:
        return self._vendor.free_memory()

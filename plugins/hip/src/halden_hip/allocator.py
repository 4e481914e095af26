"""The allocator that takes device memory from a stream-ordered pool, and not from `hipMalloc`."""

from __future__ import annotations

from halden.backend import Allocation, MemoryKind, OutOfMemoryError
from halden.backend.streams import PoolAllocator
from halden_hip.device import HipDevice


class StreamOrderedAllocator(PoolAllocator):
    """It is not the default: on Radeons, ROCm 7's pools are reported to fail and to lose data."""

    def __init__(self, device: HipDevice) -> None:
        super().__init__(device)
        self._pool = device.vendor.open_pool()
        self._blocks = device.vendor.blocks
        self._stream = device.memory_stream
        self._largest = device.info.limits.max_allocation

    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        if memory != "device":
            return super().allocate(nbytes, memory)
        if nbytes > self._largest:
            raise OutOfMemoryError(f"{nbytes} bytes are more than the device has")
        # HIP's pools allocate during the call. Waiting for the pool's stream would also wait for
        # the unrelated streams that share its hardware queue.
        address = self._pool.allocate(max(nbytes, 1), self._stream)
        self._blocks.add(address, nbytes)
        return Allocation(address, nbytes, memory)

    def free(self, allocation: Allocation) -> None:
        if allocation.memory == "device":
            self._blocks.remove(allocation.address)
            self._pool.free(allocation.address, self._stream)
        else:
            super().free(allocation)

"""The mock's allocators. The host and the device see each other's writes only when told to."""

from halden.backend import Allocation, Allocator, MemoryKind
from halden.testing.mock.device import MockDevice
from halden.testing.mock.memory import Bytes

#: Like a cache, `flush` and `invalidate` move whole lines.
_LINE = 64


class MockAllocator(Allocator):
    def __init__(self, device: MockDevice) -> None:
        self._device = device

    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        self._device.monitor.enter("allocate")
        block = self._device.memory.allocate(nbytes, memory)
        host = None if block.host is None else block.host.ctypes.data
        return Allocation(block.address, nbytes, memory, host, host is None, block)

    def free(self, allocation: Allocation) -> None:
        self._device.monitor.enter("free", releases=True)
        self._device.memory.free(allocation.handle)

    def trim(self) -> None:
        self._device.monitor.enter("trim", releases=True)

    def available(self) -> int:
        return self._device.info.limits.memory - self._device.memory.used

    def flush(self, allocation: Allocation, offset: int, nbytes: int) -> None:
        self._device.monitor.enter("flush", releases=True)
        device, host = self._lines(allocation, offset, nbytes)
        device[:] = host

    def invalidate(self, allocation: Allocation, offset: int, nbytes: int) -> None:
        self._device.monitor.enter("invalidate", releases=True)
        device, host = self._lines(allocation, offset, nbytes)
        host[:] = device

    def _lines(self, allocation: Allocation, offset: int, nbytes: int) -> tuple[Bytes, Bytes]:
        block = self._device.memory.find(allocation.address + offset, nbytes)
        if block is not allocation.handle or block.host is None:
            self._device.monitor.violate("only a range of mapped or pinned memory can be flushed")
        end = offset + nbytes
        lines = slice(offset - offset % _LINE, end + -end % _LINE)
        return block.data[lines], block.host[lines]


class ExactAllocator(MockAllocator):
    """Not pooled, so each buffer has margins of its own and is poisoned once it is released."""

    pooled = False

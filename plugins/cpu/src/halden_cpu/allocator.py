"""Host memory. All three kinds are the same here."""

import itertools
import mmap

from halden.backend import Allocation, Allocator, Device, MemoryKind
from halden_cpu import host, libc

_HUGE_PAGE = 2 << 20
#: Large blocks start at different multiples of this into their first huge page. Otherwise equal
#: indices of a kernel's arrays would all compete for one set of each cache.
_STAGGER = 4096 + 256


class HostAllocator(Allocator):
    def __init__(self, device: Device) -> None:
        self._staggers = itertools.cycle(range(16))

    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        if nbytes < 2 * _HUGE_PAGE:
            address = libc.allocate(nbytes, 256)
            return Allocation(address, nbytes, memory, host=address)
        offset = next(self._staggers) * _STAGGER
        # The slack that aligns the block is never touched, so it costs only addresses.
        length = _HUGE_PAGE + offset + nbytes
        start = libc.map_pages(length)
        aligned = start + -start % _HUGE_PAGE
        if hasattr(mmap, "MADV_HUGEPAGE"):
            libc.madvise(aligned, offset + nbytes, mmap.MADV_HUGEPAGE)
        address = aligned + offset
        return Allocation(address, nbytes, memory, host=address, handle=(start, length))

    def free(self, allocation: Allocation) -> None:
        if allocation.handle is None:
            libc.free(allocation.address)
        else:
            libc.munmap(*allocation.handle)

    def available(self) -> int | None:
        return host.available_bytes()

    def trim(self) -> None:
        if libc.address_of("malloc_trim"):
            libc.call("malloc_trim", 0)

"""Pages that hold loaded code."""

import ctypes
import mmap
import os

from halden.backend import UnsupportedError
from halden_cpu import libc


class Image:
    """Written once, then protected. It is unmapped only by `close`."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = max(nbytes, 1)
        self.address = libc.map_pages(self.nbytes)

    def write(self, data: bytes | bytearray) -> None:
        ctypes.memmove(self.address, bytes(data), len(data))

    def protect(self, start: int, end: int, access: int) -> None:
        """Sets the access of whole pages, and makes the instruction cache agree with them."""
        start -= start % mmap.PAGESIZE
        if libc.mprotect(self.address + start, end - start, access):
            reason = os.strerror(ctypes.get_errno())
            raise UnsupportedError(f"the system does not let this process load code: {reason}")
        # Linux does that as it makes pages executable. macOS has a function for it.
        if access & mmap.PROT_EXEC and libc.address_of("sys_icache_invalidate"):
            libc.call("sys_icache_invalidate", self.address + start, end - start)

    def close(self) -> None:
        address, self.address = self.address, 0
        if address:
            libc.munmap(address, self.nbytes)

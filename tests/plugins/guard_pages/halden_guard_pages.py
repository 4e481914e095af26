"""Ends each block of the CPU driver at a page that faults when it is touched."""

import ctypes
import mmap

from halden.backend import Allocation, Allocator, OutOfMemoryError, hookimpl

API_VERSION = 1

ALIGNMENT = 64
PROT_NONE = 0


class GuardAllocator(Allocator):
    pooled = False

    def __init__(self, device):
        self._mprotect = ctypes.CDLL(None).mprotect
        self._mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def allocate(self, nbytes, memory):
        usable = nbytes + -nbytes % mmap.PAGESIZE
        try:
            pages = mmap.mmap(-1, usable + mmap.PAGESIZE)
        except OSError as error:
            raise OutOfMemoryError(f"cannot map {nbytes} bytes: {error}") from error
        guard = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + usable
        if self._mprotect(guard, mmap.PAGESIZE, PROT_NONE):
            raise OutOfMemoryError("cannot protect another page")
        address = guard - nbytes - -nbytes % ALIGNMENT
        return Allocation(address, nbytes, memory, host=address, handle=pages)

    def free(self, allocation):
        allocation.handle.close()


@hookimpl
def halden_register_allocators(register):
    register("cpu", "guard", GuardAllocator)

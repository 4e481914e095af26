"""The parts of the C library that Python calls. Opening it loads nothing new."""

import ctypes
import mmap
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

from halden.backend import OutOfMemoryError

_process = ctypes.CDLL(None, use_errno=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)((name, _process))


_mmap = _function("mmap", c_int64, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_posix_memalign = _function("posix_memalign", c_int, c_void_p, c_size_t, c_size_t)
munmap = _function("munmap", c_int, c_void_p, c_size_t)
mprotect = _function("mprotect", c_int, c_void_p, c_size_t, c_int)
madvise = _function("madvise", c_int, c_void_p, c_size_t, c_int)
free = _function("free", None, c_void_p)


def address_of(name: str) -> int | None:
    """The address of a symbol that the process has loaded for all to see."""
    try:
        return ctypes.cast(_process[name], c_void_p).value
    except AttributeError:
        return None


def call(name: str, *arguments: int) -> int:
    """Calls a function that takes integers and pointers, and returns an int."""
    return int(_process[name](*map(c_int64, arguments)))


def map_pages(nbytes: int) -> int:
    """Fresh, zeroed pages that can be read and written."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = _mmap(None, nbytes, access, flags, -1, 0) if nbytes < 2**63 else -1
    if address == -1:
        raise OutOfMemoryError(f"the system refused {nbytes} bytes of host memory")
    return address


def allocate(nbytes: int, alignment: int = 64) -> int:
    """Memory that Python never frees by itself, so native threads can use it even at exit."""
    result = c_void_p()
    if _posix_memalign(ctypes.byref(result), alignment, max(nbytes, 1)) or not result.value:
        raise OutOfMemoryError(f"the system refused {nbytes} bytes of host memory")
    return result.value


def allocate_copy(data: bytes) -> int:
    address = allocate(len(data))
    ctypes.memmove(address, data, len(data))
    return address

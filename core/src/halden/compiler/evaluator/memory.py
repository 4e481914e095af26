"""The process's memory as one array for each type, indexed by address over element size."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from halden.compiler.signature import Type
from halden.locks import guard_lock

AccessHook = Callable[[int, int, bool], None]
"""Called with the address and size of each global access, and whether it writes. It may raise."""

_BYTES: Any = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")

#: Bools and float16, which a memoryview cannot convert as the IR does, appear as their bits.
VIEWS: dict[Type, Any] = {
    kind: _BYTES.cast({Type.BOOL: "B", Type.F16: "H"}.get(kind, kind.dtype.char)) for kind in Type
}

#: Makes atomics indivisible among the threads that evaluate. Nothing else is taken under it.
ATOMICS = guard_lock(threading.Lock())


def checked_index(hook: AccessHook, address: int, size: int, writes: bool) -> int:
    """The place in `VIEWS` of an element, once the hook has accepted the access."""
    hook(address, size, writes)
    return address // size

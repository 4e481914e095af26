"""What the workers' code may use. Only the type checker reads this: `translator` implements it.

Every value is a signed 64-bit integer, addresses included.
"""

from collections.abc import Callable
from typing import Protocol


class Memory(Protocol):
    """All of memory, indexed by the address of an unsigned element."""

    def __getitem__(self, address: int) -> int: ...
    def __setitem__(self, address: int, value: int) -> None: ...


class Library(Protocol):
    """The C library. Its functions are called with, and return, 64-bit registers."""

    def __getattr__(self, name: str) -> Callable[..., int]: ...


word: Memory
uint32: Memory
uint16: Memory
libc: Library

# Atomics are sequentially consistent. `atomic_add` gives the old value.
atomic_load: Callable[[int], int]
atomic_store: Callable[[int, int], None]
atomic_add: Callable[[int, int], int]
#: Calls the function at an address.
call: Callable[..., int]
#: Bytes of the running function's frame, aligned to a cache line.
stack: Callable[[int], int]
#: Tells the processor that this is a spin loop.
pause: Callable[[], None]

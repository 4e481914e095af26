"""The memory of one mock device. Every access is checked against its live blocks."""

import bisect
import threading
from collections import deque
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from halden.backend import Limits, MemoryKind, OutOfMemoryError, guard_lock
from halden.testing.mock.monitor import Monitor

#: The byte that fills new memory.
UNINITIALISED = 0xA5
#: The byte that fills freed memory.
FREED = 0xDD

_ALIGNMENT = 256
_MARGIN = bytes([UNINITIALISED]) * _ALIGNMENT
#: Freed blocks keep their addresses for a while, so that a late access finds no new owner.
_QUARANTINE_BLOCKS = 64
_QUARANTINE_BYTES = 16 << 20

_ADDRESS = attrgetter("address")

Bytes = NDArray[np.uint8]


def _with_margins(nbytes: int) -> Bytes:
    raw = np.full(nbytes + 3 * _ALIGNMENT, UNINITIALISED, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes + 2 * _ALIGNMENT]


class Block:
    """The device's bytes, and for pinned and mapped memory the host's separate copy of them."""

    def __init__(self, nbytes: int, memory: MemoryKind) -> None:
        self._copies = [_with_margins(nbytes) for _ in range(1 if memory == "device" else 2)]
        self.data = self._copies[0][_ALIGNMENT:-_ALIGNMENT]
        self.host = None if memory == "device" else self._copies[1][_ALIGNMENT:-_ALIGNMENT]
        self.address: int = self.data.ctypes.data
        self.nbytes = nbytes

    def overrun(self) -> bool:
        return any(
            copy[:_ALIGNMENT].tobytes() != _MARGIN or copy[-_ALIGNMENT:].tobytes() != _MARGIN
            for copy in self._copies
        )

    def poison(self) -> None:
        for copy in self._copies:
            copy.fill(FREED)


class Memory:
    def __init__(self, monitor: Monitor, limits: Limits) -> None:
        self._monitor = monitor
        self._limits = limits
        self._lock = guard_lock(threading.Lock())
        self._blocks: list[Block] = []
        self._quarantine: deque[Block] = deque(maxlen=_QUARANTINE_BLOCKS)
        #: Bytes of device memory in live blocks. Pinned and mapped memory is the host's.
        self.used = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def allocate(self, nbytes: int, memory: MemoryKind) -> Block:
        if nbytes <= 0:
            self._monitor.violate(f"an allocation of {nbytes} bytes was asked for")
        with self._lock:
            room = self._limits.max_allocation
            if memory == "device":
                room = min(room, self._limits.memory - self.used)
            if nbytes > room:
                raise OutOfMemoryError(f"cannot allocate {nbytes} bytes; there is room for {room}")
            block = Block(nbytes, memory)
            self.used += nbytes if block.host is None else 0
            bisect.insort(self._blocks, block, key=_ADDRESS)
        return block

    def free(self, block: Block) -> None:
        with self._lock:
            index = bisect.bisect_left(self._blocks, block.address, key=_ADDRESS)
            if self._blocks[index : index + 1] != [block]:
                self._monitor.violate(f"the block at {block.address:#x} was freed twice")
            del self._blocks[index]
            self.used -= block.nbytes if block.host is None else 0
            if block.overrun():
                self._monitor.violate(f"the host wrote past the block at {block.address:#x}")
            block.poison()
            self._quarantine.append(block)
            while sum(freed.nbytes for freed in self._quarantine) > _QUARANTINE_BYTES:
                self._quarantine.popleft()

    def find(self, address: int, nbytes: int) -> Block:
        """The live block that holds all of a range."""
        with self._lock:
            index = bisect.bisect_right(self._blocks, address, key=_ADDRESS)
            for block in self._blocks[index - 1 : index]:
                if nbytes > 0 and address + nbytes <= block.address + block.nbytes:
                    return block
            freed = any(0 <= address - block.address < block.nbytes for block in self._quarantine)
        where = "have been freed" if freed else "are not a range within one block of this device"
        self._monitor.violate(f"{nbytes} bytes at {address:#x} {where}")

    def view(self, address: int, nbytes: int) -> Bytes:
        block = self.find(address, nbytes)
        return block.data[address - block.address :][:nbytes]

"""Which addresses are in the device memory that halden has allocated on one GPU."""

from __future__ import annotations

import bisect
import math


class Blocks:
    """Any thread may use it. A race can hide a live block from `holds`, and do nothing worse."""

    def __init__(self) -> None:
        #: The start and end of each, in order. Every change is one call of a C function.
        self._spans: list[tuple[int, float]] = []
        self._ends: dict[int, int] = {}

    def add(self, address: int, nbytes: int) -> None:
        self._ends[address] = address + nbytes
        bisect.insort(self._spans, (address, address + nbytes))

    def remove(self, address: int) -> None:
        self._spans.remove((address, self._ends.pop(address)))

    def holds(self, address: int) -> bool:
        after = bisect.bisect(self._spans, (address, math.inf))
        return any(start <= address < end for start, end in self._spans[after - 1 : after])

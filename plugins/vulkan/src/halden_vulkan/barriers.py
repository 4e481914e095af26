"""Where barriers go. Vulkan lets the commands between two barriers overlap freely.

Nothing here calls the driver. The validation layer cannot see accesses through device addresses,
so these rules have tests of their own.
"""

from collections.abc import Sequence
from typing import Literal

#: A start address, an end address, and whether the bytes between are written.
Span = tuple[int, int, bool]

#: Past this many spans a barrier is cheaper than looking for conflicts.
MAX_SPANS = 48

#: A "kernels" barrier orders only kernels, and only their loads and stores. It spares the device
#: from flushing the caches that transfers, uniform buffers and indirect grids go through.
Barrier = Literal["kernels", "full"]


class Accesses:
    """What has happened since the last barrier.

    For each command: ask `barrier_before`, record any barrier and report it to `passed`, and then
    `add` the command. `kernel` says that a "kernels" barrier covers all that the command does.
    """

    def __init__(self) -> None:
        self.passed("full")

    def barrier_before(self, spans: Sequence[Span], kernel: bool) -> Barrier | None:
        if not kernel:
            # The spans from before a "kernels" barrier are forgotten, so any might conflict.
            return "full" if self._last == "kernels" or self._conflict(spans) else None
        if self._conflict(spans):
            return "kernels" if self._only_kernels else "full"
        return None

    def _conflict(self, spans: Sequence[Span]) -> bool:
        earlier = self._spans
        if self._separate or len(earlier) > MAX_SPANS:
            return True
        for start, end, writes in spans:
            for earlier_start, earlier_end, earlier_writes in earlier:
                if start < earlier_end and earlier_start < end and (writes or earlier_writes):
                    return True
        return False

    def passed(self, barrier: Barrier) -> None:
        self._last = barrier
        self._spans: list[Span] = []
        self._only_kernels = True
        self._separate = False

    def add(self, spans: Sequence[Span], kernel: bool) -> None:
        self._only_kernels &= kernel
        self._spans += spans

    def separate(self) -> None:
        """Puts all later commands after all earlier ones, whatever they touch."""
        self._separate = True


def waves(after: Sequence[Sequence[int]]) -> list[list[int]]:
    """Sorts commands into the fewest groups that need barriers only between them.

    `after[i]` lists the earlier commands that command `i` must follow. Independent chains end
    up side by side, however they were interleaved when they were recorded.
    """
    depths: list[int] = []
    groups: list[list[int]] = []
    for index, earlier in enumerate(after):
        depth = max((depths[each] + 1 for each in earlier), default=0)
        depths.append(depth)
        if depth == len(groups):
            groups.append([])
        groups[depth].append(index)
    return groups

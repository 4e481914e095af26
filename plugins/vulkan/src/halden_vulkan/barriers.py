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

#: A "plain" barrier shows earlier writes to later transfers and to the loads and stores of later
#: kernels. A "full" one also shows them to uniform buffers and indirect grids, and takes twice as
#: long on NVIDIA's GPUs.
Barrier = Literal["plain", "full"]


class Accesses:
    """What has happened since the last barrier. A command buffer starts after a plain one.

    For each command: ask `needs_barrier`, record any barrier and report it to `passed`, and then
    `add` the command's spans.
    """

    def __init__(self) -> None:
        self.passed("plain")

    def needs_barrier(self, spans: Sequence[Span], kind: Barrier) -> bool:
        """Whether a command needs one first. `kind` is the least that covers all its accesses."""
        earlier = self._spans
        # The spans from before a plain barrier are forgotten, so any of them might conflict.
        if self._separate or len(earlier) > MAX_SPANS or (kind, self._last) == ("full", "plain"):
            return True
        for start, end, writes in spans:
            for earlier_start, earlier_end, earlier_writes in earlier:
                if start < earlier_end and earlier_start < end and (writes or earlier_writes):
                    return True
        return False

    def passed(self, kind: Barrier) -> None:
        self._last = kind
        self._spans: list[Span] = []
        self._separate = False

    def add(self, spans: Sequence[Span]) -> None:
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

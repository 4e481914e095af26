"""Where barriers go. Vulkan lets the commands between two barriers overlap freely.

Nothing here calls the driver. The validation layer cannot see accesses through device addresses,
so these rules have tests of their own.
"""

from collections.abc import Sequence

#: A start address, an end address, and whether the bytes between are written.
Span = tuple[int, int, bool]

#: Past this many spans a barrier is cheaper than looking for conflicts.
MAX_SPANS = 48


class Accesses:
    """The memory touched since the last barrier."""

    def __init__(self) -> None:
        self._spans: list[Span] = []

    def conflict(self, spans: Sequence[Span]) -> bool:
        """Whether a command that touches `spans` needs a barrier before it."""
        earlier = self._spans
        if len(earlier) > MAX_SPANS:
            return True
        for start, end, writes in spans:
            for earlier_start, earlier_end, earlier_writes in earlier:
                if start < earlier_end and earlier_start < end and (writes or earlier_writes):
                    return True
        return False

    def add(self, spans: Sequence[Span]) -> None:
        self._spans += spans

    def clear(self) -> None:
        self._spans = []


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

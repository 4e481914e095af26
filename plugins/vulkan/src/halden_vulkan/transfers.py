"""Fills and copies by a built-in kernel, for what Vulkan's transfer commands cannot do.

Those have no 8-byte patterns, and fix their addresses when they are recorded. On an NVIDIA H100,
Vulkan's copy also reaches under a third of the memory's bandwidth.
"""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

import attrs

from halden_vulkan.pipelines import Pipeline, Pipelines
from halden_vulkan.target import Target

if TYPE_CHECKING:
    from halden_vulkan.encoder import Encoder

#: The kernel's shape. Each item writes one aligned piece of the destination.
PIECE_BYTES = 16
GROUP_ITEMS = 128
ROW_GROUPS = 32768
#: Bits of the kernel's last word. The others are the destination, the source and the size.
DST_IN_TABLE, SRC_IN_TABLE, SRC_IS_PATTERN = 1, 2, 4


@attrs.frozen
class InTable:
    """An address that the device reads from the word at `word` when the command runs."""

    word: int


class Transfers:
    """The caller declares the spans that it knows. The kernel is built when it is first needed."""

    def __init__(self, pipelines: Pipelines, target: Target) -> None:
        self._pipelines = pipelines
        self._target = target
        self._pipeline: Pipeline | None = None
        #: The size from which the kernel takes over copies within device memory.
        self.large_copy = math.inf if target.software else 1 << 20

    def fill(self, encoder: Encoder, dst: int | InTable, nbytes: int, pattern: bytes) -> None:
        """Repeats eight bytes."""
        self._run(encoder, dst, int.from_bytes(pattern, "little"), nbytes, SRC_IS_PATTERN)

    def copy(self, encoder: Encoder, dst: int | InTable, src: int | InTable, nbytes: int) -> None:
        if isinstance(src, InTable):
            self._run(encoder, dst, src.word, nbytes, SRC_IN_TABLE)
        else:
            self._run(encoder, dst, src, nbytes, 0)

    def _run(self, encoder: Encoder, dst: int | InTable, src: int, nbytes: int, mode: int) -> None:
        if self._pipeline is None:
            from halden_vulkan.spirv.transfer import transfer_module

            self._pipeline = self._pipelines.create_generated(transfer_module(self._target))
        if isinstance(dst, InTable):
            dst, mode = dst.word, mode | DST_IN_TABLE
        # An unaligned destination reaches into one more piece.
        pieces = -(-nbytes // PIECE_BYTES) + 1
        groups = -(-pieces // GROUP_ITEMS)
        grid = min(groups, ROW_GROUPS), -(-groups // ROW_GROUPS), 1
        encoder.touch(())
        encoder.run(self._pipeline, struct.pack("=4Q", dst, src, nbytes, mode), grid)

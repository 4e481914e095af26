"""Recordings as HIP graphs.

A precompiled function takes its bindings by value, so rebinding it means updating its node. HIP
keeps the arguments of every update until the graph is destroyed, and a loop would grow without
bound. Such dispatches are therefore launched directly, between graphs that hold the rest. So is
a rebindable kernel with two versions, of which only the host can choose the faster.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from halden.backend import (
    CommandBuffer,
    Dispatch,
    Launch,
    Recording,
    ReplayCommandBuffer,
    Stream,
    Table,
)
from halden.backend.streams import GraphCommandBuffer, StreamDevice
from halden_hip.kernel import TwoVersionKernel

#: HIP gives each graph a stream and a block of memory, which a shorter piece does not repay.
_SHORTEST_PIECE = 8


def graph_command_buffer(
    device: StreamDevice, stream: Stream, recording: Recording
) -> CommandBuffer:
    pieces = list(_pieces(recording))
    if any(direct for direct, _ in pieces):
        return SplitCommandBuffer(device, stream, pieces)
    return GraphCommandBuffer(device, stream, recording)


def _pieces(recording: Recording) -> Iterator[tuple[bool, Recording]]:
    """Runs of commands, each with whether it must be launched directly. All share one table."""

    def is_direct(index: int) -> bool:
        command = recording.commands[index]
        chooses = isinstance(command, Launch) and isinstance(command.function, TwoVersionKernel)
        return recording.rebindable[index] and (chooses or isinstance(command, Dispatch))

    for direct, run in itertools.groupby(range(len(recording.commands)), is_direct):
        indices = list(run)
        span = slice(indices[0], indices[-1] + 1)
        piece = Recording(
            commands=recording.commands[span],
            after=((), *((i,) for i in range(len(indices) - 1))),
            offsets=recording.offsets[span],
            rebindable=recording.rebindable[span],
            table_words=recording.table_words,
        )
        yield direct, piece


class SplitCommandBuffer(CommandBuffer):
    def __init__(
        self, device: StreamDevice, stream: Stream, pieces: list[tuple[bool, Recording]]
    ) -> None:
        self._parts: list[CommandBuffer] = []
        try:
            for direct, piece in pieces:
                replay = direct or len(piece.commands) < _SHORTEST_PIECE
                kind = ReplayCommandBuffer if replay else GraphCommandBuffer
                self._parts.append(kind(device, stream, piece))
        except BaseException:
            self.close()
            raise

    def submit(self, table: Table) -> None:
        for part in self._parts:
            part.submit(table)

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()

"""A command buffer that takes every liberty that a recording allows, as a native graph may."""

import heapq
from graphlib import TopologicalSorter

from halden.backend import Command, CommandBuffer, Launch, Recording, Table
from halden.testing.mock.device import MockDevice
from halden.testing.mock.stream import MockStream


def latest_first(recording: Recording) -> list[int]:
    """The order that always runs the last command whose predecessors have run."""
    graph = TopologicalSorter(dict(enumerate(recording.after)))
    graph.prepare()
    order: list[int] = []
    ready: list[int] = []
    while graph.is_active():
        for index in graph.get_ready():
            heapq.heappush(ready, -index)
        order.append(-heapq.heappop(ready))
        graph.done(order[-1])
    return order


class GraphCommandBuffer(CommandBuffer):
    def __init__(self, device: MockDevice, stream: MockStream, recording: Recording) -> None:
        device.monitor.enter("create_command_buffer")
        self._device = device
        self._stream = stream
        self._recording = recording
        self._order = latest_first(recording)
        self._closed = False

    def submit(self, table: Table) -> None:
        submitted = table.tobytes()

        def run() -> None:
            if self._closed:
                self._device.monitor.violate("a command buffer was closed before it had run")
            if len(table) != self._recording.table_words or table.tobytes() != submitted:
                self._device.monitor.violate("a table has the wrong size, or was changed")
            for index in self._order:
                self._device.run(self._resolve(index, table))

        self._stream.enqueue("submit", run)

    def _resolve(self, index: int, table: Table) -> Command:
        if self._recording.rebindable[index]:
            return self._recording.resolve(index, table)
        command = self._recording.commands[index]
        if isinstance(command, Launch):
            return Launch(command.function, (int(table[0]), *command.words[1:]))
        return command

    def close(self) -> None:
        self._device.monitor.enter("close", releases=True)
        self._closed = True

"""A native stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from halden.backend.commands import Command, Copy, Fill, Launch, Update
from halden.backend.interfaces import Event, Stream
from halden.backend.streams.event import PooledEvent, poll
from halden.backend.streams.executable import ModuleFunction

if TYPE_CHECKING:
    from halden.backend.streams.device import StreamDevice

_DRAIN_SECONDS = 100e-6


class NativeStream(Stream):
    def __init__(self, device: StreamDevice, handle: int, owned: bool) -> None:
        self._vendor = device.vendor
        self._transfers = device.transfers
        self._events = device.events
        self._handle = handle
        self._owned = owned

    @property
    def handle(self) -> int:
        return self._handle

    def execute(self, command: Command) -> None:
        vendor, handle = self._vendor, self._handle
        if isinstance(command, Launch):
            command.function.launcher()(self, *command.words)
        elif isinstance(command, Copy):
            if vendor.is_host(command.dst) and vendor.is_host(command.src):
                call = self._transfers.copy(command.dst, command.src, command.nbytes)
                vendor.launch(call, handle)
            else:
                vendor.copy(command.dst, command.src, command.nbytes, handle)
        elif isinstance(command, Fill):
            call = self._transfers.fill(command.dst, command.nbytes, command.pattern)
            vendor.launch(call, handle)
        elif isinstance(command, Update):
            for call in self._transfers.update(command.dst, command.data):
                vendor.launch(call, handle)
        else:
            assert isinstance(command.function, ModuleFunction)
            vendor.launch(command.function.call(command), handle)

    def record(self, timed: bool = False) -> Event:
        return self._events[timed].record(self._handle)

    def wait_event(self, event: Event) -> None:
        assert isinstance(event, PooledEvent)
        self._vendor.wait_event(self._handle, event.handle)

    def drain(self) -> bool:
        return poll(self._vendor.stream_done, self._handle, _DRAIN_SECONDS)

    def close(self) -> None:
        if self._owned:
            self._owned = False
            self._vendor.destroy_stream(self._handle)

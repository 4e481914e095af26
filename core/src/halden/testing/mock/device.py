"""A mock device, and the controls that a test has over it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from halden.backend import (
    MAX_UPDATE,
    Binary,
    Command,
    Copy,
    Device,
    DeviceInfo,
    Dispatch,
    Export,
    Fill,
    KernelInfo,
    Launch,
    OutOfMemoryError,
    Priority,
    TileSupport,
    Update,
)
from halden.testing.mock.executable import MockKernel
from halden.testing.mock.memory import Memory
from halden.testing.mock.monitor import Monitor
from halden.testing.mock.precompiled import (
    SAMPLE_EXPORT,
    MockExecutable,
    MockFunction,
    build_sample,
)
from halden.testing.mock.stream import MockStream, Worker
from halden.testing.mock.tiles import PLAIN_TILES


class MockDevice(Device):
    """`monitor` has the record of calls and of broken rules; `memory.used` counts bytes."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        #: Whether this device copies straight from other mock devices.
        self.peer_access = True
        #: What `tile_support` gives. Set it before a kernel is first launched on this device.
        self.tiles = PLAIN_TILES
        #: The open streams, oldest first.
        self.streams: list[MockStream] = []
        self.monitor = Monitor(info.uri)
        self.memory = Memory(self.monitor, info.limits)
        self.worker = Worker(f"halden {info.uri}", self.monitor, self.streams)

    @contextmanager
    def paused(self, stream: MockStream | None = None) -> Iterator[None]:
        """Accepts work but starts none, on one stream or on all, until the block ends."""
        self.worker.paused.append(stream)
        try:
            yield
        finally:
            self.worker.paused.remove(stream)
            self.worker.wake(urgent=True)

    def fail(
        self, call: str | None = None, nth: int = 1, error: BaseException | None = None
    ) -> None:
        """Makes the nth call from now of one method, or of any, raise `error` and do nothing.

        The default is `OutOfMemoryError`. A `DeviceLostError` also loses the device.
        """
        self.monitor.fail(call, nth, error or OutOfMemoryError(f"{call or 'a call'} was failed"))

    def lose(self, reason: str = "it was unplugged") -> None:
        """Drops all queued work, and fails every later call that does not release something."""
        self.monitor.lose(reason)

    def create_stream(self, priority: Priority) -> MockStream:
        self.monitor.enter("create_stream")
        stream = MockStream(self, priority)
        self.streams.append(stream)
        return stream

    def load_kernel(self, binary: Binary, info: KernelInfo) -> MockKernel:
        self.monitor.enter("load_kernel")
        if not info.features <= self.info.features:
            self.monitor.violate(f"{info.name} needs a feature that was not declared")
        return MockKernel(self, binary, info)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> MockExecutable:
        self.monitor.enter("load")
        return MockExecutable(self, data, exports)

    def sample_executable(self) -> tuple[bytes, Export]:
        return build_sample(), SAMPLE_EXPORT

    def tile_support(self) -> TileSupport:
        return self.tiles

    def can_copy_from(self, peer: Device) -> bool:
        return self.peer_access

    def run(self, command: Command) -> None:
        """Carries out a command. It runs on the worker, so it sees memory as it is by then."""
        match command:
            case Fill(dst, nbytes, pattern) if len(pattern) in (1, 2, 4, 8):
                if nbytes % len(pattern):
                    self.monitor.violate(f"{command} ends within its pattern")
                word = f"u{len(pattern)}"
                self.memory.view(dst, nbytes).view(word)[:] = np.frombuffer(pattern, word)[0]
            case Update(dst, bytes(data)) if len(data) <= MAX_UPDATE:
                self.memory.view(dst, len(data))[:] = np.frombuffer(data, np.uint8)
            case Copy(dst, src, nbytes, peer) if abs(dst - src) >= nbytes:
                self.memory.view(dst, nbytes)[:] = self._source(peer).view(src, nbytes)
            case Launch(MockKernel() as function, words):
                function.run(self, words)
            case Dispatch(MockFunction() as function):
                function.run(self, command)
            case _:
                self.monitor.violate(f"{command!r:.200} is not a valid command")

    def _source(self, peer: Device | None) -> Memory:
        if peer is None:
            return self.memory
        if not isinstance(peer, MockDevice) or peer is self or not self.peer_access:
            self.monitor.violate(f"a copy came from {peer.info.uri} without peer access")
        return peer.memory

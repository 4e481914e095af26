"""Drives a backend's own objects, for the rules that the core would hide from a test."""

from __future__ import annotations

import ctypes
import json
import struct
import time
from contextlib import ExitStack
from typing import Any

import numpy as np

import halden as hal
from halden import backend
from halden.backend import Allocation, Command, Event, KernelFunction, MemoryKind, ir
from halden.compiler import status
from halden.runtime.api.kernel import PythonKernel
from halden.runtime.base.process import LOCK
from halden.runtime.commands import opening

_PATIENCE_SECONDS = 60


def reach(event: Event) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not event.wait(0.05):
        if time.monotonic() > deadline:
            raise TimeoutError(f"an event was not reached in {_PATIENCE_SECONDS} s")


def kernel_ir(kernel: PythonKernel, *arguments: Any) -> ir.Kernel:
    """What `DeviceFactory.compile` gets for a launch over one axis."""
    return kernel._translate_call(arguments, {"over": 1}).kernel


class DirectStream:
    """A backend's stream, whose serialised methods are called under the scheduler lock."""

    def __init__(self, native: backend.Stream) -> None:
        self.native = native

    def execute(self, *commands: Command) -> None:
        for command in commands:
            with LOCK:
                self.native.execute(command)

    def record(self, timed: bool = False) -> Event:
        with LOCK:
            return self.native.record(timed)

    def wait_event(self, event: Event) -> None:
        with LOCK:
            self.native.wait_event(event)

    def wait_stream(self, other: DirectStream) -> None:
        with LOCK:
            self.native.wait_stream(other.native)

    def finish(self) -> None:
        reach(self.record())


class DirectDevice:
    """Makes a backend's objects as the core would. `close` waits for them and releases them."""

    #: Hold it around any other serialised call.
    lock = LOCK

    def __init__(self, device: hal.Device) -> None:
        self._state = state = opening.open_device(device)
        self.native, self.allocator = state.native, state.allocator
        self.driver = state.driver.require()
        self._streams: list[DirectStream] = []
        self._releases = ExitStack()
        block = self.allocate(8 * status.STATUS_WORDS)
        words = np.zeros(status.STATUS_WORDS, np.uint64)
        words[status.ROUTE] = block.address
        self.write(block, words.tobytes())
        #: The first word of a launch.
        self.status = block.address

    def close(self) -> None:
        for stream in self._streams:
            stream.finish()
        self._releases.close()

    def allocate(self, nbytes: int, memory: MemoryKind = "mapped") -> Allocation:
        block = self.allocator.allocate(nbytes, memory)
        self._releases.callback(self.allocator.free, block)
        return block

    def write(self, block: Allocation, data: bytes) -> None:
        assert block.host is not None
        ctypes.memmove(block.host, data, len(data))
        if not block.coherent:
            self.allocator.flush(block, 0, len(data))

    def read(self, block: Allocation, nbytes: int) -> bytes:
        assert block.host is not None
        if not block.coherent:
            self.allocator.invalidate(block, 0, nbytes)
        return ctypes.string_at(block.host, nbytes)

    def stream(self) -> DirectStream:
        stream = DirectStream(self.native.create_stream("normal"))
        self._streams.append(stream)
        self._releases.callback(stream.native.close)
        return stream

    def kernel(self, kernel: PythonKernel, *arguments: Any) -> KernelFunction:
        """The function that the core launches over one axis for arguments like these."""
        _, variant = kernel._caller.prepare(self._state, [*arguments], 1, None, lambda *_: None)
        return variant.function

    def load_stored(self, binary: backend.Binary, info: backend.KernelInfo) -> KernelFunction:
        """Loads a binary as it would come back from the compile cache."""
        stored = backend.Binary(bytes(binary.code), json.loads(json.dumps(dict(binary.notes))))
        function = self.native.load_kernel(stored, info)
        self._releases.callback(function.close)
        return function

    def command_buffer(
        self, stream: DirectStream, launch: backend.Launch
    ) -> tuple[backend.CommandBuffer, backend.Table]:
        """A recording of one rebindable launch, and a table for it."""
        words: tuple[Any, ...] = (self.status, *launch.words)
        packed = struct.pack("=Q" + launch.function.info.word_format[1:], *words)
        recording = backend.Recording((launch,), ((),), (1,), (True,), len(words))
        commands = self._state.command_buffers(self.native, stream.native, recording)
        self._releases.callback(commands.close)
        return commands, np.frombuffer(packed, np.uint64).copy()

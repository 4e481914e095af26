"""Streams and events: the Python side of a leader thread."""

from __future__ import annotations

import ctypes
import struct
import time
from collections import deque

from halden.backend import (
    Command,
    Copy,
    DeviceLostError,
    Dispatch,
    Event,
    Fill,
    Launch,
    OutOfMemoryError,
    Stream,
    Update,
)
from halden_cpu.executable import CpuFunction
from halden_cpu.kernel import CpuKernel
from halden_cpu.native import layout as at
from halden_cpu.native.pool import Pool, Program, word_at

_header = struct.Struct("=3Q").pack
_pair = struct.Struct("=2Q").pack
_word = struct.Struct("=Q").pack
_request = struct.Struct("=3q").pack


class CpuEvent(Event):
    """A number of completed commands. Recording one queues nothing, unless it is timed."""

    def __init__(self, stream: CpuStream, serial: int, stamp: ctypes.c_int64 | None) -> None:
        self.stream = stream
        self.serial = serial
        self._stamp = stamp

    def wait(self, timeout: float) -> bool:
        return self.stream.reach(self.serial, int(timeout * 1e9) if timeout > 0 else -1)

    def seconds_since(self, earlier: Event) -> float:
        if not isinstance(earlier, CpuEvent) or earlier._stamp is None or self._stamp is None:
            raise ValueError("only timed events of a CPU device can be compared")
        return (self._stamp.value - earlier._stamp.value) / 1e9


class CpuStream(Stream):
    """`fault` is the device's word for a failed dispatch, whose results any stream may read."""

    def __init__(self, pool: Pool, fault: ctypes.c_int64) -> None:
        self.pool = pool
        self.address = pool.take_stream()
        self._submitted = word_at(self.address + at.SUBMITTED + at.VALUE)
        self._completed = word_at(self.address + at.COMPLETED + at.VALUE)
        self._fault = fault
        #: A number of commands that a native wait saw completed, and so whose writes are visible.
        self._seen = self._submitted.value
        #: Python objects that queued commands point into, each with the serial that frees it.
        self._kept: deque[tuple[int, object]] = deque()
        # The leader may still be running while the interpreter tears everything else down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._kept))
        self._open = True

    def encode(self, command: Command) -> tuple[Program, bytes, bytes]:
        """The command's program, its words and its extra bytes."""
        pool = self.pool
        match command:
            case Copy(dst, src, nbytes):
                return pool.copy, _pair(dst, src), _word(nbytes)
            case Fill(dst, nbytes, pattern):
                return pool.fill, _word(dst), _word(nbytes) + pattern * (8 // len(pattern))
            case Update(dst, data):
                return pool.update, _word(dst), _word(len(data)) + data
            case Launch(CpuKernel() as kernel, words):
                return kernel.program, struct.pack(kernel.info.word_format, *words), b""
            case Dispatch(CpuFunction() as function):
                return function.encode(command, ctypes.addressof(self._fault))
        raise TypeError(f"a CPU stream cannot run {command!r}")

    def packet(self, program: Program, body: bytes) -> bytes:
        return _header(self.address, at.PACKET_WORDS + len(body), program.address) + body

    def send(self, packet: bytes, uses: object = None) -> None:
        """Runs or queues a packet, and keeps `uses` alive until it has finished."""
        if uses is not None:
            kept, submitted, completed = self._kept, self._submitted.value, self._completed.value
            # An entry whose command ran on the caller names a serial that was never submitted.
            while kept and (kept[0][0] <= completed or completed == submitted):
                kept.popleft()
            kept.append((submitted + 1, uses))
        if self.pool.submit(packet):
            raise OutOfMemoryError("there is no host memory left to queue a command")

    def execute(self, command: Command) -> None:
        program, words, extra = self.encode(command)
        self.send(self.packet(program, words + extra))

    def record(self, timed: bool = False) -> Event:
        stamp = None
        if timed:
            stamp = ctypes.c_int64()
            words = _pair(ctypes.addressof(stamp), time.CLOCK_MONOTONIC)
            self.send(self.packet(self.pool.stamp, words), stamp)
        return CpuEvent(self, self._submitted.value, stamp)

    def wait_event(self, event: Event) -> None:
        if not isinstance(event, CpuEvent):
            raise TypeError(f"a CPU stream cannot wait for {event!r}")
        other = event.stream
        if other is not self and not self.pool.poll(_request(other.address, event.serial, -1)):
            self.send(self.packet(self.pool.follow, _pair(other.address, event.serial)))

    def drain(self) -> bool:
        serial = self._submitted.value
        return serial == self._seen or self.reach(serial, 0)

    def reach(self, serial: int, nanoseconds: int) -> bool:
        """Spins, then sleeps, until `serial` commands are complete. A negative time only looks."""
        if serial > self._seen:
            wait = self.pool.poll if nanoseconds < 0 else self.pool.wait
            if not wait(_request(self.address, serial, nanoseconds)):
                return False
            if self._fault.value:
                raise DeviceLostError(_describe_fault(self._fault.value))
            # Racing threads can lower this, which costs only another look.
            self._seen = serial
        return True

    def close(self) -> None:
        was_open, self._open = self._open, False
        if was_open:
            self._kept.clear()
            self.pool.return_stream(self.address)


def _describe_fault(status: int) -> str:
    if status == at.GRID_FAULT:
        limit = at.MAX_GRID_X, at.MAX_GRID_YZ, at.MAX_GRID_YZ
        return f"an indirect dispatch read a grid past the limit of {limit} groups"
    return f"a precompiled function failed with status {status}"

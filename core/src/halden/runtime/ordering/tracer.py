"""Collects events for the open traces. Methods need the scheduler lock unless they say otherwise.

Device work is bracketed by two timed events. Each takes a serial, so the stream's limit on
unfinished work also limits the native events alive. Signals and waits put nothing on a stream,
since that would hold an idle queue behind the others of its stream.
"""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter_ns as now
from typing import Any

from halden import backend
from halden.errors import HalError
from halden.records import Feature
from halden.runtime.base import events
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import HOST, Event, Label, Row, Span
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.process import LOCK
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.stream_state import StreamState
from halden.runtime.ordering.streams import streams_of

#: Timestamps are read, and their events recycled, once a stream has this many unread.
_UNREAD = 64


class Log:
    """The events of one trace, in the order in which they were issued."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.events: list[Event] = []
        self.dropped = 0


class Recorder:
    def __init__(self) -> None:
        self.logs: tuple[Log, ...] = ()
        #: For each stream, the serial of the last work that was recorded.
        self.serials: dict[StreamState, int] = {}
        self._unread: dict[StreamState, deque[tuple[backend.Event, Span, str]]] = {}
        self._references: dict[DeviceState, tuple[backend.Event, int]] = {}
        self._numbers = itertools.count(1)
        #: Each semaphore's number, and its value when it was first seen.
        self._semaphores: WeakTable[Any, list[int]] = WeakTable()

    @contextmanager
    def on_host(self, label: Label, queue: QueueState | None = None) -> Iterator[None]:
        """Takes the lock."""
        start = now()
        span = Span(_row(queue if queue and queue.public else None), label, start, start=start)
        with LOCK:
            self._add(span)
        try:
            yield
        finally:
            span.end = now()

    @contextmanager
    def on_device(self, queue: QueueState, label: Label) -> Iterator[None]:
        """Takes the lock, but does not hold it meanwhile."""
        with LOCK:
            span = self._begin(queue, label)
        try:
            yield
        finally:
            with LOCK:
                self._end(queue, span)

    def signal(self, queue: QueueState | None, timeline: Any, value: int) -> None:
        """Called before the value rises. Without a queue, it is the calling thread's."""
        self._add(events.Signal(_row(queue), self._identify(timeline)[0], value, now()))

    def wait(self, queue: QueueState | None, timeline: Any, value: int, since: int) -> None:
        """Called once the value is reached, or its signal is on the device."""
        number, first_value = self._identify(timeline)
        time = now()
        self._add(events.Wait(_row(queue), number, value, since or time, time, value > first_value))

    def pool_size(self, uri: str, memory: str, live: int, spare: int) -> None:
        self._add(events.PoolSize(uri, memory, now(), live, spare))

    def read_finished(self, stream: StreamState) -> None:
        """Reads the timestamps that a stream has reached. It never waits, and can be repeated."""
        unread = self._unread.get(stream, deque())
        try:
            while unread and not (stream.device.lost or stream.device.stopped):
                event, span, edge = unread[0]
                if not event.wait(0):
                    return
                setattr(span, edge, self._time_of(event, stream.device))
                unread.popleft()
        except HalError:
            unread.clear()  # The work's own waiters report it.

    def _time_of(self, event: backend.Event, device: DeviceState) -> int:
        """Reads a timestamp against a recent one, since vendors give differences as float32."""
        earlier, base = self._references.setdefault(device, (event, 0))
        seconds = 0 if earlier is event else event.seconds_since(earlier)
        time = base + round(seconds * 1e9)
        if seconds > 0.25:
            self._references[device] = event, time
        return time

    def _add(self, event: Event) -> bool:
        kept = False
        for log in self.logs:
            if len(log.events) < log.limit:
                log.events.append(event)
                kept = True
            else:
                log.dropped += 1
        return kept

    def _begin(self, queue: QueueState, label: Label) -> Span | None:
        stream, device = queue.stream, queue.device
        if len(self._unread.get(stream, ())) >= _UNREAD:
            self.read_finished(stream)
        span = Span(_row(queue), label, now())
        if not self._add(span):
            return None
        if Feature.TIMERS in device.info.features:
            span.clock = device.uri
            self._stamp(queue, span, "start")
        else:
            span.start = span.issued
        return span

    def _end(self, queue: QueueState, span: Span | None) -> None:
        if span is None or queue.device.lost:
            return
        if span.clock is None:
            queue.stream.when(queue.advance(), functools.partial(_end_now, span, queue.device))
        else:
            self._stamp(queue, span, "end")
        self.serials[queue.stream] = queue.serial

    def _stamp(self, queue: QueueState, span: Span, edge: str) -> None:
        queue.advance()
        event = queue.stream.native.record(timed=True)
        self._unread.setdefault(queue.stream, deque()).append((event, span, edge))

    def _identify(self, timeline: Any) -> list[int]:
        known = self._semaphores.setdefault(timeline, [])
        known += [] if known else [next(self._numbers), timeline.value]
        return known


#: The recorder of the open traces. With none open, tracing costs one test of this.
#: Changed under the scheduler lock. Without that lock, read it once.
active: Recorder | None = None


def on_host(
    category: str, name: str, queue: QueueState | None = None, /, **args: str | int
) -> AbstractContextManager[None]:
    """Brackets work that the calling thread does itself, perhaps as the next work of a queue."""
    return labelled_on_host(Label(category, name, args), queue) if active else nullcontext()


def labelled_on_host(label: Label, queue: QueueState | None) -> AbstractContextManager[None]:
    recorder = active
    return recorder.on_host(label, queue) if recorder else nullcontext()


def on_device(queue: QueueState, label: Label) -> AbstractContextManager[None]:
    """Brackets putting work on a queue's stream."""
    recorder = active
    return recorder.on_device(queue, label) if recorder else nullcontext()


def _end_now(span: Span, device: DeviceState) -> None:
    if not device.lost:
        span.end = now()


def _row(queue: QueueState | None) -> Row:
    if queue is None:
        return Row(HOST, "thread", threading.get_native_id(), threading.current_thread().name)
    device = queue.device
    if queue.public:
        return Row(device.uri, "queue", queue.number, f"queue {queue.number}")
    # The runtime makes a short-lived queue for many a transfer. Those of one stream share a row.
    number = streams_of[device].all.index(queue.stream)
    return Row(device.uri, "stream", number, f"runtime, stream {number}")

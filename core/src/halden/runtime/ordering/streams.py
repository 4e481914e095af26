"""Each device's streams, and how its queues share them."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from halden.backend import Stream
from halden.locks import guard_lock
from halden.records import Feature, Priority
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.failure import Failure
from halden.runtime.ordering.queue_state import QueueState, backlogged, close_batches
from halden.runtime.ordering.stream_state import StreamState


class Streams:
    def __init__(self, device: DeviceState, count: int) -> None:
        self._device, self._count = device, count
        self.all: list[StreamState] = []
        #: Our own by priority and number, and other libraries' by handle.
        self._known: dict[tuple[Priority, int] | int, StreamState] = {}
        self._numbers: dict[Priority, Iterator[int]] = {}
        self._lock = guard_lock(threading.Lock())
        device.on_loss.append(self._fail_all)

    def new_queue(self, priority: Priority = "normal", public: bool = False) -> QueueState:
        """Queues take the streams of their priority in turn."""
        device = self._device
        device.check()
        if Feature.PRIORITIES not in device.info.features:
            priority = "normal"
        with self._lock:
            number = next(self._numbers.setdefault(priority, itertools.count())) % self._count
            stream = self._stream((priority, number), device.native.create_stream, priority)
            return QueueState(stream, public)

    def wrapping_queue(self, handle: int) -> QueueState:
        self._device.check()
        with self._lock:
            return QueueState(self._stream(handle, self._device.native.wrap_stream, handle), True)

    def busy(self) -> dict[StreamState, int]:
        """The last serial of each stream. It needs the scheduler lock."""
        return {stream: stream.serial for stream in list(self.all)}

    def _stream(self, key: Any, make: Callable[[Any], Stream], argument: object) -> StreamState:
        if key not in self._known:
            self.all.append(StreamState(self._device, self._device.call(make, argument)))
            self._known[key] = self.all[-1]
        return self._known[key]

    def _fail_all(self, loss: Failure) -> None:
        for stream, serial in self.busy().items():
            stream.abandon()
            close_batches(stream, serial)
        for queue in backlogged:
            if queue.device is self._device:
                queue.fail(loss.derive())


#: Filled in as each device opens.
streams_of: dict[DeviceState, Streams] = {}

"""Deadlines, and the one way in which a user's thread sleeps."""

import math
import numbers
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any

from halden.errors import DeadlockError


class _ThreadState(threading.local):
    #: The host call that this thread is running.
    host_call: Any = None
    #: That, and the streams that it has on loan.
    running: tuple[Any, ...] = ()
    #: True while the thread answers a running kernel.
    answering_kernel = False
    #: True while its waits leave the errors that they raise for a later wait to raise again.
    peeking = False

    def __init__(self) -> None:
        #: Its own queue on each device. This stands for the thread too, since ids are reused.
        self.queues: dict[Any, Any] = {}


this_thread = _ThreadState()


class Deadline:
    __slots__ = ("_end", "_timeout")

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._end = math.inf
        if timeout is None:
            return
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
        if not timeout >= 0:
            raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
        self._end = time.monotonic() + float(timeout)

    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def expired(self, what: object) -> TimeoutError:
        return TimeoutError(f"timed out after {self._timeout} s waiting for {what}")


FOREVER = Deadline(None)


def refuse_inside_kernel() -> None:
    if this_thread.answering_kernel:
        raise DeadlockError(
            "a function called by hal.hostcall cannot wait for a device, since its kernel is "
            "still running; pass it the values that it needs"
        )


class Alarm:
    """Wakes one sleeper. A ring that comes before the sleep is kept.

    Unlike `threading.Event` it is one C call on each side, so Ctrl-C cannot leave it locked.
    """

    __slots__ = ("_rings",)

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        self._rings.put(None)

    def sleep(self, deadline: Deadline) -> bool:
        """False if the deadline came first."""
        while True:
            remaining = deadline.remaining()
            try:
                # A signal that the system gave to another thread is only seen between sleeps.
                self._rings.get(timeout=min(remaining, 0.25))
                return True
            except Empty:
                if remaining <= 0.25:
                    return False

"""Watches the calls made to one mock device, and makes them fail on request."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import attrs

from halden.backend import DeviceLostError, guard_lock

# The core has one scheduler lock, so serialised calls may not overlap even across devices.
_serialised = guard_lock(threading.Lock())


@attrs.frozen
class Call:
    """A method of the backend interface, and the thread that called it."""

    name: str
    thread: threading.Thread


class Monitor:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._process = os.getpid()
        #: The latest calls, oldest first.
        self.calls: deque[Call] = deque(maxlen=10_000)
        #: The rules of the interface that have been broken.
        self.violations: list[str] = []
        #: Each is called with the name of every call, on its thread, before it has any effect.
        self.hooks: list[Callable[[str], None]] = []
        #: Why the device is lost.
        self.loss: str | None = None

    def enter(self, name: str, *, releases: bool = False) -> None:
        """Starts a call. One that only `releases` something still works on a lost device."""
        if os.getpid() != self._process:
            self.violate(f"{name} was called in a forked child")
        self.calls.append(Call(name, threading.current_thread()))
        for hook in tuple(self.hooks):
            hook(name)
        if not releases:
            self.raise_if_lost()

    def serialised(self, name: str, action: Callable[[], None]) -> None:
        if _serialised.locked():
            self.violate(f"{name} overlapped another serialised call")
        with _serialised:
            self.enter(name)
            action()

    def fail(self, name: str | None, nth: int, error: BaseException) -> None:
        counter = itertools.count(1)

        def hook(called: str) -> None:
            if name in (None, called) and next(counter) == nth:
                self.hooks.remove(hook)
                if isinstance(error, DeviceLostError):
                    self.lose(str(error))
                raise error

        self.hooks.append(hook)

    def lose(self, reason: str) -> None:
        self.loss = self.loss or reason

    def raise_if_lost(self) -> None:
        if self.loss is not None:
            raise DeviceLostError(f"{self._uri} is lost: {self.loss}")

    def violate(self, rule: str) -> NoReturn:
        self.violations.append(rule)
        self.lose(rule)
        raise DeviceLostError(f"{self._uri} is lost: {rule}")

"""Frees memory on a thread of its own, for a driver whose `free` waits for all the device's work.

That work may be a kernel that waits for a host call, which may itself be freeing memory.
"""

from __future__ import annotations

import atexit
import queue
import threading
from collections.abc import Callable

from halden.errors import HalError

#: How long exit waits for a call that has begun.
_EXIT_SECONDS = 2.0


class FreeingThread:
    """Makes driver calls in order, and none once the process has begun to exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._failure: HalError | None = None
        self._exiting = False
        self._in_driver = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="halden-free", daemon=True)
        self._thread.start()
        atexit.register(self._leave_driver)

    def post(self, call: Callable[[], object]) -> None:
        """Has `call` made later. It never waits."""
        self._calls.put(lambda: self._make(call))

    def wait(self) -> None:
        """Waits for all that was posted, and raises any failure since the last wait."""
        done = threading.Lock()
        done.acquire()
        self._calls.put(done.release)
        done.acquire()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self) -> None:
        while True:
            self._calls.get()()

    def _make(self, call: Callable[[], object]) -> None:
        with self._in_driver:
            try:
                if not self._exiting:
                    call()
            except HalError as error:
                self._failure = error

    def _leave_driver(self) -> None:
        """The driver's destructors run after Python's exit, and must not find the thread in it."""
        self._exiting = True
        # A forked child has no such thread, but may have inherited its hold on the lock.
        if self._thread.is_alive() and self._in_driver.acquire(timeout=_EXIT_SECONDS):
            self._in_driver.release()

"""Frees memory on a thread of its own, because `hipFree` waits for all the device's work.

That work may be a kernel that waits for a host call, which may itself be freeing memory.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from halden.backend import HalError
from halden_hip import runtime

#: How long exit waits for a free that has begun.
_EXIT_SECONDS = 2.0


class FreeingThread:
    def __init__(self, ordinal: int) -> None:
        self._api = runtime.load()
        self._ordinal = ordinal
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._failure: HalError | None = None
        self._exiting = False
        self._in_hip = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="halden-hip-free", daemon=True)
        self._thread.start()
        atexit.register(self._leave_hip)

    def post(self, free: Any, address: int) -> None:
        """Has `hipFree` or `hipHostFree` called later. It never waits."""
        self._tasks.put(functools.partial(self._free, free, address))

    def wait(self) -> None:
        """Waits until all that was posted is freed, and raises any failure since the last wait."""
        done = threading.Event()
        self._tasks.put(done.set)
        done.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self) -> None:
        # In the default mode, a free would spoil the graph that any other library is capturing.
        mode = ctypes.c_int(self._api.hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        set_mode = self._api.library.function("hipThreadExchangeStreamCaptureMode")
        with self._in_hip:
            if not self._exiting:
                set_mode(ctypes.byref(mode))
        while True:
            self._tasks.get()()

    def _free(self, free: Any, address: int) -> None:
        with self._in_hip:
            try:
                if not self._exiting:
                    self._api.call_on(self._ordinal, free, address)
            except HalError as error:
                self._failure = error

    def _leave_hip(self) -> None:
        """HIP's destructors run after Python's exit, and must not find the thread in HIP."""
        self._exiting = True
        # A forked child has no such thread, but may have inherited its hold on the lock.
        if self._thread.is_alive() and self._in_hip.acquire(timeout=_EXIT_SECONDS):
            self._in_hip.release()

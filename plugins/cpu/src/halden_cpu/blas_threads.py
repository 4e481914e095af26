"""Spreads a call of NumPy over the cores that halden's workers use.

OpenBLAS's own threads spin for a while after each call, and so would slow the next kernels. So
while a routine runs, BLAS is held to one thread, and threads that sleep take a part each.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from halden.backend import guard_lock

#: A shorter part is not worth waking a thread for.
PART_SECONDS = 2e-4


@functools.cache
def controller() -> Any:
    """threadpoolctl's, for the copies of BLAS that are loaded."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _limited(threads: int) -> Iterator[None]:
    """Zero leaves BLAS alone. Some builds have one count for the process, some for each thread."""
    libraries = controller().lib_controllers if threads else ()
    lower = any((library.num_threads or 0) > threads for library in libraries)
    with controller().limit(limits=threads) if lower else contextlib.nullcontext():
        yield


def _attempt(part: Callable[[], object], blas_threads: int) -> BaseException | None:
    try:
        with np.errstate(all="ignore"), _limited(blas_threads):
            part()
    except BaseException as error:
        return error
    return None


class _Threads:
    def __init__(self) -> None:
        #: One routine at a time has the cores.
        self._lock = guard_lock(threading.Lock())
        self._parts: SimpleQueue[tuple[Callable[[], object], int]] = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self._count = 0

    def run(self, parts: Sequence[Callable[[], object]], blas_threads: int) -> None:
        with self._lock, _limited(blas_threads):
            while self._count < len(parts) - 1:
                threading.Thread(target=self._serve, name="halden-numpy", daemon=True).start()
                self._count += 1
            for part in parts[1:]:
                self._parts.put((part, blas_threads))
            errors = [_attempt(parts[0], 0), *(self._outcomes.get() for _ in parts[1:])]
        for error in errors:
            if error is not None:
                raise error

    def _serve(self) -> None:
        while True:
            self._outcomes.put(_attempt(*self._parts.get()))


def _start_afresh() -> None:
    global _threads
    _threads = _Threads()


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def run(parts: Sequence[Callable[[], object]], blas_threads: int = 0) -> None:
    """Runs the parts side by side, with at most so many threads in each call of BLAS."""
    _threads.run(parts, blas_threads)

"""Locks that a Ctrl-C cannot leave held.

Python 3.14 runs signal handlers between a built-in `__enter__` and the block of its `with`
statement, where an exception skips `__exit__` (CPython's gh-148874, mended in 3.15). It runs none
as an `__enter__` that is written in Python returns. So this module must not be compiled.
"""

import sys
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


class _Guarded:
    # `__exit__` is the lock's own, since a signal could stop a Python function before it started.
    __slots__ = ("__exit__", "_lock")

    def __init__(self, lock: Any) -> None:
        self._lock, self.__exit__ = lock, lock.__exit__

    def __enter__(self) -> None:
        taken: list[bool] = []
        try:
            # One call both takes the lock and notes that, so no handler can run in between.
            taken.extend(map(self._lock.acquire, (True,)))
        except BaseException:
            if taken:
                self._lock.release()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


def guard_lock(lock: _T) -> _T:
    """Wrap each `threading.Lock` or `RLock` that the main thread takes in a `with` statement."""
    return cast(_T, _Guarded(lock)) if sys.version_info[:2] == (3, 14) else lock

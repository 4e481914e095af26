"""Locks that a Ctrl-C cannot leave held.

Python 3.13 and 3.14 have places in a `with` statement where an exception from a signal handler
skips `__exit__`: as a loop whose body ends in a test jumps back (CPython's gh-130279), and in 3.14
just after `__enter__` (gh-148874). But they always drop the `__exit__` that they looked up. So
there, looking up `__exit__` takes the lock, and dropping the result releases it. Only built-in
functions take part, since a handler can run within any that is written in Python.
"""

import functools
import itertools
import sys
from typing import Any, TypeVar, cast

_T = TypeVar("_T")
#: Takes any arguments, and gives a false value.
_DO_NOTHING = staticmethod("".format)


class _Hold(functools.partial[None]):
    """Calls its function when it is dropped, and not when it is called."""

    __call__: Any = _DO_NOTHING
    __del__ = functools.partial.func


class _Guarded(map):  # type: ignore[type-arg]
    """Each of its items is a `_Hold` that is made once the lock has been taken."""

    __enter__ = _DO_NOTHING
    __exit__ = property(next)
    lock: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lock, name)


def guard_lock(lock: _T) -> _T:
    """Wrap each `threading.Lock` or `RLock` that the main thread takes in a `with` statement.

    The result has the lock's methods, but do not give it to a `Condition` or an `ExitStack`.
    """
    if sys.version_info[:2] not in ((3, 13), (3, 14)):
        return lock
    plain: Any = lock
    taken = map(plain.acquire, itertools.repeat(True))
    guarded = _Guarded(_Hold, itertools.repeat(plain.release), taken)
    guarded.lock = lock
    return cast(_T, guarded)

"""Keeps the bookkeeping whole when Ctrl-C lands in the middle of a call.

On the main thread it can land after any call, at the top of any loop and at the start of any
function. Code that a user's thread runs under the lock therefore keeps to one of two rules: every
prefix of it leaves things safe, or it can be repeated and runs through `to_the_end`. Anything more
delicate runs on our own threads, which never receive signals.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

_K = TypeVar("_K")
_T = TypeVar("_T")
_P = ParamSpec("_P")


def to_the_end(step: Callable[[], object]) -> None:
    """Runs a repeatable step, and finishes it before an interrupt is passed on."""
    try:
        step()
    except BaseException:
        step()
        raise


def context_manager(function: Callable[_P, Iterator[_T]]) -> Callable[_P, Guarded[_T]]:
    """Like `contextlib.contextmanager`, but no interrupt can skip the generator's cleanup."""
    make = contextlib.contextmanager(function)
    return functools.wraps(function)(lambda *args, **named: Guarded(lambda: make(*args, **named)))


class _Exit:
    """Gives each `with` statement an `__exit__` of its own, which dies with the statement."""

    def __get__(self, block: Guarded[Any] | None, kind: type[Guarded[Any]]) -> Callable[..., None]:
        if block is None:
            return kind.leave
        method = functools.partial(block.leave)
        block.statement = weakref.ref(method)
        return method


class Guarded(contextlib.ContextDecorator, Generic[_T]):
    """Ctrl-C can land on the first instruction of an `__exit__`, where no `try` can catch it.

    The generator would then stay suspended for as long as the traceback is kept, which at a prompt
    is for good. But the statement still drops its `__exit__`, and that closes the generator.
    """

    __exit__ = _Exit()

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._manager = make, make()
        self.statement: Callable[[], object] = lambda: None

    def __enter__(self) -> _T:
        generator = self._manager.gen
        try:
            if self.statement() is not None:
                self.statement = weakref.ref(self.statement(), lambda _: generator.close())
            value: _T = self._manager.__enter__()
            return value
        except BaseException:
            generator.close()
            raise

    def leave(self, *error: Any) -> None:
        self._manager.__exit__(*error)
        self.statement = type(None)

    def _recreate_cm(self) -> Guarded[_T]:
        return Guarded(self._make)


class WeakTable(Generic[_K, _T]):
    """A weak dictionary whose keys, compared by identity, die without running Python code.

    The standard library's weak containers run a Python callback then. It can start between any two
    instructions of the main thread, and a Ctrl-C that lands in it is lost.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[_K], _T] = {}
        self.clear = self._values.clear

    def setdefault(self, key: _K, value: _T) -> _T:
        return self._values.setdefault(weakref.ref(key, self._values.pop), value)

    def get(self, key: _K) -> _T | None:
        return self._values.get(weakref.ref(key))

    def pop(self, key: _K) -> _T | None:
        return self._values.pop(weakref.ref(key), None)

    def alive(self) -> list[_K]:
        return [key for reference in self._values.copy() if (key := reference()) is not None]

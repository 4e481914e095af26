"""Errors on their way to a waiter."""

from __future__ import annotations

import functools
from collections.abc import Callable

from halden.errors import DependencyError, DeviceLostError, KernelError
from halden.runtime.base import fork
from halden.runtime.base.process import log
from halden.runtime.base.waiting import this_thread


class Failure:
    """An error that stops a queue until some wait has raised it.

    A queue that depends on failed work gets a failure of its own, with the first as `source`.
    Raising it settles the sources too. Raising a source settles it only if the queue has skipped
    nothing, since its waiter would otherwise take skipped work for done.
    """

    __slots__ = ("_twin", "error", "raised", "related", "skipped", "source", "through_semaphore")

    def __init__(
        self, error: BaseException, source: Failure | None = None, through_semaphore: bool = False
    ) -> None:
        self.error, self.source, self.through_semaphore = error, source, through_semaphore
        self.raised = self.skipped = False
        self._twin: Failure | None = None
        #: Other queues' failures that a waiter for this one has waited for too, once known.
        self.related: list[Callable[[], Failure | None]] = []
        if source is None:
            remember(self)

    def derive(self, through_semaphore: bool = False) -> Failure:
        return Failure(self.error, self, through_semaphore)

    def for_data(self) -> Failure:
        """Stands for it in unwritten data, whose readers must not settle it for its own queue."""
        if not (self._twin or self.source is None or self.through_semaphore):
            self._twin = twin = self.source.derive()
            twin.skipped, twin.raised = True, self.raised
            self.related.append(lambda: twin)
        return self._twin or self

    @property
    def active(self) -> bool:
        failure = self
        while not failure.raised:
            if failure.skipped or failure.through_semaphore or failure.source is None:
                return True
            failure = failure.source
        return False

    def take(self, through_semaphore: bool = False) -> BaseException:
        """Settles this failure, and gives the exception that the waiter must raise."""
        if this_thread.peeking:
            return consequence(self.error)
        secondary = through_semaphore
        failure: Failure | None = self
        while failure is not None and not secondary:
            secondary = failure.raised or failure.through_semaphore
            failure = failure.source
        todo = [self]
        while todo:
            failure = todo.pop()
            failure.raised = True
            forget(failure)
            others = [failure.source, *(find() for find in failure.related)]
            todo += [f for f in others if f and not f.raised and f.error is self.error]
            failure.related = []
        return consequence(self.error, dependent=True) if secondary else self.error


def consequence(cause: BaseException, dependent: bool = False) -> BaseException:
    """A new exception for each waiter, so that their tracebacks do not pile up on one."""
    error: BaseException
    if isinstance(cause, KernelError | DeviceLostError):
        kind: type = type(cause)
        error = (_also_dependent(kind) if dependent else kind)(*cause.args)
        error.__dict__.update(cause.__dict__)
    else:
        error = DependencyError(f"the awaited work failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


@functools.cache
def _also_dependent(kind: type[Exception]) -> type[Exception]:
    if issubclass(kind, DependencyError):
        return kind
    return type(kind.__name__, (DependencyError, kind), {"__module__": "halden"})


#: The failures that no wait has raised, by the identity of their error, which is logged once.
_unraised: dict[int, dict[Failure, None]] = {}
fork.in_child(_unraised.clear)


def remember(failure: Failure) -> None:
    """Has a failure logged unless a wait raises it."""
    _unraised.setdefault(id(failure.error), {})[failure] = None


def forget(failure: Failure) -> None:
    """Keeps an error that its owner already knows of out of the log."""
    failures = _unraised.get(id(failure.error), {})
    failures.pop(failure, None)
    if not failures:
        _unraised.pop(id(failure.error), None)


def log_unraised(keep: int = 0) -> None:
    """Logs all but the newest `keep` errors that no wait has raised. Needs no lock."""
    if len(_unraised) <= keep:
        return
    for key in list(_unraised)[: -keep or None]:
        for failure in list(_unraised.pop(key, ()))[:1]:
            log.error("queued work failed, and nothing waited for it", exc_info=failure.error)

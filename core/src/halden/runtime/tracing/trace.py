"""Traces, as users see them."""

import atexit
import contextlib
import errno
import operator
import os
import sys
from pathlib import Path
from time import perf_counter_ns as now

from halden import settings
from halden.errors import HalError
from halden.runtime.base import fork
from halden.runtime.base.device_state import opened
from halden.runtime.base.events import Label
from halden.runtime.base.interrupts import to_the_end
from halden.runtime.base.process import LOCK, locked, log
from halden.runtime.base.waiting import Deadline
from halden.runtime.memory.pool import pools_of
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.queue_state import backlogged
from halden.runtime.ordering.tracer import Log, Recorder
from halden.runtime.tracing import export
from halden.runtime.tracing.picture import Picture

#: The traces that this process has begun and not ended.
_open: list["Trace"] = []


class Trace:
    """A record of all devices and threads during a `with` block. Get one from `hal.trace`."""

    def __init__(self, path: Path | None, limit: int, timeout: float | None) -> None:
        self._path, self._timeout = path, timeout
        self._log = Log(limit)
        self._recorder: Recorder | None = None
        self._origin = 0
        self._summary: str | None = None

    @property
    def path(self) -> Path | None:
        return self._path

    def __enter__(self) -> "Trace":
        with locked():
            if self._origin:
                raise RuntimeError("a trace records once; make another with hal.trace")
            self._origin = now()
            try:
                _open.append(self)
                self._recorder = tracer.active = recorder = tracer.active or Recorder()
                recorder.logs += (self._log,)
                _sample_pools()
            except BaseException:
                self._detach()
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._end(0 if isinstance(error, KeyboardInterrupt) else self._timeout)
        except OSError as failure:
            if error is None:
                raise
            log.error("the trace was not written: %s", failure)

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Shows a `with` block of the caller's own on its thread's row."""
        if not isinstance(name, str):
            raise TypeError(f"a span's name must be text, not {name!r}")
        recorder = self._recorder
        return recorder.on_host(Label("user", name, {})) if recorder else contextlib.nullcontext()

    def summary(self) -> str:
        """A table of the time that each kernel, transfer, compile and call took."""
        if self._summary is None:
            raise RuntimeError("a trace has a summary only after its block has ended")
        return self._summary

    def _detach(self) -> None:
        recorder = self._recorder
        if recorder is not None:
            recorder.logs = tuple(other for other in recorder.logs if other is not self._log)
            if not recorder.logs and tracer.active is recorder:
                tracer.active = None
        self._recorder = None
        if self in _open:
            _open.remove(self)

    def _end(self, timeout: float | None) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        try:
            _await_ready_work(recorder, Deadline(timeout))
        finally:
            with LOCK:
                try:
                    _sample_pools()
                finally:
                    to_the_end(self._detach)
                for stream in recorder.serials:
                    recorder.read_finished(stream)
            self._publish(now())

    def _publish(self, end: int) -> None:
        events, self._log.events = self._log.events, []
        picture, dropped = Picture(events, end), self._log.dropped
        self._summary = export.summary(picture, end - self._origin, dropped)
        if dropped:
            log.warning("the trace is full: %d events after the first %d", dropped, len(events))
        if self._path is None:
            return
        notes = {"pid": os.getpid(), "dropped": dropped, "unfinished": picture.unfinished}
        draft = _draft_of(self._path)
        try:
            with draft.open("x", encoding="ascii") as file:
                export.write_json(file, picture, self._origin, notes)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


def trace(
    path: str | os.PathLike[str] | None = None, *, limit: int = 500_000, timeout: float | None = 5.0
) -> Trace:
    """Records a `with` block, and then writes a file that Perfetto opens.

    It keeps the first `limit` events. Its end waits up to `timeout` seconds for ready work.
    """
    Deadline(timeout)
    if operator.index(limit) < 1:
        raise ValueError(f"limit must be one event or more, not {limit}")
    return Trace(None if path is None else _writable(path), limit, timeout)


def _sample_pools() -> None:
    for device in opened:
        if not (device.lost or device.stopped):
            for pool in pools_of[device].values():
                pool.trace_size()


def _await_ready_work(recorder: Recorder, deadline: Deadline) -> None:
    """Errors of the work stay for its own waiters. Held work may never run, so it is left."""
    with locked():
        lasts = [queue.ready[-1] for queue in backlogged if queue.ready]
    for last in lasts:
        with contextlib.suppress(TimeoutError, HalError):
            scheduler.wait_until_issued(last, deadline)
    with LOCK:
        serials = list(recorder.serials.items())
    for stream, serial in serials:
        if not (stream.device.lost or stream.device.stopped):
            with contextlib.suppress(TimeoutError, HalError):
                stream.wait(serial, deadline)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".halden-trace-{os.urandom(8).hex()}")


def _writable(path: str | os.PathLike[str]) -> Path:
    """Resolved now, since the working directory may change before the end."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "it is no plain file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
        draft = _draft_of(target)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        message = f"cannot write a trace to {str(target)!r}: {error.strerror}"
        raise OSError(error.errno, message) from None
    return target


def _end_at_exit(whole_run: Trace | None) -> None:
    for each in _open[::-1]:
        try:
            each._end(2.0)
        except (OSError, KeyboardInterrupt) as error:
            log.error("the trace was not written: %r", error)
        else:
            if each is whole_run and sys.stderr is not None:
                print(f"halden: wrote {each.path}", each.summary(), sep="\n", file=sys.stderr)


def _forget_in_child() -> None:
    """The traces are the parent's to write."""
    for each in _open:
        each._recorder = None
    _open.clear()
    tracer.active = None


def install() -> None:
    """Comes after `lifecycle.install`, so that traces end while the devices still run."""
    fork.in_child(_forget_in_child)
    whole_run = None
    if path := settings.read("HALDEN_TRACE"):
        try:
            whole_run = trace(os.path.expanduser(path).replace("{pid}", str(os.getpid())))  # noqa: PTH111
            whole_run.__enter__()
        except OSError as error:
            raise OSError(error.errno, f"HALDEN_TRACE: {error.strerror}") from None
    atexit.register(_end_at_exit, whole_run)

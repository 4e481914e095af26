"""A channel's way to its other processes, through mpi4py.

Waits poll non-blocking requests, because nothing can get a thread out of a blocking MPI call.
Messages are raw bytes or JSON, never pickles.
"""

import contextlib
import importlib
import json
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from halden.backend.transports import Call
from halden.compiler import dtypes
from halden.errors import DependencyError, DriverUnavailableError, HalError, UnsupportedError
from halden.locks import guard_lock
from halden.runtime.base import fork
from halden.runtime.base.waiting import Deadline
from halden.runtime.channels import calls

DATA_TAG, _NOTICE_TAG = 0, 1
_HEADER_TAGS = {"send": 2, "receive": 3}
_OPPOSITES = {"send": "receive", "receive": "send"}
_HEADER_BYTES = 128
#: Short enough that MPI sends a notice at once, whether or not it is ever received.
_NOTICE_CHARACTERS = 500
#: How long a process that has timed out waits at exit for the others, before it ends the job.
_EXIT_SECONDS = 3.0

#: Held during each MPI call of our threads, so that exit can shut them out. A leaf lock.
_lock = guard_lock(threading.RLock())
#: A communicator is never freed: a late notice could reach the one that takes its place.
_links: list["Link"] = []
#: Requests that nobody waits for, kept because MPI may still use their memory.
_abandoned: list[Any] = []
fork.in_child(_links.clear)


def _load() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DriverUnavailableError(
            f"mpi4py cannot be loaded ({error}); install halden's extra 'mpi', and an MPI library"
        ) from error


def time_limit(deadline: Deadline, doing: str) -> Callable[[], None]:
    def check() -> None:
        if not deadline.remaining():
            raise deadline.expired(f"the other ranks to {doing}")

    return check


class Link:
    """Has communicators of its own, so that its messages never meet the user's."""

    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi = mpi = _load()
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise DriverUnavailableError("MPI is not initialised, or has been finalised")
        if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator like COMM_WORLD, not {comm!r}")
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise UnsupportedError(
                "channels call MPI from halden's threads, which needs MPI_THREAD_MULTIPLE; leave "
                "mpi4py.rc.thread_level at 'multiple', and use an MPI library that has it"
            )
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self._timeout = timeout
        self._closed = self._timed_out = False
        #: How many calls this rank has entered: collectives under None, others by verb and peer.
        self._entered: Counter[tuple[str, int] | None] = Counter()
        #: For each rank that has exited, the calls with this one that it had entered.
        self._departed: dict[int, dict[str, int]] = {}
        self._failure: str | None = None
        self._control: Any = None
        limit = time_limit(Deadline(timeout), "make the channel")
        copies = []
        for _ in range(2):
            copy, request = comm.Idup()
            self.complete(lambda: [request], limit)  # noqa: B023
            copies.append(copy)
        #: Queued calls use one. Callers' threads use the other, so each has a single order.
        self.data, self._control = copies
        _links.append(self)

    def complete(
        self, start: Callable[[], list[Any]], check: Callable[[], None], pause: float = 1e-3
    ) -> None:
        """Starts requests and waits for them, sleeping up to `pause` between looks."""
        with self._inside():
            requests = start()
        began = time.monotonic()
        try:
            while True:
                with self._inside():
                    if self._mpi.Request.Testall(requests):
                        return
                    self._read_notices()
                if self._failure is not None:
                    raise DependencyError(self._failure)
                check()
                time.sleep(min(pause, (time.monotonic() - began) / 8))
        except BaseException as error:
            _abandoned.append(requests)
            if isinstance(error, TimeoutError):
                self._timed_out = True
                if self._control is None:
                    _links.append(self)
            raise

    def agree(self, mine: Sequence[Call], check: Callable[[], None]) -> None:
        """Returns once the other ranks have come with matching calls."""
        awaited: list[tuple[Call, int, Any]] = []

        def start() -> list[Any]:
            requests = []
            for call in mine:
                header = _encode(call)
                if call.is_collective:
                    headers = np.empty((self.size, _HEADER_BYTES), np.uint8)
                    requests.append(self.data.Iallgather(header, headers))
                    awaited.extend((call, rank, row) for rank, row in enumerate(headers))
                    self._entered[None] += 1
                    continue
                assert call.peer is not None
                theirs = np.empty(_HEADER_BYTES, np.uint8)
                tag = _HEADER_TAGS[_OPPOSITES[call.verb]]
                requests.append(self.data.Irecv(theirs, call.peer, tag))
                requests.append(self.data.Isend(header, call.peer, _HEADER_TAGS[call.verb]))
                awaited.append((call, call.peer, theirs))
                self._entered[call.verb, call.peer] += 1
            return requests

        def check_all() -> None:
            check()
            for call, rank, _ in awaited if self._departed else ():
                self._check_present(call, rank)

        self.complete(start, check_all)
        for call, rank, header in awaited:
            differs = header.tobytes() != _encode(call)
            other = _decode(header, call.dtype) if differs else call
            if error := calls.mismatch(self.rank, call, rank, other):
                raise error

    def gather(self, payload: bytes) -> list[bytes]:
        """Every process's bytes. It is for setting up, and blocks the caller."""
        limit = time_limit(Deadline(self._timeout), "make or split the channel")
        control, sizes = self._control, np.empty(self.size, np.int64)
        self.complete(lambda: [control.Iallgather(np.array([len(payload)], "i8"), sizes)], limit)
        rows = np.empty((self.size, max(int(sizes.max()), 1)), np.uint8)
        self.complete(lambda: [control.Iallgather(payload.ljust(rows.shape[1]), rows)], limit)
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    def split(self, color: int | None, key: int) -> "Link | None":
        # MPI has no split that does not block, so it is called only once all are known to be here.
        choices = [json.loads(text) for text in self.gather(json.dumps([color, key]).encode())]
        members = sorted((k, rank) for rank, (c, k) in enumerate(choices) if c == color)
        name = self._mpi.UNDEFINED if color is None else members[0][1]
        part = self._control.Split(name, members.index((key, self.rank)))
        if color is None:
            return None
        link = Link(part, self._timeout)
        part.Free()
        return link

    def announce(self, error: BaseException) -> None:
        """Fails the other ranks' calls now, which spares them the time limit."""
        self._timed_out = self._timed_out or isinstance(error, TimeoutError)
        if self._failure is None:
            text = f"rank {self.rank} of the channel failed: {type(error).__name__}: {error}"
            with contextlib.suppress(HalError), self._inside():
                self._tell(lambda _: text[:_NOTICE_CHARACTERS])

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        with _lock:
            if self._closed or self._mpi.Is_finalized():
                raise HalError("MPI was finalised before the channel's calls had finished")
            yield

    def _tell(self, notice: Callable[[int], object]) -> None:
        for rank in range(self.size):
            if rank != self.rank and self._control is not None:
                text = json.dumps(notice(rank)).encode()
                _abandoned.append(self._control.Isend(text, rank, _NOTICE_TAG))

    def _read_notices(self) -> None:
        status = self._mpi.Status()
        while self._control and (message := self._control.Improbe(tag=_NOTICE_TAG, status=status)):
            text = bytearray(status.Get_count())
            message.Recv(text)
            notice = json.loads(text)
            if isinstance(notice, str):
                self._failure = self._failure or notice
            else:
                self._departed[status.Get_source()] = notice

    def _farewell(self, rank: int) -> dict[str, int]:
        counts = {verb: self._entered[verb, rank] for verb in _OPPOSITES}
        return {"collective": self._entered[None], **counts}

    def _check_present(self, call: Call, rank: int) -> None:
        theirs = self._departed.get(rank)
        if theirs is None:
            return
        if call.is_collective:
            missing = theirs["collective"] < self._entered[None]
        else:
            missing = theirs[_OPPOSITES[call.verb]] < self._entered[call.verb, rank]
        if missing:
            raise DependencyError(
                f"rank {rank} has exited without its part of the {calls.describe(call)}"
            )


def close_all() -> None:
    """At exit, tells the other processes, and keeps our threads out of MPI from then on."""
    if not _links:
        return
    with _lock:
        for link in _links:
            link._closed = True
        if _load().Is_finalized():
            return
        for link in _links:
            link._tell(link._farewell)
        deadline = Deadline(_EXIT_SECONDS)
        for link in _links:
            while link._timed_out and len(link._departed) < link.size - 1:
                if not deadline.remaining():
                    # MPI_Finalize would wait for the missing rank, so mpi4py must abort instead.
                    importlib.import_module("mpi4py.run").set_abort_status(1)
                    return
                link._read_notices()
                time.sleep(0.005)


def _encode(call: Call) -> bytes:
    fields = [call.verb, _label(call.dtype), call.count, call.op, call.peer]
    return json.dumps(fields).encode().ljust(_HEADER_BYTES)


def _decode(header: Any, ours: np.dtype[Any]) -> Call:
    verb, label, count, op, peer = json.loads(header.tobytes())
    if label == _label(ours):
        return Call(verb, ours, count, op, peer)
    # A dtype that cannot be rebuilt from its label only has to differ from ours, and to show it.
    return Call(verb, np.dtype([(label, "V1")] if label[0].isalpha() else label), count, op, peer)


def _label(dtype: np.dtype[Any]) -> str:
    """A few characters that are the same for equal dtypes."""
    if dtype.subdtype is not None:
        return f"{_label(dtype.base)}{dtype.shape}"
    if dtype.names is None:
        return dtype.name if dtype.kind == "V" else dtype.str
    parts = [(name, _label(field), at) for name, field, at in dtypes.fields(dtype)]
    return f"record {zlib.crc32(ascii((parts, dtype.itemsize)).encode()):08x}"

"""The scheduler lock, and the threads that the runtime owns."""

import logging
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from halden.errors import DeadlockError
from halden.runtime.base import fork

log = logging.getLogger("halden")

#: Guards all scheduling and pool state. Nothing waits for a device or runs user code under it.
LOCK = threading.RLock()
acquire, release = LOCK.acquire, LOCK.release
holds_lock: Callable[[], bool] = LOCK._is_owned  # type: ignore[attr-defined]

_IDLE_SECONDS = 10.0
_idle_threads: list[SimpleQueue[Callable[[], None]]] = []

fork.renew_in_child(LOCK, wait=True)
fork.in_child(_idle_threads.clear)


def locked() -> threading.RLock:
    """The lock, for a `with` statement in a call that a user can make."""
    if holds_lock():
        raise DeadlockError(
            "halden was called from a finalizer or signal handler that interrupted another halden "
            "call; there, only drop references or call free()"
        )
    return LOCK


def start_thread(name: str, target: Callable[[], None]) -> None:
    # Daemons, since Python joins other threads before an exit handler could stop them.
    threading.Thread(target=target, name=f"halden-{name}", daemon=True).start()


def spawn(job: Callable[[], None]) -> None:
    """Runs a job that may block, on a thread of its own. Threads are reused."""
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        start_thread("call", lambda: _run_jobs(inbox))
    inbox.put(job)


def _run_jobs(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                _idle_threads.remove(inbox)
            except ValueError:
                continue  # Claimed just now; the job is on its way.
            return
        _run(job)
        del job
        _idle_threads.append(inbox)


def _run(job: Callable[[], None]) -> None:
    try:
        job()
    except Exception:
        log.exception("a background job of halden failed")


class Worker:
    """A thread that runs posted jobs in order, and sleeps when there are none."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._pid = 0
        #: Runs no Python code and takes no lock, so a weak reference may use it as its callback.
        self.post = self._inbox.put

    def start(self) -> None:
        """Starts the thread unless this process has it. The caller holds the device table lock."""
        if self._pid == os.getpid():
            return
        if self._pid:
            # A forked child must not run, or free, what its parent left behind.
            self._inherited = self._inbox
            self._inbox = SimpleQueue()
            self.post = self._inbox.put
        start_thread(self._name, self._serve)
        self._pid = os.getpid()

    def _serve(self) -> None:
        while True:
            _run(self._inbox.get())


#: Issues work that could not go to the device when it was submitted. Its jobs never block.
releaser = Worker("release")
#: Closes native objects, which may block.
cleaner = Worker("cleanup")

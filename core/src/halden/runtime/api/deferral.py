"""Work that is put off until something could tell, so that it can be merged with later work."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import DTypeLike

from halden.locks import guard_lock
from halden.runtime.api.array import Array
from halden.runtime.api.queue import Queue, use
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.layout import Layout, dense
from halden.runtime.base.waiting import this_thread
from halden.runtime.commands import creation, current
from halden.runtime.memory.elements import view_of
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import Block, Storage, View, deferrals


class Deferral:
    """Arrays that are promised now, and written by work that is queued only when it must be.

    `work` gets a list of the label and the array of each promise that is still in use, and runs
    with `queue` current. It is called before anything reads or writes one of those or writes what
    it `reads`, and before a submission to the queue or a wait for it. Then the deferral is empty
    again. If `work` raises, the promised arrays are freed. Another thread may be the one that calls
    it, unless you hold `lock`. Call `run` at the end.
    """

    def __init__(self, queue: Queue, work: Callable[[list[tuple[Any, Array]]], object]) -> None:
        self._queue, self._state, self._work = queue, current.state_of(queue), work
        self._lock = guard_lock(threading.RLock())
        self._host_call = this_thread.host_call
        self._promises: WeakTable[Storage, tuple[Any, Layout]] = WeakTable()
        self._read: set[Block] = set()
        #: The thread that is doing the work.
        self._runner: int | None = None

    @property
    def lock(self) -> AbstractContextManager[Any]:
        return self._lock

    def promise(self, shape: Any, dtype: DTypeLike, label: Any) -> Array:
        """A new array, for the work to write. `label` must not refer to it."""
        view = creation.empty(self._state, dense(shape, dtype))
        with self._lock:
            self._promises.setdefault(view.storage, (label, view.layout))
            self._enlist()
        return Array(view)

    def reads(self, array: Array) -> Array:
        """Notes that the work reads an array. It must read the result, which outlives `free()`."""
        view = view_of(array).alias()
        with self._lock:
            self._read.add(view.storage.block)
            self._enlist()
        return Array(view)

    def label(self, array: Array) -> Any:
        """That of the promise whose memory an array is in, or None if it is in none.

        If another deferral has promised the array, that one's work is queued now.
        """
        storage = view_of(array).storage
        storage.check_live("the array")
        entry = self._promises.get(storage)
        if entry is not None:
            return entry[0]
        for other in deferrals.copy():
            if other is not self:
                other._before_use(storage, False)
        return None

    def run(self) -> None:
        """Queues the work now, if anything is promised."""
        with self._lock:
            if self._runner is not None or self not in deferrals:
                return
            promised = [each for each in self._promises.alive() if each.keep_alive is not None]
            try:
                self._runner = threading.get_ident()
                wanted = [
                    (entry[0], Array(View(storage, 0, entry[1])))
                    for storage in promised
                    if (entry := self._promises.get(storage))
                ]
                with use(self._queue):
                    self._work(wanted)
            except BaseException:
                for storage in promised:
                    storage.free()
                raise
            finally:
                self._promises, self._read, self._runner = WeakTable(), set(), None
                deferrals.remove(self)

    def _enlist(self) -> None:
        if self not in deferrals:
            deferrals.append(self)

    def _before_use(self, storage: Storage, writes: bool) -> None:
        # A host call was ordered when it was submitted, so its writes come before our reads.
        in_order = this_thread.host_call is self._host_call
        if self._promises.get(storage) or (writes and in_order and storage.block in self._read):
            self.run()

    def _before_queue(self, queue: QueueState) -> None:
        if queue is not self._state:
            return
        # One deferral's work does not start another's, or two threads could wait for each other.
        thread = threading.get_ident()
        if all(each._runner != thread for each in deferrals.copy()):
            self.run()

"""Answers `hal.hostcall`, on a thread that runs only while such a kernel does."""

import functools
import threading
import time
from collections import deque

from halden.compiler import status
from halden.runtime.base import reports
from halden.runtime.base.element_types import scalar_bytes
from halden.runtime.base.mapped import Words
from halden.runtime.base.process import LOCK, releaser, spawn
from halden.runtime.base.waiting import this_thread
from halden.runtime.ordering.outcome import LaunchBatch
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.stream_state import StreamState

_LONGEST_NAP = 1e-3


class HostCallServer:
    """Serves the batches of one stream.

    It never takes the scheduler lock. A driver that loads code or frees host memory holds up other
    threads' launches, and so that lock, until the kernels that are waiting here have finished.
    """

    def __init__(self) -> None:
        self._batches: deque[LaunchBatch] = deque()
        #: Held by the one thread that serves. It is only ever tried, never waited for.
        self._serving = threading.Lock()

    def expect(self, batch: LaunchBatch) -> None:
        self._batches.append(batch)
        if not self._serving.locked():
            spawn(self._serve)

    def _serve(self) -> None:
        # Looking again after the release catches a batch that arrived just before it.
        while self._batches and self._serving.acquire(blocking=False):
            this_thread.answering_kernel = True
            try:
                self._answer_until_idle()
            finally:
                this_thread.answering_kernel = False
                self._serving.release()

    def _answer_until_idle(self) -> None:
        nap = 0.0
        while self._batches:
            first = self._batches[0]
            device = first.stream.device
            if first.settled or device.stopped:
                self._batches.popleft()
                if first.mailbox is not None:
                    device.mailboxes.free.append(first.mailbox)
            # Settling needs the lock, so a later kernel may ask before the first is seen to end.
            elif any(map(_answer_request, self._batches.copy())):
                nap = 0.0
            else:
                time.sleep(nap)
                nap = min(1.1 * nap + 1e-6, _LONGEST_NAP)


_servers: dict[StreamState, HostCallServer] = {}


def serve(queue: QueueState, batch: LaunchBatch) -> None:
    """Has a batch's requests answered. Call it under the lock, before the launch."""
    releaser.post(functools.partial(_close, queue, batch))
    _servers.setdefault(queue.stream, HostCallServer()).expect(batch)


def _close(queue: QueueState, batch: LaunchBatch) -> None:
    with LOCK:
        if batch.is_open:
            queue.close_batch()


def _answer_request(batch: LaunchBatch) -> bool:
    mailbox = batch.mailbox
    if mailbox is None:
        return False
    mailbox.pull()
    if mailbox.values[status.MAILBOX_STATE] != status.REQUEST:
        return False
    mailbox.values[status.MAILBOX_STATE] = _answer(batch, mailbox)
    mailbox.push(status.MAILBOX_STATE, 1)
    return True


def _answer(batch: LaunchBatch, mailbox: Words) -> int:
    if batch.host_error is not None:
        return status.FAILED
    words = list(mailbox.values)
    try:
        _, site = reports.find_site(words[status.MAILBOX_KERNEL_ID], words[status.MAILBOX_SITE])
        function = status.host_functions[site.function or 0]
        result = function(*reports.read_values(site, words[status.MAILBOX_VALUES :]))
        if site.result is not None:
            data = scalar_bytes(result, site.result.dtype, f"the result of {function!r}")
            mailbox.values[status.MAILBOX_RESULT] = int.from_bytes(data, "little")
            mailbox.push(status.MAILBOX_RESULT, 1)
    except BaseException as error:
        batch.host_error = error
        return status.FAILED
    return status.REPLY

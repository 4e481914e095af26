"""Answers `hal.hostcall`, on a thread that runs only while such a kernel does."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque

from halden.compiler import status
from halden.runtime import reports
from halden.runtime.epoch import Epoch
from halden.runtime.layout import scalar_bytes
from halden.runtime.mapped import Words
from halden.runtime.process import LOCK, releaser, spawn
from halden.runtime.waiting import this_thread

_LONGEST_NAP = 1e-3


class Switchboard:
    """Serves the epochs of one lane.

    It never takes the scheduler lock. A driver that loads code or frees host memory holds up other
    threads' launches, and so that lock, until the kernels that are waiting here have finished.
    """

    def __init__(self) -> None:
        self._epochs: deque[Epoch] = deque()
        #: Held by the one thread that serves. It is only ever tried, never waited for.
        self._serving = threading.Lock()

    def expect(self, epoch: Epoch) -> None:
        """Call under the lock, before the launch."""
        releaser.post(functools.partial(_close, epoch))
        self._epochs.append(epoch)
        if not self._serving.locked():
            spawn(self._serve)

    def _serve(self) -> None:
        # Looking again after the release catches an epoch that arrived just before it.
        while self._epochs and self._serving.acquire(blocking=False):
            this_thread.answering_kernel = True
            try:
                self._answer_until_idle()
            finally:
                this_thread.answering_kernel = False
                self._serving.release()

    def _answer_until_idle(self) -> None:
        nap = 0.0
        while self._epochs:
            first = self._epochs[0]
            device = first.track.device
            if first.settled or device.stopped:
                self._epochs.popleft()
                if first.mailbox is not None:
                    device.mailboxes.free.append(first.mailbox)
            # Settling needs the lock, so a later kernel may ask before the first is seen to end.
            elif any(map(_answer_request, self._epochs.copy())):
                nap = 0.0
            else:
                time.sleep(nap)
                nap = min(1.1 * nap + 1e-6, _LONGEST_NAP)


def _close(epoch: Epoch) -> None:
    with LOCK:
        if epoch.is_open:
            epoch.track.close_epoch()


def _answer_request(epoch: Epoch) -> bool:
    mailbox = epoch.mailbox
    if mailbox is None:
        return False
    mailbox.pull()
    if mailbox.values[status.MAILBOX_STATE] != status.REQUEST:
        return False
    mailbox.values[status.MAILBOX_STATE] = _answer(epoch, mailbox)
    mailbox.push(status.MAILBOX_STATE, 1)
    return True


def _answer(epoch: Epoch, mailbox: Words) -> int:
    if epoch.host_error is not None:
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
        epoch.host_error = error
        return status.FAILED
    return status.REPLY

"""Answers `hal.hostcall`, on a thread that runs only while such a kernel does."""

from __future__ import annotations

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
    """Serves the epochs of one lane, in the order in which they run."""

    def __init__(self) -> None:
        self._epochs: deque[Epoch] = deque()
        self._serving = False

    def expect(self, epoch: Epoch) -> None:
        """Call under the lock, before the launch."""
        releaser.post(self._start)
        self._epochs.append(epoch)

    def _start(self) -> None:
        with LOCK:
            if self._serving or not self._epochs:
                return
            self._serving = True
        spawn(self._serve)

    def _serve(self) -> None:
        this_thread.answering_kernel = True
        try:
            while epoch := self._next():
                _serve_epoch(epoch)
        finally:
            this_thread.answering_kernel = False

    def _next(self) -> Epoch | None:
        with LOCK:
            self._serving = bool(self._epochs)
            if not self._serving:
                return None
            epoch = self._epochs.popleft()
            if epoch.is_open:
                epoch.track.close_epoch()
            return epoch


def _serve_epoch(epoch: Epoch) -> None:
    mailbox, device = epoch.mailbox, epoch.track.device
    if mailbox is None:
        return
    nap = 0.0
    while not (epoch.settled or device.stopped):
        mailbox.pull()
        if mailbox.values[status.MAILBOX_STATE] == status.REQUEST:
            mailbox.values[status.MAILBOX_STATE] = _answer(epoch, mailbox)
            mailbox.push(status.MAILBOX_STATE, 1)
            nap = 0.0
        else:
            time.sleep(nap)
            nap = min(1.1 * nap + 1e-6, _LONGEST_NAP)
    device.mailboxes.free.append(mailbox)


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

"""The device's side of `status`, for kernels that still hold checks, prints and host calls."""

import time
from collections.abc import Sequence

from halden.compiler import status
from halden.compiler.evaluator.memory import ATOMICS, VIEWS, AccessHook
from halden.compiler.signature import Type

_WORDS = VIEWS[Type.U64]
_HALVES = VIEWS[Type.U32]
_POLL_SECONDS = 20e-6


class Reporter:
    """Writes one launch's reports. Values arrive as their bits."""

    def __init__(self, route: int, kernel_id: int, on_access: AccessHook | None) -> None:
        self._route = route
        self._kernel_id = kernel_id
        self._on_access = on_access

    def fail(self, site: int, work_item: Sequence[int], values: Sequence[int]) -> None:
        block = self._status()
        if _claim(block + status.CLAIM):
            _write(block + status.KERNEL_ID, [self._kernel_id])
            _write(block + status.SITE, [site])
            _write(block + status.WORK_ITEM, work_item)
            _write(block + status.VALUES, values)

    def print(self, site: int, values: Sequence[int]) -> None:
        output = self._block(_WORDS[self._status() + status.OUTPUT_ADDRESS], status.OUTPUT_WORDS)
        record = [self._kernel_id, site, *values]
        capacity = status.OUTPUT_WORDS - status.OUTPUT_RECORDS
        cursor, dropped = 2 * (output + status.OUTPUT_CURSOR), 2 * (output + status.OUTPUT_DROPPED)
        with ATOMICS:
            start = _HALVES[cursor]
            if start <= capacity:
                _HALVES[cursor] = start + len(record)
            if start + len(record) > capacity:
                _HALVES[dropped] = (_HALVES[dropped] + 1) & 0xFFFF_FFFF
                return
        _write(output + status.OUTPUT_RECORDS + start, record)

    def call(self, site: int, values: Sequence[int]) -> int | None:
        """The bits of the host function's result, or None if it raised."""
        mailbox = self._block(_WORDS[self._status() + status.MAILBOX_ADDRESS], status.MAILBOX_WORDS)
        state = 2 * (mailbox + status.MAILBOX_STATE)
        while not _claim(mailbox + status.MAILBOX_LOCK):
            time.sleep(_POLL_SECONDS)
        try:
            _write(mailbox + status.MAILBOX_KERNEL_ID, [self._kernel_id])
            _write(mailbox + status.MAILBOX_SITE, [site])
            _write(mailbox + status.MAILBOX_VALUES, values)
            _HALVES[state] = status.REQUEST
            while _HALVES[state] == status.REQUEST:
                time.sleep(_POLL_SECONDS)
            replied = _HALVES[state] == status.REPLY
            return int(_WORDS[mailbox + status.MAILBOX_RESULT]) if replied else None
        finally:
            _HALVES[state] = status.IDLE
            _HALVES[2 * (mailbox + status.MAILBOX_LOCK)] = 0

    def _status(self) -> int:
        return self._block(_WORDS[self._block(self._route, 1)], status.STATUS_WORDS)

    def _block(self, address: int, words: int) -> int:
        """The place of a block in `_WORDS`."""
        if not address:
            raise ValueError("the kernel reports to the host, but its block's address is null")
        if self._on_access:
            self._on_access(address, 8 * words, True)
        return address // 8


def _claim(word: int) -> bool:
    with ATOMICS:
        if _HALVES[2 * word]:
            return False
        _HALVES[2 * word] = 1
        return True


def _write(word: int, values: Sequence[int]) -> None:
    for offset, value in enumerate(values):
        _WORDS[word + offset] = value

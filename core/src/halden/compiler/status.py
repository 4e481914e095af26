"""How a running kernel reports to the host: the layout of three blocks of mapped memory.

`passes.lower` writes the device's side and the runtime reads it, so a backend needs only loads,
stores and atomics. Positions count 8-byte words. A word marked *u32* is touched by 32-bit atomics
on its low half. A value travels as its own bits, zero-extended to a word.

Precompiled bundles depend on this layout: changing it needs a new bundle version.
"""

import threading
from collections.abc import Callable
from typing import Any

from halden.locks import guard_lock

# The status block.

#: The address of the block to use. A launch's first word points at this cell, so a native graph
#: can be redirected to another queue's block by changing one word.
ROUTE = 0
#: *u32.* Zero until one failing item claims the block and fills in the report.
CLAIM = 1
OUTPUT_ADDRESS = 2
MAILBOX_ADDRESS = 3
KERNEL_ID = 4
SITE = 5
#: The item's global id, a word an axis.
WORK_ITEM = 6
VALUES = 14
MAX_VALUES = 18
STATUS_WORDS = 32
#: A `SITE` that any kernel may report: the driver cut its loops short, so its results are wrong.
#: The one value is the driver's limit on rounds. No work item is named.
LOOP_LIMIT_SITE = 0xFFFFFFFF

# The output block starts zeroed. A record is the kernel id, the site and its values.

#: *u32.* Words reserved after `OUTPUT_RECORDS`. Items stop adding to it once it is past the end.
OUTPUT_CURSOR = 0
#: *u32.* Records that did not fit.
OUTPUT_DROPPED = 1
OUTPUT_RECORDS = 2
OUTPUT_WORDS = 1 << 17

# The mailbox carries one host call at a time.

#: *u32.* Held, as 1, by the calling item.
MAILBOX_LOCK = 0
#: *u32.* The item sets REQUEST; the host sets REPLY or FAILED; the item sets IDLE.
#: After FAILED the item stops without a report, since the host has the exception.
MAILBOX_STATE = 1
MAILBOX_KERNEL_ID = 2
MAILBOX_SITE = 3
MAILBOX_RESULT = 4
MAILBOX_VALUES = 5
MAILBOX_WORDS = 32
IDLE, REQUEST, REPLY, FAILED = range(4)

#: The functions that kernels of this process call, in order of first use.
host_functions: list[Callable[..., Any]] = []
_host_functions_lock = guard_lock(threading.Lock())


def host_function_number(function: Callable[..., Any]) -> int:
    """The function's place in `host_functions`, which is all that compiled code knows of it."""
    with _host_functions_lock:
        for number, known in enumerate(host_functions):
            if known is function:
                return number
        host_functions.append(function)
        return len(host_functions) - 1

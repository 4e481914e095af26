"""Launches of kernels that allocate: their heaps, and how many items share one at a time.

A heap holds nothing between launches. It comes from the pool for each, and goes back once that is
issued, so the next launch on the stream gets the same block. A stream runs one launch at a time, so
all its queues share a heap. They count as only reading it, so that none fails with another.
"""

import math
import weakref
from collections.abc import Iterator

from halden.compiler.signature import MAX_HEAP_BYTES, MAX_HEAP_THREADS
from halden.errors import OutOfMemoryError
from halden.records import DeviceInfo
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import Layout, dense
from halden.runtime.commands import moves
from halden.runtime.commands.slots import Slots
from halden.runtime.commands.variant import LaunchStep
from halden.runtime.memory.pool import allocate, pools_of
from halden.runtime.ordering.issue import Issued, Step, issue_all
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, UPDATE, Mode, Storage, View
from halden.runtime.ordering.stream_state import StreamState

_MAX_DEFAULT = 1 << 30
#: A launch has no more threads than can each have this much of the heap.
_SHARE = 32 << 10
#: The most launches that one call becomes. Each has a cursor of its own.
_MAX_PIECES = 1024
_CURSORS = dense(_MAX_PIECES, "uint32")
#: What unissued work has borrowed. Without this, each held launch would have a heap of its own.
_held: dict[tuple[StreamState, str, int], weakref.ref[Storage]] = {}


def size_of(device: DeviceState) -> int:
    if device.heap_size is not None:
        return min(device.heap_size, MAX_HEAP_BYTES)
    limit = pools_of[device]["device"].limit
    return min(limit // 8, _MAX_DEFAULT, device.info.limits.max_allocation)


def launch(queue: QueueState, call: LaunchStep) -> Issued:
    """Issues a call, which has the user's shape and arguments."""
    device, stream = queue.device, queue.stream
    heap = borrow(stream, dense(size_of(device), "uint8"))
    # Other queues' work may come between these steps, so the cursors are not shared.
    cursors = allocate(device, "device", _CURSORS, stream)
    return issue_all(queue, _steps(call, cursors, heap, READ))


def record(slots: Slots, call: LaunchStep) -> list[Step]:
    """The steps of a call in a command buffer, whose submissions `borrow` its working memory."""
    device = call.variant.device
    heap = slots.working_memory(device, dense(size_of(device), "uint8"))
    return _steps(call, slots.working_memory(device, _CURSORS), heap, UPDATE)


def borrow(stream: StreamState, layout: Layout) -> View:
    """Memory that only work on this stream may use, and that keeps nothing between its steps."""
    key = stream, layout.key, layout.nbytes
    known = _held.get(key)
    storage = None if known is None else known()
    if storage is None:
        try:
            storage = allocate(stream.device, "device", layout, stream).storage
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{error}. This is for the heap of a kernel that allocates, so you can also lower "
                "allocator.heap_size, or set HALDEN_HEAP_SIZE"
            ) from None
        _held[key] = weakref.ref(storage)
    return View(storage, 0, layout)


def _steps(call: LaunchStep, cursors: View, heap: View, mode: Mode) -> list[Step]:
    variant, rank = call.variant, len(call.shape)
    device, nbytes = variant.device, heap.layout.nbytes
    group_items = math.prod(variant.info.group_size or ())
    pieces = list(_pieces(device.info, math.prod(call.shape), group_items, nbytes))
    cursors = cursors.index(slice(len(pieces)))
    steps = moves.fill(device, cursors, bytes(4))
    added = [cursors.use(device, UPDATE, "the heap"), heap.use(device, mode, "the heap")]
    for number, (threads, *schedule) in enumerate(pieces):
        shape = (*[1] * (rank - 1), threads)
        places = added[0].address + 4 * number, added[1].address
        words = [*shape, *call.words[rank:], *call.shape, *schedule, *places, nbytes]
        step = LaunchStep(variant, call.uses + added, shape, words)
        step.owners = call.owners
        steps.append(step)
    return steps


def _pieces(
    device: DeviceInfo, count: int, group_items: int, nbytes: int
) -> Iterator[tuple[int, ...]]:
    """For each launch: its threads or groups, and the schedule that `signature` describes."""
    units, most = device.limits.compute_units, min(nbytes // _SHARE, MAX_HEAP_THREADS)
    if device.kind == "cpu":
        wanted = max(16 // group_items, 2) * units  # A core runs a vector of items at a time.
    elif device.kind == "software":
        wanted = max(256 // group_items, 1) * units
    else:
        wanted = 512 * max(units, 16) // group_items  # A driver may not know how many it has.
    threads = max(min(wanted, most // group_items, count), 1)
    # lavapipe limits the loop rounds of a thread, so there each runs as few items as it can.
    turns = -(-count // (threads * (_MAX_PIECES if device.kind == "software" else 1)))
    for first in range(0, count, threads * turns):
        yield threads, first, turns, count

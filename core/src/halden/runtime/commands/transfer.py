"""Moves data between the host and a device, and between devices."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend import Allocation, Copy
from halden.records import MemoryKind
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import Label
from halden.runtime.base.layout import dense
from halden.runtime.base.process import locked
from halden.runtime.base.waiting import FOREVER, Deadline
from halden.runtime.commands import moves
from halden.runtime.commands.current import queue_on
from halden.runtime.memory import staging
from halden.runtime.memory.pool import allocate
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.cleanup import keeping
from halden.runtime.ordering.issue import CommandStep, issue, issue_all, wait
from halden.runtime.ordering.operation import backlog_touches
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import OVERWRITE, READ, UPDATE, Block, Mode, Storage, View
from halden.runtime.ordering.streams import streams_of
from halden.runtime.ordering.timeline import Wait
from halden.runtime.ordering.work import HostCall, lend_stream

#: Up to this size a transfer is one copy through one staging block.
_ONE_PIECE = 2 * staging.CHUNK
#: How much passes through the host at a time, between devices that cannot reach each other.
_RELAY = 64 << 20


def unhindered(queue: QueueState) -> QueueState:
    """A queue on the same stream for filling a new array, which nothing may hold back or skip."""
    return QueueState(queue.stream) if queue.held or queue.ready or queue.failure else queue


def reading_queue(view: View, device: DeviceState, mode: Mode = READ) -> QueueState:
    """The current queue, unless it is held up by work that has nothing to do with the view."""
    queue = queue_on(device)
    if queue.held or queue.ready:
        use = view.use(device, mode, "the array")
        with locked():
            if isinstance(last := queue.last_pending(), Wait):
                last.guard_reads()
            if queue.failure is None and not backlog_touches(queue, use):
                return QueueState(queue.stream)
    return queue


def temporary(queue: QueueState, like: View, memory: MemoryKind = "device") -> View:
    """A contiguous view with the shape and type of another."""
    layout = like.layout if like.layout.contiguous else dense(like.layout.shape, like.layout.dtype)
    return allocate(queue.device, memory, layout, queue.stream)


def upload(queue: QueueState, dst: View, values: NDArray[Any], borrow: bool = False) -> None:
    """`values` has the shape and type of `dst`. Unless borrowed, it is read before this returns."""
    device = queue.device
    if dst.layout.nbytes <= _ONE_PIECE:
        issue_all(queue, moves.update(device, dst, values))
        return
    use = dst.use(device, OVERWRITE, "dst")
    if not dst.layout.contiguous:
        packed = temporary(queue, dst)
        upload(unhindered(queue_on(device)), packed, values)
        issue_all(queue, moves.copy(device, dst, packed))
        return
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if not (borrow or unhindered(queue) is not queue or use.log.pending or use.log.arrival):
        with tracer.on_host("transfer", "upload", bytes=data.size):
            _upload_staged(queue, dst, data)
        return
    if not borrow and np.may_share_memory(data, values):
        data = data.copy()
    if device.host_memory:
        issue_all(queue, moves.copy(device, dst, _host_view(device, data)))
    else:
        send = functools.partial(_upload_staged, QueueState(queue.stream), dst.alias("dst"), data)
        scheduler.submit(HostCall(queue, [use], send, Label("call", "deferred upload")))


def read(src: View, deadline: Deadline, into: NDArray[Any] | None = None) -> NDArray[Any]:
    """Downloads on the current queue, or past it."""
    return download(reading_queue(src, src.storage.home(None)), src, deadline, into)


def download(
    queue: QueueState, src: View, deadline: Deadline, into: NDArray[Any] | None = None
) -> NDArray[Any]:
    """A C-contiguous array with the values of a view: `into` if it can take them, or a new one."""
    device, layout = queue.device, src.layout
    scheduler.run_deferred(queue)
    use = src.use(device, READ, "the array")
    if not layout.size:
        return np.empty(layout.shape, layout.dtype)
    sparse = layout.high - layout.low > max(2 * layout.nbytes, 1 << 20)
    if not (layout.contiguous or sparse):
        hull = download(queue, src.as_bytes(), deadline)
        return np.ndarray(layout.shape, layout.dtype, hull, -layout.low, layout.strides).copy()
    if sparse or layout.nbytes <= (1 << 16 if device.host_memory else _ONE_PIECE):
        packed = temporary(queue, src, "pinned")
        wait(queue, issue_all(queue, moves.copy(device, packed, src), False), deadline)
        packed.sync(False)
        return packed.storage.block.host_array(packed.layout).copy()
    out = np.empty(layout.shape, layout.dtype)
    if device.host_memory:
        steps = moves.copy(device, _host_view(device, out), src)
        wait(queue, issue_all(queue, steps, False), deadline)
        return out
    if into is not None and _is_plain(into) and into.dtype == out.dtype:
        out = into
    shown = tracer.on_host("transfer", "download", bytes=layout.nbytes)
    with lend_stream(queue, [use], deadline) as loan, shown:
        staging.download(loan, out.reshape(-1).view(np.uint8), use.address, deadline)
    scheduler.wait(loan, deadline)
    return out


def copy(queue: QueueState, dst: View, src: View) -> None:
    """Copies views that `moves.check_copy` has accepted, on a queue of either one's device."""
    device = queue.device
    to, source = dst.storage.home(device), src.storage.home(device)
    if to is source or device not in (to, source):
        issue_all(queue, moves.copy(device, dst, src))
        return
    mode = OVERWRITE if dst.layout.contiguous else UPDATE
    uses = [dst.use(to, mode, "dst"), src.use(source, READ, "src")]
    nbytes = dst.layout.nbytes
    if not nbytes:
        return
    other = source if device is to else to
    direct = device.native is other.native or (device.host_memory and other.host_memory)
    peer = device is to and to.driver is source.driver and to.native.can_copy_from(source.native)
    if (direct or peer) and dst.layout.contiguous and src.layout.contiguous:
        command = Copy(uses[0].address, uses[1].address, nbytes, None if direct else source.native)
        issue(queue, CommandStep(command, uses))
    else:
        relay = functools.partial(_relay, dst.alias("dst"), to, src.alias("src"), source)
        label = Label("call", f"copy {source.uri} to {to.uri}")
        scheduler.submit(HostCall(queue, uses, relay, label))


def _upload_staged(queue: QueueState, dst: View, data: NDArray[np.uint8]) -> None:
    use = dst.use(queue.device, OVERWRITE, "dst")
    with lend_stream(queue, [use], FOREVER) as loan:
        staging.upload(loan, use.address, data)


def _relay(dst: View, to: DeviceState, src: View, source: DeviceState) -> None:
    """Copies through the host. Each piece is uploaded while the next is downloaded."""
    reader, writer = streams_of[source].new_queue(), streams_of[to].new_queue()
    if dst.layout.contiguous and src.layout.contiguous:
        for start in range(0, dst.layout.nbytes, _RELAY):
            piece = dense(min(_RELAY, dst.layout.nbytes - start), "uint8")
            values = download(reader, View(src.storage, src.offset + start, piece), FOREVER)
            upload(writer, View(dst.storage, dst.offset + start, piece), values, borrow=True)
            if start:
                scheduler.wait_for_queue(writer, FOREVER)
    else:
        upload(writer, dst, download(reader, src, FOREVER))
    scheduler.wait_for_queue(writer, FOREVER)


def _host_view(device: DeviceState, values: NDArray[Any]) -> View:
    """A contiguous array's bytes, for a device that addresses host memory. Our work keeps it."""
    address = values.ctypes.data
    block = Block(Allocation(address, values.nbytes, "device", address))
    keep_alive = keeping(device, values, block, 0, values.nbytes)
    return View(Storage(device, block, keep_alive), 0, dense(values.nbytes, "uint8"))


def _is_plain(values: NDArray[Any]) -> bool:
    """Whether it is contiguous and in NumPy's own memory, and so no mapping of a buffer."""
    owner = values if values.base is None else values.base
    plain = type(values) is np.ndarray and values.flags.c_contiguous
    # The padding of a view of some fields holds the others.
    plain = plain and (values.base is None or values.dtype.names is None)
    return plain and isinstance(owner, np.ndarray) and owner.flags.owndata

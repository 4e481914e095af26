"""Moves data between the host and a device, and between devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from halden.backend import Allocation, Copy
from halden.runtime import current, moves, scheduler, staging, tracer
from halden.runtime.layout import dense, strided
from halden.runtime.operation import Operation, backlog_touches
from halden.runtime.process import locked
from halden.runtime.step import Step
from halden.runtime.storage import Block, Hold, Mode, Storage, View
from halden.runtime.timeline import Wait
from halden.runtime.track import Track
from halden.runtime.waiting import FOREVER, Deadline
from halden.runtime.work import DeviceWork, HostCall, take_turn

if TYPE_CHECKING:
    from halden.runtime.device_state import DeviceState

#: Up to this size a transfer is one copy through one staging block.
_ONE_PIECE = 2 * staging.CHUNK
#: How much passes through the host at a time, between devices that cannot reach each other.
_RELAY = 64 << 20


def run(track: Track, steps: Sequence[Step], throttle: bool = True) -> Operation | None:
    """Queues steps, and gives the last operation if there is one."""
    operations = [step.operation(track) for step in steps]
    if not operations:
        return None
    scheduler.submit(*operations, throttle=throttle)
    return operations[-1]


def free_track(device: DeviceState) -> Track:
    """A queue for filling a new array, which nothing may hold back or skip."""
    track = current.queue_on(device)._track
    return Track(track.lane) if track.held or track.ready or track.failure else track


def reading_track(view: View, device: DeviceState, mode: Mode = Mode.READ) -> Track:
    """The current queue, unless it is held up by work that has nothing to do with the view."""
    track = current.queue_on(device)._track
    if track.held or track.ready:
        use = view._storage.use(view, device, mode, "the array")
        with locked():
            if isinstance(last := track.last_pending(), Wait):
                last.guard_reads()
            if track.failure is None and not backlog_touches(track, use):
                return Track(track.lane)
    return track


def foreign_storage(device: DeviceState, address: int, nbytes: int, owner: Any) -> Storage:
    """Memory that `owner` keeps valid. The owner is dropped after the last work on it."""
    host = address if device.host_memory else None
    block, hold = Block(Allocation(address, nbytes, "device", host), owner), Hold()
    device.after_last_use(hold, functools.partial(setattr, block, "owner", None), block)
    return Storage(device, block, hold, nbytes)


def host_view(device: DeviceState, values: NDArray[Any]) -> View:
    """An aligned NumPy array as a view, for a device that addresses host memory."""
    layout = strided(values.shape, values.strides, values.dtype)
    first = values.__array_interface__["data"][0]
    storage = foreign_storage(device, first + layout.low, layout.high - layout.low, values)
    storage.readonly = not values.flags.writeable
    return View(storage, -layout.low, layout)


def upload(track: Track, dst: View, values: NDArray[Any], borrow: bool = False) -> None:
    """`values` has the shape and type of `dst`. Unless borrowed, it is read before this returns."""
    device, layout = track.device, dst._layout
    if layout.nbytes <= _ONE_PIECE:
        run(track, moves.update(device, dst, values))
        return
    use = dst._storage.use(dst, device, Mode.OVERWRITE if layout.contiguous else Mode.UPDATE, "dst")
    if not layout.contiguous:
        packed = _temporary(track, dst)
        steps = moves.copy(device, dst, packed)
        upload(free_track(device), packed, values)
        run(track, steps)
        return
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    waits = track.held or track.ready or track.failure or use.ledger.pending or use.ledger.arrival
    if not (borrow or waits):
        shown = tracer.on_host("transfer", "upload", bytes=layout.nbytes)
        with take_turn(track, [use], FOREVER) as turn, shown:
            staging.upload(turn, use.address, data)
        return
    if not borrow and np.may_share_memory(data, values):
        data = data.copy()
    target = moves.as_bytes(dst)

    def send() -> None:
        side = Track(track.lane)
        with take_turn(side, [use], FOREVER) as turn:
            staging.upload(turn, use.address, data)

    if device.host_memory:
        run(track, moves.copy(device, target, host_view(device, data)))
    else:
        scheduler.submit(HostCall(track, [use], send, "deferred upload"))


def download(
    track: Track, src: View, deadline: Deadline, into: NDArray[Any] | None = None
) -> NDArray[Any]:
    """A C-contiguous array with the values of a view: `into` if it can take them, or a new one."""
    device, layout = track.device, src._layout
    use = src._storage.use(src, device, Mode.READ, "the array")
    if not layout.size:
        return np.empty(layout.shape, layout.dtype)
    if not layout.contiguous:
        if layout.high - layout.low > max(2 * layout.nbytes, 1 << 20):
            packed = _temporary(track, src, "pinned")
            run(track, moves.copy(device, packed, src), throttle=False)
            return download(track, packed, deadline)
        hull = download(track, moves.as_bytes(src), deadline)
        return np.ndarray(layout.shape, layout.dtype, hull, -layout.low, layout.strides).copy()
    if layout.nbytes <= (1 << 16 if device.host_memory else _ONE_PIECE):
        storage = device.pools["pinned"].allocate(layout.nbytes, None)
        _copy_and_wait(track, View(storage, 0, layout), src, deadline)
        storage.invalidate()
        return storage.host_bytes().view(layout.dtype).reshape(layout.shape).copy()
    out = np.empty(layout.shape, layout.dtype)
    if device.host_memory:
        _copy_and_wait(track, host_view(device, out), src, deadline)
        return out
    if into is not None and _is_plain(into) and into.dtype == out.dtype:
        out = into
    shown = tracer.on_host("transfer", "download", bytes=layout.nbytes)
    with take_turn(track, [use], deadline) as turn, shown:
        staging.download(turn, out.reshape(-1).view(np.uint8), use.address, deadline)
    scheduler.wait(turn, deadline)
    return out


def copy(track: Track, dst: View, src: View) -> None:
    """Copies on a queue of either view's device."""
    moves.check_copy(dst, src)
    device = track.device
    to, source = dst._storage.home(device), src._storage.home(device)
    if to is source or device not in (to, source):
        run(track, moves.copy(device, dst, src))
        return
    mode = Mode.OVERWRITE if dst._layout.contiguous else Mode.UPDATE
    uses = [dst._storage.use(dst, to, mode, "dst"), src._storage.use(src, source, Mode.READ, "src")]
    nbytes = dst._layout.nbytes
    if not nbytes:
        return
    other = source if device is to else to
    direct = device.native is other.native or (device.host_memory and other.host_memory)
    peer = device is to and to.driver is source.driver and to.native.can_copy_from(source.native)
    if (direct or peer) and dst._layout.contiguous and src._layout.contiguous:
        command = Copy(uses[0].address, uses[1].address, nbytes, None if direct else source.native)
        stream = track.lane.stream
        scheduler.submit(DeviceWork(track, uses, lambda _: stream.execute(command), command))
        return
    # Pinned views, so that free() after this call cannot take the memory from the copy.
    dst, src = (use.pinned_view() for use in uses)
    relay = functools.partial(_relay, dst, to, src, source)
    scheduler.submit(HostCall(track, uses, relay, f"copy {source.uri} to {to.uri}"))


def _relay(dst: View, to: DeviceState, src: View, source: DeviceState) -> None:
    """Copies through the host. Each piece is uploaded while the next is downloaded."""
    reader, writer = source.new_track(), to.new_track()
    if dst._layout.contiguous and src._layout.contiguous:
        for start in range(0, dst._layout.nbytes, _RELAY):
            piece = dense(min(_RELAY, dst._layout.nbytes - start), "uint8")
            values = download(reader, View(src._storage, src._offset + start, piece), FOREVER)
            upload(writer, View(dst._storage, dst._offset + start, piece), values, borrow=True)
            if start:
                scheduler.synchronize(writer, FOREVER)
    else:
        upload(writer, dst, download(reader, src, FOREVER))
    scheduler.synchronize(writer, FOREVER)


def _is_plain(values: NDArray[Any]) -> bool:
    """Whether it is contiguous and in NumPy's own memory, and so no mapping of a buffer."""
    owner = values if values.base is None else values.base
    plain = type(values) is np.ndarray and values.flags.c_contiguous
    return plain and isinstance(owner, np.ndarray) and owner.flags.owndata


def _temporary(track: Track, like: View, memory: Any = "device") -> View:
    layout = dense(like._layout.shape, like._layout.dtype)
    return View(track.device.pools[memory].allocate(layout.nbytes, track.lane), 0, layout)


def _copy_and_wait(track: Track, dst: View, src: View, deadline: Deadline) -> None:
    operation = run(track, moves.copy(track.device, dst, src), throttle=False)
    if operation is not None:
        scheduler.wait(operation, deadline)

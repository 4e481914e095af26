"""Allocates and fills the views of new arrays, and enters them in the open allocation scope."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from halden.records import MemoryKind
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.element_types import check_dtype
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.layout import Layout, dense
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import moves, transfer
from halden.runtime.commands.current import owner, queue_on, state_of
from halden.runtime.commands.opening import DeviceLike, open_device
from halden.runtime.commands.transfer import unhindered
from halden.runtime.memory.elements import Memory, RawMemory, view_of
from halden.runtime.memory.pool import allocate
from halden.runtime.ordering import scheduler
from halden.runtime.ordering.issue import issue_all
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import Storage, View
from halden.runtime.ordering.timeline import Arrival

_M = TypeVar("_M", bound=Memory)


class AllocationScope:
    """The allocations that one thread or task has made on one device, inside a `with` block."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device
        self._outer = _innermost.get()
        self._owner = owner()
        # Weak, so that a loop of temporaries inside the block stays flat.
        self._storages: WeakTable[Storage, bool] = WeakTable()

    def keep(self, view: _M) -> _M:
        """Spares an array or buffer, and gives it back. An enclosing scope takes it over."""
        if not isinstance(view, Memory):
            raise TypeError(f"keep takes an array or a buffer, not {type(view).__name__}")
        if self._storages.pop(view_of(view).storage):
            _enlist(view_of(view).storage, self._outer)
        return view


_innermost: ContextVar[AllocationScope | None] = ContextVar("halden.allocations", default=None)


def opened_scope(device: DeviceState) -> Iterator[AllocationScope]:
    """The body of a context manager."""
    scope = AllocationScope(device)
    try:
        _innermost.set(scope)
        yield scope
    finally:
        _innermost.set(scope._outer)
        for storage in scope._storages.alive():
            storage.free()


def _enlist(storage: Storage, scope: AllocationScope | None) -> None:
    while scope is not None:
        if scope._device is storage.device and scope._owner is owner():
            scope._storages.setdefault(storage, True)
            return
        scope = scope._outer


def queue_for(device: DeviceLike | None) -> QueueState:
    """For a `device=` argument, where None is the current device."""
    return state_of(None) if device is None else queue_on(open_device(device))


def empty(queue: QueueState, layout: Layout, memory: MemoryKind = "device") -> View:
    view = allocate(queue.device, memory, layout, queue.stream if memory == "device" else None)
    _enlist(view.storage, _innermost.get())
    return view


def full(queue: QueueState, layout: Layout, element: bytes) -> View:
    view = empty(queue, layout)
    issue_all(unhindered(queue), moves.fill(queue.device, view, element))
    return view


def from_host(queue: QueueState, values: NDArray[Any]) -> View:
    view = empty(queue, dense(values.shape, values.dtype))
    block = view.storage.block
    if queue.device.host_memory and not block.accesses and block.allocation.host:
        np.copyto(block.host_array(view.layout), values)
    else:
        transfer.upload(unhindered(queue), view, values)
    return view


def clone(src: View, device: DeviceState) -> View:
    """A contiguous copy on any device."""
    src.storage.check_live("the array")
    view = empty(queue_on(device), dense(src.layout.shape, src.layout.dtype))
    source = src.storage.home(device)
    queue = transfer.reading_queue(src, source)
    if not (queue.held or queue.ready) and source is not device:
        queue = unhindered(queue_on(device))
    transfer.copy(queue, view, src)
    if queue.held:
        scheduler.submit(Arrival(queue, view.storage))
    return view


def host_array(obj: Any, dtype: Any) -> NDArray[Any]:
    """Host values in a type that a device can hold."""
    if isinstance(obj, RawMemory):
        obj = transfer.read(view_of(obj), FOREVER)
    values = moves.to_numpy(obj, None if dtype is None else check_dtype(dtype))
    return values.astype(check_dtype(values.dtype), copy=False)

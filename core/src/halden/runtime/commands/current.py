"""The current device and queue of each thread and asyncio task."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, cast

from halden.runtime.base import fork
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.interrupts import WeakTable
from halden.runtime.base.waiting import FOREVER, Deadline, this_thread
from halden.runtime.commands import opening
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.scheduler import wait_for_queue


class QueueHandle:
    """The base of `Queue`."""

    __slots__ = ("__weakref__", "_state")

    def __init__(self, state: QueueState) -> None:
        self._state = state


#: Its thread or task, since child tasks inherit it, then the device and queue that are in use.
_scope: ContextVar[tuple[Any, Any, Any]] = ContextVar("halden.scope", default=(None, None, None))
_get_scope = _scope.get
_task_queues: WeakTable[object, dict[DeviceState, QueueHandle]] = WeakTable()
_running_loop = asyncio._get_running_loop


def owner() -> object:
    loop = _running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return this_thread.queues if task is None else task


def chosen_device() -> DeviceState | None:
    return cast("DeviceState | None", _get_scope()[1])


def device() -> DeviceState:
    return chosen_device() or opening.default_device()


def handle() -> QueueHandle:
    """The current queue."""
    queue: QueueHandle
    holder, chosen, queue = _get_scope()
    if holder is not owner():
        queue = own_queue(device())
        _scope.set((owner(), chosen, queue))
    return queue


def state_of(queue: Any) -> QueueState:
    """For a `queue=` argument, where None is the current queue."""
    if queue is None:
        return handle()._state
    if not isinstance(queue, QueueHandle):
        raise TypeError(f"queue must be a Queue, not {queue!r}")
    return queue._state


def handle_on(target: DeviceState) -> QueueHandle:
    """The current queue if it is on `target`, or else this thread's or task's own queue there."""
    queue: QueueHandle
    holder, _, queue = _get_scope()
    return queue if holder is owner() and queue._state.device is target else own_queue(target)


def queue_on(target: DeviceState) -> QueueState:
    return handle_on(target)._state


def own_queue(target: DeviceState) -> QueueHandle:
    me = owner()
    table = me if isinstance(me, dict) else _task_queues.setdefault(me, {})
    queue: QueueHandle | None = table.get(target)
    if queue is None:
        queue = table[target] = target.public.queue()
        if this_thread.host_call is not None:
            this_thread.host_call.inner_queues.append(state_of(queue))
    return queue


def synchronize(timeout: float | None = None) -> None:
    """Waits for the current queue, and raises the first error of its work."""
    wait_for_queue(handle()._state, FOREVER if timeout is None else Deadline(timeout))


def made_current(queue: QueueHandle, value: object) -> Iterator[object]:
    """The body of a context manager that gives `value`."""
    previous = _get_scope()
    try:
        _scope.set((owner(), queue._state.device, queue))
        yield value
    finally:
        _scope.set(previous)


@contextlib.contextmanager
def fresh_queues(target: DeviceState) -> Iterator[None]:
    """For a host call, whose thread must not pass queues, or their errors, to the next call."""
    previous = this_thread.queues, _get_scope()
    this_thread.queues = {}
    _scope.set((None, target, None))
    try:
        yield
    finally:
        this_thread.queues = previous[0]
        _scope.set(previous[1])


def _reset_in_child() -> None:
    this_thread.queues = {}
    _task_queues.clear()


fork.in_child(_reset_in_child)

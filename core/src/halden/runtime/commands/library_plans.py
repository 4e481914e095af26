"""Asks a device's libraries for plans, and keeps them for each queue.

Queues that share a stream share each library's handles, so there are never more of those than
streams. A queue holds its plans, a plan holds its library, and each is closed once it is dropped.
"""

import functools
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from halden.backend.libraries import HostPlan, Library, Operand, Plan, StreamPlan
from halden.locks import guard_lock
from halden.runtime.base import fork
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import Label
from halden.runtime.base.layout import Layout, dense
from halden.runtime.base.registry import OfferedLibrary
from halden.runtime.commands import routine_signatures
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.stream_state import StreamState

#: For each queue: all plans, and those among them that own something native.
MAX_PLANS, MAX_OWNING_PLANS = 512, 32
#: No library is told more of an address than its remainder by this.
ALIGNMENT = 16


class _OpenLibrary:
    def __init__(self, library: Library) -> None:
        self.library = library


_open: dict[tuple[StreamState, OfferedLibrary], weakref.ref[_OpenLibrary]] = {}
_open_lock = guard_lock(threading.RLock())
fork.renew_in_child(_open_lock)


def _open_on(stream: StreamState, offered: OfferedLibrary) -> _OpenLibrary:
    with _open_lock:
        found = _open[stream, offered]() if (stream, offered) in _open else None
        if found is None:
            device = stream.device
            found = _OpenLibrary(device.call(offered.factory, device.native, stream.native))
            after_last_use(device, found, found.library.close)
            _open[stream, offered] = weakref.ref(found)
        return found


class PlannedCall:
    """A plan, with all that its calls share. `plan` is None if every library has declined."""

    def __init__(self, name: str, plan: Plan | None, label: Label, owner: object) -> None:
        self.plan, self.label, self._owner = plan, label, owner
        formals = routine_signatures.formals_of(name)
        self.modes = [formal.mode for formal in formals]
        self.names = [f"{name}: {formal.name}" for formal in formals]
        self.workspace: Layout | None = None
        #: If it goes straight to the stream, as a kernel does.
        self.launch: Any = None
        self.close = None
        if isinstance(plan, StreamPlan):
            self.workspace = dense(plan.workspace, "uint8") if plan.workspace else None
            self.launch, self.close = None if plan.blocks else plan.launch, plan.close


def offering(device: DeviceState, routine: str) -> list[OfferedLibrary]:
    """The libraries that have a routine and can be loaded, in the order in which they are asked."""
    routine_signatures.formals_of(routine)
    return [each for each in device.libraries if each.has(routine) and each.load() is None]


class PlanCache:
    """One queue's plans. The oldest make way for new ones."""

    def __init__(self, stream: StreamState) -> None:
        self._stream = stream
        self.known: dict[Any, PlannedCall] = {}
        self._libraries: dict[OfferedLibrary, _OpenLibrary] = {}

    def learn(
        self,
        key: Any,
        name: str,
        layouts: Sequence[Layout],
        addresses: Sequence[int],
        options: Mapping[str, Any],
    ) -> PlannedCall:
        routine_signatures.check(name, layouts, options)
        routine = self._plan(name, list(map(_operand, layouts, addresses)), options)
        known = self.known.copy()
        owning = [old for old, each in known.items() if each.close and routine.close]
        for old in owning[: 1 - MAX_OWNING_PLANS] + list(known)[: 1 - MAX_PLANS]:
            self.known.pop(old, None)
        self.known[key] = routine
        return routine

    def _plan(self, name: str, operands: list[Any], options: Mapping[str, Any]) -> PlannedCall:
        device = self._stream.device
        for offered in offering(device, name) if all(operands) else ():
            if offered not in self._libraries:
                self._libraries[offered] = _open_on(self._stream, offered)
            opened = self._libraries[offered]
            ask = functools.partial(getattr(opened.library, name), *operands, **options)
            plan = device.call(ask)
            if plan is None:
                continue
            if not isinstance(plan, StreamPlan | HostPlan):
                raise TypeError(f"{offered.name}.{name} must give a plan or None, not {plan!r}")
            formals = routine_signatures.formals_of(name)
            args = {
                formal.name: f"{operand.dtype} {operand.shape}"
                for formal, operand in zip(formals, operands, strict=False)
            }
            routine = PlannedCall(
                name, plan, Label("library", f"{offered.name}.{name}", args), opened
            )
            if routine.close:
                after_last_use(device, routine, functools.partial(_close, routine.close, opened))
            return routine
        return PlannedCall(name, None, Label("library", name), None)


def _close(close: Any, opened: _OpenLibrary) -> None:
    """Holding the library until now keeps it open for longer than its plans."""
    close()


def _operand(layout: Layout, address: int) -> Operand | None:
    """None for what no library could take."""
    itemsize = layout.dtype.itemsize
    if not layout.size or math.gcd(address, itemsize, *layout.strides) != itemsize:
        return None
    strides = tuple(stride // itemsize for stride in layout.strides)
    return Operand(layout.shape, strides, layout.dtype, math.gcd(address, ALIGNMENT))

"""Other libraries' arrays as the arguments of one call, in order with that library both ways."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from halden.runtime.base.element_types import check_dtype
from halden.runtime.base.layout import Layout, dense
from halden.runtime.base.mapped import host_bytes
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import current, importing, moves, transfer
from halden.runtime.commands.arguments import ScalarSlot
from halden.runtime.commands.variant import Formal
from halden.runtime.memory import foreign_streams, producers
from halden.runtime.memory.elements import HOST, Memory, RawMemory, is_foreign, view_of
from halden.runtime.memory.foreign_streams import foreign_use, join
from halden.runtime.memory.pool import allocate
from halden.runtime.memory.producers import current_stream, plain_view
from halden.runtime.ordering.issue import Issued, wait
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, View


class Borrowed:
    """Puts views in the place of the foreign arrays among `values`, whose positions have `names`.

    Unless it is for a launch, those on the host become NumPy arrays instead.
    """

    __slots__ = ("_copies", "_handles", "_hosts", "_mutable", "_queue", "_values", "owners")

    def __init__(
        self, queue: QueueState, values: list[Any], names: dict[int, str], for_launch: bool = True
    ) -> None:
        self._queue, self._values = queue, values
        #: The arrays whose views do not keep them alive.
        self.owners: list[object] = []
        #: The arrays on the host by position, and the positions of those that were copied.
        self._hosts: dict[int, Any] = {}
        self._copies: list[int] = []
        #: The views that their libraries can change, and the streams that must wait for us.
        #: None among those is one that is not known, for which the host must wait instead.
        self._mutable: list[View] = []
        self._handles: list[Any] = []
        for number in names:
            value = values[number]
            if for_launch and self._use_in_place(number, value):
                continue
            try:
                value = values[number] = self._convert(value, names[number])
            except BufferError as error:
                raise BufferError(f"{names[number]}: {error}") from error
            if for_launch and isinstance(value, np.ndarray):
                self._hosts[number] = value = moves.to_numpy(value)
                if not self._use_in_place(number, value):
                    self._copies.append(number)
        if self._copies:
            hosts = {n: self._convert(host, names[n]) for n, host in self._hosts.items()}
            for number, view in _upload_all(queue, hosts, self._copies, names).items():
                values[number] = view
                if number not in self._copies:  # It overlaps one that had to be copied.
                    self._copies.append(number)

    def give_back(self, work: Issued, formals: list[Formal]) -> None:
        """Makes the libraries' later work follow ours. For arrays on the host, it waits."""
        if not isinstance(work, int) or None in self._handles:
            self.hand_over()
        elif self._handles:
            join(self._queue.stream, self._handles, False)
        if self._hosts:
            wait(self._queue, work, FOREVER)
            self.owners.clear()
            for number in self._copies:
                if formals[number].mode:
                    values = transfer.download(self._queue, self._values[number], FOREVER)
                    np.copyto(self._hosts[number], values)

    def hand_over(self) -> None:
        """Makes the libraries' later work follow all of ours on their arrays, on any queue."""
        if self._mutable:
            uses = [foreign_use(view, READ) for view in self._mutable]
            handles = None if None in self._handles else self._handles
            foreign_streams.hand_over(self._queue, uses, handles)

    def _use_in_place(self, number: int, value: Any) -> bool:
        view: Any = plain_view(self._queue.device, value)
        if view is None:
            return False
        self._values[number] = view
        self.owners.append(value)
        if view.storage.on_host:
            self._hosts[number] = value
        else:
            self._note_mutable(value, view, True)
        return True

    def _convert(self, value: Any, name: str) -> Any:
        """Goes through DLPack, or the CUDA array interface. What has neither stays as it is."""
        device = self._queue.device
        if isinstance(value, ScalarSlot):
            raise TypeError(f"{name} is a slot, which only its own command buffer can record")
        if not is_foreign(value):
            return value
        if producers.place_of(value) == HOST:
            return importing.to_numpy(value)
        home = importing.device_of(value, device)
        if home is not device:
            raise ValueError(
                f"{name} is on {home.uri} but the queue is on {device.uri}; copy it with "
                f"hal.array(x, device={device.uri!r}), or call inside hal.use({home.uri!r})"
            )
        view = importing.for_stream(value, self._queue.stream)
        if not producers.is_immutable(value):
            self._note_mutable(value, view, False)
        return view

    def _note_mutable(self, value: Any, view: View, follow: bool) -> None:
        self._mutable.append(view)
        handle = current_stream(value) if self._queue.device.native_streams else None
        if handle not in self._handles:
            self._handles.append(handle)
            if follow and handle is not None:
                join(self._queue.stream, [handle], True)


def copy(queue: QueueState, dst: Any, src: Any) -> None:
    """Copies between our arrays and buffers, or foreign arrays on a device."""
    raw = isinstance(dst, RawMemory) or isinstance(src, RawMemory)
    if isinstance(dst, Memory) and isinstance(src, Memory):
        moves.check_copy(view_of(dst), view_of(src), raw)
        transfer.copy(queue, view_of(dst), view_of(src))
        return
    with anywhere(dst, "dst") as to, anywhere(src, "src") as source:
        moves.check_copy(to, source, raw)
        transfer.copy(queue, to, source)


@contextlib.contextmanager
def anywhere(value: Any, name: str = "the array") -> Iterator[View]:
    """Our array, or a foreign one on a device, for work on any queues and devices."""
    if not producers.is_on_device(value):
        yield view_of(value, name)
        return
    device = importing.device_of(value, None)
    view = importing.for_all_queues(value, current.queue_on(device).stream)
    yield view
    if not producers.is_immutable(value):
        handle = current_stream(value) if device.native_streams else None
        queue = transfer.reading_queue(view, device)
        foreign_streams.hand_over(queue, [foreign_use(view)], None if handle is None else [handle])


def _upload_all(
    queue: QueueState, hosts: dict[int, NDArray[Any]], wanted: Sequence[int], names: dict[int, str]
) -> dict[int, View]:
    """Copies of the wanted arrays. Those that overlap on the host overlap in the same way."""
    views: dict[int, View] = {}
    for group in _overlapping(hosts):
        if set(group).isdisjoint(wanted):
            continue
        arrays = [hosts[number] for number in group]
        types = [check_dtype(array.dtype) for array in arrays]
        if len(group) == 1:
            views[group[0]] = _upload(queue, arrays[0].astype(types[0], copy=False))
            continue
        if [array.dtype for array in arrays] != types:
            raise ValueError(
                f"{names[group[0]]} overlaps another argument, and one is byte-swapped; pass a copy"
            )
        low, high = byte_bounds(arrays[0])[0], max(byte_bounds(array)[1] for array in arrays)
        padding = np.zeros(low % 8, np.uint8)
        whole = _upload(queue, np.concatenate([padding, host_bytes(low, high - low)]))
        for number, array, dtype in zip(group, arrays, types, strict=True):
            offset = array.ctypes.data - low + padding.size
            layout = Layout(array.shape, array.strides, dtype, offset)
            views[number] = View(whole.storage, offset, layout)
    for number, view in views.items():
        views[number] = view.alias()
        views[number].storage.readonly = not hosts[number].flags.writeable
    return views


def _upload(queue: QueueState, values: NDArray[Any]) -> View:
    view = allocate(queue.device, "device", dense(values.shape, values.dtype), queue.stream)
    transfer.upload(queue, view, values)
    return view


def _overlapping(hosts: dict[int, NDArray[Any]]) -> list[list[int]]:
    """Each group is in order of address."""
    groups: list[list[int]] = []
    end = 0
    for number in sorted(hosts, key=lambda n: byte_bounds(hosts[n])):
        low, high = byte_bounds(hosts[number])
        if not hosts[number].size:
            groups.insert(0, [number])
            continue
        if low >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, high)
    return groups

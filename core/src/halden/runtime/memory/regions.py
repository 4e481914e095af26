"""Finds the block for an address that another library gives, so that aliases stay in order.

Memory that we exported leads back to its own block. All other memory of one place shares one
block that starts at address zero, so imports that overlap in any way conflict as views do.
"""

import bisect
import operator
from collections import defaultdict

from halden.backend import Allocation
from halden.runtime.base import fork
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.process import LOCK, locked
from halden.runtime.memory.elements import HOST, Elements, Place
from halden.runtime.ordering.cleanup import keeping
from halden.runtime.ordering.storage import Block, KeepAlive, ReleaseNotice, Storage, View

_start = operator.attrgetter("block.address")


class ImportedStorage(Storage):
    __slots__ = ("on_host", "unflagged")
    on_host: bool
    #: Its producer set no read-only flag, though we may treat it as read-only.
    unflagged: bool


class _Space:
    """The addresses of one place. Methods need the scheduler lock."""

    def __init__(self) -> None:
        self.foreign: Block = Block(Allocation(0, 1 << 62, "device"))
        #: In order of address. A notice is dead once its block is released.
        self._exports: list[ReleaseNotice] = []
        self._room = 64

    def add_export(self, notice: ReleaseNotice) -> None:
        if len(self._exports) > self._room:
            self._exports = [known for known in self._exports if known() is not None]
            self._room = 64 + 2 * len(self._exports)
        bisect.insort(self._exports, notice, key=_start)

    def find_export(self, device: DeviceState, low: int, high: int) -> ImportedStorage | None:
        for at in range(bisect.bisect_right(self._exports, low, key=_start) - 1, -1, -1):
            block, keep_alive = self._exports[at].block, self._exports[at]()
            if keep_alive is not None:
                inside = high <= block.address + block.allocation.nbytes
                return ImportedStorage(device, block, keep_alive) if inside else None
            del self._exports[at]
        return None


_spaces: defaultdict[Place, _Space] = defaultdict(_Space)
#: Views of the arrays that calls have borrowed, since a loop passes the same ones again and again.
known_views: dict[object, View] = {}
_MAX_KNOWN = 256
_FOR_GOOD = KeepAlive()
fork.in_child(_spaces.clear)


def note_export(place: Place, block: Block) -> None:
    """The caller keeps the block alive."""
    with locked():
        if block.notice is not None and not block.exported:
            _spaces[place].add_export(block.notice)
            known_views.clear()  # Its addresses may have been another library's before.
            block.exported = True


def borrowed_view(device: DeviceState, elements: Elements, key: object) -> View:
    """For memory that the caller keeps valid. Unless it is ours, it joins the `known_views`."""
    with locked():
        view = import_view(device, elements, False, _FOR_GOOD)
        if len(known_views) >= _MAX_KNOWN:
            known_views.clear()
        if view.storage.keep_alive is _FOR_GOOD:
            known_views[key] = view
    return view


def import_view(
    device: DeviceState, elements: Elements, immutable: bool, keep_alive: KeepAlive | None = None
) -> View:
    """By default, the owner of the elements lives until our last work on them has finished."""
    low, high = elements.address + elements.layout.low, elements.address + elements.layout.high
    with LOCK:
        space = _spaces[elements.place]
        storage = space.find_export(device, low, high)
    if storage is None:
        keep_alive = keep_alive or keeping(device, elements.owner, space.foreign, low, high)
        storage = ImportedStorage(device, space.foreign, keep_alive)
    storage.readonly = immutable or not elements.is_writable()
    storage.unflagged, storage.on_host = not elements.readonly, elements.place == HOST
    return View(storage, elements.address - storage.block.address, elements.layout)

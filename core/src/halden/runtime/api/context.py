"""Groups of devices that share arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halden.records import DeviceInfo, MigrationStats
from halden.runtime.api.array import Array
from halden.runtime.api.device import Device, device
from halden.runtime.base.element_types import check_dtype, scalar_bytes
from halden.runtime.base.layout import Layout, dense
from halden.runtime.base.process import locked
from halden.runtime.commands import creation
from halden.runtime.commands.opening import devices, open_device
from halden.runtime.commands.residency import Residency, SharedStorage, Traffic
from halden.runtime.ordering.storage import View


class Context:
    """Devices whose arrays move to wherever they are used.

    By default it holds every device of the current driver. A list may mix drivers.
    """

    def __init__(self, devices: Iterable[str | Device | DeviceInfo] | None = None) -> None:
        self._devices = tuple(dict.fromkeys(_resolve(devices)))
        if not self._devices:
            raise ValueError("a context needs at least one device")
        self._traffic = Traffic()

    def __repr__(self) -> str:
        return f"<Context of {', '.join(member.uri for member in self._devices)}>"

    @property
    def devices(self) -> tuple[Device, ...]:
        return self._devices

    def array(self, obj: Any, dtype: DTypeLike | None = None) -> Array:
        """A copy of host values, as they are now. No device has storage for it until it is used."""
        values = np.array(creation.host_array(obj, dtype), order="C")
        return self._make(dense(values.shape, values.dtype), values.reshape(-1).view(np.uint8))

    def empty(self, shape: Any, dtype: DTypeLike = "float64") -> Array:
        return self._make(dense(shape, dtype), None)

    def zeros(self, shape: Any, dtype: DTypeLike = "float64") -> Array:
        return self._make(dense(shape, dtype), b"\0")

    def full(self, shape: Any, value: Any, dtype: DTypeLike | None = None) -> Array:
        checked = check_dtype(np.asarray(value).dtype if dtype is None else dtype)
        return self._make(dense(shape, checked), scalar_bytes(value, checked))

    def stats(self) -> MigrationStats:
        """The bytes that have migrated so far."""
        with locked():
            traffic = self._traffic
            return MigrationStats(traffic.moved, traffic.uploaded, traffic.evicted)

    def _make(self, layout: Layout, initial: NDArray[np.uint8] | bytes | None) -> Array:
        states = [open_device(member) for member in self._devices]
        residency = Residency(states, layout.nbytes, initial, self._traffic)
        return Array(View(SharedStorage(self, residency), 0, layout))


def _resolve(wanted: Iterable[str | Device | DeviceInfo] | None) -> list[Device]:
    if isinstance(wanted, str):
        raise TypeError(f"devices must be a list, such as [{wanted!r}]")
    if wanted is not None:
        return [device(entry) for entry in wanted]
    present = device()
    listed = devices(present.info.driver)
    others = [device(info) for info in listed if info.uri != present.info.uri]
    return sorted([present, *others], key=lambda member: member.info.ordinal)

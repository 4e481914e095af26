"""The part of a device that is the same for every vendor."""

from __future__ import annotations

import math

from halden.backend.interfaces import Binary, Device, KernelFunction, Stream
from halden.backend.streams.event import EventPool, poll
from halden.backend.streams.kernel import ModuleKernel
from halden.backend.streams.stream import NativeStream
from halden.backend.streams.transfers import Transfers
from halden.backend.streams.vendor import Vendor
from halden.compiler.signature import KernelInfo
from halden.records import DeviceInfo, Priority


class StreamDevice(Device):
    """A complete device over a `Vendor`. A subclass adds `load` and `compile`."""

    def __init__(self, info: DeviceInfo, vendor: Vendor) -> None:
        self.info = info
        self.vendor = vendor
        # Loading a module can wait for running kernels, so it cannot be left to a command.
        self.transfers = Transfers(vendor)
        self.events = {timed: EventPool(vendor, timed) for timed in (False, True)}
        # It runs no work, so what it allocates and frees takes effect at once.
        self._memory_stream = vendor.create_stream("normal")
        self._peers: dict[Device, bool] = {}

    def create_stream(self, priority: Priority) -> Stream:
        return NativeStream(self, self.vendor.create_stream(priority), owned=True)

    def wrap_stream(self, handle: int) -> Stream:
        return NativeStream(self, self.vendor.adopt_stream(handle), owned=False)

    def wait_idle(self) -> None:
        self.vendor.wait_idle()

    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        return ModuleKernel(self.vendor, binary, info)

    def can_copy_from(self, peer: Device) -> bool:
        if peer not in self._peers:
            self._peers[peer] = (
                isinstance(peer, StreamDevice)
                and peer.info.driver == self.info.driver
                and (peer is self or self.vendor.enable_peer(peer.vendor))
            )
        return self._peers[peer]

    def allocate(self, nbytes: int) -> int:
        """Device memory that any stream can use at once."""
        address = self.vendor.allocate_device(max(nbytes, 1), self._memory_stream)
        try:
            self._settle()
        except KeyboardInterrupt:
            self.free(address)
            raise
        return address

    def free(self, address: int) -> None:
        self.vendor.free_device(address, self._memory_stream)

    def trim(self) -> None:
        self._settle()
        self.vendor.trim_pool()

    def _settle(self) -> None:
        poll(self.vendor.stream_done, self._memory_stream, math.inf)

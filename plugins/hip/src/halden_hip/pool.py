"""A device's own stream-ordered pool. The core caches blocks and enforces the limit."""

from __future__ import annotations

import contextlib
import ctypes
import functools

from halden_hip import runtime


class Pool:
    """It sets no `maxSize`, which HIP compares with the most that a pool has ever held."""

    def __init__(self, ordinal: int) -> None:
        api = runtime.load()
        self._hip = hip = api.hip
        self._call = functools.partial(api.call_on, ordinal)
        properties = hip.hipMemPoolProps()
        properties.allocType = hip.hipMemAllocationType.hipMemAllocationTypePinned
        properties.location.type = hip.hipMemLocationType.hipMemLocationTypeDevice
        properties.location.id = ordinal
        self._handle = self._call(hip.hipMemPoolCreate, properties)
        #: The address, size and stream of blocks that were too large for a request. Freeing one
        #: at once would wait for its earlier release, behind whatever shares the hardware queue.
        self._set_aside: list[tuple[int, int, int]] = []

    def allocate(self, nbytes: int, stream: int) -> int:
        """HIP never splits a free block, and would spend a huge one on a tiny request."""
        if self._set_aside and not self._hip.hipStreamQuery(stream)[0]:
            self._free_set_aside()
        self._call(self._hip.hipMemPoolTrimTo, self._handle, 0)
        # A trim spares blocks whose release has yet to pass through the stream.
        spared = self._unused_bytes()
        while True:
            block = self._call(self._hip.hipMallocFromPoolAsync, nbytes, self._handle, stream)
            size = self._call(self._hip.hipMemGetAddressRange, block)[1] if spared > 0 else 0
            if size <= nbytes + nbytes // 8 or size > spared:
                return int(block)
            self._set_aside.append((int(block), size, stream))
            spared -= size

    def free(self, address: int, stream: int) -> None:
        self._call(self._hip.hipFreeAsync, address, stream)

    def trim(self) -> None:
        for stream in self._free_set_aside():
            self._call(self._hip.hipStreamSynchronize, stream)
        self._call(self._hip.hipMemPoolTrimTo, self._handle, 0)

    def idle_bytes(self) -> int:
        return self._unused_bytes() + sum(size for _, size, _ in list(self._set_aside))

    def share_with(self, ordinal: int) -> None:
        """Maps the pool's blocks, present and future, for another device."""
        access = self._hip.hipMemAccessDesc()
        access.location.type = self._hip.hipMemLocationType.hipMemLocationTypeDevice
        access.location.id = ordinal
        access.flags = self._hip.hipMemAccessFlags.hipMemAccessFlagsProtReadWrite
        self._call(self._hip.hipMemPoolSetAccess, self._handle, access, 1)

    def _free_set_aside(self) -> set[int]:
        """Gives the streams that it freed on."""
        streams = set()
        with contextlib.suppress(IndexError):
            while True:
                address, _, stream = self._set_aside.pop()
                self.free(address, stream)
                streams.add(stream)
        return streams

    def _unused_bytes(self) -> int:
        return self._attribute("ReservedMemCurrent") - self._attribute("UsedMemCurrent")

    def _attribute(self, name: str) -> int:
        value = ctypes.c_uint64()
        attribute = self._hip.hipMemPoolAttr[f"hipMemPoolAttr{name}"]
        self._call(
            self._hip.hipMemPoolGetAttribute, self._handle, attribute, ctypes.addressof(value)
        )
        return value.value

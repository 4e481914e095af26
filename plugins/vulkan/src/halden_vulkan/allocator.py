"""Carves allocations out of a few large blocks, each one VkDeviceMemory under one VkBuffer.

Drivers allow as few as 4,096 native allocations and make them slowly.
"""

from __future__ import annotations

import bisect
import ctypes
import threading
from collections.abc import Iterable, Sequence
from operator import attrgetter

import attrs

from halden.backend import Allocation, Allocator, MemoryKind, OutOfMemoryError, guard_lock
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import MEMORY_BUDGET, Adapter
from halden_vulkan.api import Commands, argument, chain

#: What the core expects, and the most that Vulkan lets `nonCoherentAtomSize` be. No two
#: allocations share such a piece of a block, so flushing one cannot disturb another.
ALIGNMENT = 256
BLOCK_BYTES = {"device": 64 << 20, "pinned": 16 << 20, "mapped": 4 << 20}

_LOCAL = vk.MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT = vk.MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    vk.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.BUFFER_USAGE_TRANSFER_DST_BIT
    | vk.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


def choose_memory_type(types: Sequence[tuple[int, int]], allowed: int, memory: MemoryKind) -> int:
    """The best of the memory types, given as flags and heap size, whose bit `allowed` has.

    The host reads uncached memory very slowly, and a discrete GPU's host-visible window may be
    small. Mapped memory is coherent, since kernels report through it.
    """

    def merit(index: int) -> tuple[int, ...]:
        flags, heap_size = types[index]
        if memory == "device":
            return flags & _LOCAL, heap_size, -(flags & _VISIBLE)
        return flags & _CACHED, flags & _COHERENT, -(flags & _LOCAL), heap_size

    needed = {"device": 0, "pinned": _VISIBLE, "mapped": _VISIBLE | _COHERENT}[memory]
    # Types with further flags are protected, lazily allocated or meant for debugging.
    ordinary = _LOCAL | _VISIBLE | _COHERENT | _CACHED
    candidates = [
        index
        for index, (flags, _) in enumerate(types)
        if allowed >> index & 1 and flags & needed == needed and not flags & ~ordinary
    ]
    return max(candidates, key=merit)


class FreeRanges:
    """The unused parts of a block, as sorted (start, end) pairs that do not touch.

    Each change is one list operation, so an interrupt cannot leave half of it done.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._ranges = [(0, size)]

    @property
    def unused(self) -> bool:
        return self._ranges == [(0, self._size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._ranges):
            if end - start >= size:
                self._ranges[index : index + 1] = [(start + size, end)] * (end - start > size)
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect.bisect(self._ranges, (start, end))
        if first > 0 and self._ranges[first - 1][1] == start:
            first -= 1
            start = self._ranges[first][0]
        if last < len(self._ranges) and self._ranges[last][0] == end:
            end = self._ranges[last][1]
            last += 1
        self._ranges[first:last] = [(start, end)]


@attrs.frozen(eq=False)
class Block:
    kind: MemoryKind
    memory: int
    buffer: int
    address: int
    size: int
    host: int | None
    coherent: bool
    #: Whether it holds many allocations, or was made for one.
    shared: bool
    free: FreeRanges
    #: `buffer`, for `HotCommands`.
    argument: object


@attrs.frozen
class _Placement:
    block: Block
    start: int
    size: int


class VulkanAllocator(Allocator):
    """All the memory of one device. Commands find their buffers through `locate`."""

    def __init__(self, api: Commands, adapter: Adapter) -> None:
        self._api = api
        self._adapter = adapter
        heaps = adapter.memory.memoryHeaps
        self._types = [
            (each.propertyFlags, heaps[each.heapIndex].size)
            for each in adapter.memory.memoryTypes[: adapter.memory.memoryTypeCount]
        ]
        # Guards the free ranges and changes to `_index`. No other lock is taken under it.
        self._lock = guard_lock(threading.Lock())
        # The blocks' addresses in order, and the blocks. The pair is replaced rather than changed,
        # so `block` needs no lock.
        self._index: tuple[list[int], list[Block]] = [], []

    @property
    def _blocks(self) -> list[Block]:
        return self._index[1]

    def _set_blocks(self, blocks: Iterable[Block]) -> None:
        ordered = sorted(blocks, key=attrgetter("address"))
        self._index = [block.address for block in ordered], ordered

    def block(self, address: int) -> Block:
        """The block that holds an address of a live allocation."""
        starts, blocks = self._index
        index = bisect.bisect(starts, address) - 1
        if index < 0 or address - starts[index] >= blocks[index].size:
            raise ValueError(f"address {address:#x} is in no allocation of {self._adapter.name}")
        return blocks[index]

    def locate(self, address: int) -> tuple[int, int]:
        """The VkBuffer that holds an address, and the offset into it."""
        block = self.block(address)
        return block.buffer, address - block.address

    def allocate(self, nbytes: int, memory: MemoryKind) -> Allocation:
        size = -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT
        if size + ALIGNMENT > self._adapter.max_buffer:
            raise OutOfMemoryError(
                f"{nbytes:,} bytes is more than the {self._adapter.max_buffer - ALIGNMENT:,} "
                f"that {self._adapter.name} allows in one allocation"
            )
        shared = size <= BLOCK_BYTES[memory] // 4
        with self._lock:
            for block in self._blocks if shared else ():
                if block.kind == memory and block.shared and (found := _place(block, size)):
                    return attrs.evolve(found, nbytes=nbytes)
        block = self._grow(size + ALIGNMENT, memory, shared)
        allocation = _place(block, size)
        assert allocation is not None
        with self._lock:
            self._set_blocks([*self._blocks, block])
        return attrs.evolve(allocation, nbytes=nbytes)

    def _grow(self, size: int, memory: MemoryKind, shared: bool) -> Block:
        try:
            return self._create(BLOCK_BYTES[memory] if shared else size, memory, shared)
        except OutOfMemoryError:
            self.trim()
        return self._create(size, memory, shared=False)

    def _create(self, size: int, kind: MemoryKind, shared: bool) -> Block:
        api, device = self._api, self._api.handle
        buffer = api.create(api.vkCreateBuffer, vk.BufferCreateInfo(size=size, usage=_USAGE))
        memory = 0
        try:
            needs = vk.MemoryRequirements()
            api.vkGetBufferMemoryRequirements(device, buffer, needs)
            index = choose_memory_type(self._types, needs.memoryTypeBits, kind)
            flags, heap_size = self._types[index]
            if needs.size > heap_size:
                raise OutOfMemoryError(f"{size:,} bytes do not fit a heap of {heap_size:,}")
            info = chain(
                vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index),
                vk.MemoryAllocateFlagsInfo(flags=vk.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
            )
            memory = api.create(api.vkAllocateMemory, info)
            api.vkBindBufferMemory(device, buffer, memory, 0)
            host = ctypes.c_void_p()
            if kind != "device":
                api.vkMapMemory(device, memory, 0, vk.WHOLE_SIZE, 0, ctypes.byref(host))
        except BaseException:
            api.vkDestroyBuffer(device, buffer, None)
            api.vkFreeMemory(device, memory, None)
            raise
        address = api.vkGetBufferDeviceAddress(device, vk.BufferDeviceAddressInfo(buffer=buffer))
        coherent = kind == "device" or bool(flags & _COHERENT)
        free = FreeRanges(size)
        hot = argument(ctypes.c_uint64(buffer))
        return Block(kind, memory, buffer, address, size, host.value, coherent, shared, free, hot)

    def free(self, allocation: Allocation) -> None:
        placement: _Placement = allocation.handle
        with self._lock:
            placement.block.free.give_back(placement.start, placement.size)
        if placement.block.free.unused:
            self._release(keep_spares=True)

    def trim(self) -> None:
        self._release(keep_spares=False)

    def _release(self, keep_spares: bool) -> None:
        """Frees the unused blocks, perhaps keeping a shared one of each kind."""
        with self._lock:
            unused = [block for block in self._blocks if block.free.unused]
            spares = {block.kind: block for block in unused if keep_spares and block.shared}
            unused = [block for block in unused if block not in spares.values()]
            self._set_blocks(block for block in self._blocks if block not in unused)
        for block in unused:
            self._api.vkDestroyBuffer(self._api.handle, block.buffer, None)
            self._api.vkFreeMemory(self._api.handle, block.memory, None)

    def available(self) -> int | None:
        adapter = self._adapter
        if MEMORY_BUDGET not in adapter.extensions:
            return None
        budget = vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
        query = chain(vk.PhysicalDeviceMemoryProperties2(), budget)
        adapter.api.vkGetPhysicalDeviceMemoryProperties2(adapter.handle, query)
        heap = adapter.main_heap
        return max(int(budget.heapBudget[heap] - budget.heapUsage[heap]), 0)

    def flush(self, allocation: Allocation, offset: int, nbytes: int) -> None:
        atoms = _atoms(allocation, offset, nbytes)
        self._api.vkFlushMappedMemoryRanges(self._api.handle, 1, atoms)

    def invalidate(self, allocation: Allocation, offset: int, nbytes: int) -> None:
        atoms = _atoms(allocation, offset, nbytes)
        self._api.vkInvalidateMappedMemoryRanges(self._api.handle, 1, atoms)


def _place(block: Block, size: int) -> Allocation | None:
    # A block's own address may be less aligned than those handed out.
    skew = -block.address % ALIGNMENT
    reserved = size + ALIGNMENT if skew else size
    start = block.free.take(reserved)
    if start is None:
        return None
    host = None if block.host is None else block.host + start + skew
    placement = _Placement(block, start, reserved)
    return Allocation(
        block.address + start + skew, size, block.kind, host, block.coherent, placement
    )


def _atoms(allocation: Allocation, offset: int, nbytes: int) -> vk.MappedMemoryRange:
    block: Block = allocation.handle.block
    start = allocation.address - block.address + offset
    first, end = start - start % ALIGNMENT, -(-(start + nbytes) // ALIGNMENT) * ALIGNMENT
    return vk.MappedMemoryRange(memory=block.memory, offset=first, size=end - first)

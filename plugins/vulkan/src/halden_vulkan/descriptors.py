"""Descriptor sets for precompiled shaders. They live as long as the commands that use them."""

import ctypes
from collections.abc import Sequence

from halden_vulkan import declarations as vk
from halden_vulkan.api import Commands, array
from halden_vulkan.pipelines import Layout

_POOL_SIZE = 256
_TYPES = (vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER)


class DescriptorPools:
    """The pools of one command buffer. Another is added whenever they are full."""

    def __init__(self, api: Commands) -> None:
        self._api = api
        self._pools: list[int] = []
        # Sets and descriptors are counted together, which can only overstate either.
        self._room = 0

    def write(self, layout: Layout, ranges: Sequence[tuple[int, int, int]]) -> list[int]:
        """New sets for `layout`, given a buffer, offset and size for each of its bindings."""
        if not layout.sets:
            return []
        api = self._api
        needed = len(layout.sets) + len(ranges)
        if needed > self._room:
            self._add_pool(max(needed, _POOL_SIZE))
        self._room -= needed
        sets = (ctypes.c_uint64 * len(layout.sets))()
        wanted = vk.DescriptorSetAllocateInfo(
            descriptorPool=self._pools[-1],
            descriptorSetCount=len(layout.sets),
            pSetLayouts=array(ctypes.c_uint64, layout.sets),
        )
        api.vkAllocateDescriptorSets(api.handle, wanted, sets)
        writes = [
            vk.WriteDescriptorSet(
                dstSet=sets[binding.set],
                dstBinding=binding.number,
                descriptorCount=1,
                descriptorType=binding.type,
                pBufferInfo=ctypes.pointer(vk.DescriptorBufferInfo(*where)),
            )
            for binding, where in zip(layout.bindings, ranges, strict=True)
        ]
        listed = array(vk.WriteDescriptorSet, writes)
        api.vkUpdateDescriptorSets(api.handle, len(writes), listed, 0, None)
        return list(sets)

    def _add_pool(self, size: int) -> None:
        info = vk.DescriptorPoolCreateInfo(
            maxSets=size,
            poolSizeCount=len(_TYPES),
            pPoolSizes=array(vk.DescriptorPoolSize, [(each, size) for each in _TYPES]),
        )
        self._pools.append(self._api.create(self._api.vkCreateDescriptorPool, info))
        self._room = size

    def reset(self) -> None:
        """Frees every set, and keeps one pool."""
        if self._pools:
            self._destroy(keep=1)
            self._api.vkResetDescriptorPool(self._api.handle, self._pools[0], 0)
            self._room = _POOL_SIZE

    def close(self) -> None:
        self._destroy(keep=0)

    def _destroy(self, keep: int) -> None:
        self._room = 0
        while len(self._pools) > keep:
            self._api.vkDestroyDescriptorPool(self._api.handle, self._pools.pop(), None)

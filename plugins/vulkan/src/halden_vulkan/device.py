"""An open VkDevice."""

import ctypes
import itertools
import logging
from collections.abc import Sequence

from halden.backend import (
    Binary,
    CommandBuffer,
    Device,
    DeviceInfo,
    DriverUnavailableError,
    Executable,
    Export,
    HalError,
    KernelFunction,
    KernelInfo,
    Priority,
    Recording,
    TileSupport,
)
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import Adapter
from halden_vulkan.api import Commands, array, chain
from halden_vulkan.command_buffer import NativeCommandBuffer
from halden_vulkan.context import Context
from halden_vulkan.kernel import VulkanKernel
from halden_vulkan.stream import VulkanStream
from halden_vulkan.timeline import Submitter, Timeline

#: The native queues to ask for, as far as the device has them.
_QUEUES: tuple[Priority, ...] = ("normal", "high", "low", "normal", "normal", "normal")
_WEIGHTS = {"low": 0.0, "normal": 0.5, "high": 1.0}


class VulkanDevice(Device):
    def __init__(self, adapter: Adapter, info: DeviceInfo) -> None:
        self.info = info
        self.adapter = adapter
        self._target = adapter.target()
        if ("SignedZeroInfNanPreserve", 32) not in adapter.float_controls():
            logging.getLogger("halden").warning(
                "%s (%s) does not promise to keep nans, infinities and negative zeros, so kernels "
                "that meet one may give any number", info.uri, info.name,
            )  # fmt: skip

        priorities = _QUEUES[: adapter.queue_count]
        if len(priorities) < 3:
            priorities = _QUEUES[:1] * len(priorities)
        api = _open(adapter, priorities)
        queues: dict[Priority, list[ctypes.c_void_p]] = {}
        for index, priority in enumerate(priorities):
            handle = ctypes.c_void_p()
            api.vkGetDeviceQueue(api.handle, adapter.family, index, handle)
            queues.setdefault(priority, []).append(handle)
        self._queues = {priority: itertools.cycle(each) for priority, each in queues.items()}

        self.context = Context(adapter, info, api)
        self.allocator = self.context.allocator
        self._submitter = Submitter()
        self._tile_support: TileSupport | None = None

    def create_stream(self, priority: Priority) -> VulkanStream:
        timeline = Timeline(self.context, next(self._queues[priority]), self._submitter)
        return VulkanStream(timeline, priority)

    def create_command_buffer(self, stream: VulkanStream, recording: Recording) -> CommandBuffer:
        return NativeCommandBuffer(self.context, stream, recording)

    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        return VulkanKernel(self.context, binary, info)

    def runs(self, target: str) -> int:
        return self._target.rank(target)

    def tile_support(self) -> TileSupport:
        # Threads that race here find the same units.
        if self._tile_support is None:
            from halden_vulkan.matrix_units import find_units

            units = find_units(self.context, lambda: self.create_stream("normal"))
            self._tile_support = TileSupport(matrix_units=units)
        return self._tile_support

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        # Most programs load no binaries, and need not import the SPIR-V checker.
        from halden_vulkan.executable import VulkanExecutable

        return VulkanExecutable(self.context, data, exports)

    def sample_executable(self) -> tuple[bytes, Export]:
        from halden_vulkan.spirv import sample

        return sample.build(), sample.EXPORT


def _open(adapter: Adapter, priorities: Sequence[Priority]) -> Commands:
    queues = vk.DeviceQueueCreateInfo(
        queueFamilyIndex=adapter.family,
        queueCount=len(priorities),
        pQueuePriorities=array(ctypes.c_float, [_WEIGHTS[each] for each in priorities]),
    )
    info = vk.DeviceCreateInfo(
        queueCreateInfoCount=1,
        pQueueCreateInfos=ctypes.pointer(queues),
        enabledExtensionCount=len(adapter.extensions),
        ppEnabledExtensionNames=array(ctypes.c_char_p, map(str.encode, adapter.extensions)),
    )
    handle = ctypes.c_void_p()
    try:
        adapter.api.vkCreateDevice(adapter.handle, chain(info, adapter.feature_chain), None, handle)
    except HalError as error:
        raise DriverUnavailableError(f"{adapter.name} could not be opened: {error}") from None
    return adapter.api.of_device(handle)

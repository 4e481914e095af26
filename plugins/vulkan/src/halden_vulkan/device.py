"""An open VkDevice."""

import ctypes
import itertools
from collections.abc import Sequence

from halden.backend import (
    Binary,
    CommandBuffer,
    Device,
    DeviceInfo,
    DeviceLostError,
    DriverUnavailableError,
    Executable,
    Export,
    HalError,
    KernelFunction,
    KernelInfo,
    Priority,
    Recording,
    Stream,
)
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import Adapter
from halden_vulkan.allocator import VulkanAllocator
from halden_vulkan.api import Commands, HotCommands, array, chain
from halden_vulkan.command_buffer import NativeCommandBuffer
from halden_vulkan.kernel import VulkanKernel
from halden_vulkan.pipelines import Pipelines
from halden_vulkan.stream import NativeQueue, Submitter, VulkanStream
from halden_vulkan.target import Target
from halden_vulkan.transfers import Transfers

#: The native queues to ask for, as far as the device has them.
_QUEUES: tuple[Priority, ...] = ("normal", "high", "low", "normal", "normal", "normal")
_WEIGHTS = {"low": 0.0, "normal": 0.5, "high": 1.0}


class VulkanDevice(Device):
    def __init__(self, adapter: Adapter, info: DeviceInfo) -> None:
        self.info = info
        self.adapter = adapter
        self.capabilities = adapter.capabilities()
        self.float_controls = adapter.float_controls()
        self._target = adapter.target()
        self._lost: str | None = None

        priorities = _QUEUES[: adapter.queue_count]
        if len(priorities) < 3:
            priorities = _QUEUES[:1] * len(priorities)
        self.api = _open(adapter, priorities)
        queues: dict[Priority, list[NativeQueue]] = {}
        for index, priority in enumerate(priorities):
            handle = ctypes.c_void_p()
            self.api.vkGetDeviceQueue(self.api.handle, adapter.family, index, handle)
            queues.setdefault(priority, []).append(NativeQueue(handle))
        self._queues = {priority: itertools.cycle(each) for priority, each in queues.items()}

        self.hot = HotCommands(self.api)
        self.allocator = VulkanAllocator(self.api, adapter)
        self.pipelines = Pipelines(self.api, adapter)
        self.transfers = Transfers(self.pipelines, Target.parse(info.target))
        self.submitter = Submitter()

    def create_stream(self, priority: Priority) -> Stream:
        return VulkanStream(self, next(self._queues[priority]))

    def create_command_buffer(self, stream: VulkanStream, recording: Recording) -> CommandBuffer:
        return NativeCommandBuffer(self, stream, recording)

    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        return VulkanKernel(self, binary, info)

    def runs(self, target: str) -> int:
        return self._target.rank(target)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        # Most programs load no binaries, and need not import the SPIR-V checker.
        from halden_vulkan.executable import VulkanExecutable

        return VulkanExecutable(self, data, exports)

    def lose(self, cause: HalError) -> DeviceLostError:
        """Marks the device as lost, and returns the error to raise. The first cause is kept."""
        self._lost = self._lost or f"{self.info.uri} was lost: {cause}"
        return DeviceLostError(self._lost)

    def check(self) -> None:
        if self._lost is not None:
            raise DeviceLostError(self._lost)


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

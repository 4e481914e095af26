"""halden's Vulkan backend: any GPU with a Vulkan 1.2 driver, and no vendor toolkit."""

from typing import Any

from halden.backend import (
    Allocator,
    CommandBuffer,
    Recording,
    RegisterAllocator,
    RegisterCommandBuffer,
    RegisterDeviceFactory,
    ReplayCommandBuffer,
    hookimpl,
)
from halden_vulkan.driver import VulkanDriver

API_VERSION = 1


def _allocator(device: Any) -> Allocator:
    allocator: Allocator = device.allocator
    return allocator


def _native_command_buffer(device: Any, stream: Any, recording: Recording) -> CommandBuffer:
    commands: CommandBuffer = device.create_command_buffer(stream, recording)
    return commands


@hookimpl
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    register(VulkanDriver())


@hookimpl
def halden_register_allocators(register: RegisterAllocator) -> None:
    register("vulkan", "blocks", _allocator)


@hookimpl
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    register("vulkan", "native", _native_command_buffer)
    register("vulkan", "stream", ReplayCommandBuffer)

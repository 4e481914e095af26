"""Finds the Vulkan loader's commands, and turns their failures into halden's errors."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

from halden.backend import DeviceLostError, HalError, OutOfMemoryError
from halden_vulkan import declarations as vk

_OUT_OF_MEMORY = (
    vk.ERROR_OUT_OF_HOST_MEMORY,
    vk.ERROR_OUT_OF_DEVICE_MEMORY,
    vk.ERROR_TOO_MANY_OBJECTS,
)


class VulkanError(HalError):
    """A command failed for a reason other than memory or a lost device."""


def failure(name: str, result: int) -> HalError:
    """The error for a negative VkResult from the named command."""
    message = f"{name} failed with {vk.RESULTS.get(result, f'VkResult {result}')}"
    if result in _OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    return DeviceLostError(message) if result == vk.ERROR_DEVICE_LOST else VulkanError(message)


def _checker(name: str) -> Callable[..., int]:
    def check(result: int, function: Any, arguments: Any) -> int:
        if result < 0:
            raise failure(name, result)
        return result

    return check


class Commands:
    """The commands of one instance or device, as attributes. Those that can fail are checked.

    Commands that record into a command buffer never block, so they keep the GIL: handing it to
    another thread would cost far more than the call.
    """

    def __init__(self, look_up: Callable[[Any, bytes], int | None], handle: Any) -> None:
        self._look_up = look_up
        self.handle = handle

    def address(self, name: str) -> int:
        address = self._look_up(self.handle, name.encode())
        if not address:
            raise VulkanError(f"the Vulkan driver does not offer {name}")
        return address

    def __getattr__(self, name: str) -> Any:
        if name not in vk.PROTOTYPES:
            raise AttributeError(name)
        result, *parameters = vk.PROTOTYPES[name]
        convention = ctypes.PYFUNCTYPE if name.startswith("Cmd", 2) else ctypes.CFUNCTYPE
        function: Any = convention(result, *parameters)(self.address(name))
        if result is ctypes.c_int32:
            function.errcheck = _checker(name)
        setattr(self, name, function)
        return function

    def bare(self, name: str, blocks: bool = False) -> Any:
        convention = ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE
        function: Any = convention(vk.PROTOTYPES[name][0])(self.address(name))
        function.argtypes = None
        return function

    def of_device(self, device: ctypes.c_void_p) -> "Commands":
        """The commands of a device of this instance, which bypass the loader's dispatch."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
        return Commands(prototype(self.address("vkGetDeviceProcAddr")), device)

    def create(self, command: Any, info: ctypes.Structure) -> int:
        """Calls one of the device's creating commands, and returns the new handle."""
        created = ctypes.c_uint64()
        command(self.handle, info, None, created)
        return created.value


class HotCommands:
    """What small commands call, without argument conversion, which is most of a call's cost.

    Handles and 64-bit numbers must be passed as ctypes objects, since a Python int goes as 32
    bits, and structures by reference. Those that are passed often go through `argument` first.
    The caller checks the results.
    """

    def __init__(self, api: Commands) -> None:
        self.begin = api.bare("vkBeginCommandBuffer")
        self.bind = api.bare("vkCmdBindPipeline")
        self.push = api.bare("vkCmdPushConstants")
        self.dispatch = api.bare("vkCmdDispatch")
        self.fill = api.bare("vkCmdFillBuffer")
        self.copy = api.bare("vkCmdCopyBuffer")
        self.update = api.bare("vkCmdUpdateBuffer")
        self.execute = api.bare("vkCmdExecuteCommands")
        self.barrier = api.bare("vkCmdPipelineBarrier")
        self.end = api.bare("vkEndCommandBuffer")
        self.submit = api.bare("vkQueueSubmit", blocks=True)
        self.wait = api.bare("vkWaitSemaphores", blocks=True)


def argument(handle: ctypes.c_void_p | ctypes.c_uint64) -> object:
    """A handle in the form that ctypes would otherwise make of it at every call."""
    return type(handle).from_param(handle.value)


def array(element: Any, values: Iterable[Any]) -> Any:
    listed = list(values)
    return (element * len(listed))(*listed)


def chain(first: vk.Tagged, *rest: vk.Tagged) -> Any:
    """Links structures through `pNext` and returns the first, which keeps the others alive."""
    previous = first
    for structure in rest:
        previous.pNext = ctypes.cast(ctypes.pointer(structure), ctypes.c_void_p)
        previous = structure
    return first


def listed(element: Any, command: Any, *arguments: Any) -> list[Any]:
    """The results of a command that is called once for their count and again for them."""
    count = ctypes.c_uint32()
    command(*arguments, count, None)
    results = array(element, (element() for _ in range(count.value)))
    command(*arguments, count, results)
    return list(results[: count.value])

"""Opens the Vulkan loader and finds the usable devices."""

import ctypes

from halden.backend import DriverUnavailableError, HalError
from halden.backend.loader import load_library
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import VULKAN_1_2, VULKAN_1_3, Adapter, version_text
from halden_vulkan.api import Commands, listed

_LOADER_NAMES = ("libvulkan.so.1", "libvulkan.1.dylib", "vulkan-1.dll")
_LOADER_CURE = "install libvulkan1 (Debian, Ubuntu) or vulkan-loader (Fedora)"
_DRIVER_CURE = (
    "install your GPU vendor's driver, or mesa-vulkan-drivers for AMD and Intel GPUs and for "
    "lavapipe, which needs no GPU"
)
_KIND_ORDER = ("discrete", "integrated", "software")


class Instance:
    """The process's VkInstance. `adapters` lists hardware first, and is never empty."""

    def __init__(self) -> None:
        loader = load_library("the Vulkan loader", _LOADER_NAMES, cure=_LOADER_CURE)
        look_up = loader.function(
            "vkGetInstanceProcAddr",
            result=ctypes.c_void_p,
            arguments=(ctypes.c_void_p, ctypes.c_char_p),
        )
        entry = Commands(look_up, None)
        version = ctypes.c_uint32(1 << 22)
        if look_up(None, b"vkEnumerateInstanceVersion"):
            entry.vkEnumerateInstanceVersion(version)
        if version.value < VULKAN_1_2:
            raise DriverUnavailableError(
                f"the Vulkan loader at {loader.path} is version {version_text(version.value)} "
                f"and halden needs 1.2; {_LOADER_CURE} in a newer version"
            )

        highest = min(version.value, VULKAN_1_3)
        application = vk.ApplicationInfo(pEngineName=b"halden", apiVersion=highest)
        handle = ctypes.c_void_p()
        api = Commands(look_up, handle)
        try:
            info = vk.InstanceCreateInfo(pApplicationInfo=ctypes.pointer(application))
            entry.vkCreateInstance(info, None, handle)
            found = listed(ctypes.c_void_p, api.vkEnumeratePhysicalDevices, handle)
            self.adapters = _usable([Adapter(api, each, highest) for each in found])
        except HalError as error:
            if handle:
                api.vkDestroyInstance(handle, None)
            if isinstance(error, DriverUnavailableError):
                raise
            reason = f"the Vulkan loader found no working driver ({error})"
            raise DriverUnavailableError(f"{reason}; {_DRIVER_CURE}") from None

        self.libraries = {"Vulkan loader": f"{version_text(version.value)} ({loader.path})"}
        self.libraries.update(adapter.driver for adapter in self.adapters)


def _usable(adapters: list[Adapter]) -> list[Adapter]:
    usable = [adapter for adapter in adapters if not adapter.lacks]
    if not usable:
        reasons = [f"{adapter.name} lacks {', '.join(adapter.lacks)}" for adapter in adapters]
        reason = "; ".join(reasons) or "the Vulkan loader lists no device"
        raise DriverUnavailableError(f"{reason}; {_DRIVER_CURE}")
    return sorted(usable, key=lambda adapter: _KIND_ORDER.index(adapter.kind))

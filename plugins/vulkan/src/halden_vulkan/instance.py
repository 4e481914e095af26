"""Creates the VkInstance and finds the usable devices."""

import ctypes

from halden.backend import DriverUnavailableError, HalError
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import VULKAN_1_2, VULKAN_1_3, Adapter, version_text
from halden_vulkan.api import Commands, array, listed
from halden_vulkan.loader import Provider, providers
from halden_vulkan.settings import TargetSetting

_KIND_ORDER = ("discrete", "integrated", "software")
_PORTABILITY = b"VK_KHR_portability_enumeration"


class Instance:
    """The process's VkInstance. `adapters` lists hardware first, and is never empty."""

    def __init__(self) -> None:
        setting = TargetSetting.read()
        reasons = []
        for provider in providers():
            try:
                self._connect(provider, setting)
                return
            except DriverUnavailableError as error:
                reasons.append(str(error))
        # The providers of one system share their cure, so only the last one gives it.
        earlier = [reason.removesuffix(f"; {provider.cure}") for reason in reasons[:-1]]
        raise DriverUnavailableError("; ".join([*earlier, reasons[-1]]))

    def _connect(self, provider: Provider, setting: TargetSetting) -> None:
        library = provider.load()
        look_up = library.function(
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
                f"{provider.title} at {library.path} is version {version_text(version.value)} "
                f"and halden needs 1.2 or newer; {provider.cure}"
            )

        highest = VULKAN_1_2 if "vulkan13" in setting.hidden.names else VULKAN_1_3
        highest = min(version.value, highest)
        handle = ctypes.c_void_p()
        api = Commands(look_up, handle)
        try:
            entry.vkCreateInstance(_instance_info(entry, highest), None, handle)
            found = listed(ctypes.c_void_p, api.vkEnumeratePhysicalDevices, handle)
            adapters = [Adapter(api, each, highest, setting) for each in found]
            self.adapters = _usable(adapters, provider)
        except HalError as error:
            if handle:
                api.vkDestroyInstance(handle, None)
            if isinstance(error, DriverUnavailableError):
                raise
            reason = f"{provider.title} found no working driver ({error})"
            raise DriverUnavailableError(f"{reason}; {provider.driver_cure}") from None

        self.libraries = {provider.label: f"{version_text(version.value)} ({library.path})"}
        self.libraries.update(adapter.driver for adapter in self.adapters)


def _instance_info(entry: Commands, version: int) -> vk.InstanceCreateInfo:
    application = vk.ApplicationInfo(pEngineName=b"halden", apiVersion=version)
    info = vk.InstanceCreateInfo(pApplicationInfo=ctypes.pointer(application))
    offered = listed(vk.ExtensionProperties, entry.vkEnumerateInstanceExtensionProperties, None)
    # The loader hides drivers such as MoltenVK unless it gets both the extension and the flag.
    if any(each.extensionName == _PORTABILITY for each in offered):
        info.flags = vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        info.enabledExtensionCount = 1
        info.ppEnabledExtensionNames = array(ctypes.c_char_p, [_PORTABILITY])
    return info


def _usable(adapters: list[Adapter], provider: Provider) -> list[Adapter]:
    usable = [adapter for adapter in adapters if not adapter.lacks]
    if not usable:
        reasons = [f"{adapter.name} lacks {', '.join(adapter.lacks)}" for adapter in adapters]
        reason = "; ".join(reasons) or f"{provider.title} lists no device"
        raise DriverUnavailableError(f"{reason}; {provider.driver_cure}")
    return sorted(usable, key=lambda adapter: _KIND_ORDER.index(adapter.kind))

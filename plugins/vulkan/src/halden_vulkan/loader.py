"""Where each operating system keeps Vulkan, and what to install when it is missing."""

import os
import re
import sys
from pathlib import Path

import attrs

from halden.backend.loader import Library, load_library


@attrs.frozen
class Provider:
    """A library that exports `vkGetInstanceProcAddr`."""

    #: Its row in `halden info`, and its name in a sentence.
    label: str
    title: str
    names: tuple[str, ...]
    #: What to do if the library is missing or too old, and if it offers no usable device.
    cure: str
    driver_cure: str
    folders: tuple[Path, ...] = ()

    def load(self) -> Library:
        return load_library(self.title, self.names, cure=self.cure, directories=self.folders)


def providers() -> list[Provider]:
    """The libraries to try on this operating system, in order."""
    loader = "Vulkan loader", "the Vulkan loader"
    system: str = sys.platform
    if system == "win32":
        cure = "install your GPU vendor's current driver, which includes Vulkan"
        return [Provider(*loader, ("vulkan-1.dll",), cure, cure)]
    if system == "darwin":
        cure = "install a current MoltenVK with `brew install molten-vk` or with the Vulkan SDK"
        folders = _macos_folders()
        # MoltenVK also works without the loader, which Homebrew packages apart from it.
        return [
            Provider(*loader, ("libvulkan.1.dylib",), cure, cure, folders),
            Provider("MoltenVK library", "MoltenVK", ("libMoltenVK.dylib",), cure, cure, folders),
        ]
    cure = "install libvulkan1 (Debian, Ubuntu) or vulkan-loader (Fedora)"
    driver_cure = (
        "install your GPU vendor's driver, or mesa-vulkan-drivers for AMD and Intel GPUs and for "
        "lavapipe, which needs no GPU"
    )
    # Android's loader has no version in its name.
    return [Provider(*loader, ("libvulkan.so.1", "libvulkan.so"), cure, driver_cure)]


def _macos_folders() -> tuple[Path, ...]:
    """The dynamic linker of current macOS searches none of these, not even /usr/local/lib."""
    chosen = (os.environ.get(name, "").strip() for name in ("VULKAN_SDK", "HOMEBREW_PREFIX"))
    sdks = sorted(
        Path(os.path.expanduser("~/VulkanSDK")).glob("*/macOS"),  # noqa: PTH111 (never raises)
        key=lambda sdk: [int(number) for number in re.findall(r"\d+", sdk.parent.name)],
        reverse=True,
    )
    prefixes = *filter(None, chosen), "/opt/homebrew", "/usr/local", *map(str, sdks)
    return tuple(dict.fromkeys(Path(prefix, "lib") for prefix in prefixes))

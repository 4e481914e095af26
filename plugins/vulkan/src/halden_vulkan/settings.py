"""The plugin's environment variables."""

import os
from pathlib import Path

import attrs

from halden.backend import DriverUnavailableError, HalError, UnsupportedError
from halden_vulkan.hiding import NAMES, Hidden
from halden_vulkan.target import Target


@attrs.frozen
class TargetSetting:
    """HALDEN_VULKAN_TARGET: an optional target, then "-name" for each feature to hide."""

    #: What kernels are compiled for. If empty, that is all that the device still has.
    target: str = ""
    hidden: Hidden = attrs.field(factory=Hidden)

    @classmethod
    def read(cls) -> "TargetSetting":
        typed = os.environ.get("HALDEN_VULKAN_TARGET", "")
        target, *names = "".join(typed.lower().split()).split("-")
        hideable = ", ".join(f"-{name}" for name in ("all", *NAMES))
        try:
            if target:
                Target.parse(target)
        except UnsupportedError as error:
            raise DriverUnavailableError(
                f"HALDEN_VULKAN_TARGET is {typed!r}: {error}; to hide features, add {hideable}"
            ) from None
        for name in names:
            if name != "all" and name not in NAMES:
                raise DriverUnavailableError(
                    f"HALDEN_VULKAN_TARGET is {typed!r}: {name!r} is not a feature that can be "
                    f"hidden; use any of {hideable}"
                )
        return cls(target, Hidden(frozenset(NAMES if "all" in names else names)))


def dump(name: str, code: bytes) -> None:
    """Writes a module into the folder that HALDEN_VULKAN_DUMP names, if it is set."""
    folder = os.environ.get("HALDEN_VULKAN_DUMP", "").strip()
    if not folder:
        return
    try:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(code)
    except (OSError, RuntimeError) as error:
        raise HalError(
            f"HALDEN_VULKAN_DUMP is {folder!r}, where no module can be written ({error}); "
            "name a folder that you can write to, or unset it"
        ) from None

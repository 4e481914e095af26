"""List the installed drivers with their libraries, devices and limits, or why they cannot run."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import attrs

import halden as hal
from halden import _build
from halden.records import DeviceInfo, DriverInfo

_Listing = list[tuple[DriverInfo, Sequence[DeviceInfo]]]
_BYTE_LIMITS = {"memory", "max_allocation", "shared_memory", "max_binding", "binding_alignment"}
_LABEL_WIDTH = 22


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    options = parser.parse_args(arguments)
    drivers = sorted(hal.drivers(), key=lambda driver: (not driver.available, driver.name))
    listing: _Listing = [
        (driver, hal.devices(driver.name) if driver.available else ()) for driver in drivers
    ]
    if options.json:
        print(json.dumps(_as_json(listing), indent=2))
    else:
        print(*_as_text(listing), sep="\n")
    return 0


def _default_device() -> tuple[str | None, str | None]:
    """Its URI, or else why there is none."""
    try:
        return hal.device().uri, None
    except (hal.HalError, ValueError) as error:
        return None, str(error)


def _as_json(listing: _Listing) -> dict[str, Any]:
    def record(device: DeviceInfo) -> dict[str, Any]:
        return {"uri": device.uri, **attrs.asdict(device), "features": sorted(device.features)}

    uri, reason = _default_device()
    return {
        "version": version("halden-core"),
        "build": _build.IN_USE,
        "build_reason": _build.REASON,
        "default_device": uri,
        "default_device_error": reason,
        "drivers": [
            {
                **attrs.asdict(driver),
                "libraries": dict(driver.libraries),
                "devices": [record(device) for device in devices],
            }
            for driver, devices in listing
        ],
    }


def _as_text(listing: _Listing) -> Iterator[str]:
    uri, reason = _default_device()
    # The rest of the reason is that of each driver, which follows.
    reason = reason and reason.partition("\n")[0]
    yield f"halden {version('halden-core')}; default device: {uri or f'none ({reason})'}"
    yield f"build: {_build.IN_USE}" + (f" ({_build.REASON})" if _build.REASON else "")
    yield ""
    rows = [("DRIVER", "PACKAGE", "STATUS", "DEVICES")]
    for driver, devices in listing:
        status = "available" if driver.available else "unavailable"
        uris = ", ".join(device.uri for device in devices)
        rows.append((driver.name, f"{driver.distribution} {driver.version}", status, uris))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    for driver, devices in listing:
        yield ""
        yield driver.name
        yield from _driver_details(driver)
        for device in devices:
            yield from _device_details(device)


def _driver_details(driver: DriverInfo) -> Iterator[str]:
    if driver.available:
        yield from _field("allocators", ", ".join(driver.allocators))
        yield from _field("command buffers", ", ".join(driver.command_buffers))
    if driver.reason:
        yield from _field("reason", driver.reason)
    for name, found in driver.libraries.items():
        yield from _field(name, found)
    for name, cure in driver.missing_libraries.items():
        yield from _field(name, f"not in use: {cure}")


def _device_details(device: DeviceInfo) -> Iterator[str]:
    yield from _field(device.uri, f"{device.name} ({device.kind})")
    yield from _field("  target", device.target)
    for name, value in attrs.asdict(device.limits).items():
        if isinstance(value, int):
            text = _size(value) if name in _BYTE_LIMITS else f"{value:,}"
        else:
            text = " x ".join(f"{extent:,}" for extent in value)
        yield from _field("  " + name.replace("_", " "), text)
    yield from _field("  features", ", ".join(sorted(device.features)) or "none")
    if device.flushes_subnormals:
        yield from _field(
            "  subnormals", f"may be flushed in {', '.join(device.flushes_subnormals)}"
        )


def _field(label: str, text: str) -> Iterator[str]:
    """Wraps at spaces only, so that a path or a package's name can be copied whole."""
    width = max(shutil.get_terminal_size((100, 24)).columns - _LABEL_WIDTH - 3, 40)
    for paragraph in text.splitlines():
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False):
            yield f"  {label:{_LABEL_WIDTH}} {line}"
            label = ""


def _size(nbytes: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:.4g} {units[power]}"

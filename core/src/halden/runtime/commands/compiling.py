"""Whether a kernel fits a device, and compiling it through the cache."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import math
from collections.abc import Sequence
from pathlib import Path

import attrs

from halden import settings
from halden.backend import Binary, DeviceInfo, ir
from halden.compiler import cache, frontend, printer
from halden.compiler.signature import KernelInfo
from halden.compiler.translation import Options, Translation
from halden.errors import UnsupportedError
from halden.records import Feature, TileSupport
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.registry import Driver


def options_for(device: DeviceState, options: Options) -> Options:
    """A kernel's options, with what the device offers."""
    wanted = settings.read("HALDEN_MATRIX_UNITS")
    if wanted not in ("", "0", "1"):
        raise ValueError(f"HALDEN_MATRIX_UNITS must be 0 or 1, not {wanted!r}")

    def tile_support() -> TileSupport:
        offered = device.tile_support()
        return attrs.evolve(offered, matrix_units=()) if wanted == "0" else offered

    return options.on(device.info, tile_support)


def compile_for(device: DeviceState, translation: Translation) -> tuple[KernelInfo, Binary]:
    """The kernel as a device loads it, or an `UnsupportedError`."""
    kernel = _with_spare_memory(device, translation.kernel)
    use, target = translation.float64_use, device.info.target
    if use is not None and Feature.FLOAT64 not in device.info.features:
        message = f"the kernel {kernel.info.name!r} needs 'float64', which {device.uri} lacks"
        error = UnsupportedError(frontend.explain(f"{message}: {use.fault}", use.cure, use.frames))
        error.frames = use.frames
        raise error
    emulated = emulates_float64(translation, device.driver, target, [device.info])
    info = kernel.info.without_float64() if emulated else kernel.info
    check_fits(device, info)
    return info, compile_cached(device.driver, kernel, target, emulated)


def source_for(device: DeviceState, translation: Translation) -> str:
    """What `compile_for` generates, for people to read."""
    kernel, target = _with_spare_memory(device, translation.kernel), device.info.target
    emulated = emulates_float64(translation, device.driver, target, [device.info])
    return device.driver.require().source(_emulate(kernel) if emulated else kernel, target)


def _with_spare_memory(device: DeviceState, kernel: ir.Kernel) -> ir.Kernel:
    if kernel.info.group_size is not None or Feature.GROUPS not in device.info.features:
        return kernel
    return attrs.evolve(kernel, spare_shared=device.info.limits.shared_memory)


def emulates_float64(
    translation: Translation, driver: Driver, target: str, devices: Sequence[DeviceInfo]
) -> bool:
    """Whether code for `target`, which these devices must run, holds Python floats in integers."""
    lacking = any(Feature.FLOAT64 not in device.features for device in devices)
    return translation.float64_use is None and (
        lacking or not driver.require().assumes_float64(target)
    )


def _emulate(kernel: ir.Kernel) -> ir.Kernel:
    # Imported here, since most processes never need it.
    from halden.compiler.softfloat import emulate_float64

    return emulate_float64(kernel)


def check_fits(device: DeviceState, info: KernelInfo) -> None:
    for feature in sorted(info.features):
        device.require(feature, f"the kernel {info.name!r}")
    limits = device.info.limits
    if info.shared_bytes > limits.shared_memory:
        raise UnsupportedError(
            f"{info.name}: its shared arrays take {info.shared_bytes} bytes, and the limit of "
            f"{device.uri} is {limits.shared_memory}"
        )


def check_group_size(device: DeviceState, name: str, size: tuple[int, ...]) -> None:
    limits, items, uri = device.info.limits, math.prod(size), device.uri
    if items > limits.max_group_items:
        raise ValueError(
            f"{name}: group_size {size} has {items} items, and the limit of {uri} is "
            f"{limits.max_group_items}"
        )
    allowed = limits.max_group_size[: len(size)][::-1]
    if any(extent > limit for extent, limit in zip(size, allowed, strict=True)):
        raise ValueError(f"{name}: group_size is {size}, and the limit of {uri} is {allowed}")


def compile_cached(driver: Driver, kernel: ir.Kernel, target: str, emulated: bool) -> Binary:
    factory = driver.require()
    package = type(factory).__module__.partition(".")[0]
    facts = [printer.digest(kernel), driver.name, driver.version, target, factory.toolchain()]
    facts += [*map(_fingerprint, sorted({"halden", package})), f"emulated={emulated}"]
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    stored = cache.fetch(key)
    if stored is not None:
        notes, _, code = stored.partition(b"\n")
        with contextlib.suppress(ValueError):
            return Binary(code, json.loads(notes))
    binary = factory.compile(_emulate(kernel) if emulated else kernel, target)
    cache.store(key, json.dumps(dict(binary.notes)).encode() + b"\n" + binary.code)
    return binary


@functools.cache
def _fingerprint(package: str) -> str:
    """Changes with any source file of a package, so that a version number need not."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        spec = None
    if spec is None or spec.origin is None:
        return package
    origin = Path(spec.origin)
    files = sorted(origin.parent.rglob("*.py")) if spec.submodule_search_locations else [origin]
    digest = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()

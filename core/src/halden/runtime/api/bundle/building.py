"""Compiles Python kernels into a bundle. No device is opened."""

import contextlib
import linecache
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from halden.compiler import ir
from halden.compiler.arguments import RefusedType, Signature
from halden.compiler.translation import Translation
from halden.errors import DriverUnavailableError, UnsupportedError
from halden.records import Feature, Frame
from halden.runtime.api.bundle.layout import Bundle, ExportedKernel, Overload, Target
from halden.runtime.api.bundle.notation import check_plain, format_signature
from halden.runtime.api.kernel import BoundKernel, PythonKernel, translate
from halden.runtime.base import registry
from halden.runtime.commands.call import caller_of
from halden.runtime.commands.compiling import compile_cached, emulates_float64


def find_targets(text: str) -> list[Target]:
    """The target of "driver:target", or for "driver" those of its devices on this machine."""
    name, colon, chosen = text.partition(":")
    driver = registry.find(name)
    factory = driver.require()
    names = [chosen.strip()] if colon else [device.target for device in driver.devices()]
    producer = f"{driver.distribution} {driver.version} {factory.toolchain()}".strip()
    return [Target(driver.name, target, factory.binary_version, producer) for target in names]


def build(
    kernels: Mapping[str, tuple[PythonKernel, Sequence[Signature]]], targets: Sequence[Target]
) -> Bundle:
    targets = tuple(dict.fromkeys(targets))
    files = _Files()
    exported = {}
    for name, (kernel, signatures) in kernels.items():
        overloads = []
        for signature in dict.fromkeys(signatures):
            translation = _translate(name, kernel, signature)
            translated = files.adopt(translation)
            emulated = tuple(_emulates_float64(translation, target) for target in targets)
            modules = [
                compile_cached(registry.find(target.driver), translated, target.name, emulates)
                for target, emulates in zip(targets, emulated, strict=True)
            ]
            overloads.append(Overload(translated.info, tuple(modules), emulated))
        exported[name] = ExportedKernel(caller_of(kernel).parameters, tuple(overloads))
    return Bundle(targets, exported, files.sources)


def _emulates_float64(translation: Translation, target: Target) -> bool:
    """Unless the driver knows that from the target's name, its devices on this machine tell."""
    driver = registry.find(target.driver)
    devices = []
    if Feature.FLOAT64 in translation.kernel.info.features:
        with contextlib.suppress(DriverUnavailableError):
            devices = [device for device in driver.devices() if device.target == target.name]
    return emulates_float64(translation, driver, target.name, devices)


def _translate(name: str, kernel: PythonKernel, signature: Signature) -> Translation:
    parameters = caller_of(kernel).parameters.parameters
    if isinstance(kernel, BoundKernel):
        bound = RefusedType(f"is bound to a {type(kernel.__self__).__name__}")
        signature = attrs.evolve(signature, arguments=(bound,))
    check_plain(name, caller_of(kernel).parameters, signature)
    if len(signature.arguments) != len(parameters):
        raise ValueError(
            f"{format_signature(name, signature)} needs a type for each of the kernel's "
            f"{len(parameters)} parameters: {', '.join(parameters)}"
        )
    translation = translate(kernel, signature)
    if translation.kernel.info.allocates:
        raise UnsupportedError(
            f"{name} allocates an array whose length is known only at run time, which a bundle "
            "cannot do; pass an array as working space, or call the kernel from its source"
        )
    for site in translation.kernel.info.sites:
        if site.function is not None:
            frame = site.frames[-1]
            raise UnsupportedError(
                f"{name} uses hal.hostcall at {frame.file}:{frame.line}, and a bundle cannot "
                "hold a Python function; call the kernel from its source"
            )
    return translation


class _Files:
    """Gathers sources under names that tell nothing of the machine that builds the bundle."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def adopt(self, translation: Translation) -> ir.Kernel:
        info = translation.kernel.info
        location = self._frame(info.location)
        sites = [attrs.evolve(s, frames=tuple(map(self._frame, s.frames))) for s in info.sites]
        # A helper that cannot fail is in no frame, but the front end has read its code.
        for assumption in translation.assumptions:
            if assumption.name == "__code__":
                self._name(assumption.value.co_filename)
        info = attrs.evolve(info, location=location, sites=tuple(sites))
        return attrs.evolve(translation.kernel, info=info)

    def _frame(self, frame: Frame) -> Frame:
        return attrs.evolve(frame, file=self._name(frame.file))

    def _name(self, file: str) -> str:
        """The path below the nearest directory of `sys.path`, made unique."""
        if file not in self._names:
            path = Path(file).resolve()
            roots = {Path(entry).resolve() for entry in sys.path}
            root = next((parent for parent in path.parents if parent in roots), path.parent)
            name = path.relative_to(root).as_posix()
            if name in self.sources:
                name = f"{len(self.sources)}/{name}"
            self._names[file] = name
            self.sources[name] = "".join(linecache.getlines(file))
        return self._names[file]

"""Precompiled code on the mock: JSON that holds a Python function for each export.

The function is called for each work item, with its `(x, y, z)`, the bindings as arrays of uint32
and the constants as integers.
"""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from halden.backend import Dispatch, Executable, Export, Function, InvalidExecutableError
from halden.testing.mock.executable import KernelOwner

SAMPLE_EXPORT = Export("sample", bindings=2, constants=3, group_size=(2, 1, 3))
_SAMPLE_SOURCE = """
def sample(item, dst, src, row, plane, scale):
    x, y, z = item
    i = x + y * row + z * plane
    dst[i] = (int(dst[i]) + int(src[i]) * scale) % 2**32
"""


def build_sample() -> bytes:
    exports = [attrs.astuple(SAMPLE_EXPORT)[:4]]
    return json.dumps({"source": _SAMPLE_SOURCE, "exports": exports}).encode()


class MockFunction(Function):
    def __init__(self, export: Export, device: KernelOwner, code: Any) -> None:
        super().__init__(export)
        self.closed = False
        self._device = device
        self._code = code

    def run(self, device: KernelOwner, command: Dispatch) -> None:
        export, limits, grid = self.export, device.info.limits, command.grid
        if self.closed or device is not self._device:
            device.monitor.violate(f"{export.name} is not loaded on this device")
        if isinstance(grid, int) or not all(
            0 < count <= most for count, most in zip(grid, limits.max_grid, strict=True)
        ):
            device.monitor.violate(f"the grid of {export.name} is {grid}")
        bindings = []
        for address, nbytes in zip(command.bindings, command.sizes, strict=True):
            if address % limits.binding_alignment or nbytes > limits.max_binding:
                device.monitor.violate(f"a binding of {export.name} is beyond the device's limits")
            data = device.memory.view(address, nbytes) if nbytes else np.empty(0, np.uint8)
            bindings.append(data[: nbytes - nbytes % 4].view(np.uint32))
        constants = struct.unpack(f"={export.constants}I", command.constants)
        sizes = zip(grid, export.group_size or (), strict=True)
        for item in itertools.product(*(range(count * size) for count, size in sizes)):
            self._code(item, *bindings, *constants)


class MockExecutable(Executable):
    def __init__(self, device: KernelOwner, data: bytes, exports: Sequence[Export] | None) -> None:
        self._device = device
        names: dict[str, Any] = {}
        try:
            content = json.loads(data)
            exec(content["source"], names)
            found = {
                name: (Export(name, bindings, constants, (x, y, z)), names[name])
                for name, bindings, constants, (x, y, z) in content["exports"]
            }
        except Exception as error:
            raise InvalidExecutableError(f"this is not a binary of the mock: {error!r}") from error
        self._functions: dict[str, MockFunction] = {}
        for wanted in [export for export, _ in found.values()] if exports is None else exports:
            if wanted.name not in found:
                raise InvalidExecutableError(f"no export is {wanted.name!r}; use {list(found)}")
            actual, code = found[wanted.name]
            export = attrs.evolve(wanted, group_size=wanted.group_size or actual.group_size)
            if attrs.evolve(export, access=None) != actual:
                raise InvalidExecutableError(f"the binary has {actual}, not {wanted}")
            self._functions[export.name] = MockFunction(export, device, code)

    @property
    def functions(self) -> Mapping[str, Function]:
        return self._functions

    def close(self) -> None:
        self._device.monitor.enter("close", releases=True)
        for function in self._functions.values():
            function.closed = True

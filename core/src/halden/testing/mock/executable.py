"""Kernels on the mock: lowered IR, run by the core's evaluator."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from halden.backend import (
    Binary,
    Command,
    DeviceInfo,
    KernelFunction,
    KernelInfo,
    Launch,
    TileSupport,
    ir,
)
from halden.testing.mock.memory import Memory
from halden.testing.mock.monitor import Monitor
from halden.testing.mock.stream import MockStream


class KernelOwner(Protocol):
    """What a kernel needs of the device that it is loaded on."""

    info: DeviceInfo
    monitor: Monitor
    memory: Memory
    tiles: TileSupport

    def run(self, command: Command) -> None: ...


def _is_offered(statement: ir.Statement, tiles: TileSupport) -> bool:
    if isinstance(statement, ir.MatrixMultiply):
        return statement.unit in tiles.matrix_units
    return tiles.async_copies or not isinstance(statement, ir.AsyncCopy | ir.AwaitCopies)


class MockKernel(KernelFunction):
    def __init__(self, device: KernelOwner, binary: Binary, info: KernelInfo) -> None:
        from halden.backend.codegen import PreparedKernel, kernel_from_bytes, walk

        self.info = info
        self._device = device
        kernel = kernel_from_bytes(binary.code)
        for statement in walk.statements(kernel.body):
            if not _is_offered(statement, device.tiles):
                kind = type(statement).__name__
                device.monitor.violate(f"{info.name} has a {kind} that the device did not offer")
        self._evaluate = PreparedKernel(
            kernel,
            subgroup_size=device.info.limits.subgroup_size,
            on_access=self._check_access,
        )
        self._closed = False

    def launcher(self) -> Callable[..., None]:
        def launch(stream: MockStream, *words: Any) -> None:
            stream.enqueue("launch", lambda: self._device.run(Launch(self, words)))

        return launch

    def run(self, device: KernelOwner, words: Sequence[Any]) -> None:
        name = self.info.name
        if self._closed or device is not self._device:
            device.monitor.violate(f"{name} is not loaded on this device")
        try:
            struct.pack(self.info.word_format, *words)
        except struct.error as error:
            device.monitor.violate(f"the words of {name} do not fit its format: {error}")
        if min(words[1 : 1 + self.info.rank], default=1) <= 0:
            device.monitor.violate(f"a launch of {name} is empty")
        device.memory.find(words[0], 8)
        for low, high, _ in self.info.spans(words):
            device.memory.find(low, high - low)
        self._evaluate(words)

    def _check_access(self, address: int, nbytes: int, writes: bool) -> None:
        # A 16-bit atomic swaps the word around its element, which may be the last of a block.
        self._device.memory.find(address, 2 if nbytes == 4 else nbytes)

    def close(self) -> None:
        self._device.monitor.enter("close", releases=True)
        self._closed = True

"""Kernels on the mock: lowered IR, run by the core's evaluator."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from halden.backend import KernelFunction, Launch, ir

if TYPE_CHECKING:
    from halden.testing.mock.device import MockDevice
    from halden.testing.mock.stream import MockStream


class MockKernel(KernelFunction):
    def __init__(self, device: MockDevice, kernel: ir.Kernel) -> None:
        self.info = kernel.info
        self._device = device
        self._kernel = kernel
        self._closed = False

    def launcher(self) -> Callable[..., None]:
        def launch(stream: MockStream, *words: Any) -> None:
            stream.enqueue("launch", lambda: self._device.run(Launch(self, words)))

        return launch

    def run(self, device: MockDevice, words: Sequence[Any]) -> None:
        from halden.backend.codegen import evaluate

        name = self.info.name
        if self._closed or device is not self._device:
            device.monitor.violate(f"{name} is not loaded on this device")
        try:
            struct.pack(self.info.word_format, *words)
        except struct.error as error:
            device.monitor.violate(f"the words of {name} do not fit its format: {error}")
        if min(words[1 : 1 + self.info.rank], default=1) <= 0:
            device.monitor.violate(f"a launch of {name} is empty")
        blocks = [device.memory.find(words[0], 8)]
        blocks += [device.memory.find(low, high - low) for low, high, _ in self.info.spans(words)]
        evaluate(self._kernel, words)
        for block in blocks:
            device.memory.check_margins(block)

    def close(self) -> None:
        self._device.monitor.enter("close", releases=True)
        self._closed = True

"""Python kernels that are compiled twice, so that their atomics can suit the memory they get.

The first code object is right for any memory. The second uses the GPU's own atomic instructions,
and runs when every array that needs it to is in device memory that halden allocated. Nothing
tells how another library's memory is cached, so that always gets the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from halden.backend import Binary, KernelInfo, PreparedLauncher, Stream, ir
from halden.backend.streams import KernelCall
from halden.backend.streams.kernel import ModuleKernel
from halden_hip import atomics, dialect, hiprtc
from halden_hip.vendor import HipVendor

#: The note that says where the second code object starts, and which words hold those arrays.
_NOTE = "own_memory"


def compile_kernel(kernel: ir.Kernel, target: str) -> Binary:
    grid = dialect.to_grid(kernel)

    def build(own_memory: bool) -> bytes:
        source = dialect.emit(grid, target, own_memory)
        return hiprtc.load().compile_kernel(source, target, kernel.info)

    code, notes = build(own_memory=False), {"plan": grid.plan.to_json()}
    if words := atomics.sensitive_words(grid.kernel, target):
        notes[_NOTE] = {"start": len(code), "words": words}
        code += build(own_memory=True)
    return Binary(code, notes)


def load_kernel(vendor: HipVendor, binary: Binary, info: KernelInfo) -> ModuleKernel:
    return (TwoVersionKernel if _NOTE in binary.notes else ModuleKernel)(vendor, binary, info)


class TwoVersionKernel(ModuleKernel):
    def __init__(self, vendor: HipVendor, binary: Binary, info: KernelInfo) -> None:
        start, self._positions = binary.notes[_NOTE]["start"], binary.notes[_NOTE]["words"]
        if not set(self._positions) <= set(range(len(info.word_types))):
            raise ValueError(f"{info.name} has no words {self._positions}")
        self._is_own = vendor.blocks.holds
        self._native = ModuleKernel(vendor, Binary(binary.code[start:], binary.notes), info)
        try:
            super().__init__(vendor, Binary(binary.code[:start], binary.notes), info)
        except Exception:
            self._native.close()
            raise

    def prepared_launcher(self) -> PreparedLauncher:
        buffer, aim_general = super().prepared_launcher()
        native_buffer, aim_native = self._native.prepared_launcher()
        given, copy = buffer.cast("B"), native_buffer.cast("B")
        words = given.cast("Q")

        def aim(stream: Stream, shape: tuple[int, ...]) -> Callable[[], int]:
            general, native = aim_general(stream, shape), aim_native(stream, shape)

            def fire() -> int:
                if not self._suits_native(words):
                    return general()
                copy[:] = given
                return native()

            return fire

        return buffer, aim

    def calls(self, words: Sequence[Any]) -> list[KernelCall]:
        return self._native.calls(words) if self._suits_native(words) else super().calls(words)

    def close(self) -> None:
        super().close()
        self._native.close()

    def _suits_native(self, words: Sequence[Any]) -> bool:
        return all(self._is_own(int(words[position])) for position in self._positions)

"""Python kernels, loaded."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from halden.backend import (
    Binary,
    InvalidExecutableError,
    KernelFunction,
    KernelInfo,
    OutOfMemoryError,
    PreparedLauncher,
)
from halden_cpu.elf.objects import load_object
from halden_cpu.native import layout as at
from halden_cpu.native.pool import Pool, Program


def _note(binary: Binary, name: str, low: int, high: int) -> int:
    value = binary.notes.get(name)
    if type(value) is not int or not low <= value <= high:
        raise InvalidExecutableError(f"the compiled kernel is corrupt: its {name} is {value!r}")
    return value


class CpuKernel(KernelFunction):
    def __init__(self, pool: Pool, architecture: str, binary: Binary, info: KernelInfo) -> None:
        self.info = info
        self._pool = pool
        cost = _note(binary, "cost", 0, at.FOREVER)
        multiple = _note(binary, "multiple", 1, 1024)
        frame_bytes = _note(binary, "frame_bytes", 0, at.MAX_FRAME_BYTES)
        self._image, functions = load_object(binary.code, architecture)
        if at.KERNEL_ENTRY not in functions:
            self._image.close()
            raise InvalidExecutableError("the compiled kernel is corrupt: it has no code")
        self.program = Program(
            functions[at.KERNEL_ENTRY],
            at.BY_SHAPE,
            len(info.word_types),
            cost or None,
            rank=info.rank,
            multiple=multiple,
            frame_bytes=frame_bytes,
            long_calls=bool(binary.notes.get("long_calls")),
        )

    def launcher(self) -> Callable[..., None]:
        packet = struct.Struct("=3Q" + self.info.word_format[1:])
        submit, size, program = self._pool.submit, packet.size, self.program.address

        def launch(stream: Any, *words: Any) -> None:
            if submit(packet.pack(stream.address, size, program, *words)):
                raise OutOfMemoryError("there is no host memory left to queue a launch")

        return launch

    def prepared_launcher(self) -> PreparedLauncher:
        """`submit` copies a packet that it queues, so one buffer serves every launch."""
        packet = (ctypes.c_uint64 * (at.PACKET_WORDS // at.WORD + len(self.info.word_types)))()
        fire = functools.partial(self._pool.submit, ctypes.byref(packet))

        def aim(stream: Any, shape: tuple[int, ...]) -> Callable[[], int]:
            packet[:3] = [stream.address, ctypes.sizeof(packet), self.program.address]
            return fire

        return memoryview(packet).cast("B")[at.PACKET_WORDS :], aim

    def close(self) -> None:
        self.program.close()
        self._image.close()

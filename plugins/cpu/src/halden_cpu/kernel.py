"""Python kernels, loaded."""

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
        )

    def launcher(self) -> Callable[..., None]:
        packet = struct.Struct("=3Q" + self.info.word_format[1:])
        make = _launcher_maker(len(self.info.word_types))
        return make(self._pool.submit, packet.pack, packet.size, self.program.address)

    def close(self) -> None:
        self.program.close()
        self._image.close()


@functools.cache
def _launcher_maker(count: int) -> Callable[..., Callable[..., None]]:
    """Makes launchers with a parameter for each word, which cost half of what `*words` does."""
    words = ", ".join(f"w{number}" for number in range(count))
    source = (
        f"def make(submit, pack, size, program):\n"
        f"    def launch(stream, {words}):\n"
        f"        if submit(pack(stream.address, size, program, {words})):\n"
        f"            raise OutOfMemoryError('there is no host memory left to queue a launch')\n"
        f"    return launch\n"
    )
    namespace: dict[str, Any] = {"OutOfMemoryError": OutOfMemoryError}
    exec(compile(source, "<halden cpu launcher>", "exec"), namespace)
    maker: Callable[..., Callable[..., None]] = namespace["make"]
    return maker

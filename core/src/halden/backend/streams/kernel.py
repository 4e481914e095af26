"""Python kernels: their C++, and the launch path."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from halden.backend import codegen
from halden.backend.interfaces import Binary, KernelFunction, Stream
from halden.backend.streams.vendor import KernelCall, Vendor
from halden.compiler import ir
from halden.compiler.signature import KernelInfo


def generate(
    kernel: ir.Kernel,
    target: codegen.GridTarget,
    dialect: codegen.Dialect,
    native_math: frozenset[str] = frozenset(),
) -> tuple[str, dict[str, Any]]:
    """The C++ of a kernel, and the notes for the `Binary` that it compiles to."""
    grid = codegen.to_grid(kernel, target, native_math)
    return codegen.emit_cpp(grid, dialect), {"plan": grid.plan.to_json()}


class ModuleKernel(KernelFunction):
    def __init__(self, vendor: Vendor, binary: Binary, info: KernelInfo) -> None:
        self.info = info
        self._vendor = vendor
        plan = codegen.Plan.from_json(binary.notes["plan"])
        self._block = plan.group_size
        self._launches = functools.lru_cache(256)(plan.launches)
        self._words = struct.Struct(info.word_format)
        self._extra = struct.Struct(f"={plan.extra_words}q")
        self._module = vendor.load_module(binary.code)
        try:
            self._by_value = vendor.get_function(self._module, codegen.VALUE_ENTRY)
            self._by_table = vendor.get_function(self._module, codegen.TABLE_ENTRY)
        except Exception:
            self.close()
            raise
        self._launcher = self._make_launcher()

    def launcher(self) -> Callable[..., None]:
        return self._launcher

    def bound_launcher(self, words: tuple[Any, ...]) -> Callable[[Any, int], None]:
        parts = self._launches(words[: self.info.rank])
        if len(parts) != 1:
            return super().bound_launcher(words)
        parameters = ctypes.create_string_buffer(self._words.size + self._extra.size)
        self._extra.pack_into(parameters, self._words.size, *parts[0].words)
        aim = self._vendor.fast_launcher(self._by_value, parameters, 0)
        aimed_stream: Stream | None = None
        aimed_word = 0
        fire: Callable[[], int]

        def launch(stream: Stream, first_word: int) -> None:
            nonlocal aimed_stream, aimed_word, fire
            if stream is not aimed_stream or first_word != aimed_word:
                aimed_stream = None
                self._words.pack_into(parameters, 0, first_word, *words)
                fire = aim(stream.handle, parts[0].grid, self._block)
                aimed_word, aimed_stream = first_word, stream
            if fire():
                self._launch_checked(stream, (first_word, *words))

        return launch

    def close(self) -> None:
        self._vendor.unload_module(self._module)

    def calls(self, words: Sequence[Any]) -> list[KernelCall]:
        """The independent hardware launches that make up one launch."""
        shape = tuple(words[1 : 1 + self.info.rank])
        return self._calls(self._by_value, self._words.pack(*words), shape)

    def table_calls(self, address: int, shape: tuple[int, ...]) -> list[KernelCall]:
        """The same, for words that the device reads from `address` when it runs."""
        return self._calls(self._by_table, struct.pack("=Q", address), shape)

    def _calls(self, function: int, head: bytes, shape: tuple[int, ...]) -> list[KernelCall]:
        return [
            KernelCall(function, part.grid, self._block, head + self._extra.pack(*part.words))
            for part in self._launches(shape)
        ]

    def _launch_checked(self, stream: Stream, words: tuple[Any, ...]) -> None:
        for call in self.calls(words):
            self._vendor.launch(call, stream.handle)

    def _make_launcher(self) -> Callable[..., None]:
        """A launch like the last one costs one comparison, one `pack_into` and one C call."""
        parameters = ctypes.create_string_buffer(self._words.size + self._extra.size)
        aim = self._vendor.fast_launcher(self._by_value, parameters, 0)

        def take_aim(stream: Stream, shape: tuple[int, ...]) -> Callable[[], int] | None:
            parts = self._launches(shape)
            if len(parts) != 1:
                return None
            self._extra.pack_into(parameters, self._words.size, *parts[0].words)
            return aim(stream.handle, parts[0].grid, self._block)

        make = _launcher_maker(len(self.info.word_types), self.info.rank)
        return make(take_aim, self._words.pack_into, parameters, self._launch_checked)


_LAUNCHER = """\
def make(take_aim, pack_into, parameters, launch_checked):
    aimed_stream = {aimed} = fire = None

    def launch(stream, {words}):
        nonlocal aimed_stream, {aimed_list}, fire
        if stream is not aimed_stream or {changed}:
            # Cleared first and set last, so that an interrupt leaves nothing half aimed.
            aimed_stream = None
            {aimed_list}, = {shape},
            fire = take_aim(stream, ({shape},))
            if fire is None:
                return launch_checked(stream, ({words},))
            aimed_stream = stream
        pack_into(parameters, 0, {words})
        if fire():
            launch_checked(stream, ({words},))

    return launch
"""


@functools.cache
def _launcher_maker(count: int, rank: int) -> Callable[..., Callable[..., None]]:
    """Makes launchers with a parameter for each word, which cost half of what `*words` does."""
    words = [f"w{number}" for number in range(count)]
    shape, aimed = words[1 : 1 + rank], [f"aimed{axis}" for axis in range(rank)]
    source = _LAUNCHER.format(
        words=", ".join(words),
        shape=", ".join(shape),
        aimed=" = ".join(aimed),
        aimed_list=", ".join(aimed),
        changed=" or ".join(map("{} != {}".format, shape, aimed)),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<halden stream launcher>", "exec"), namespace)
    maker: Callable[..., Callable[..., None]] = namespace["make"]
    return maker

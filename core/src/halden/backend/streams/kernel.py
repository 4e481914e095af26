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
        pack = functools.partial(self._words.pack_into, parameters, 0)
        pack_extra = functools.partial(self._extra.pack_into, parameters, self._words.size)
        shape_words = slice(1, 1 + self.info.rank)
        aimed_stream: Stream | None = None
        aimed_shape: tuple[int, ...] = ()
        fire: Callable[[], int]

        def launch(stream: Stream, *words: Any) -> None:
            nonlocal aimed_stream, aimed_shape, fire
            if stream is not aimed_stream or words[shape_words] != aimed_shape:
                # Cleared first and set last, so that an interrupt leaves nothing half aimed.
                aimed_stream = None
                aimed_shape = words[shape_words]
                parts = self._launches(aimed_shape)
                if len(parts) != 1:
                    self._launch_checked(stream, words)
                    return
                pack_extra(*parts[0].words)
                fire = aim(stream.handle, parts[0].grid, self._block)
                aimed_stream = stream
            pack(*words)
            if fire():
                self._launch_checked(stream, words)

        return launch

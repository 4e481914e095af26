"""Python kernels: their C++, and the launch path."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from halden.backend import codegen
from halden.backend.interfaces import Binary, KernelFunction, PreparedLauncher, Stream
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
    notes: dict[str, Any] = {"plan": grid.plan.to_json()}
    if nbytes := codegen.dynamic_shared_bytes(grid, dialect):
        notes["dynamic_shared"] = nbytes
    return codegen.emit_cpp(grid, dialect), notes


class ModuleKernel(KernelFunction):
    def __init__(self, vendor: Vendor, binary: Binary, info: KernelInfo) -> None:
        self.info = info
        self._vendor = vendor
        plan = codegen.Plan.from_json(binary.notes["plan"])
        self._block = plan.group_size
        self._shared = binary.notes.get("dynamic_shared", 0)
        self._launches = functools.lru_cache(256)(plan.launches)
        self._words = struct.Struct(info.word_format)
        self._extra = struct.Struct(f"={plan.extra_words}q")
        self._module = vendor.load_module(binary.code)
        try:
            self._by_value = vendor.get_function(self._module, codegen.VALUE_ENTRY, self._shared)
            self._by_table = vendor.get_function(self._module, codegen.TABLE_ENTRY, self._shared)
        except Exception:
            self.close()
            raise
        self._launcher = self._make_launcher()

    def launcher(self) -> Callable[..., None]:
        return self._launcher

    def prepared_launcher(self) -> PreparedLauncher:
        parameters = ctypes.create_string_buffer(self._words.size + self._extra.size)
        aim_grid = self._vendor.fast_launcher(self._by_value, parameters, self._shared)
        pack_extra = functools.partial(self._extra.pack_into, parameters, self._words.size)

        def aim(stream: Stream, shape: tuple[int, ...]) -> Callable[[], int]:
            parts = self._launches(shape)
            if len(parts) != 1:
                return lambda: 1
            pack_extra(*parts[0].words)
            return aim_grid(stream.handle, parts[0].grid, self._block)

        return memoryview(parameters)[: self._words.size], aim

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
            KernelCall(
                function, part.grid, self._block, head + self._extra.pack(*part.words), self._shared
            )
            for part in self._launches(shape)
        ]

    def _make_launcher(self) -> Callable[..., None]:
        """For commands that are executed one by one. It has a prepared launcher of its own."""
        buffer, aim = self.prepared_launcher()
        pack = functools.partial(self._words.pack_into, buffer, 0)
        aimed: tuple[Stream, tuple[int, ...]] | None = None
        fire: Callable[[], int]

        def launch(stream: Stream, *words: Any) -> None:
            nonlocal aimed, fire
            target = stream, words[1 : 1 + self.info.rank]
            if target != aimed:
                # Cleared first and set last, so that an interrupt leaves nothing half aimed.
                aimed = None
                fire = aim(*target)
                aimed = target
            pack(*words)
            if fire():
                for call in self.calls(words):
                    self._vendor.launch(call, stream.handle)

        return launch

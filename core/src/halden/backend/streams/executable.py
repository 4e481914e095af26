"""Precompiled modules, and the check of a user's exports against what a binary really takes."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence

import attrs

from halden.backend.commands import Dispatch
from halden.backend.interfaces import Executable, Function
from halden.backend.streams.vendor import KernelCall, Vendor
from halden.errors import InvalidExecutableError
from halden.records import Export, Limits, Triple

_POINTER = 8
_WORD = 4


@attrs.frozen(kw_only=True)
class Layout:
    """What a binary, or the driver, says about one of its kernels."""

    #: The offset and size in bytes of each parameter that the caller passes.
    parameters: tuple[tuple[int, int], ...]
    #: How many leading parameters are pointers, if the format tells them from integers.
    pointers: int | None = None
    #: The group size that the code was built for, and whether it must be exactly that.
    group_size: Triple | None = None
    exact_group_size: bool = False
    max_group_items: int
    static_shared_memory: int = 0
    #: What the code assumes of each binding's address.
    alignment: int = 1

    @property
    def nbytes(self) -> int:
        return max((offset + size for offset, size in self.parameters), default=0)

    @property
    def most_bindings(self) -> int:
        """How many of the leading parameters could be pointers."""
        if self.pointers is not None:
            return self.pointers
        count = 0
        while self.parameters[count : count + 1] == ((count * _POINTER, _POINTER),):
            count += 1
        return count


class ModuleFunction(Function):
    def __init__(self, export: Export, layout: Layout, handle: int) -> None:
        super().__init__(export, layout.alignment)
        self._handle = handle
        self._nbytes = layout.nbytes
        self._bindings = struct.Struct(f"={export.bindings}Q")

    def call(self, command: Dispatch) -> KernelCall:
        export = self.export
        assert export.group_size is not None
        assert not isinstance(command.grid, int)
        # A last parameter narrower than a word leaves spare bytes, which the driver refuses.
        parameters = (self._bindings.pack(*command.bindings) + command.constants)[: self._nbytes]
        return KernelCall(
            self._handle, command.grid, export.group_size, parameters, export.shared_memory
        )


class ModuleExecutable(Executable):
    """Loads `image`, which the plugin has found well formed.

    `describe(module)` gives the layout of each kernel in the loaded module.
    """

    def __init__(
        self,
        vendor: Vendor,
        limits: Limits,
        image: bytes,
        exports: Sequence[Export] | None,
        describe: Callable[[int], Mapping[str, Layout]],
    ) -> None:
        self._vendor = vendor
        self._module = module = vendor.load_module(image)
        self._functions: dict[str, Function] = {}
        try:
            layouts = describe(module)
            for export in match_exports(exports, layouts, limits):
                handle = vendor.get_function(module, export.name, export.shared_memory)
                self._functions[export.name] = ModuleFunction(export, layouts[export.name], handle)
        except Exception:
            vendor.unload_module(module)
            raise

    @property
    def functions(self) -> Mapping[str, Function]:
        return self._functions

    def close(self) -> None:
        self._vendor.unload_module(self._module)


def match_exports(
    exports: Sequence[Export] | None, layouts: Mapping[str, Layout], limits: Limits
) -> list[Export]:
    """`exports` with their group sizes filled in, or one for each kernel if they are None."""
    if not layouts:
        raise InvalidExecutableError("the binary holds no kernel")
    if exports is None:
        exports = [_natural_export(name, layout) for name, layout in layouts.items()]
    matched = []
    for export in exports:
        layout = layouts.get(export.name)
        if layout is None:
            known = ", ".join(map(repr, sorted(layouts)[:20]))
            raise InvalidExecutableError(
                f"the binary has no kernel {export.name!r}; it has {known}. "
                'A C++ kernel keeps its name only if it is declared extern "C"'
            )
        _check_parameters(export, layout)
        _check_shared_memory(export, layout, limits)
        matched.append(attrs.evolve(export, group_size=_group_size(export, layout, limits)))
    return matched


def _natural_export(name: str, layout: Layout) -> Export:
    bindings = layout.most_bindings
    return Export(name, bindings, math.ceil((layout.nbytes - bindings * _POINTER) / _WORD))


def _check_parameters(export: Export, layout: Layout) -> None:
    natural = _natural_export(export.name, layout)
    # Where pointers look like integers, a 64-bit parameter may be declared as two constants.
    spare = natural.bindings - export.bindings if layout.pointers is None else 0
    if spare < 0 or (export.bindings, export.constants) != (
        natural.bindings - spare,
        natural.constants + 2 * spare,
    ):
        sizes = [size for _, size in layout.parameters]
        raise InvalidExecutableError(
            f"{export.name!r} is declared with {export.bindings} bindings and {export.constants} "
            f"constants, but its parameters have {sizes} bytes, which is {natural.bindings} "
            f"bindings and {natural.constants} constants. Pointers must come first"
        )


def _check_shared_memory(export: Export, layout: Layout, limits: Limits) -> None:
    total = export.shared_memory + layout.static_shared_memory
    if total > limits.shared_memory:
        raise InvalidExecutableError(
            f"{export.name!r} needs {total} bytes of shared memory, "
            f"but the device has {limits.shared_memory} for each group"
        )


def _group_size(export: Export, layout: Layout, limits: Limits) -> Triple:
    size = export.group_size or layout.group_size
    if size is None:
        natural = _natural_export(export.name, layout)
        raise InvalidExecutableError(
            f"the binary gives no group size for {export.name!r}; pass exports=[Export("
            f"{export.name!r}, bindings={natural.bindings}, constants={natural.constants}, "
            "group_size=(x, y, z))], or build the kernel with __launch_bounds__"
        )
    if layout.exact_group_size and size != layout.group_size:
        raise InvalidExecutableError(
            f"{export.name!r} was built for groups of {layout.group_size}, not {size}"
        )
    most = min(layout.max_group_items, limits.max_group_items)
    fits = all(1 <= n <= top for n, top in zip(size, limits.max_group_size, strict=True))
    if not fits or math.prod(size) > most:
        raise InvalidExecutableError(
            f"{export.name!r} cannot run in groups of {size}: the limits are {most} items in all, "
            f"and {limits.max_group_size} along the axes"
        )
    return size

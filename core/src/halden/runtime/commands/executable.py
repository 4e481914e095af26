"""Precompiled code, and the checks on dispatching it."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from halden import backend
from halden.errors import InvalidExecutableError
from halden.records import Export, Feature, Triple
from halden.runtime.base import sizes
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.events import Label
from halden.runtime.base.layout import check_shape
from halden.runtime.base.waiting import FOREVER
from halden.runtime.commands import moves, transfer
from halden.runtime.memory.elements import Memory, view_of
from halden.runtime.ordering import scheduler, tracer
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.issue import CommandStep, Step, issue_all
from halden.runtime.ordering.operation import Operation
from halden.runtime.ordering.queue_state import QueueState
from halden.runtime.ordering.storage import READ, UPDATE, KeepAlive, Use, View
from halden.runtime.ordering.work import HostCall, HostStep

MAX_BINARY_BYTES = 1 << 30
_MAX_OPERANDS = 1024


class Function:
    """One export of an executable, for `dispatch`. It keeps the executable loaded."""

    def __init__(self, device: DeviceState, native: backend.Function, module: object) -> None:
        self._device, self._native, self._module = device, native, module

    def __repr__(self) -> str:
        return f"<Function {self.export.name!r} on {self._device.uri}>"

    @property
    def export(self) -> Export:
        return self._native.export


class Executable(Mapping[str, Any]):
    """Loaded code: a mapping from each export's name to its `Function`, or a bundle's `Kernel`."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions = functions

    def __repr__(self) -> str:
        return f"<Executable with {', '.join(map(repr, self))}>"

    def __getitem__(self, name: str) -> Any:
        if name not in self._functions:
            raise KeyError(f"there is no export {name!r}; there are {list(self._functions)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)


def read_binary(binary: str | os.PathLike[str] | bytes) -> bytes:
    if isinstance(binary, str | os.PathLike):
        facts = os.stat(binary)  # noqa: PTH116
        if not stat.S_ISREG(facts.st_mode):
            raise InvalidExecutableError(f"{os.fspath(binary)!r} is not a regular file")
        _check_size(facts.st_size)
        with open(binary, "rb") as file:  # noqa: PTH123
            return file.read(MAX_BINARY_BYTES)
    if not isinstance(binary, bytes | bytearray | memoryview):
        raise TypeError(f"load takes a path or bytes, not {type(binary).__name__}")
    _check_size(memoryview(binary).nbytes)
    return bytes(binary)


def load(
    device: DeviceState, binary: str | os.PathLike[str] | bytes, exports: Sequence[Export] | None
) -> Executable:
    checked = _check_exports(exports)
    data = read_binary(binary)
    device.require(Feature.EXECUTABLES, "loading precompiled code")
    with tracer.on_host("compile", "load executable", device=device.uri):
        native: backend.Executable = device.call(device.native.load, data, checked)
    module = KeepAlive()  # The code is unloaded once this is unreachable.
    after_last_use(device, module, native.close)
    return Executable({name: Function(device, f, module) for name, f in native.functions.items()})


def compile_source(
    device: DeviceState, source: str, exports: Sequence[Export] | None, options: Sequence[str]
) -> Executable:
    if not isinstance(source, str):
        raise TypeError(f"source must be text, not {type(source).__name__}")
    if isinstance(options, str) or not all(isinstance(option, str) for option in options):
        raise TypeError(f"options must be a list of strings, not {options!r}")
    device.require(Feature.SOURCE, "compiling source text")
    with tracer.on_host("compile", "compile source", device=device.uri):
        binary = device.call(device.native.compile, source, tuple(options))
    return load(device, binary, exports)


def dispatch_steps(
    device: DeviceState, function: Function, bindings: Sequence[Memory], constants: Any, grid: Any
) -> Sequence[Step | HostStep]:
    if not isinstance(function, Function):
        raise TypeError(f"dispatch takes a function of an executable, not {function!r}")
    export = function.export
    name = export.name
    if function._device.native is not device.native:
        raise ValueError(
            f"{name} is loaded on {function._device.uri} but the queue is on {device.uri}"
        )
    if isinstance(bindings, Memory) or not isinstance(bindings, Sequence):
        raise TypeError(f"{name}: bindings must be a list of arrays or buffers")
    if len(bindings) != export.bindings:
        raise ValueError(f"{name} takes {export.bindings} bindings, but got {len(bindings)}")
    data = moves.raw_bytes(constants).tobytes()
    if len(data) != 4 * export.constants:
        raise ValueError(
            f"{name} takes {export.constants} 32-bit constants, {4 * export.constants} bytes, "
            f"but got {len(data)} bytes"
        )
    views = [_check_binding(device, b, f"{name}: binding {n}") for n, b in enumerate(bindings)]
    if not isinstance(grid, Memory):
        return _steps(device, function, views, data, _check_grid(device, name, grid))
    layout = view_of(grid).layout
    if layout.nbytes != 12 or not layout.contiguous or layout.dtype not in ("uint32", "uint8"):
        raise ValueError(f"{name}: grid must be three uint32, not {layout.describe()}")
    views.append(view_of(grid))
    steps = _steps(device, function, views, data, None)
    if Feature.INDIRECT_DISPATCH in device.info.features:
        return steps
    return [_IndirectDispatch(function, views, data)]


def check_alignment(device: DeviceState, function: backend.Function, uses: Sequence[Use]) -> None:
    needed = max(device.info.limits.binding_alignment, function.alignment)
    for number, use in enumerate(uses):
        alignment = needed if number < function.export.bindings else 4
        if use.address % alignment:
            raise ValueError(
                f"{_operand_name(function.export, number)} must start at a multiple of {alignment} "
                f"bytes, but is {use.address % alignment} past one; copy it to an array of its own"
            )


def _steps(
    device: DeviceState, function: Function, views: list[View], data: bytes, grid: Triple | None
) -> list[Step]:
    """With no grid, the last view holds it."""
    export, uses = function.export, []
    for number, view in enumerate(views):
        writes = number < export.bindings and (not export.access or export.access[number] != "read")
        uses.append(view.use(device, UPDATE if writes else READ, _operand_name(export, number)))
    check_alignment(device, function._native, uses)
    addresses = tuple(use.address for use in uses[: export.bindings])
    nbytes = tuple(use.layout.nbytes for use in uses[: export.bindings])
    command = backend.Dispatch(function._native, addresses, nbytes, data, grid or uses[-1].address)
    return [] if grid and 0 in grid else [CommandStep(command, uses, function)]


def _operand_name(export: Export, number: int) -> str:
    return f"{export.name}: " + (f"binding {number}" if number < export.bindings else "grid")


@attrs.frozen
class _IndirectDispatch(HostStep):
    """A dispatch on a device that cannot read the grid itself."""

    function: Function
    views: list[View]
    data: bytes

    def operations(self, queue: QueueState, bind: Callable[[View], View]) -> list[Operation]:
        device, function, name = queue.device, self.function, self.function.export.name
        (step,) = _steps(device, function, [*map(bind, self.views)], self.data, None)
        *views, grid = (use.view().alias() for use in step.uses)

        def read_grid_and_dispatch() -> None:
            side = QueueState(queue.stream)
            words = transfer.download(side, grid, FOREVER).reshape(-1).view(np.uint32)
            counts = _check_grid(device, name, words.tolist())
            issue_all(side, _steps(device, function, views, self.data, counts))
            scheduler.wait_for_queue(side, FOREVER)

        label = Label("call", f"indirect {name}")
        return [HostCall(queue, step.uses, read_grid_and_dispatch, label)]


def _check_size(nbytes: int) -> None:
    if not 0 < nbytes <= MAX_BINARY_BYTES:
        raise InvalidExecutableError(f"a binary has from 1 byte to 1 GiB, but this has {nbytes}")


def _check_binding(device: DeviceState, binding: Memory, name: str) -> View:
    view = view_of(binding, name)
    layout, limit = view.layout, device.info.limits.max_binding
    if not layout.contiguous:
        raise ValueError(f"{name} must be contiguous, but is {layout.describe()}")
    if layout.nbytes > limit:
        raise ValueError(
            f"{name} has {layout.nbytes} bytes, and the limit for a binding on {device.uri} is "
            f"{limit}; bind a part of it"
        )
    return view


def _check_grid(device: DeviceState, name: str, grid: Any) -> Triple:
    counts, limits = _triple(grid, f"{name}: grid"), device.info.limits.max_grid
    if any(count > limit for count, limit in zip(counts, limits, strict=True)):
        raise ValueError(f"{name}: grid is {counts}, and the limit of {device.uri} is {limits}")
    return counts


def _triple(value: Any, name: str) -> Triple:
    counts = check_shape(value, name)
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"{name} must have one to three numbers, in x, y, z order, not {counts}")
    x, y, z = (*counts, 1, 1)[:3]
    return x, y, z


def _check_exports(exports: Sequence[Export] | None) -> list[Export] | None:
    if exports is None:
        return None
    checked: dict[str, Export] = {}
    for export in [exports] if isinstance(exports, Export) else exports:
        if not isinstance(export, Export):
            raise TypeError(f"exports must be a list of hal.Export, but holds {export!r}")
        name = export.name
        if not isinstance(name, str) or not name or "\0" in name or name in checked:
            raise ValueError(f"each export needs a name of its own, not {name!r}")
        for field in ("bindings", "constants"):
            if sizes.check_count(getattr(export, field), f"{name}: {field}") > _MAX_OPERANDS:
                raise ValueError(f"{name}: the limit for {field} is {_MAX_OPERANDS}")
        sizes.check_count(export.shared_memory, f"{name}: shared_memory")
        size = export.group_size and _triple(export.group_size, f"{name}: group_size")
        if export.group_size is not None and (not size or 0 in size):
            raise ValueError(f"{name}: a group cannot be empty, but is {export.group_size}")
        access = None if export.access is None else tuple(export.access)
        if access is not None and (
            len(access) != export.bindings or set(access) - {"read", "write", "read_write"}
        ):
            raise ValueError(
                f"{name}: access needs 'read', 'write' or 'read_write' for each of its "
                f"{export.bindings} bindings, not {export.access!r}"
            )
        checked[name] = attrs.evolve(export, group_size=size, access=access)
    return list(checked.values())

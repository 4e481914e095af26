"""What a trace keeps. It holds only text and numbers, so it keeps no array or kernel alive.

Host times are in nanoseconds of `time.perf_counter_ns`.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import attrs

from halden.backend import Command, Copy, Dispatch, Fill, Launch, Update

HOST = "host"


class Label(NamedTuple):
    category: str
    name: str
    args: Mapping[str, str | int] = MappingProxyType({})


class Row(NamedTuple):
    """One track of the viewer. `group` is a device's URI, or `HOST`."""

    group: str
    kind: str
    number: int
    name: str
    overflow: int = 0


@attrs.define(eq=False)
class Span:
    """Work with a duration. With a `clock`, `start` and `end` are on that device's own."""

    row: Row
    label: Label
    #: When the host began it, or handed it to the device.
    issued: int
    clock: str | None = None
    start: int | None = None
    end: int | None = None


@attrs.frozen
class Signal:
    row: Row
    semaphore: int
    value: int
    issued: int


@attrs.frozen
class Wait:
    row: Row
    semaphore: int
    value: int
    #: When it was asked for, and when the host let it pass.
    since: int
    issued: int
    #: False if the value was reached before anything was recorded.
    follows_signal: bool


@attrs.frozen
class PoolSize:
    group: str
    memory: str
    issued: int
    live: int
    spare: int


Event: TypeAlias = Span | Signal | Wait | PoolSize


def describe(command: Command, copy: str = "copy") -> Label:
    """`copy` is the name for a copy within one device, such as "upload"."""
    match command:
        case Launch(function):
            info = function.info
            place = info.location.file, info.location.line
            size = None if info.spread else info.group_size
            shape = command.shape
            if info.allocates:
                shape = tuple(command.words[info.first_words[info.passed] :][: info.rank])
            return _kernel(info.name, *place, shape, size)
        case Dispatch(function):
            grid = "indirect" if isinstance(command.grid, int) else str(command.grid)
            return Label("kernel", function.export.name, {"grid": grid})
        case Fill():
            return Label("transfer", "fill", {"bytes": command.nbytes})
        case Update():
            return Label("transfer", "upload", {"bytes": len(command.data)})
        case Copy():
            name = f"copy from {command.peer.info.uri}" if command.peer else copy
            return Label("transfer", name, {"bytes": command.nbytes})


def describe_recording(commands: Sequence[Command]) -> Label:
    kinds = Counter(
        command.function.info.name if isinstance(command, Launch) else describe(command).name
        for command in commands
    )
    contents = ", ".join(f"{count} x {name}" for name, count in kinds.most_common(8))
    name = f"submit {len(commands)} command{'s' * (len(commands) != 1)}"
    return Label("submit", name, {"commands": contents + ", ..." * (len(kinds) > 8)})


@functools.lru_cache(maxsize=1024)
def _kernel(
    name: str, file: str, line: int, shape: tuple[int, ...], group_size: tuple[int, ...] | None
) -> Label:
    """Shared between launches, since it is most of an event's memory."""
    args: dict[str, str | int] = {"file": file, "line": line}
    if group_size is None:
        return Label("kernel", name, args | {"over": str(shape)})
    return Label("kernel", name, args | {"groups": str(shape), "group_size": str(group_size)})

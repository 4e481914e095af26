"""The commands that a stream runs, and recordings of them.

The core has checked every command and keeps its memory alive until it has finished. Memory is
named by device address. No command is empty: sizes, shapes and direct grids are above zero.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from halden.records import Triple

if TYPE_CHECKING:
    from halden.backend.interfaces import Device, Function, KernelFunction

Table: TypeAlias = NDArray[np.uint64]


@attrs.frozen
class Fill:
    """Repeats 1, 2, 4 or 8 bytes. `nbytes` is a multiple of that; `dst` may be unaligned."""

    dst: int
    nbytes: int
    pattern: bytes


@attrs.frozen
class Copy:
    """The ranges do not overlap. Either may be in any kind of memory, and unaligned."""

    dst: int
    src: int
    nbytes: int
    #: The device that `src` is on, if it is another. See `Device.can_copy_from`.
    peer: Device | None = None


#: The most bytes in one `Update`. The core stages anything longer.
MAX_UPDATE = 4096


@attrs.frozen
class Update:
    """Writes a few host bytes. `dst` may be unaligned."""

    dst: int
    data: bytes


@attrs.frozen
class Launch:
    """Runs a Python kernel. `words` follows `function.info.word_format`."""

    function: KernelFunction
    words: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words[1 : 1 + self.function.info.rank]


@attrs.frozen
class Dispatch:
    """Runs a precompiled function. `bindings` holds addresses and `sizes` their byte counts.

    `grid` counts groups in x, y, z order. On a device with `Feature.INDIRECT_DISPATCH` it may
    be the address of three uint32, to be read when the command runs.
    """

    function: Function
    bindings: tuple[int, ...]
    sizes: tuple[int, ...]
    constants: bytes
    grid: Triple | int


Command: TypeAlias = Fill | Copy | Update | Launch | Dispatch


@attrs.frozen(eq=False)
class Recording:
    """A list of commands, with all that can change between submissions gathered in a table.

    The table is an array of 8-byte words. Word 0 is the address of the status block. The words
    of command `i` start at `offsets[i]`; equal commands may share theirs:

    - `Fill`, `Update`: dst
    - `Copy`: dst, src
    - `Launch`: all of its words
    - `Dispatch`: each binding, then the grid's address if it is indirect

    Sizes, launch shapes and array shapes never change. Where `rebindable[i]` is false, only a
    launch's first word does, so native code may hold the other words by value, and in place of
    the first the address of its own copy of word 0. Where it is true, `commands[i]` holds
    placeholders.
    """

    commands: tuple[Command, ...]
    #: The earlier commands that each must follow. Others may overlap with it.
    after: tuple[tuple[int, ...], ...]
    offsets: tuple[int, ...]
    rebindable: tuple[bool, ...]
    table_words: int

    def resolve(self, index: int, table: Table) -> Command:
        """Command `index` with the values of one submission."""
        command, start = self.commands[index], self.offsets[index]
        if isinstance(command, Launch):
            words = struct.unpack_from(command.function.info.word_format, table.data, 8 * start)
            return Launch(command.function, words)
        if not self.rebindable[index]:
            return command
        if isinstance(command, Copy):
            return attrs.evolve(command, dst=int(table[start]), src=int(table[start + 1]))
        if isinstance(command, Dispatch):
            end = start + len(command.bindings)
            grid = int(table[end]) if isinstance(command.grid, int) else command.grid
            return attrs.evolve(command, bindings=tuple(table[start:end].tolist()), grid=grid)
        return attrs.evolve(command, dst=int(table[start]))

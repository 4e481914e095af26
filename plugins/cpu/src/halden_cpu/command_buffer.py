"""Recordings that replay in native code: one foreign call a submission, whatever their length."""

import math
import struct
from typing import NamedTuple

from halden.backend import (
    Command,
    CommandBuffer,
    Device,
    Dispatch,
    Launch,
    Recording,
    Table,
    Update,
)
from halden_cpu import libc
from halden_cpu.native.pool import GRAIN_COST, INLINE_COST, Program
from halden_cpu.stream import CpuStream

#: What a step costs before it does any work.
_STEP_COST = 15_000


class _Step(NamedTuple):
    """A step of `layout`, and what the choice between caller, leader and helpers needs of it."""

    program: Program
    words: int
    table_mask: int
    extra: int
    #: None if only the device will know.
    units: int | None

    @property
    def cost(self) -> float:
        if self.units is None or self.program.cost is None:
            return math.inf
        return _STEP_COST + self.units * self.program.cost

    @property
    def needs_one_thread(self) -> bool:
        return self.units is not None and self.units < 2 * self.program.grain

    @property
    def suits_caller(self) -> bool:
        return self.units is not None and self.units <= self.program.inline_units


def _count_units(command: Command) -> int | None:
    if isinstance(command, Launch):
        return math.prod(command.shape)
    if isinstance(command, Dispatch):
        return None if isinstance(command.grid, int) else math.prod(command.grid)
    return len(command.data) if isinstance(command, Update) else command.nbytes


def _waves(recording: Recording) -> list[list[int]]:
    """The commands in sets of independent ones, each of which follows only earlier sets."""
    depths: list[int] = []
    waves: list[list[int]] = []
    for index, earlier in enumerate(recording.after):
        depths.append(max((depths[each] + 1 for each in earlier), default=0))
        if depths[-1] == len(waves):
            waves.append([])
        waves[depths[-1]].append(index)
    return waves


class NativeCommandBuffer(CommandBuffer):
    def __init__(self, device: Device, stream: CpuStream, recording: Recording) -> None:
        self._stream = stream
        self._blocks: dict[bytes, int] = {}
        self._last: tuple[Table | None, bytes] = (None, b"")
        steps = [self._step(recording, index) for index in range(len(recording.commands))]
        short = all(step.suits_caller for step in steps)
        if short and sum(step.cost for step in steps) <= INLINE_COST:
            self._program, self._steps = stream.pool.replay_short, self._list(steps, 0)
            return
        ordered: list[_Step] = []
        for wave in _waves(recording):
            ordered += self._overlapped([steps[index] for index in wave])
        self._program, self._steps = stream.pool.replay_long, self._list(ordered, stream.address)

    def _store(self, data: bytes) -> int:
        if data not in self._blocks:
            self._blocks[data] = libc.allocate_copy(data)
        return self._blocks[data]

    def _step(self, recording: Recording, index: int) -> _Step:
        command = recording.commands[index]
        program, words, extra = self._stream.encode(command)
        if isinstance(command, Launch) or recording.rebindable[index]:
            place = 8 * recording.offsets[index], -1
        else:
            place = self._store(words), 0
        return _Step(program, *place, self._store(extra), _count_units(command))

    def _list(self, steps: list[_Step], stream: int) -> int:
        """The `extra` of a replay of these steps."""
        records = [struct.pack("=4q", step.program.address, *step[1:4]) for step in steps]
        return self._store(struct.pack("=3q", len(steps), self._store(b"".join(records)), stream))

    def _overlapped(self, wave: list[_Step]) -> list[_Step]:
        """Turns those of a wave's steps that would each use one thread into the units of a job."""
        narrow = [step for step in wave if step.needs_one_thread]
        if len(narrow) < 2 or sum(step.cost for step in narrow) < 2 * GRAIN_COST:
            return wave
        job = _Step(self._stream.pool.overlap, 0, -1, self._list(narrow, 0), len(narrow))
        return [job, *(step for step in wave if not step.needs_one_thread)]

    def submit(self, table: Table) -> None:
        if table is not self._last[0]:
            words = struct.pack("=2Q", table.ctypes.data, self._steps)
            self._last = table, self._stream.packet(self._program, words)
        self._stream.send(self._last[1], table)

    def close(self) -> None:
        while self._blocks:
            libc.free(self._blocks.popitem()[1])

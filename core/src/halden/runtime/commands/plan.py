"""Turns recorded steps into what a backend replays: commands, their order, and a table of words."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from halden import backend
from halden.backend import Launch, Recording, Table
from halden.compiler.signature import ArrayType
from halden.runtime.base.device_state import DeviceState
from halden.runtime.commands.arguments import ScalarSlot
from halden.runtime.commands.slots import SLOT_ADDRESS, SlotStorage
from halden.runtime.commands.variant import LaunchStep
from halden.runtime.ordering.cleanup import after_last_use
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.outcome import STATUS
from halden.runtime.ordering.stream_state import StreamState

#: Past this many distinct ranges of one allocation, a command is ordered after all of them.
_MAX_RANGES = 64
_WORD_MASK = (1 << 64) - 1


def dependencies(steps: Sequence[Step]) -> tuple[tuple[int, ...], ...]:
    """For each step, the earlier ones that it must follow. Slots are taken to be distinct."""
    # For each block and range, the last writer and the readers since.
    ranges: dict[Any, dict[tuple[int, int], tuple[list[int], list[int]]]] = {}
    result = []
    for index, step in enumerate(steps):
        after: set[int] = set()
        accesses: list[Any] = [(use.log, use.low, use.high, use.writes) for use in step.uses]
        if step.needs & ~STATUS:  # Output and host calls happen in order.
            accesses.append((None, 0, 1, True))
        for block, low, high, writes in accesses:
            known = ranges.setdefault(block, {})
            if len(known) > _MAX_RANGES:
                low, high = min(low, *(k[0] for k in known)), max(high, *(k[1] for k in known))
                writes = True
            for (start, end), (writers, readers) in list(known.items()):
                if start < high and low < end:
                    after.update((readers or writers) if writes else writers)
                    if writes and low <= start and end <= high:
                        del known[start, end]
            known.setdefault((low, high), ([], []))[0 if writes else 1].append(index)
        result.append(tuple(sorted(after - {index})))
    return tuple(result)


class Plan:
    """The steps of a command buffer, with the words that depend on its slots marked."""

    def __init__(self, device: DeviceState, steps: Sequence[Step]) -> None:
        self._device, self._steps = device, steps
        words: list[int] = [0]
        # Source 0 is the status block, and source n + 1 is slot n.
        targets, sources = [0], [0]
        starts: dict[Any, int] = {}
        commands, offsets, rebindable = [], [], []
        for step in steps:
            command, own, patches = _lay_out(step)
            start = starts.setdefault((own, patches), len(words))
            if start == len(words):
                words += own
                targets += [start + word for word, _ in patches]
                sources += [source for _, source in patches]
            commands.append(command)
            offsets.append(start)
            rebindable.append(any(source for _, source in patches))
        self._table = np.array(words, np.uint64)
        self._targets, self._sources = np.array(targets), np.array(sources)
        self._addends = self._table[self._targets]
        self._parts = tuple(commands), tuple(offsets), tuple(rebindable)
        self._last: tuple[tuple[int, ...], Table] = ((), self._table)
        self._natives: dict[tuple[StreamState, bool], backend.CommandBuffer] = {}

    def table(self, values: tuple[int, ...]) -> Table:
        """For the address of the status block, then each slot's address or bits."""
        if values != self._last[0]:
            table = self._table.copy()
            table[self._targets] = self._addends + np.array(values, np.uint64)[self._sources]
            self._last = values, table
        return self._last[1]

    def native(self, stream: StreamState, in_order: bool) -> backend.CommandBuffer:
        """Built on first use. `in_order` is for bindings that overlap."""
        found = self._natives.get((stream, in_order))
        if found is None:
            device = self._device
            commands, offsets, rebindable = self._parts
            chain = ((), *((index,) for index in range(len(commands) - 1)))
            after = chain if in_order else dependencies(self._steps)
            recording = Recording(commands, after, offsets, rebindable, len(self._table))
            built = device.call(device.command_buffers, device.native, stream.native, recording)
            # The code stays loaded until the native object that refers to it is closed.
            code = [step.code for step in self._steps]
            after_last_use(device, self, functools.partial(_close, built, code))
            found = self._natives.setdefault((stream, in_order), built)
        return found


def _close(native: backend.CommandBuffer, code: list[Any]) -> None:
    native.close()
    code.clear()


def _lay_out(step: Step) -> tuple[backend.Command, tuple[int, ...], tuple[tuple[int, int], ...]]:
    """A step's command, its words, and the (word, source) pairs to add at each submission."""
    command, patches = step.command(), []
    places: Sequence[int] = range(len(step.uses))
    # A fill or a copy starts at its lowest byte, which is its first element unless it is reversed.
    words = [use.address + use.layout.low for use in step.uses]
    if isinstance(step, LaunchStep):
        info, given = step.variant.info, (0, *step.words)
        pairs = zip(info.first_words, info.parameters, strict=True)
        places = [first for first, each in pairs if isinstance(each.type, ArrayType)]
        patches = [(n, w.number + 1) for n, w in enumerate(given) if isinstance(w, ScalarSlot)]
        patches.append((0, 0))
        values = tuple(0 if isinstance(word, ScalarSlot) else word for word in given)
        command = Launch(step.variant.function, values)
        words = list(struct.unpack(f"={len(values)}Q", struct.pack(info.word_format, *values)))
    for place, use in zip(places, step.uses, strict=True):
        if isinstance(use.storage, SlotStorage):
            words[place] = words[place] - SLOT_ADDRESS & _WORD_MASK
            patches.append((place, use.storage.number + 1))
    return command, tuple(words), tuple(patches)

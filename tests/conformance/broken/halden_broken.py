"""Copies of the mock backend, each with one fault."""

import attrs

from halden.backend import Copy, Fill, Launch, Update, hookimpl
from halden.testing.mock import MockDevice, MockDriver
from halden.testing.mock.allocator import MockAllocator
from halden.testing.mock.command_buffer import GraphCommandBuffer
from halden.testing.mock.stream import MockEvent, MockStream

API_VERSION = 1


def changing(kind, change):
    """A device that alters each command of one kind before it runs."""

    class Device(MockDevice):
        def run(self, command):
            if isinstance(command, kind):
                command = attrs.evolve(command, **change(command))
            super().run(command)

    return {"device": Device}


def with_streams(stream_type):
    class Device(MockDevice):
        def create_stream(self, priority):
            self.streams.append(stream_type(self, priority))
            return self.streams[-1]

    return {"device": Device}


def with_events(event_type):
    class Stream(MockStream):
        def record(self, timed=False):
            event = super().record(timed)
            event.__class__ = event_type
            return event

    return with_streams(Stream)


def with_dependencies(change):
    def create(device, stream, recording):
        after = tuple(change(earlier) for earlier in recording.after)
        return GraphCommandBuffer(device, stream, attrs.evolve(recording, after=after))

    return {"commands": create}


def rotated(fill):
    shift = -fill.dst % len(fill.pattern)
    return fill.pattern[shift:] + fill.pattern[:shift]


def narrowed(launch):
    """Cuts negative integers to 32 bits, as ctypes does without `argtypes`."""
    return tuple(
        word | -(2**31) if isinstance(word, int) and word < 0 else word for word in launch.words
    )


class DropsWaits(MockStream):
    def wait_event(self, event):
        pass


class ReusesEvents(MockStream):
    """Keeps waiting for the first event that it was given."""

    def wait_event(self, event):
        super().wait_event(vars(self).setdefault("first", event))


class CompletesEarly(MockEvent):
    def wait(self, timeout):
        return True


class CountsMilliseconds(MockEvent):
    def seconds_since(self, earlier):
        return 1000 * super().seconds_since(earlier)


class NeverFlushes(MockAllocator):
    def flush(self, allocation, offset, nbytes):
        pass


class InvalidatesTooLittle(MockAllocator):
    def invalidate(self, allocation, offset, nbytes):
        super().invalidate(allocation, offset, min(nbytes, 512))


class ForgetsItsBlocks(MockAllocator):
    """Hands out its last block again if the size is the same."""

    last = None

    def allocate(self, nbytes, memory):
        if not (self.last and (self.last.nbytes, self.last.memory) == (nbytes, memory)):
            self.last = super().allocate(nbytes, memory)
        return self.last


class KeepsFirstBindings(GraphCommandBuffer):
    def submit(self, table):
        super().submit(vars(self).setdefault("first", table))


class RebindsInFlight(GraphCommandBuffer):
    def submit(self, table):
        self.latest = table
        super().submit(table)

    def _resolve(self, index, table):
        return super()._resolve(index, self.latest)


#: Each driver's name, with the parts that differ from the mock's.
FAULTS = {
    "sound": {},
    "dropped_wait": with_streams(DropsWaits),
    "stale_wait": with_streams(ReusesEvents),
    "early_completion": with_events(CompletesEarly),
    "millisecond_timer": with_events(CountsMilliseconds),
    "short_fill": changing(
        Fill, lambda c: {"nbytes": max(c.nbytes - 1, 1)} if len(c.pattern) == 1 else {}
    ),
    "half_pattern": changing(Fill, lambda c: {"pattern": c.pattern[:4]}),
    "aligned_pattern": changing(Fill, lambda c: {"pattern": rotated(c)}),
    "padded_copy": changing(Copy, lambda c: {"nbytes": c.nbytes + -c.nbytes % 4}),
    "cut_update": changing(Update, lambda c: {"data": c.data[:2048]}),
    "narrow_arguments": changing(Launch, lambda c: {"words": narrowed(c)}),
    "dropped_tail": changing(
        Launch, lambda c: {"words": (c.words[0], c.words[1] // 64 * 64 or c.words[1], *c.words[2:])}
    ),
    "no_flush": {"allocator": NeverFlushes},
    "short_invalidate": {"allocator": InvalidatesTooLittle},
    "shared_blocks": {"allocator": ForgetsItsBlocks},
    "stale_bindings": {"commands": KeepsFirstBindings},
    "rebound_in_flight": {"commands": RebindsInFlight},
    "no_edges": with_dependencies(lambda earlier: ()),
    "one_edge": with_dependencies(lambda earlier: earlier[-1:]),
}


@hookimpl
def halden_register_device_factories(register):
    for name, parts in FAULTS.items():
        members = {"name": name, "open": staticmethod(parts.get("device", MockDevice))}
        register(type("Driver", (MockDriver,), members)())


@hookimpl
def halden_register_allocators(register):
    for name, parts in FAULTS.items():
        register(name, "pooled", parts.get("allocator", MockAllocator))


@hookimpl
def halden_register_command_buffers(register):
    for name, parts in FAULTS.items():
        register(name, "graph", parts.get("commands", GraphCommandBuffer))

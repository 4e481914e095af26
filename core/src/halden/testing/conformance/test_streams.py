"""The rules for a backend's streams and launchers, tested without the core in between."""

import inspect
import itertools
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal
from halden.backend import MAX_UPDATE, Copy, Dispatch, Fill, Launch, Update
from halden.testing.conformance.workloads import MIB, PATIENCE, affine, ints, noise
from halden.testing.direct import DirectStream, reach

#: A race that a faulty backend can win by luck is run this many times.
TRIALS = 4


class Counters:
    """Mapped int32 that start at zero, and launches that add one to the first few."""

    def __init__(self, direct):
        self._direct = direct
        self._block = direct.allocate(256)
        direct.write(self._block, bytes(256))
        self.function = direct.kernel(affine, ints(), ints(), 1, 1)
        self._prepared = self.function.prepared_launcher()

    def words(self, count=64):
        array = self._block.address, 64
        return self._direct.status, count, *array, *array, 1, 1

    def launch(self):
        return Launch(self.function, self.words())

    def launch_each_way(self, stream, count=64):
        """Gives how many launches that was."""
        words, launch = self.words(count), self.function.launcher()
        bound = self.function.bound_launcher(words[1:])
        stream.execute(Launch(self.function, words))
        with self._direct.lock:
            launch(stream.native, *words)
            bound(stream.native, words[0])
            if not self._prepared:
                return 3
            buffer, aim = self._prepared
            fire = aim(stream.native, (count,))
            struct.pack_into(self.function.info.word_format, buffer, 0, *words)
            if fire():
                launch(stream.native, *words)
            return 4

    def values(self):
        return np.frombuffer(self._direct.read(self._block, 256), "int32").tolist()


@pytest.fixture
def counters(direct):
    return Counters(direct)


@pytest.fixture
def returns_early(direct, busy_work):
    """`returns_early(stream, call)` says whether `call(event)` can return before earlier work ends.

    The event is recorded before the call, so a call that waits for the stream reaches it too.
    """

    def returns_early(stream, call):
        for work in busy_work(stream):
            stream.execute(*work)
            event = stream.record()
            call(event)
            if not event.wait(0):
                return True
        return False

    return returns_early


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_fills_and_updates_do_not_wait_for_the_device(direct, returns_early, memory):
    stream, address = direct.stream(), direct.allocate(MIB, memory).address
    commands = [
        *(Fill(address, 64, b"fill"), Fill(address + 1, MIB - 8, b"pattern.")),
        *(Update(address, b"update"), Update(address + 1, bytes(MAX_UPDATE))),
    ]
    assert returns_early(stream, lambda _: stream.execute(*commands))


@pytest.mark.parametrize(
    ("to", "source"),
    [("device", "device"), ("device", "pinned"), ("pinned", "device"), ("mapped", "pinned")],
)
def test_copies_do_not_wait_for_the_device(direct, returns_early, to, source):
    stream, dst, src = direct.stream(), direct.allocate(MIB, to), direct.allocate(MIB, source)
    commands = [Copy(dst.address, src.address, nbytes) for nbytes in (3, MIB)]
    assert returns_early(stream, lambda _: stream.execute(*commands))


def test_a_backlog_of_launches_does_not_wait_for_the_device(direct, returns_early, counters):
    stream = direct.stream()
    assert returns_early(stream, lambda _: [counters.launch_each_way(stream, 1) for _ in range(25)])


def test_a_dispatch_does_not_wait_for_the_device(direct, returns_early, sample_executable):
    binary, export = sample_executable
    executable, stream = direct.native.load(binary, [export]), direct.stream()
    bindings = tuple(direct.allocate(1 << 14, "device").address for _ in range(2))
    function = executable.functions[export.name]
    width, height, _ = function.export.group_size
    constants = struct.pack("=3I", width, width * height, 1)
    command = Dispatch(function, bindings, (1 << 14,) * 2, constants, (1, 1, 1))
    assert returns_early(stream, lambda _: stream.execute(command))
    stream.finish()
    executable.close()


@pytest.mark.each_command_buffer
def test_submissions_do_not_wait_for_the_device(direct, returns_early, counters):
    stream = direct.stream()
    commands, table = direct.command_buffer(stream, counters.launch())

    def submit_twice(_):
        for offset in (1, 2):
            changed = table.copy()
            changed[-1] = offset
            with direct.lock:
                commands.submit(changed)

    assert returns_early(stream, submit_twice)


@pytest.mark.parametrize(
    "timed", [False, pytest.param(True, marks=pytest.mark.needs(hal.Feature.TIMERS))]
)
def test_recording_an_event_does_not_wait_for_the_device(direct, returns_early, timed):
    stream = direct.stream()
    assert returns_early(stream, lambda _: stream.record(timed))


def test_waits_between_streams_do_not_hold_the_host(direct, returns_early, counters):
    first, second = direct.stream(), direct.stream()

    def follow(event):
        second.wait_event(event)
        second.execute(counters.launch())
        second.wait_stream(first)
        second.execute(counters.launch())

    assert returns_early(first, follow)


def test_drain_gives_up_on_a_busy_stream(direct, returns_early):
    stream = direct.stream()
    assert returns_early(stream, lambda _: stream.native.drain())


def test_drain_is_true_only_after_all_the_work(direct, busy_work, counters):
    stream = direct.stream()
    for trial in range(1, TRIALS + 1):
        stream.execute(*next(busy_work(stream)), counters.launch())
        # With no event yet, since the core calls it to spare itself one.
        if not stream.native.drain():
            event = stream.record()
            while not (stream.native.drain() or event.wait(0.001)):
                pass
        assert counters.values() == [trial] * 64


def through_a_third_stream(direct):
    third = direct.stream()

    def follow(second, first):
        third.wait_event(first.record())
        second.wait_event(third.record())

    return follow


@pytest.mark.parametrize(
    "way",
    [
        pytest.param(lambda _: lambda b, a: b.wait_event(a.record()), id="wait_event"),
        pytest.param(lambda _: DirectStream.wait_stream, id="wait_stream"),
        through_a_third_stream,
    ],
)
def test_a_wait_holds_later_commands(direct, busy_work, way):
    first, second, idle, follow = direct.stream(), direct.stream(), direct.stream(), way(direct)
    source, result = direct.allocate(256, "device"), direct.allocate(256)
    patterns = (struct.pack("=I", number) for number in itertools.count(1))
    for _ in range(TRIALS):
        for work in busy_work(first):
            pattern = next(patterns)
            first.execute(*work)
            busy = first.record()
            first.execute(Fill(source.address, 256, pattern))
            follow(second, first)
            second.execute(Copy(result.address, source.address, 256))
            copied = second.record()
            # The awaited event is unreachable by now, and the wait must outlive its reuse.
            idle.record()
            copied.wait(0.002)
            had_its_chance = not busy.wait(0)
            reach(copied)
            assert direct.read(result, 256) == pattern * 64
            if had_its_chance:
                break


def test_work_starts_with_no_further_call(direct, busy_work):
    stream, block = direct.stream(), direct.allocate(256)
    direct.write(block, bytes(4))
    stream.execute(*next(busy_work(stream)), Fill(block.address, 4, b"done"))
    deadline = time.monotonic() + PATIENCE
    while direct.read(block, 4) != b"done":
        assert time.monotonic() < deadline, "the stream holds work back until it is called again"
        time.sleep(0.001)


def test_every_launcher_launches_once(direct, counters):
    streams, expected = (direct.stream(), direct.stream()), np.zeros(64, int)
    for stream, count in zip(itertools.cycle(streams), (64, 64, 5, 33)):
        expected[:count] += counters.launch_each_way(stream, count)
        stream.finish()
        assert counters.values() == expected.tolist()


def test_each_call_may_come_from_another_thread(direct, counters):
    def elsewhere(function, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    stream = DirectStream(elsewhere(direct.native.create_stream, "normal"))
    block = elsewhere(direct.allocator.allocate, 256, "device")
    elsewhere(stream.execute, Fill(block.address, 256, b"\0"), counters.launch())
    elsewhere(reach, elsewhere(stream.record))
    elsewhere(direct.allocator.free, block)
    elsewhere(stream.native.close)
    assert counters.values() == [1] * 64


def interrupt(function, nth):
    """Raises KeyboardInterrupt as the nth Python function starts, and says if there was one."""
    calls = itertools.count(1)

    def on_event(frame, event, _):
        resumed = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and not resumed and next(calls) == nth:
            raise KeyboardInterrupt

    before = sys.getprofile()
    try:
        sys.setprofile(on_event)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(before)
    return False


def test_a_stream_is_usable_after_an_interrupt_in_any_call(direct, counters):
    stream, other, block = direct.stream(), direct.stream(), direct.allocate(256)
    launch = counters.launch()

    def work():
        stream.wait_event(other.record())
        stream.execute(Fill(block.address, 256, b"\0"), launch)
        stream.record().wait(0)

    for nth in itertools.count(1):
        interrupted = interrupt(work, nth)
        stream.finish()
        before, data = counters.values()[0], noise(256, nth).tobytes()
        stream.execute(Update(block.address, data), launch)
        stream.finish()
        assert (direct.read(block, 256), counters.values()) == (data, [before + 1] * 64)
        if not interrupted:
            break


@pytest.mark.needs(hal.Feature.HOST_MEMORY)
def test_commands_take_any_host_pointer(direct, counters):
    stream, first, second = direct.stream(), np.zeros(64, "int32"), np.zeros(64, "int32")
    a, b = first.ctypes.data, second.ctypes.data
    stream.execute(
        Fill(a, 256, struct.pack("=i", 3)),
        Update(a, struct.pack("=i", 5)),
        Launch(counters.function, (direct.status, 64, b, 64, a, 64, 2, 1)),
        Copy(a + 4, b, 8),
    )
    stream.finish()
    assert (first.tolist(), second.tolist()) == ([5, 11, 7] + [3] * 61, [11] + [7] * 63)


@pytest.mark.needs(hal.Feature.NATIVE_STREAMS)
def test_a_wrapped_stream_is_the_same_stream_and_is_only_borrowed(direct, busy_work, counters):
    owner = direct.stream()
    wrapped = DirectStream(direct.native.wrap_stream(owner.native.handle))
    assert wrapped.native.handle == owner.native.handle
    owner.execute(*next(busy_work(owner)), counters.launch())
    wrapped.finish()
    assert counters.values() == [1] * 64
    wrapped.native.close()
    owner.execute(counters.launch())
    owner.finish()
    assert counters.values() == [2] * 64


@pytest.mark.needs(hal.Feature.NATIVE_STREAMS)
def test_wait_idle_waits_for_every_stream(direct, busy_work, counters):
    for trial in range(1, TRIALS + 1):
        stream = direct.stream()
        stream.execute(*next(busy_work(stream)), counters.launch())
        direct.native.wait_idle()
        assert counters.values() == [trial] * 64
        stream.finish()

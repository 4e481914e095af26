"""The native pool, driven as a backend so that the core's own ordering hides nothing."""

import ctypes
import random
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal
from halden.backend import ArrayType, Copy, Fill, Launch, Recording, Type, Update
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options
from halden_cpu import CpuDriver
from halden_cpu.command_buffer import NativeCommandBuffer
from halden_cpu.native.pool import Pool
from halden_cpu.stream import CpuStream
from halden_cpu.targets import find_target

#: None of these kernels can fail, so none reads the status block.
NO_STATUS = 0


@pytest.fixture(scope="module")
def pool():
    """More threads than a small machine has cores, so that they are preempted at awkward times."""
    return Pool(find_target(hal.device("cpu").info.target), threads=5)


@pytest.fixture
def streams(pool):
    streams = [CpuStream(pool, ctypes.c_int64()) for _ in range(3)]
    yield streams
    for stream in streams:
        finish(stream)
        stream.close()


def finish(stream):
    event = stream.record()
    assert any(event.wait(0.1) for _ in range(600))


def launch_of(function, array, items):
    backend = hal.device("cpu").backend
    frontend.capture(function)
    signature = Signature((ArrayType(Type(array.dtype.name), 1),), rank=1)
    kernel = frontend.translate(function, signature, Options(checked=False)).kernel
    loaded = backend.load_kernel(CpuDriver().compile(kernel, backend.info.target), kernel.info)
    return Launch(loaded, (NO_STATUS, items, array.ctypes.data, len(array)))


def wait_for_flag(flag):
    while hal.atomic_add(flag, 0, 0) == 0:
        pass


def step(x):
    i = hal.global_id(0)
    x[i] = 3 * x[i] + 1


@pytest.fixture
def gate(streams):
    """A launch that keeps every thread busy, and the flag that ends it."""
    flag = np.zeros(1, "int32")
    yield launch_of(wait_for_flag, flag, 64), flag
    flag[0] = 1
    for stream in streams:
        finish(stream)


def test_a_short_command_on_an_idle_stream_runs_on_the_caller(streams):
    x = np.ones(100, "int64")
    streams[0].execute(launch_of(step, x, 100))
    assert_array_equal(x, 4)


def test_a_busy_stream_holds_its_own_work_and_its_followers_but_no_others(streams, gate):
    busy, follower, other = streams
    marks, large = np.zeros(2, "uint8"), np.zeros(1 << 22, "uint8")
    busy.execute(gate[0])
    busy.execute(Update(marks.ctypes.data, b"\1"))
    follower.wait_event(busy.record())
    follower.execute(Copy(marks.ctypes.data + 1, marks.ctypes.data, 1))

    other.execute(Fill(large.ctypes.data, large.nbytes, b"\7"))
    finish(other)
    assert_array_equal(large, 7)
    assert not follower.record().wait(0.01)
    assert not busy.drain()
    assert not marks.any()

    gate[1][0] = 1
    finish(follower)
    assert_array_equal(marks, 1)


def test_timed_events_span_the_work_between_them(streams, gate):
    start = streams[0].record(timed=True)
    streams[0].execute(gate[0])
    end = streams[0].record(timed=True)
    assert not end.wait(0.05)
    gate[1][0] = 1
    finish(streams[0])
    assert 0.05 <= end.seconds_since(start) < 60


@pytest.mark.parametrize("pattern", [b"\5", b"\1\2", b"\1\2\3\4", bytes(range(8))])
def test_a_shared_fill_keeps_its_phase_and_its_edges(streams, pattern):
    memory = np.full(3_000_064, 0xEE, "uint8")
    count = 3_000_007 // len(pattern)
    streams[0].execute(Fill(memory.ctypes.data + 3, count * len(pattern), pattern))
    finish(streams[0])
    assert memory.tobytes() == (b"\xee" * 3 + pattern * count).ljust(memory.size, b"\xee")


def test_no_wake_up_is_lost_between_streams_and_waiting_threads(streams):
    """Sizes straddle the caller, one thread and many; pauses straddle spinning and sleeping."""
    rng, x, expected = random.Random(4), np.zeros(200_000, "uint32"), np.zeros(200_000, "uint32")
    whole = launch_of(step, x, len(x))
    waiters, reached, last = [], [], streams[0].record()
    for _ in range(3000):
        stream, items = rng.choice(streams), rng.choice([1, 500, 30_000, len(x)])
        stream.wait_event(last)
        stream.execute(Launch(whole.function, (NO_STATUS, items, *whole.words[2:])))
        expected[:items] = 3 * expected[:items] + 1
        last = stream.record()
        if rng.random() < 0.02:
            # Far longer than the core ever waits, so a lost wake-up cannot hide behind a retry.
            waiters.append(threading.Thread(target=lambda e=last: reached.append(e.wait(1000))))
            waiters[-1].daemon = True
            waiters[-1].start()
    assert last.wait(1000)
    for waiter in waiters:
        waiter.join()
    assert reached == [True] * len(waiters)
    assert_array_equal(x, expected)


def test_independent_commands_of_a_replay_overlap(streams):
    """The first launch ends only once the second command has run."""
    flag = np.zeros(1, "int32")
    spin, release = launch_of(wait_for_flag, flag, 1), Update(flag.ctypes.data, b"\1")
    table = np.array([0, *spin.words, release.dst], "uint64")
    recording = Recording((spin, release), ((), ()), (1, 5), (False, False), len(table))
    commands = NativeCommandBuffer(None, streams[0], recording)
    commands.submit(table)
    try:
        finish(streams[0])
    finally:
        flag[0] = 1


def test_a_queued_replay_keeps_its_own_table(streams, gate):
    cells = np.zeros(50, "uint8")
    recording = Recording((Update(0, b"\7"),), ((),), (1,), (True,), 2)
    commands = NativeCommandBuffer(None, streams[0], recording)
    streams[0].execute(gate[0])
    for index in range(len(cells)):
        commands.submit(np.array([0, cells.ctypes.data + index], "uint64"))
    gate[1][0] = 1
    finish(streams[0])
    commands.close()
    assert_array_equal(cells, 7)

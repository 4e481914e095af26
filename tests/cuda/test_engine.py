"""The stream engine that CUDA and HIP share, over `LateVendor`."""

import ctypes
import functools
import gc
import itertools
import random
import struct

import attrs
import numpy as np
import pytest
from late_vendor import DIALECT, GRID, INFO, LIMITS, LateVendor, host_compiler

import halden as hal
from halden.backend import (
    ArrayType,
    Binary,
    Copy,
    Dispatch,
    Export,
    Fill,
    InvalidExecutableError,
    Launch,
    OutOfMemoryError,
    Recording,
    ReplayCommandBuffer,
    ScalarType,
    Type,
    Update,
    streams,
)
from halden.backend.streams import event, transfers
from halden.backend.streams.executable import match_exports
from halden.compiler import frontend, status
from halden.compiler.arguments import Signature

ADD_SOURCE = """
struct Add { int* dst; const int* src; int amount, unused; };
extern "C" __global__ void add(Add p) { p.dst[threadIdx.x] = p.src[threadIdx.x] + p.amount; }
"""


def scale_and_add(y, x, a):
    i = hal.global_id(0)
    y[i] = 3 * x[i] + a


@pytest.fixture(scope="module")
def compile_source(require_program, tmp_path_factory):
    return host_compiler(require_program("g++"), tmp_path_factory.mktemp("engine"))


class Rig:
    def __init__(self, compile_source):
        self.vendor = LateVendor(compile_source)
        self.device = streams.StreamDevice(INFO, self.vendor)
        self.allocator = streams.PoolAllocator(self.device)
        self.stream = self.device.create_stream("normal")

    def array(self, values, memory="device"):
        values = np.asarray(values)
        address = self.allocator.allocate(values.nbytes, memory).address
        array = np.frombuffer((ctypes.c_char * values.nbytes).from_address(address), values.dtype)
        array[:] = values
        return array

    def status_block(self):
        block = self.array(np.zeros(status.STATUS_WORDS, np.uint64), "mapped")
        block[status.ROUTE] = block.ctypes.data
        return block

    @functools.cached_property
    def kernel(self):
        arguments = ArrayType(Type.I32, 1), ArrayType(Type.I32, 1), ScalarType(Type.I32)
        frontend.capture(scale_and_add)
        kernel = frontend.translate(scale_and_add, Signature(arguments, 1)).kernel
        source, notes = streams.generate(kernel, GRID, DIALECT)
        return self.device.load_kernel(Binary(self.vendor.compile(source), notes), kernel.info)

    def load_add(self, exports):
        layout = streams.Layout(parameters=((0, 8), (8, 8), (16, 4), (20, 4)), max_group_items=64)
        image = self.vendor.compile(ADD_SOURCE)
        return streams.ModuleExecutable(
            self.vendor, LIMITS, image, exports, lambda module: {"add": layout}
        )

    @functools.cached_property
    def add(self):
        return self.load_add([Export("add", 2, 2, (8, 1, 1))]).functions["add"]


@pytest.fixture
def rig(compile_source):
    return Rig(compile_source)


def at(array):
    return array.ctypes.data


def words(block, y, x, a, over=None):
    return at(block), over or len(y), at(y), len(y), at(x), len(x), a


def record(commands, rebindable, after=None):
    """A recording and its table, whose status word is left to the caller."""
    table, offsets = [0], []
    for command in commands:
        offsets.append(len(table))
        if isinstance(command, Launch):
            table += command.words
        elif isinstance(command, Dispatch):
            table += command.bindings
        else:
            table += [command.dst, command.src] if isinstance(command, Copy) else [command.dst]
    after = after or [(index - 1,) if index else () for index in range(len(commands))]
    flags = (rebindable,) * len(commands)
    recording = Recording(tuple(commands), tuple(after), tuple(offsets), flags, len(table))
    return recording, np.array(table, np.uint64)


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_fills_are_exact_at_any_alignment(rig, width, monkeypatch):
    monkeypatch.setattr(transfers, "_MOST_GROUPS", 2)
    pattern = bytes(range(1, width + 1))
    for offset, count in itertools.product(range(18), [1, 2, 3, 5, 17, 40, 20_001]):
        memory = rig.array(np.zeros(count * width + 40, np.uint8))
        rig.stream.execute(Fill(at(memory) + offset, count * width, pattern))
        rig.vendor.finish()
        assert memory.tobytes() == bytes(offset) + pattern * count + bytes(40 - offset)


def test_updates_take_their_bytes_at_the_call(rig):
    chance = random.Random(1)
    for offset, size in itertools.product(range(9), [1, 7, 8, 9, 64, 65, 2048, 2049, 4096]):
        memory, data = rig.array(np.zeros(size + 16, np.uint8)), chance.randbytes(size)
        rig.stream.execute(Update(at(memory) + offset, data))
        assert not memory.any()
        rig.vendor.finish()
        assert memory.tobytes() == bytes(offset) + data + bytes(16 - offset)


def test_copies_between_host_blocks_are_queued_and_exact(rig):
    src = rig.array((np.arange(9000) % 251 + 1).astype(np.uint8), "pinned")
    for to, start, size in itertools.product([0, 1, 4, 15], [0, 1, 5, 16], [1, 3, 16, 33, 8200]):
        dst = rig.array(np.zeros(size + 16, np.uint8), "mapped")
        rig.stream.execute(Copy(at(dst) + to, at(src) + start, size))
        rig.vendor.finish()
        assert dst.tobytes() == bytes(to) + src[start : start + size].tobytes() + bytes(16 - to)


def test_an_event_is_reused_only_once_it_is_unreachable(rig):
    first, second = rig.stream.record(), rig.stream.record()
    assert first.handle != second.handle
    assert not first.wait(0)
    assert not rig.stream.drain()
    rig.vendor.finish()
    assert first.wait(0)
    assert rig.stream.drain()
    del first
    for _ in range(1000):
        assert rig.stream.record().handle != second.handle
    assert rig.vendor.calls["event"] == 2
    start, end = rig.stream.record(timed=True), rig.stream.record(timed=True)
    assert end.seconds_since(start) == 1.0


def test_a_long_wait_sleeps_and_ends_at_its_timeout(monkeypatch):
    clock, sleeps = [0.0], []

    def sleep(seconds):
        sleeps.append(seconds)
        clock[0] += seconds

    def never(handle):
        clock[0] += 1e-6
        return False

    monkeypatch.setattr(event, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(event, "sleep", sleep)
    assert not event.poll(never, 0, 0.1)
    assert clock[0] == pytest.approx(0.1, abs=1e-5)
    assert sum(sleeps) > 0.099
    assert max(sleeps) <= 1e-3


def test_a_wrapped_stream_is_not_destroyed(rig):
    rig.device.wrap_stream(rig.stream.handle).close()
    assert rig.stream.handle in rig.vendor.objects
    rig.stream.close()
    assert rig.stream.handle not in rig.vendor.objects


def test_the_allocator_gives_each_kind_of_memory(rig):
    blocks = [rig.allocator.allocate(1000, kind) for kind in ("device", "pinned", "mapped")]
    assert [block.host for block in blocks] == [None, blocks[1].address, blocks[2].address]
    assert rig.allocator.available() == LIMITS.memory - 1000
    for block in blocks:
        rig.allocator.free(block)
    rig.allocator.trim()
    assert (rig.vendor.blocks, rig.vendor.calls["trim"]) == ({}, 1)
    with pytest.raises(OutOfMemoryError):
        rig.allocator.allocate(1 << 70, "device")


def test_launches_follow_changes_of_shape_and_stream_and_are_split(rig):
    block, launch = rig.status_block(), rig.kernel.launcher()
    other = rig.device.create_stream("high")
    cases = [(rig.stream, 5), (rig.stream, 5), (other, 5), (other, 9000), (other, 5), (other, 200)]
    results = []
    for a, (stream, n) in enumerate(cases):
        x, y = rig.array(np.arange(n + 1, dtype="i")), rig.array(np.zeros(n + 1, "i"))
        queued = len(rig.vendor.work[stream.handle])
        launch(stream, *words(block, y, x, a, over=n))
        assert len(rig.vendor.work[stream.handle]) > queued + (n == 9000)
        results.append((y, [*(3 * x[:n] + a), 0]))
    rig.vendor.finish()
    assert all(y.tolist() == expected for y, expected in results)
    assert rig.vendor.calls["aim"] == 4


def test_a_launch_that_the_fast_path_declines_runs_once(rig):
    rig.vendor.fast_launcher = functools.partial(streams.Vendor.fast_launcher, rig.vendor)
    y = rig.array(np.ones(4, "i"))
    rig.stream.execute(Launch(rig.kernel, words(rig.status_block(), y, y, 1)))
    rig.vendor.finish()
    assert y.tolist() == [4] * 4


@pytest.mark.parametrize("n", [5, 9000])
def test_a_bound_launch_follows_its_stream_and_status_block(rig, n):
    y, blocks = rig.array(np.zeros(n - 1, "i")), [rig.status_block() for _ in range(2)]
    launch = rig.kernel.bound_launcher(words(blocks[0], y, y, 1, over=n)[1:])
    other = rig.device.create_stream("high")
    for stream, block in [(rig.stream, blocks[0]), (rig.stream, blocks[1]), (other, blocks[1])]:
        launch(stream, at(block))
        assert rig.vendor.work[stream.handle]
        rig.vendor.finish()
        assert block[status.WORK_ITEM] == n - 1
    assert (y == 13).all()


def every_command(rig, block, memory, amount):
    """A chain in which each kind of command depends on those before."""
    a, b = rig.array(np.zeros(2000, "i"), memory), rig.array(np.zeros(2000, "i"), memory)
    commands = [
        Fill(at(a), a.nbytes, struct.pack("2i", 1, 2)),
        Update(at(a) + 4, np.arange(1000, dtype="i").tobytes()),
        Launch(rig.kernel, words(block, b, a, amount)),
        Copy(at(a), at(b), b.nbytes),
        Dispatch(rig.add, (at(a), at(b)), (32, 32), struct.pack("2i", 7, 0), (1, 1, 1)),
    ]
    expected = np.tile([1, 2], 1000)
    expected[1:1001] = np.arange(1000)
    return commands, a, 3 * expected + amount + 7 * (np.arange(2000) < 8)


@pytest.mark.parametrize("updates_running_graphs", [True, False])
@pytest.mark.parametrize("kind", [streams.GraphCommandBuffer, ReplayCommandBuffer])
def test_rebinding_leaves_submissions_in_flight_alone(rig, kind, updates_running_graphs):
    rig.vendor.updates_running_graphs = updates_running_graphs
    block = rig.status_block()
    recording, _ = record(every_command(rig, block, "device", 0)[0], rebindable=True)
    buffer = kind(rig.device, rig.stream, recording)
    for _ in range(3):
        results = []
        for amount, memory in enumerate(["device", "pinned", "device"]):
            commands, result, expected = every_command(rig, block, memory, amount)
            buffer.submit(record(commands, rebindable=True)[1])
            results.append((result, expected))
        rig.vendor.finish()
        for result, expected in results:
            np.testing.assert_array_equal(result, expected)
    if kind is streams.GraphCommandBuffer:
        assert rig.vendor.calls["graph"] == 1
        assert rig.vendor.calls["instantiate"] == (1 if updates_running_graphs else 3)


def test_the_same_table_again_costs_only_the_graph_launch(rig):
    rig.vendor.updates_running_graphs = True
    commands, result, expected = every_command(rig, rig.status_block(), "device", 5)
    recording, table = record(commands, rebindable=True)
    buffer = streams.GraphCommandBuffer(rig.device, rig.stream, recording)
    buffer.submit(table)
    before = rig.vendor.calls.copy()
    buffer.submit(table)
    buffer.submit(table.copy())
    assert rig.vendor.calls == before
    rig.vendor.finish()
    np.testing.assert_array_equal(result, expected)


def test_a_long_table_is_staged_in_blocks_that_are_reused_and_freed(rig):
    arrays = [rig.array(np.zeros(600, np.uint8)) for _ in range(4)]
    fills = [[Fill(at(a) + i, 1, bytes([i % 200 + 1])) for i in range(600)] for a in arrays]
    blocks, objects = len(rig.vendor.blocks), set(rig.vendor.objects)
    buffer = streams.GraphCommandBuffer(rig.device, rig.stream, record(fills[0], True)[0])
    for pair in (fills[:2], fills[2:]):
        for commands in pair:
            buffer.submit(record(commands, True)[1])
        rig.vendor.finish()
    assert all(a.tolist() == [i % 200 + 1 for i in range(600)] for a in arrays)
    assert len(rig.vendor.blocks) == blocks + 3
    buffer.close()
    gc.collect()
    assert len(rig.vendor.blocks) == blocks
    assert len(set(rig.vendor.objects) - objects) == rig.vendor.calls["event"]


def test_a_fixed_launch_reports_to_the_status_block_of_each_submission(rig):
    y, blocks = rig.array(np.zeros(4, "i")), [rig.status_block() for _ in range(3)]
    recording, table = record([Launch(rig.kernel, words(blocks[0], y, y, 0, over=5))], False)
    buffer = streams.GraphCommandBuffer(rig.device, rig.stream, recording)
    for block in blocks[1:]:
        table = table.copy()
        table[0] = at(block)
        buffer.submit(table)
    rig.vendor.finish()
    assert [block[status.KERNEL_ID] for block in blocks] == [0, *[rig.kernel.info.id] * 2]


@pytest.mark.parametrize(("branching", "last"), [(True, 1), (False, 2)])
def test_graphs_order_only_what_the_recording_orders(rig, branching, last):
    rig.vendor.branching_graphs = branching
    size = 1 << 18
    a, b = rig.array(np.zeros(size, np.uint8)), rig.array(np.zeros(size, np.uint8), "pinned")
    commands = [Fill(at(a), size, b"\1"), Fill(at(a), size, b"\2"), Copy(at(b), at(a), size)]
    recording, table = record(commands, False, after=[(), (), (0, 1, 1)])
    streams.GraphCommandBuffer(rig.device, rig.stream, recording).submit(table)
    rig.vendor.finish()
    assert (b == last).all()
    assert rig.vendor.calls["copy"] == 1


def test_a_refused_executable_is_unloaded(rig):
    before = set(rig.vendor.objects)
    with pytest.raises(InvalidExecutableError, match="no kernel 'sub'; it has 'add'"):
        rig.load_add([Export("sub", 2)])
    assert set(rig.vendor.objects) == before


LAYOUT = streams.Layout(
    parameters=((0, 8), (8, 8), (16, 2)),
    group_size=(32, 2, 1),
    max_group_items=64,
    static_shared_memory=600,
)


def test_exports_are_read_from_the_layout_or_completed_by_it():
    assert match_exports(None, {"k": LAYOUT}, LIMITS) == [Export("k", 2, 1, (32, 2, 1))]
    assert match_exports([Export("k", 1, 3)], {"k": LAYOUT}, LIMITS)[0].group_size == (32, 2, 1)


@pytest.mark.parametrize(
    ("export", "changes", "message"),
    [
        (Export("k", 3, 1), {}, r"3 bindings and 1 constants.*\[8, 8, 2\] bytes"),
        (Export("k", 2, 0), {}, "which is 2 bindings and 1 constants"),
        (Export("k", 1, 3), {"pointers": 2}, "which is 2 bindings"),
        (Export("k", 2, 1), {"group_size": None}, "no group size.*bindings=2, constants=1"),
        (Export("k", 2, 1, (65, 1, 1)), {}, "64 items"),
        (Export("k", 2, 1, (64, 1, 1)), {"exact_group_size": True}, r"built for .*\(32, 2, 1\)"),
        (Export("k", 2, 1, shared_memory=401), {}, "1001 bytes"),
    ],
)
def test_exports_that_disagree_with_the_binary_are_refused(export, changes, message):
    with pytest.raises(InvalidExecutableError, match=message):
        match_exports([export], {"k": attrs.evolve(LAYOUT, **changes)}, LIMITS)

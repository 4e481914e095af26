"""The mock is as strict as it says, when it is driven without the runtime's care."""

import ctypes
import threading

import pytest

from halden.backend import Copy, DeviceLostError, Dispatch, Fill, OutOfMemoryError, Update
from halden.testing.mock import FREED, UNINITIALISED, MockDriver
from halden.testing.mock.allocator import MockAllocator


class Rig:
    def __init__(self):
        driver = MockDriver()
        self.device = driver.open(driver.describe(0))
        self.allocator = MockAllocator(self.device)
        self.stream = self.device.create_stream("normal")
        self.block = self.allocator.allocate(128, "mapped")
        self.address = self.block.address

    def finish(self, *commands):
        for command in commands:
            self.stream.execute(command)
        event = self.stream.record()
        while not event.wait(0.1):
            pass

    def read(self):
        self.allocator.invalidate(self.block, 0, 128)
        return ctypes.string_at(self.block.host, 128)


@pytest.fixture
def rig():
    return Rig()


def use_after_free(rig):
    with rig.device.paused():
        rig.stream.execute(Fill(rig.address, 1, b"a"))
        rig.allocator.free(rig.block)
    rig.finish()


def close_when_busy(rig):
    with rig.device.paused():
        rig.stream.execute(Fill(rig.address, 1, b"a"))
        rig.stream.close()


def host_overrun(rig):
    ctypes.memset(rig.block.host, 0, 129)
    rig.allocator.free(rig.block)


def overlapping_calls(rig):
    other = Rig()
    other.device.monitor.hooks.append(lambda name: rig.stream.record())
    other.stream.record()


def copy_without_peer_access(rig):
    other, rig.device.peer_access = Rig(), False
    rig.finish(Copy(rig.address, other.address, 8, other.device))


def dispatch(rig, offset=0, grid=(1, 1, 1), closed=False):
    executable = rig.device.load(rig.device.sample_executable()[0], None)
    if closed:
        executable.close()
    (function,) = executable.functions.values()
    rig.finish(Dispatch(function, (rig.address + offset,) * 2, (64, 64), bytes(12), grid))


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda r: dispatch(r, offset=4), "beyond the device's limits"),
        (lambda r: dispatch(r, grid=(1, 0, 1)), "the grid of sample"),
        (lambda r: dispatch(r, grid=r.address), "the grid of sample"),
        (lambda r: dispatch(r, closed=True), "not loaded on this device"),
        (use_after_free, "have been freed"),
        (close_when_busy, "closed with work unfinished"),
        (host_overrun, "wrote past the block"),
        (overlapping_calls, "overlapped another serialised call"),
        (copy_without_peer_access, "without peer access"),
        (lambda r: [r.allocator.free(r.block) for _ in range(2)], "freed twice"),
        (lambda r: r.finish(Fill(r.address + 1, 128, b"a")), "not a range within one block"),
        (lambda r: r.finish(Fill(r.address, 0, b"a")), "not a range within one block"),
        (lambda r: r.finish(Update(r.block.host, b"a")), "not a range within one block"),
        (lambda r: r.finish(Copy(r.address, Rig().address, 8)), "not a range within one block"),
        (lambda r: r.finish(Copy(r.address, r.address + 7, 8)), "not a valid command"),
        (lambda r: r.finish(Fill(r.address, 6, b"abcd")), "ends within its pattern"),
        (lambda r: r.stream.wait_event(Rig().stream.record()), "another device's event"),
        (lambda r: r.stream.record().wait(5), "hold up Ctrl-C"),
    ],
)
def test_a_broken_rule_loses_the_device(rig, mistake, rule):
    with pytest.raises(DeviceLostError, match=rule):
        mistake(rig)
    assert len(rig.device.monitor.violations) == 1
    with pytest.raises(DeviceLostError, match=rule):
        rig.allocator.allocate(1, "device")


def test_memory_is_poisoned_before_and_after_its_life(rig):
    assert set(rig.read()) == {UNINITIALISED}
    rig.allocator.free(rig.block)
    assert set(ctypes.string_at(rig.block.host, 128)) == {FREED}


def test_mapped_memory_moves_only_when_told_to_and_by_whole_lines(rig):
    rig.finish(Fill(rig.address, 128, b"d"))
    assert b"d" not in ctypes.string_at(rig.block.host, 128)
    ctypes.memset(rig.block.host, ord("h"), 128)
    rig.allocator.flush(rig.block, 70, 1)
    assert rig.read() == b"d" * 64 + b"h" * 64


@pytest.mark.parametrize(("ordered", "winner"), [(False, b"a"), (True, b"b")])
def test_newer_work_overtakes_unless_an_event_orders_it(rig, ordered, winner):
    other = rig.device.create_stream("normal")
    with rig.device.paused():
        rig.stream.execute(Update(rig.address, b"a"))
        if ordered:
            other.wait_event(rig.stream.record())
        other.execute(Update(rig.address, b"b"))
        rig.stream.wait_event(other.record())
    rig.finish()
    assert rig.read()[:1] == winner


def test_one_stream_can_be_paused_alone(rig):
    other = rig.device.create_stream("normal")
    with rig.device.paused(other):
        event = other.record()
        rig.finish(Update(rig.address, b"a"))
        assert not event.wait(0.01)
    assert any(event.wait(0.1) for _ in range(600))


def test_the_nth_call_fails_once_and_calls_are_recorded(rig):
    rig.device.fail("allocate", nth=2)
    rig.allocator.allocate(1, "device")
    rig.allocator.trim()
    with pytest.raises(OutOfMemoryError):
        rig.allocator.allocate(2, "device")
    rig.allocator.allocate(4, "device")
    assert rig.device.memory.used == 5
    calls = [(call.name, call.thread) for call in rig.device.monitor.calls]
    assert calls[-3:-1] == [(name, threading.current_thread()) for name in ("trim", "allocate")]

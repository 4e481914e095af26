"""Streams, events and graphs. A held GPU turns a call that should not wait into a timeout."""

import ctypes
import itertools
import struct
import threading

import numpy as np
import pytest

import halden as hal
from halden.backend import Fill
from halden_hip.device import describe

MIB = 1 << 20

ADD = """
extern "C" __global__ void __launch_bounds__(64) add(int* y, const int* x, int a) {
    y[threadIdx.x] = x[threadIdx.x] + a;
}
"""


@hal.kernel
def add(y, x, a):
    i = hal.global_id(0)
    y[i] = x[i] + a


@pytest.fixture(scope="module")
def precompiled_add():
    return hal.device("hip:0").compile(ADD)["add"]


def test_no_verb_waits_for_the_device(rig, device):
    queue = hal.queue()
    x, y = hal.zeros(MIB, "int32"), hal.zeros(MIB, "int32")
    pinned, mapped = (device.allocator.allocate(MIB, memory=m) for m in ("pinned", "mapped"))
    add(y, x, 1, over=64)
    commands = device.command_buffer()
    commands.copy(pinned, y.buffer[:MIB])
    commands.launch(add, y, y, 1, over=64)
    commands.finish()
    hal.synchronize()

    with rig.held(0):
        queue.fill(x, 5)
        queue.update(x[:3], np.int32([1, 2, 3]))
        queue.update(x[MIB // 2 :], np.arange(MIB // 2, dtype="int32"))
        add(y, x, 1, over=64)
        for nbytes in (4, 65536, MIB):
            queue.copy(pinned[:nbytes], x.buffer[:nbytes])
            queue.copy(mapped[:nbytes], pinned[:nbytes])
            queue.copy(x.buffer[:nbytes], mapped[:nbytes])
        queue.submit(commands)
        hal.empty(37 * MIB, "uint8").free()
        with pytest.raises(TimeoutError):
            queue.synchronize(timeout=0.01)
    assert y[:4].numpy().tolist() == [3, 4, 5, 7]


def test_wait_for_a_later_signal_stalls_no_stream_that_shares_its_hardware_queue(device):
    gate, queues = hal.Semaphore(), [device.queue() for _ in range(12)]
    arrays = [hal.zeros(1, "int32") for _ in queues]
    queues[0].wait(gate, 1)
    for queue, array in zip(queues, arrays, strict=True):
        queue.fill(array, 1)
    for queue in queues[1:]:
        queue.synchronize(timeout=60)
    queues[-1].signal(gate, 1)
    assert arrays[0].numpy(timeout=60)[0] == 1


def test_blocked_host_call_holds_up_no_other_and_may_use_the_device(device):
    first, second, released = device.queue(), device.queue(), threading.Event()
    seen = []

    def use_device():
        with hal.use(device):
            seen.append(hal.full(1, 7, "int32").numpy(timeout=60)[0])
        released.set()

    first.call(lambda: seen.append(released.wait(60)))
    second.call(use_device)
    first.synchronize(timeout=90)
    assert seen == [7, True]


def test_signal_is_not_reached_before_its_work_although_events_are_reused(rig, device):
    done, x = hal.Semaphore(), hal.zeros(1, "int32")
    for value in range(1, 6):
        with rig.held(0):
            hal.queue().fill(x, value)
            hal.queue().signal(done, value)
            with pytest.raises(TimeoutError):
                done.wait(value, timeout=0.005)
        done.wait(value, timeout=60)


@pytest.mark.parametrize("priority", ["low", "high"])
def test_priority_reaches_the_hardware_queue(rig, device, priority):
    x = hal.empty(1, "int32")
    device.queue(priority=priority).fill(x, 1)
    assert x.numpy()[0] == 1
    assert rig.queues_with_priority(priority) > 0


def test_each_threads_current_device_is_left_alone(hip):
    results = {}

    def work(current, uri):
        hip.hipSetDevice(current)
        with hal.use(uri):
            x = hal.array(np.arange(64, dtype="int32"))
            commands = hal.device().command_buffer()
            commands.launch(add, x, x, 1, over=64)
            commands.finish()
            with hal.queue().timer() as timer:
                add(x, x, 1, over=64)
                hal.queue().submit(commands)
            results[current] = x.numpy()[63], timer.seconds() > 0, hip.hipGetDevice()[1]

    for current, uri in ((0, "hip:1"), (1, "hip:0")):
        thread = threading.Thread(target=work, args=(current, uri))
        thread.start()
        thread.join()
    assert results == {0: (65, True, 0), 1: (65, True, 1)}


@pytest.mark.parametrize(("current", "uri"), [(0, "hip:1"), (1, "hip:0")])
def test_no_launch_is_refused_while_another_device_is_current(rig, hip, current, uri):
    refused = rig.refused_launches()
    hip.hipSetDevice(current)
    try:
        with hal.use(uri):
            x = hal.full(64, 1, "int32")
            for _ in range(3):
                add(x, x, 1, over=64)
            assert x.numpy()[0] == 4
        assert hip.hipGetDevice()[1] == current
    finally:
        hip.hipSetDevice(0)
    assert rig.refused_launches() == refused


def test_quick_launch_that_fails_leaves_no_error_for_other_libraries(device, hip):
    vendor, stream = device.backend.vendor, device.backend.create_stream("normal")
    module = vendor.load_module(device.backend.compile(ADD, []))
    aim = vendor.fast_launcher(vendor.get_function(module, "add"), (ctypes.c_char * 20)(), 0)
    assert aim(stream.handle, (1, 1, 1), (2048, 1, 1))()
    assert hip.hipPeekAtLastError() == (hip.hipError_t.hipSuccess,)
    vendor.unload_module(module)
    stream.close()


def test_foreign_streams_are_checked(device, hip):
    other = hal.device("hip:1").backend.create_stream("normal")
    with pytest.raises(ValueError, match="belongs to hip:1, not hip:0"):
        device.backend.wrap_stream(other.handle)
    other.close()
    with pytest.raises(ValueError, match="not a HIP stream"):
        device.backend.wrap_stream(other.handle)
    with pytest.raises(ValueError, match="per-thread"):
        device.backend.wrap_stream(2)


def test_null_stream_is_that_of_the_device_not_of_the_thread(rig):
    backend = hal.device("hip:1").backend
    stream, address = backend.wrap_stream(0), backend.allocate(8)
    with rig.held(1):
        stream.execute(Fill(address, 8, b"x"))
        assert not stream.drain()
    event = stream.record()
    assert any(event.wait(0.1) for _ in range(600))
    backend.free(address)


def test_rebinding_a_dispatch_while_it_is_queued(rig, device, precompiled_add):
    arrays = [hal.zeros(64, "int32") for _ in range(20)]
    commands = device.command_buffer()
    y, x = commands.slot(like=arrays[0]), commands.slot(like=arrays[0])
    for _ in range(2):
        commands.dispatch(precompiled_add, [y, x], constants=struct.pack("i", 90), grid=(1, 1, 1))
        for _ in range(10):
            commands.launch(add, y, y, 1, over=64)
        commands.copy(x, y)
    commands.finish()
    hal.synchronize()
    with rig.held(0):
        for source, result in itertools.pairwise(arrays):
            hal.queue().submit(commands, bindings=[result, source])
    assert arrays[-1].numpy()[0] == 19 * 200


def test_rebinding_costs_no_memory(rig, device, precompiled_add):
    a, b = hal.zeros(64, "int32"), hal.zeros(64, "int32")
    commands = device.command_buffer()
    y, x = commands.slot(like=a), commands.slot(like=a)
    for _ in range(25):
        commands.dispatch(precompiled_add, [y, x], constants=struct.pack("i", 1), grid=(1, 1, 1))
    commands.finish()
    used = []
    for _ in range(2):
        for _ in range(200):
            hal.queue().submit(commands, bindings=[a, b])
            a, b = b, a
        hal.synchronize()
        used.append(rig.memory_used(-1) + rig.memory_used(0))
    assert used[1] <= used[0]
    assert b.numpy()[0] == 400


def test_dropped_graphs_give_their_memory_back(rig, device):
    x = hal.zeros(64, "int32")
    used = []
    for _ in range(40):
        commands = device.command_buffer()
        for _ in range(10):
            commands.launch(add, x, x, 1, over=64)
        commands.finish()
        hal.queue().submit(commands)
        del commands
        hal.synchronize()
        device.allocator.trim()
        used.append(rig.memory_used(-1) + rig.memory_used(0))
    assert min(used[-10:]) - max(used[:5]) < 4 * MIB


def test_independent_commands_do_not_get_a_stream_each(rig, device):
    arrays = [hal.zeros(1, "int32") for _ in range(100)]
    commands = device.command_buffer()
    for number, array in enumerate(arrays):
        commands.fill(array, number)
    commands.finish()
    before = rig.memory_used(-1)
    hal.queue().submit(commands)
    hal.synchronize()
    assert rig.memory_used(-1) - before < 10 * MIB
    assert arrays[99].numpy()[0] == 99


def test_priorities_are_off_where_hip_has_none(hip, monkeypatch):
    assert hal.Feature.PRIORITIES in describe(0).features
    monkeypatch.setattr(hip, "hipDeviceGetStreamPriorityRange", lambda: (0, 0, 0))
    assert hal.Feature.PRIORITIES not in describe(0).features

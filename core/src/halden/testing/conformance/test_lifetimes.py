"""Queued work keeps its memory, the pool takes it back afterwards, and limits hold."""

import gc
import time

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import (
    KIB,
    MIB,
    PATIENCE,
    affine,
    as_bytes,
    assert_holds,
    ints,
    noise,
    upload,
)


def settle(allocator):
    """The statistics once nothing that can be released is left."""
    gc.collect()
    hal.synchronize()
    # Queues that earlier tests dropped may still be working, and nothing is left to wait on.
    deadline = time.monotonic() + PATIENCE
    while allocator.stats().pending and time.monotonic() < deadline:
        time.sleep(0.001)
    allocator.trim()
    return allocator.stats()


def churn(device, nbytes, memory="device"):
    """Overwrites whatever blocks of this size the pool is willing to hand out."""
    queue = device.queue()
    buffers = [device.allocator.allocate(nbytes, memory=memory) for _ in range(4)]
    for buffer in buffers:
        queue.fill(buffer, b"\xee")
    return queue


@pytest.fixture
def limited(device):
    """The allocator, with room for 16 MiB beyond what is live now."""
    allocator, limit = device.allocator, device.allocator.limit
    allocator.limit = settle(allocator).live + 16 * MIB
    yield allocator
    allocator.limit = limit


@pytest.mark.parametrize("release", ["drop", "free"])
@pytest.mark.parametrize("hold", ["gate", "delay"])
def test_a_block_is_not_reused_while_another_queue_needs_it(device, gate, delay, hold, release):
    source, out = upload(device, noise(4096)), upload(device, noise(4096, 1))
    reader = device.queue()
    if hold == "gate":
        reader.wait(gate, 1)
    else:
        delay(reader, out)
    reader.copy(out, source)
    if release == "free":
        source.free()
    del source
    hal.full(4096, 0, "uint8")
    churn(device, 4096).synchronize(timeout=PATIENCE)
    gate.signal(1)
    reader.synchronize(timeout=PATIENCE)
    assert_holds(out, noise(4096))


@pytest.mark.parametrize("nbytes", [100, 64 * KIB, 5 * MIB])
@pytest.mark.parametrize("hold", ["gate", "delay"])
def test_an_upload_takes_its_values_at_the_call(device, gate, delay, hold, nbytes):
    arrays, host = [hal.zeros(nbytes, "uint8") for _ in range(3)], np.empty(nbytes, np.uint8)
    if hold == "gate":
        hal.queue().wait(gate, 1)
    else:
        delay(hal.queue(), arrays[0])
    for seed, array in enumerate(arrays):
        host[:] = noise(nbytes, seed)
        array.copy_from(host)
    host[:] = 0
    gate.signal(1)
    for seed, array in enumerate(arrays):
        assert_holds(array, noise(nbytes, seed))


def test_a_borrowing_upload_holds_its_source(device, gate):
    array = hal.zeros(MIB, "uint8")
    hal.queue().wait(gate, 1)
    hal.queue().update(array, noise(MIB), borrow=True)
    for _ in range(4):
        np.ones(MIB, np.uint8)
    gate.signal(1)
    assert_holds(array, noise(MIB))


def test_a_copy_holds_its_pinned_source(device, gate):
    source, array = upload(device, noise(4096), "pinned"), hal.zeros(4096, "uint8")
    hal.synchronize()
    hal.queue().wait(gate, 1)
    hal.queue().copy(array, as_bytes(source))
    del source
    churn(device, 4096, "pinned").synchronize(timeout=PATIENCE)
    gate.signal(1)
    assert_holds(array, noise(4096))


@pytest.mark.each_command_buffer
def test_a_recording_owns_its_operands_and_its_uploads(device):
    out, staged, commands = ints(4096), ints(4096), device.command_buffer()
    commands.update(staged, np.arange(4096, dtype="int32")[::-1].copy())
    commands.launch(affine, out[:64], staged[:64], 1, 0, over=64)
    commands.copy(out[64:], ints(4032, start=9))
    commands.finish()
    del staged
    for _ in range(2):
        settle(device.allocator)
        for memory in ("device", "pinned"):
            churn(device, 16 * KIB, memory).synchronize(timeout=PATIENCE)
        hal.queue().fill(out, 0)
        hal.queue().submit(commands)
        assert_holds(out, [*range(4095, 4031, -1), *range(9, 4041)])


@pytest.mark.each_command_buffer
def test_a_binding_is_held_for_its_submission_only(device, gate):
    out, commands = hal.zeros(MIB, "uint8"), device.command_buffer()
    commands.copy(out, commands.slot(like=out))
    commands.finish()
    before = settle(device.allocator).live
    hal.queue().submit(commands, bindings=[hal.array(noise(MIB))], wait=[(gate, 1)])
    churn(device, MIB).synchronize(timeout=PATIENCE)
    gate.signal(1)
    assert_holds(out, noise(MIB))
    stats = settle(device.allocator)
    assert stats.live + stats.pending < before + MIB


@pytest.mark.each_command_buffer
def test_a_recording_can_be_dropped_while_it_runs(device, delay):
    x = ints()
    delay(hal.queue(), x)
    for _ in range(10):
        commands = device.command_buffer()
        commands.launch(affine, x, x, 1, 1, over=64)
        commands.finish()
        hal.queue().submit(commands)
    del commands
    assert_holds(x, np.arange(64) + 10)


def test_a_kernel_can_be_dropped_while_it_runs(device, delay):
    x = ints()
    delay(hal.queue(), x)
    hal.kernel(affine.__wrapped__)(x, x, 1, 1, over=64)
    gc.collect()
    device.allocator.trim()
    assert_holds(x, np.arange(64) + 1)


def test_blocks_of_dropped_queues_are_reused(device, limited):
    for value in range(1000):
        with hal.use(device.queue()):
            last = hal.full(16 * KIB, value, "int32")
    assert_holds(last, 999)


def test_statistics_follow_a_buffer_through_its_life(device, gate):
    allocator = device.allocator
    before = settle(allocator)
    buffer = allocator.allocate(MIB)
    assert allocator.stats().peak >= allocator.stats().live >= before.live + MIB
    hal.queue().wait(gate, 1)
    hal.queue().fill(buffer, b"\0")
    buffer.free()
    assert allocator.stats().live == before.live
    assert allocator.stats().pending >= MIB
    gate.signal(1)
    after = settle(allocator)
    assert (after.live, after.pending, after.cached) == (before.live, 0, 0)


def test_a_scope_frees_all_but_what_it_keeps(device):
    with device.allocator.scope() as scope:
        temporary, result = ints(), ints()
        affine(result, temporary, 2, 0, over=64)
        scope.keep(result)
    churn(device, 256).synchronize(timeout=PATIENCE)
    assert_holds(result, np.arange(64) * 2)
    with pytest.raises(ValueError, match="freed"):
        temporary.numpy()


@pytest.mark.parametrize("holder", ["the cache", "a cycle", "another queue"])
def test_memory_that_can_be_had_back_does_not_count_against_the_limit(limited, delay, holder):
    old = [limited.allocate(10 * MIB)]
    if holder == "a cycle":
        old.append(old)
    elif holder == "another queue":
        delay(hal.device().queue(), old[0])
    del old
    assert_holds(hal.full(12 * MIB, 3, "uint8")[-8:], 3)


def test_the_limit_is_hard_and_its_error_has_the_figures(limited):
    kept = ints()
    with pytest.raises(hal.OutOfMemoryError, match=r"(?s)live.*cached.*pending"):
        limited.allocate(17 * MIB)
    affine(kept, ints(), 1, 1, over=64)
    assert_holds(kept, np.arange(64) + 1)


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_an_impossible_allocation_leaves_the_device_usable(device, memory):
    with pytest.raises(hal.OutOfMemoryError):
        device.allocator.allocate(2**60, memory=memory)
    assert_holds(upload(device, noise(100), memory), noise(100))


def test_a_loop_of_temporaries_stays_within_the_limit(limited):
    x = hal.zeros(64 * KIB, "int32")
    for _ in range(1500):
        x, previous = hal.empty(64 * KIB, "int32"), x
        affine(x, previous, 1, 1, over=1)
    assert_holds(x[:1], 1500)


def test_running_out_behind_a_gate_raises_instead_of_waiting(limited, gate):
    hal.queue().wait(gate, 1)
    with pytest.raises(hal.OutOfMemoryError):
        for _ in range(17):
            hal.queue().fill(hal.empty(MIB, "uint8"), 0)
    gate.signal(1)
    assert_holds(hal.full(8 * MIB, 1, "uint8")[:8], 1)

"""The pool, host memory and copies between devices."""

import numpy as np
import pytest

import halden as hal
from halden.backend.streams import PoolAllocator

MIB = 1 << 20


@pytest.fixture
def allocator(device):
    """The backend's allocator, without the core's cache in front of it."""
    allocator = PoolAllocator(device.backend)
    allocator.trim()
    return allocator


def test_core_keeps_freed_blocks_that_hip_would_release(rig, device, hip):
    device.allocator.allocate(16 * MIB).free()
    hal.synchronize()
    kept = rig.memory_used(0)
    hip.hipDeviceSynchronize()
    block = device.allocator.allocate(16 * MIB)
    assert rig.memory_used(0) == kept
    block.free()
    hal.synchronize()
    device.allocator.trim()
    assert rig.memory_used(0) <= kept - 16 * MIB


@pytest.mark.parametrize("busy", [False, True])
def test_small_request_never_takes_a_large_freed_block(rig, device, allocator, busy):
    large = allocator.allocate(64 * MIB, "device")
    queues = [device.queue() for _ in range(8)]
    data = [hal.zeros(1, "uint8") for _ in queues]
    hal.synchronize()
    with rig.held(0):
        # Work on every hardware queue keeps the release from passing through its stream.
        for queue, array in zip(queues, data, strict=True) if busy else ():
            queue.fill(array, 1)
        allocator.free(large)
        small = allocator.allocate(MIB, "device")
    assert small.address != large.address
    allocator.free(small)
    before = rig.memory_used(0)
    allocator.trim()
    assert before - rig.memory_used(0) >= (64 if busy else 0) * MIB


def test_limit_applies_to_present_use_not_to_the_peak(device):
    allocator = device.allocator
    hal.synchronize()
    allocator.trim()
    limit, allocator.limit = allocator.limit, allocator.stats().live + 8 * MIB
    try:
        for _ in range(3):
            allocator.allocate(6 * MIB).free()
            hal.synchronize()
            allocator.trim()
        with pytest.raises(hal.OutOfMemoryError):
            allocator.allocate(9 * MIB)
    finally:
        allocator.limit = limit


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_empty_block_has_an_address_and_can_be_freed(allocator, memory):
    block = allocator.allocate(0, memory)
    assert block.address
    allocator.free(block)


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_failed_allocation_leaves_no_trace(rig, device, hip, memory):
    device.allocator.trim()
    with rig.failing_allocations(100, at_least=32 * MIB), pytest.raises(hal.OutOfMemoryError):
        device.allocator.allocate(32 * MIB, memory=memory)
    assert hip.hipPeekAtLastError() == (hip.hipError_t.hipSuccess,)
    assert device.allocator.allocate(32 * MIB, memory=memory).nbytes == 32 * MIB


def test_one_failure_is_survived(rig, device):
    device.allocator.trim()
    with rig.failing_allocations(1, at_least=32 * MIB):
        assert hal.full(32 * MIB, 3, "uint8")[-1:].numpy() == 3


@pytest.mark.parametrize("nbytes", [1, 4097, 3 * MIB])
def test_peer_copies_both_ways(nbytes):
    first, second = hal.device("hip:0"), hal.device("hip:1")
    assert second.backend.can_copy_from(first.backend)
    data = np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)
    there = hal.array(data, device=first).to(second)
    np.testing.assert_array_equal(there.to(first).numpy(), data)
    np.testing.assert_array_equal(there.numpy(), data)


def test_copies_between_devices_that_are_not_peers(run_child):
    source = """
        import numpy as np
        import halden as hal

        first, second = hal.device("hip:0"), hal.device("hip:1")
        assert not second.backend.can_copy_from(first.backend)
        data = np.arange(100_000)
        assert (hal.array(data, device=first).to(second).to(first).numpy() == data).all()
    """
    run_child(source, env={"HIP_RIG_PEERS": 0, "HIP_RIG_DELAY_SEED": 3})

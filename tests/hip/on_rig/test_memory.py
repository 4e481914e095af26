"""The two allocators, host memory and copies between devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal
from halden.backend.streams import PoolAllocator
from halden_hip.allocator import StreamOrderedAllocator

MIB = 1 << 20


@pytest.fixture(params=[PoolAllocator, StreamOrderedAllocator], ids=["malloc", "pool"])
def allocator(request, device):
    """The backend's allocator, without the core's cache in front of it."""
    allocator = request.param(device.backend)
    allocator.trim()
    return allocator


def survives_a_trim(uri):
    with hal.use(uri) as device:
        device.allocator.trim()
        x = hal.full(5 * MIB, 7, "uint8")
        hal.synchronize()
        device.allocator.trim()
        return bool((x.numpy() == 7).all())


def test_default_allocator_needs_no_pool_that_works(rig):
    with rig.pools_that("fail"):
        assert survives_a_trim("hip:0")
        with pytest.raises(hal.OutOfMemoryError):
            survives_a_trim("hip:0?allocator=pool")


def test_default_allocator_loses_no_data_to_a_pool(rig):
    with rig.pools_that("lose data"):
        assert survives_a_trim("hip:0")
        assert not survives_a_trim("hip:0?allocator=pool")
    assert survives_a_trim("hip:0?allocator=pool")


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_free_never_waits_for_the_device_and_trim_waits_for_it(rig, device, allocator, memory):
    x, place = hal.zeros(1, "int32"), 0 if memory == "device" else -1
    block = allocator.allocate(16 * MIB, memory)
    hal.synchronize()
    used = rig.memory_used(place)
    with rig.held(0):
        hal.queue().fill(x, 1)
        allocator.free(block)
        # Neither may a free that is under way hold up other calls.
        allocator.free(allocator.allocate(MIB, memory))
        hal.queue().fill(x, 2)
    allocator.trim()
    assert rig.memory_used(place) <= used - 15 * MIB
    assert x.numpy()[0] == 2


def test_memory_that_waits_to_be_freed_is_found_when_memory_runs_out(rig, device):
    backend, size = PoolAllocator(device.backend), device.limits.memory * 5 // 8
    device.allocator.trim()
    x, block = hal.zeros(1, "int32"), backend.allocate(size, "device")
    hal.synchronize()
    with ThreadPoolExecutor(1) as thread:
        with rig.held(0):
            hal.queue().fill(x, 1)
            backend.free(block)
            allocation = thread.submit(device.allocator.allocate, size)
            with pytest.raises(TimeoutError):
                allocation.result(timeout=0.5)
        allocation.result(timeout=60).free()
    device.allocator.trim()


def test_host_call_may_free_memory_and_run_out_of_it(device):
    """`hipFree` would wait for the kernel, which waits for the call."""

    def free_and_exhaust():
        blocks.pop().free()
        device.allocator.trim()
        with pytest.raises(hal.OutOfMemoryError):
            device.allocator.allocate(device.limits.memory - MIB)
        return 7

    @hal.kernel
    def call(out):
        out[0] = hal.hostcall(free_and_exhaust, returns="int64")

    blocks, out = [device.allocator.allocate(3 * MIB)], hal.zeros(1, "int64")
    call(out, over=1)
    assert out.numpy(timeout=60)[0] == 7


def test_free_leaves_another_librarys_capture_whole(device, hip):
    backend = PoolAllocator(device.backend)
    block, stream = backend.allocate(MIB, "device"), device.backend.create_stream("normal")
    mode = hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal
    assert not hip.hipStreamBeginCapture(stream.handle, mode)[0]
    backend.free(block)
    try:
        device.backend.vendor.trim_pool()
    finally:
        code, graph = hip.hipStreamEndCapture(stream.handle)
    assert code == hip.hipError_t.hipSuccess
    hip.hipGraphDestroy(graph)
    stream.close()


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
def test_small_request_never_takes_a_large_freed_block(rig, device, busy):
    allocator = StreamOrderedAllocator(device.backend)
    allocator.trim()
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


@pytest.mark.parametrize("options", ["", "?allocator=pool"])
@pytest.mark.parametrize("nbytes", [1, 4097, 3 * MIB])
def test_peer_copies_both_ways(hip, nbytes, options):
    first, second = hal.device(f"hip:0{options}"), hal.device(f"hip:1{options}")
    assert second.backend.can_copy_from(first.backend)
    assert first.backend.can_copy_from(second.backend)
    assert hip.hipPeekAtLastError() == (hip.hipError_t.hipSuccess,)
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

"""Allocation, subspans and the host's view of pinned and mapped memory."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import (
    KIB,
    MIB,
    affine,
    as_bytes,
    assert_holds,
    ints,
    noise,
    upload,
)

each_memory = pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
each_host_memory = pytest.mark.parametrize("memory", ["pinned", "mapped"])


@each_memory
def test_live_buffers_keep_their_own_bytes(device, memory):
    sizes = [1, 2, 3, 255, 256, 257, 4095, 4097, 64 * KIB + 1, 2 * MIB + 3] * 2
    buffers = [upload(device, noise(size, seed), memory) for seed, size in enumerate(sizes)]
    for seed, (size, buffer) in enumerate(zip(sizes, buffers, strict=True)):
        assert buffer.nbytes == size
        assert_holds(buffer, noise(size, seed))


@each_memory
def test_an_empty_buffer_takes_every_transfer(device, memory):
    empty = device.allocator.allocate(0, memory=memory)
    other = upload(device, noise(8))
    hal.queue().fill(empty, b"\1")
    hal.queue().update(empty, b"")
    hal.queue().copy(other[8:], empty)
    assert as_bytes(empty).numpy().shape == (0,)
    assert_holds(other, noise(8))


def test_subspans_nest_and_outlive_their_parent(device):
    inner = upload(device, noise(100))[10:90][5:25]
    for _ in range(4):
        hal.full(100, 0, "uint8")
    assert inner.nbytes == 20
    assert_holds(inner, noise(100)[15:35])


def test_views_of_different_types_share_their_bytes(device):
    buffer = upload(device, noise(64))
    hal.queue().fill(buffer[16:32].view("int32", (2, 2)), -1)
    expected = noise(64)
    expected[16:32] = 255
    assert_holds(buffer.view("uint64", (8,)), expected.view("uint64"))


def test_memory_is_usable_after_frees_and_trims(device):
    kept = []
    for seed in range(12):
        size = (seed % 4 + 1) * 100 * KIB
        upload(device, noise(size)).free()
        kept.append(upload(device, noise(size, seed)))
        if seed % 3 == 0:
            hal.synchronize()
            device.allocator.trim()
    for seed, buffer in enumerate(kept):
        assert_holds(buffer, noise(buffer.nbytes, seed))


@each_host_memory
@pytest.mark.parametrize(("start", "stop"), [(0, 1000), (1, 2), (63, 65), (501, 1000)])
def test_the_device_sees_what_the_host_wrote(device, memory, start, stop):
    buffer, copied = upload(device, noise(1000), memory), upload(device, noise(1000, 1))
    expected = noise(1000)
    with buffer[start:stop].map() as host:
        host[:] = expected[start:stop] = noise(stop - start, 2)
    hal.queue().copy(copied, buffer)
    assert_holds(copied, expected)


@each_host_memory
def test_mapping_waits_for_what_the_device_writes(device, delay, memory):
    buffer = device.allocator.allocate(1000, memory=memory)
    for seed in range(3):
        source = upload(device, noise(1000, seed))
        delay(hal.queue(), source)
        hal.queue().copy(buffer, source)
        with buffer[7:].map() as host:
            np.testing.assert_array_equal(host, noise(1000, seed)[7:])


@each_host_memory
def test_a_kernel_and_the_host_take_turns(device, memory):
    buffer = device.allocator.allocate(256, memory=memory)
    with buffer.map() as host:
        host[:] = 0
    for turn in range(1, 4):
        affine(buffer.view("int32", (64,)), buffer.view("int32", (64,)), 1, 10, over=64)
        with buffer.map() as host:
            np.testing.assert_array_equal(host.view("int32"), 11 * turn - 1)
            host.view("int32")[:] += 1


@each_host_memory
def test_the_host_and_the_device_write_neighbouring_buffers_at_once(device, memory):
    buffers = [upload(device, np.zeros(4, np.uint8), memory) for _ in range(8)]
    source = ints(1)
    for hosts, devices in zip(buffers[::2], buffers[1::2], strict=True):
        with hosts.map() as host:
            host[:] = 1
            affine(devices.view("int32", (1,)), source, 0, 0x02020202, over=1)
            hal.synchronize()
    for number, buffer in enumerate(buffers):
        assert_holds(buffer, number % 2 + 1)


@pytest.mark.large(2**32 + 64 * KIB)
def test_transfers_reach_offsets_past_four_gibibytes(device):
    buffer = device.allocator.allocate(2**32 + 64 * KIB)
    queue = hal.queue()
    low, high = buffer[:4096], buffer[2**32 - 2048 : 2**32 + 2048]
    queue.update(low, noise(4096))
    queue.fill(high, b"\1")
    queue.fill(buffer[2**32 + 1 : 2**32 + 9], b"abcd")
    queue.update(buffer[2**32 + 100 : 2**32 + 103], b"xyz")
    queue.copy(buffer[2**32 + 200 : 2**32 + 300], low[:100])
    expected = np.ones(4096, np.uint8)
    expected[2049:2057] = list(b"abcdabcd")
    expected[2148:2151] = list(b"xyz")
    expected[2248:2348] = noise(4096)[:100]
    assert_holds(high, expected)
    assert_holds(low, noise(4096))
    buffer.free()
    queue.synchronize()
    device.allocator.trim()

"""The rules for a backend's allocator, tested without the core's pool in between."""

import contextlib
import gc
import itertools
import mmap
from pathlib import Path

import pytest

from halden.backend import Copy, Fill
from halden.testing.conformance.workloads import KIB, MIB

each_memory = pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
SIZES = [1, 16, 255, 256, 257, 4099, 64 * KIB, 4 * MIB + 16]
LEAK_ROUNDS = 8


@each_memory
def test_blocks_are_aligned_apart_and_as_they_were_asked_for(direct, memory):
    blocks = [direct.allocate(nbytes, memory) for nbytes in SIZES]
    for block, nbytes in zip(blocks, SIZES, strict=True):
        assert block.nbytes >= nbytes
        assert block.memory == memory
        assert block.host or memory == "device"
        assert block.address % 256 == 0 or not direct.allocator.pooled
    blocks.sort(key=lambda block: block.address)
    assert all(a.address + a.nbytes <= b.address for a, b in itertools.pairwise(blocks))


@each_memory
def test_frees_and_trims_spare_live_blocks(direct, memory):
    stream, allocator, result = direct.stream(), direct.allocator, direct.allocate(256)
    before, kept, after = (allocator.allocate(256, memory) for _ in range(3))
    stream.execute(Fill(kept.address, 256, b"kept"))
    stream.finish()
    allocator.free(before)
    allocator.free(after)
    allocator.trim()
    stream.execute(*(Fill(direct.allocate(256, memory).address, 256, b"\0") for _ in range(3)))
    stream.execute(Copy(result.address, kept.address, 256))
    stream.finish()
    allocator.free(kept)
    assert direct.read(result, 256) == b"kept" * 64


def resident_bytes():
    """Of this process. It is zero where the system does not say."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


@each_memory
def test_free_releases_the_memory(device, direct, memory):
    """A leak shows in the size of the process or in `available`, so the device is never filled."""
    allocator, stream = direct.allocator, direct.stream()
    # From this size, C libraries hand a block straight back to the system.
    nbytes = min(32 * MIB, device.limits.max_allocation, device.limits.memory // 8)
    device.allocator.trim()

    def use_a_block():
        """Its address, and whether the process is larger afterwards."""
        limit = resident_bytes() + nbytes / 2
        block = allocator.allocate(nbytes, memory)
        address = block.address
        stream.execute(Fill(address, nbytes, b"\x5a"))
        stream.finish()
        allocator.free(block)
        del block
        allocator.trim()
        if resident_bytes() > limit:
            gc.collect(1)  # The block may be in a cycle of new objects.
        return address, resident_bytes() > limit

    addresses, clean_rounds, available = set(), 0, []
    while len(available) < LEAK_ROUNDS:
        address, grew = use_a_block()
        reused = address in addresses
        addresses.add(address)
        clean_rounds += not grew
        available.append(allocator.available() or 0)
        lost = (available[0] - available[-1]) / max(len(available) - 1, 1)
        # Other programs change what is available too, so an address that comes back outweighs it.
        device_keeps = len(addresses) == len(available) and 0.75 * nbytes < lost < 1.25 * nbytes
        if (reused and not grew) or (clean_rounds >= 3 and not device_keeps):
            return
    pytest.fail(f"freeing {LEAK_ROUNDS} blocks of {nbytes:,} bytes did not give their memory back")

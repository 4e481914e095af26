"""Fills, updates and copies are exact to the byte, whichever way they reach the device."""

import itertools

import numpy as np
import pytest

from halden.testing.conformance.submitting import OnAQueue, Recorded, ThroughSlots
from halden.testing.conformance.workloads import KIB, MIB, assert_holds, noise, upload

MEMORIES = ["device", "pinned", "mapped"]
#: Each case of a sweep has this many bytes to itself. Those that it must not touch are sentinels.
CELL = 128
SMALL = list(itertools.product(range(10), range(10)))
LONG = [(0, 4096), (1, 4096), (4, 4104), (8, 64 * KIB), (3, 64 * KIB + 8), (16, MIB + 24)]


class Transfers:
    @pytest.mark.parametrize("size", [1, 2, 4, 8])
    @pytest.mark.parametrize("memory", ["device", "mapped"])
    def test_short_fills_at_every_alignment(self, device, size, memory):
        expected = noise(CELL * len(SMALL))
        pattern = bytes(range(0xF1, 0xF1 + size))

        def record(target, buffer):
            for case, (offset, count) in enumerate(SMALL):
                span = slice(case * CELL + offset, case * CELL + offset + count * size)
                target.fill(buffer[span], pattern)
                expected[span] = list(pattern * count)

        buffer = upload(device, expected, memory)
        self.run(record, buffer)
        assert_holds(buffer, expected)

    @pytest.mark.parametrize("pattern", [b"\0", b"\xff\1", b"abab", b"abcd", b"abcdefgh"], ids=repr)
    def test_long_fills(self, device, pattern):
        for offset, nbytes in LONG:
            expected, span = noise(nbytes + 64), slice(offset, offset + nbytes)
            buffer = upload(device, expected)
            self.run(lambda target, dst, span=span: target.fill(dst[span], pattern), buffer)
            expected[span] = np.frombuffer(pattern * (nbytes // len(pattern)), np.uint8)
            assert_holds(buffer, expected)

    @pytest.mark.parametrize("memory", MEMORIES)
    def test_short_updates_at_every_alignment(self, device, memory):
        expected = noise(CELL * len(SMALL))

        def record(target, buffer):
            for case, (offset, nbytes) in enumerate(SMALL):
                span = slice(case * CELL + offset, case * CELL + offset + nbytes)
                expected[span] = noise(nbytes, case)
                target.update(buffer[span], expected[span].tobytes())

        buffer = upload(device, expected, memory)
        self.run(record, buffer)
        assert_holds(buffer, expected)

    @pytest.mark.parametrize(("offset", "nbytes"), [(2, 2047), (0, 2049), (5, 4095), *LONG])
    def test_a_long_update_takes_its_bytes_at_the_call(self, device, offset, nbytes):
        expected, span = noise(nbytes + 64), slice(offset, offset + nbytes)

        def record(target, buffer):
            data = noise(nbytes, 1)
            target.update(buffer[span], data)
            data[:] = 0

        buffer = upload(device, expected)
        self.run(record, buffer)
        expected[span] = noise(nbytes, 1)
        assert_holds(buffer, expected)

    def test_short_copies_at_every_pair_of_alignments(self, device):
        cases = list(
            itertools.product([0, 1, 2, 4, 7], [0, 1, 3, 8], [0, 1, 2, 3, 4, 5, 9, 16, 67])
        )
        expected, data = noise(CELL * len(cases)), noise(CELL, 1)

        def record(target, dst, src):
            for case, (offset, origin, nbytes) in enumerate(cases):
                span = slice(case * CELL + offset, case * CELL + offset + nbytes)
                target.copy(dst[span], src[origin : origin + nbytes])
                expected[span] = data[origin : origin + nbytes]

        dst, src = upload(device, expected), upload(device, data)
        self.run(record, dst, src)
        assert_holds(dst, expected)
        assert_holds(src, data)

    @pytest.mark.parametrize("dst_memory", MEMORIES)
    @pytest.mark.parametrize("src_memory", MEMORIES)
    def test_copies_between_kinds_of_memory(self, device, dst_memory, src_memory):
        expected, data = noise(2 * MIB), noise(2 * MIB, 1)
        cases = [
            (0, 0, 256),
            (257, 2, 4099),
            (8 * KIB, 16, MIB + 5),
            (MIB + 64 * KIB + 3, 3, 70001),
        ]

        def record(target, dst, src):
            for offset, origin, nbytes in cases:
                target.copy(dst[offset : offset + nbytes], src[origin : origin + nbytes])
                expected[offset : offset + nbytes] = data[origin : origin + nbytes]

        dst = upload(device, expected, dst_memory)
        self.run(record, dst, upload(device, data, src_memory))
        assert_holds(dst, expected)

    @pytest.mark.parametrize("seed", range(3))
    def test_overlapping_transfers_take_effect_in_order(self, device, seed):
        random = np.random.default_rng(seed)
        expected = noise(512)

        def record(target, buffer):
            for verb in random.choice(["fill", "update", "copy"], 300):
                nbytes = int(random.integers(1, 64))
                low, high = (int(random.integers(256 - nbytes)) + base for base in (0, 256))
                dst, src = (low, high) if random.random() < 0.5 else (high, low)
                span, data = slice(dst, dst + nbytes), random.bytes(nbytes)
                if verb == "fill":
                    target.fill(buffer[span], data[:1])
                    expected[span] = data[0]
                elif verb == "update":
                    target.update(buffer[span], data)
                    expected[span] = list(data)
                else:
                    target.copy(buffer[span], buffer[src : src + nbytes])
                    expected[span] = expected[src : src + nbytes]

        buffer = upload(device, expected)
        self.run(record, buffer)
        assert_holds(buffer, expected)

    def test_a_long_chain_of_copies(self, device):
        def record(target, buffer):
            for start in range(0, 8 * 1500, 8):
                target.copy(buffer[start + 8 : start + 16], buffer[start : start + 8])

        data = noise(8 * 1501)
        buffer = upload(device, data)
        self.run(record, buffer)
        assert_holds(buffer, np.tile(data[:8], 1501))


class TestOnAQueue(OnAQueue, Transfers):
    pass


class TestRecorded(Recorded, Transfers):
    pass


class TestThroughSlots(ThroughSlots, Transfers):
    pass

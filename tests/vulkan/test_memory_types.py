"""The allocator's choices on devices that CI does not have."""

import random

import pytest

from halden_vulkan.allocator import FreeRanges, choose_memory_type

LOCAL, VISIBLE, COHERENT, CACHED, LAZY, PROTECTED, DEVICE_COHERENT = (1 << n for n in range(7))
MIB, GIB = 1 << 20, 1 << 30
LAYOUTS = {
    "discrete, with a small window": (
        [
            (0, 64 * GIB),
            (LOCAL | VISIBLE | COHERENT, 256 * MIB),
            (LOCAL, 8 * GIB),
            (VISIBLE | COHERENT, 64 * GIB),
            (VISIBLE | COHERENT | CACHED, 64 * GIB),
        ],
        (2, 4, 4),
    ),
    "discrete, all of it visible, with debugging types": (
        [
            (LOCAL | DEVICE_COHERENT, 16 * GIB),
            (LOCAL | VISIBLE | COHERENT, 16 * GIB),
            (LOCAL, 16 * GIB),
            (VISIBLE | COHERENT | CACHED | DEVICE_COHERENT, 32 * GIB),
            (VISIBLE | COHERENT | CACHED, 32 * GIB),
        ],
        (2, 4, 4),
    ),
    "integrated, cached only without coherence": (
        [
            (LOCAL | LAZY, 4 * GIB),
            (LOCAL | PROTECTED, 4 * GIB),
            (LOCAL | VISIBLE | COHERENT, 4 * GIB),
            (LOCAL | VISIBLE | CACHED, 4 * GIB),
        ],
        (2, 3, 2),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_kind_of_memory_gets_the_type_that_suits_it(name):
    types, expected = LAYOUTS[name]
    kinds = "device", "pinned", "mapped"
    assert tuple(choose_memory_type(types, ~0, kind) for kind in kinds) == expected


def test_a_type_that_the_buffer_cannot_use_is_passed_over():
    types, _ = LAYOUTS["discrete, with a small window"]
    assert choose_memory_type(types, 0b01011, "pinned") == 3


@pytest.mark.parametrize("seed", range(20))
def test_ranges_never_overlap_and_join_up_again(seed):
    rng, free, taken = random.Random(seed), FreeRanges(300), {}
    for _ in range(300):
        if taken and rng.random() < 0.45:
            start = rng.choice(list(taken))
            free.give_back(start, taken.pop(start))
            continue
        size, used = rng.randint(1, 40), ["."] * 300
        for start, length in taken.items():
            used[start : start + length] = "x" * length
        start = free.take(size)
        assert (-1 if start is None else start) == "".join(used).find("." * size)
        if start is not None:
            taken[start] = size
    for start, size in taken.items():
        free.give_back(start, size)
    assert free.unused

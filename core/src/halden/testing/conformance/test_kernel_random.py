"""`hal.Random` gives a kernel the numbers that it gives the host."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import in_python, run


def draw(integers, uniform, normal, seed):
    i = hal.global_id(0)
    rng = hal.Random(seed, np.uint64(i) << 31)
    for k in range(integers.shape[1]):
        # The items fall out of step, and the last span rejects every other draw.
        if (i + k) % 3:
            uniform[i, k] = rng.random(uniform.dtype)
        if uniform.dtype == np.float32:
            integers[i, k] = rng.integers(-(2**62) if k % 2 else -i, 2**62 + 1 if k % 2 else 6)
        normal[i, k] = rng.standard_normal(normal.dtype)


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.needs(hal.Feature.FLOAT64))]
)
def test_a_kernel_draws_what_the_host_draws(device, dtype):
    args = *[np.zeros((21, 6), each) for each in ("int64", dtype, dtype)], np.uint64(2**64 - 5)
    found, wanted = run(draw, *args, over=21), in_python(draw, *args, over=21)
    np.testing.assert_array_equal(found[0], wanted[0])
    np.testing.assert_array_equal(found[1], wanted[1])
    np.testing.assert_allclose(found[2], wanted[2], rtol=0, atol=64 * np.finfo(dtype).eps)
    assert wanted[1][0, 1] != wanted[1][1, 1]


def test_the_first_block_is_the_one_that_random123_publishes(device):
    def first(out, seed):
        rng = hal.Random(seed)
        for k in range(2):
            out[k] = np.int64(rng.integers(-(2**63), 2**63)).view(np.uint64) ^ 2**63

    (words,) = run(first, np.zeros(2, "uint64"), 0, over=1)
    assert words.view("uint32").tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]

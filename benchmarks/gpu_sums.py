"""A dot product and a histogram, written in the obvious way: one atomic for each element.

Each workload is built on the current queue, and gives an operation and a check of its result. An
operation clears its result first, as the peers' do.
"""

import functools

import numpy as np
from gpu_kernels import PERIOD, repeat

import halden as hal

DOT = 1 << 28
#: No bin of so many passes 2**24, where the float32 counts of `torch.histc` would stop.
COUNTED = 1 << 26
HISTOGRAMS = {
    f"histogram, {bins:,} bins{', skewed' * skewed}": (bins, skewed)
    for bins, skewed in [(256, False), (256, True), (8192, False), (65536, False), (65536, True)]
}


@hal.kernel
def add_products(out, x, y):
    i = hal.global_id(0)
    hal.atomic_add(out, 0, x[i] * y[i])


@hal.kernel
def count_values(counts, x, low, high):
    value = x[hal.global_id(0)]
    if low <= value < high:
        hal.atomic_add(counts, int((value - low) / (high - low) * len(counts)), 1)


def factors():
    return np.random.default_rng(7).random((2, PERIOD), "float32")


def samples(bins, skewed):
    """The middles of bins from 0 to `bins`. If skewed, 18% are in one bin, by Zipf's law."""
    random = np.random.default_rng(8)
    keys = random.zipf(1.2, PERIOD) % bins if skewed else random.integers(0, bins, PERIOD)
    return (random.permutation(bins)[keys] + 0.5).astype("float32")


def _occurrences(size):
    return size // PERIOD + (np.arange(PERIOD) < size % PERIOD)


def check_dot(found):
    x, y = factors().astype("float64")
    np.testing.assert_allclose(found, (x * y) @ _occurrences(DOT), rtol=1e-5)


def check_histogram(found, bins, skewed):
    keys = samples(bins, skewed).astype(int)
    np.testing.assert_array_equal(found, np.bincount(keys, _occurrences(COUNTED), bins))


def _repeating(values, size):
    array = hal.empty(size, values.dtype)
    repeat(array, hal.array(values), over=size)
    return array


def _cleared_first(result, launch):
    clear = functools.partial(hal.queue().fill, result, 0)
    return lambda: (clear(), launch())


def dot():
    out, (x, y) = hal.empty(1, "float32"), (_repeating(each, DOT) for each in factors())
    operation = _cleared_first(out, add_products.bind(out, x, y, over=DOT))
    return operation, lambda: check_dot(out.numpy()[0])


def histogram(bins, skewed):
    counts, x = hal.empty(bins, "int32"), _repeating(samples(bins, skewed), COUNTED)
    operation = _cleared_first(counts, count_values.bind(counts, x, 0.0, float(bins), over=COUNTED))
    return operation, lambda: check_histogram(counts.numpy(), bins, skewed)

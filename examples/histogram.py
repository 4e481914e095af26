"""Counts bytes with atomics: each group in its shared memory first, to spare the global bins."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

BINS = 256
PER_ITEM = 64


@hal.kernel
def count_bytes(counts: NDArray[Any], data: NDArray[Any]) -> None:
    """A group has one item for each bin."""
    item = hal.local_id(0)
    bins = hal.shared(BINS, np.uint32)
    bins[item] = 0
    hal.barrier()

    start = hal.group_id(0) * BINS * PER_ITEM
    for i in range(start + item, min(start + BINS * PER_ITEM, len(data)), BINS):
        hal.atomic_add(bins, data[i], 1)
    hal.barrier()

    hal.atomic_add(counts, item, bins[item])


def histogram(data: hal.Array) -> hal.Array:
    counts = hal.zeros(BINS, "uint32")
    count_bytes(counts, data, groups=-(-data.size // (BINS * PER_ITEM)), group_size=BINS)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=10_000_000, help="how many bytes (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    data = np.random.default_rng(0).normal(128, 36, options.size).clip(0, 255).astype("uint8")
    with hal.use(hal.device(options.device)):
        counts = histogram(hal.array(data)).numpy()
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=BINS))

    rows = counts.reshape(16, -1).sum(axis=1)
    for number, count in enumerate(rows):
        print(
            f"{16 * number:3}..{16 * number + 15:<3} {count:11,} {'#' * (50 * count // rows.max())}"
        )
    print(f"the histogram of {options.size:,} bytes agrees with NumPy")


if __name__ == "__main__":
    main()

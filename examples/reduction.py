"""Sums an array: within each subgroup, then within each group, then over the groups' sums."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

GROUP = 256
PER_ITEM = 16


@hal.kernel
def sum_blocks(sums: NDArray[Any], values: NDArray[Any]) -> None:
    item, group = hal.local_id(0), hal.group_id(0)
    total = values.dtype.type(0)
    # Neighbouring items read neighbouring elements, which is what memory does fastest.
    for turn in range(PER_ITEM):
        i = (group * PER_ITEM + turn) * GROUP + item
        if i < len(values):
            total += values[i]

    partial = hal.shared(GROUP, values.dtype)
    total = hal.subgroup_add(total)
    if hal.subgroup_lane() == 0:
        partial[item] = total
    hal.barrier()
    if item == 0:
        for leader in range(hal.subgroup_size(), GROUP, hal.subgroup_size()):
            total += partial[leader]
        sums[group] = total


def total(values: hal.Array) -> hal.Array:
    """The sum, as an array of one element. Nothing here waits for the device."""
    while values.size > 1:
        sums = hal.empty(-(-values.size // (GROUP * PER_ITEM)), values.dtype)
        sum_blocks(sums, values, groups=sums.size, group_size=GROUP)
        values = sums
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=10_000_000, help="how many numbers (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    values = np.random.default_rng(0).random(options.size, "float32")
    with hal.use(hal.device(options.device)):
        (result,) = total(hal.array(values)).numpy()
    np.testing.assert_allclose(result, values.sum(dtype="float64"), rtol=1e-5)
    print(f"the sum of {options.size:,} numbers is {result:,.1f}, which agrees with NumPy")


if __name__ == "__main__":
    main()

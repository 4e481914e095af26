"""Computes running totals: within each group, then adding the totals of the earlier groups."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

GROUP = 256


@hal.kernel
def scan_blocks(out: NDArray[Any], block_totals: NDArray[Any], values: NDArray[Any]) -> None:
    item, i = hal.local_id(0), hal.global_id(0)
    totals = hal.shared(GROUP, values.dtype)
    total = values[i] if i < len(values) else values.dtype.type(0)

    # Each round doubles how many elements every total covers. Items past the end take part too,
    # because the whole group must reach each barrier.
    reach = 1
    while reach < GROUP:
        totals[item] = total
        hal.barrier()
        if item >= reach:
            total += totals[item - reach]
        hal.barrier()
        reach *= 2

    if i < len(out):
        out[i] = total
    if item == GROUP - 1:
        block_totals[hal.group_id(0)] = total


@hal.kernel
def add_offsets(out: NDArray[Any], offsets: NDArray[Any]) -> None:
    i = hal.global_id(0)
    out[i] += offsets[i // GROUP]


def prefix_sum(values: hal.Array) -> hal.Array:
    groups = -(-values.size // GROUP)
    out, block_totals = hal.empty(values.size, values.dtype), hal.empty(groups, values.dtype)
    scan_blocks(out, block_totals, values, groups=groups, group_size=GROUP)
    if groups > 1:
        add_offsets(out[GROUP:], prefix_sum(block_totals), over=out.size - GROUP)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=10_000_000, help="how many numbers (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    values = np.random.default_rng(0).integers(-50, 100, options.size, "int32")
    with hal.use(hal.device(options.device)):
        result = prefix_sum(hal.array(values)).numpy()
    np.testing.assert_array_equal(result, np.cumsum(values, dtype="int32"))
    print(f"the running total of {options.size:,} numbers agrees with NumPy")


if __name__ == "__main__":
    main()

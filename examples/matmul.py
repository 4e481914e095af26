"""Multiplies matrices tile by tile, so that a group reads each element from memory only once."""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

TILE = 16


@hal.kernel
def multiply_tiles(c: NDArray[Any], a: NDArray[Any], b: NDArray[Any]) -> None:
    row, column = hal.global_id(0), hal.global_id(1)
    i, j = hal.local_id(0), hal.local_id(1)
    rows, depth = a.shape
    columns = b.shape[1]
    a_tile = hal.shared((TILE, TILE), a.dtype)
    b_tile = hal.shared((TILE, TILE), b.dtype)

    total = c.dtype.type(0)
    for start in range(0, depth, TILE):
        # Tiles that hang over an edge are padded with zeros.
        a_tile[i, j] = a[row, start + j] if row < rows and start + j < depth else 0
        b_tile[i, j] = b[start + i, column] if start + i < depth and column < columns else 0
        hal.barrier()
        for k in range(TILE):
            total += a_tile[i, k] * b_tile[k, j]
        hal.barrier()

    if row < rows and column < columns:
        c[row, column] = total


def matmul(a: hal.Array, b: hal.Array) -> hal.Array:
    c = hal.empty((a.shape[0], b.shape[1]), a.dtype)
    groups = tuple(-(-extent // TILE) for extent in c.shape)
    multiply_tiles(c, a, b, groups=groups, group_size=(TILE, TILE))
    return c


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=1000, help="the matrices' side (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    a, b = np.random.default_rng(0).random((2, options.size, options.size), "float32")
    with hal.use(hal.device(options.device)):
        left, right = hal.array(a), hal.array(b)
        np.testing.assert_allclose(matmul(left, right).numpy(), a @ b, rtol=1e-4)
        # The first call compiled the kernel, so time a second.
        start = time.perf_counter()
        matmul(left, right)
        hal.synchronize()
        speed = 2 * options.size**3 / (time.perf_counter() - start) / 1e9
    print(f"the {options.size} x {options.size} product agrees with NumPy: {speed:,.1f} GFLOP/s")


if __name__ == "__main__":
    main()

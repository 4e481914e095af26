"""Multiplies matrices tile by tile. The compiler places the shared memory and the barriers."""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

TILE, DEPTH = 64, 32


@hal.kernel
def multiply_tiles(c: NDArray[Any], a: NDArray[Any], b: NDArray[Any]) -> None:
    i, j = hal.global_id()
    total = np.zeros((TILE, TILE), c.dtype)
    for k in range(0, a.shape[1], DEPTH):
        # Tiles that hang over an edge are padded with zeros.
        left = hal.load(a, (TILE * i, k), (TILE, DEPTH))
        right = hal.load(b, (k, TILE * j), (DEPTH, TILE))
        total += left @ right
    hal.store(c, (TILE * i, TILE * j), total)


def matmul(a: hal.Array, b: hal.Array) -> hal.Array:
    c = hal.empty((a.shape[0], b.shape[1]), a.dtype)
    multiply_tiles(c, a, b, over=tuple(-(-extent // TILE) for extent in c.shape))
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

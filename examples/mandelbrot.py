"""Draws the Mandelbrot set. Each pixel loops for as long as it needs."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import halden as hal

LIMIT = 200


@hal.kernel
def escape_times(times: NDArray[Any], real: NDArray[Any], imaginary: NDArray[Any]) -> None:
    row, column = hal.global_id(0), hal.global_id(1)
    x = y = np.float32(0)
    time = 0
    while time < LIMIT and x * x + y * y <= 4:
        x, y = x * x - y * y + real[column], 2 * x * y + imaginary[row]
        time += 1
    times[row, column] = time


def escape_times_with_numpy(real: NDArray[Any], imaginary: NDArray[Any]) -> NDArray[Any]:
    times = np.full((len(imaginary), len(real)), LIMIT)
    points = (real + 1j * imaginary[:, None]).ravel()
    pixels, z = np.arange(points.size), np.zeros_like(points)
    for time in range(LIMIT):
        inside = abs(z) <= 2
        times.flat[pixels[~inside]] = time
        pixels = pixels[inside]
        z = z[inside] ** 2 + points[pixels]
    return times


def colours(times: NDArray[Any]) -> NDArray[np.uint8]:
    depth = np.sqrt(times / LIMIT)[..., None]
    shades = np.where(depth < 1, np.sin(np.pi / 2 * depth) ** [2.5, 1.5, 0.7], 0)
    return (255 * shades).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument("--size", type=int, default=1200, help="the width (default: %(default)s)")
    parser.add_argument("-o", "--output", default="mandelbrot.png", help="default: %(default)s")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")

    real = np.linspace(-2.3, 0.9, options.size, dtype="float32")
    imaginary = np.linspace(-1.2, 1.2, max(options.size * 3 // 4, 1), dtype="float32")
    with hal.use(hal.device(options.device)):
        on_device = hal.empty((len(imaginary), len(real)), "int32")
        escape_times(on_device, hal.array(real), hal.array(imaginary), over=on_device.shape)
        times = on_device.numpy()

    # Orbits at the boundary are chaotic, so a few pixels depend on whether a multiply-add fuses.
    agreement = np.mean(times == escape_times_with_numpy(real, imaginary))
    np.testing.assert_array_less(0.99, agreement, "too few pixels match NumPy's")
    Image.fromarray(colours(times)).save(options.output, format="PNG")
    print(f"wrote {options.output}, which agrees with NumPy in {agreement:.2%} of its pixels")


if __name__ == "__main__":
    main()

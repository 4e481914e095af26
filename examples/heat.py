"""Diffuses heat over an insulated plate, on any device, and draws the result.

The plate starts as a built-in pattern, as a two-dimensional .npy file, or as an image whose
brightness is its temperature.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

import halden as hal

Field = NDArray[np.floating[Any]]

CHECKED_STEPS = 5
#: From cold to hot.
COLOURS = [(4, 4, 20), (70, 20, 110), (180, 45, 90), (245, 130, 30), (255, 250, 190)]


@hal.kernel
def step(new: Field, old: Field, rate: float) -> None:
    i, j = hal.global_id(0), hal.global_id(1)
    rows, columns = old.shape
    # Beyond an edge a cell sees itself, so no heat leaves the plate.
    above, below = old[max(i - 1, 0), j], old[min(i + 1, rows - 1), j]
    left, right = old[i, max(j - 1, 0)], old[i, min(j + 1, columns - 1)]
    new[i, j] = old[i, j] + rate * ((above + below) + (left + right) - 4 * old[i, j])


def diffuse(field: Field, steps: int, rate: float, progress: bool) -> tuple[Field, float]:
    """The field after `steps` on the current device, and the seconds that they took."""
    old, new = hal.array(field), hal.empty(field.shape, field.dtype)
    hal.synchronize()
    start, done, batch = time.perf_counter(), 0, 1
    with tqdm(total=steps, unit="step", disable=not progress) as bar:
        while done < steps:
            count, batch_start = min(batch, steps - done), time.perf_counter()
            for _ in range(count):
                step(new, old, rate, over=field.shape)
                old, new = new, old
            # A launch returns at once, so the bar would otherwise run ahead of the device.
            hal.synchronize()
            done += count
            bar.update(count)
            if time.perf_counter() - batch_start < 0.05:
                batch *= 2
        seconds = time.perf_counter() - start
    return old.numpy(), seconds


def diffuse_with_numpy(field: Field, steps: int, rate: float) -> Field:
    for _ in range(steps):
        edged = np.pad(field, 1, mode="edge")
        around = edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:]
        field = field + rate * (around - 4 * field)
    return field


def built_in_field(size: int) -> Field:
    """A hot core and a ring of spokes. Their narrow ends blur first."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij", sparse=True)
    radius = np.hypot(x, y)
    spokes = (radius < 0.85) & (np.cos(18 * np.arctan2(y, x)) > 0.2)
    return np.select([radius < 0.14, spokes], [100.0, 90.0], 20.0)


def read_array(path: Path) -> NDArray[Any]:
    # Mapping the file checks its header against its size before anything is allocated.
    array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype}, but temperatures are real numbers")
    field = np.atleast_2d(array.squeeze() if array.ndim > 2 else array)
    if field.ndim > 2:
        raise ValueError(f"its shape is {array.shape}; save one 2-d slice, or a mean over an axis")
    if field.size == 0:
        raise ValueError(f"its shape is {array.shape}, so it is empty")
    return field


def read_image(path: Path) -> NDArray[Any]:
    """The brightness of each pixel, the right way up. Transparent means cold."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode == "F" or image.mode.startswith("I"):
            # Converting would clip these to eight bits.
            return np.asarray(image)
        pixels = np.asarray(image.convert("RGBA"))
    brightness = sum(pixels[..., n] * weight for n, weight in enumerate([0.299, 0.587, 0.114]))
    return np.asarray(brightness * (pixels[..., 3] / 255))


def read_field(path: Path, fill: float | None) -> Field:
    """The temperatures in a file of either kind, which its content tells, as finite float64."""
    try:
        with path.open("rb") as file:
            is_array = file.read(6) == b"\x93NUMPY"
        with np.errstate(over="ignore"):
            field = np.array(read_array(path) if is_array else read_image(path), "float64")
    except UnidentifiedImageError:
        raise ValueError(f"{path} is neither an image nor a .npy file from numpy.save") from None
    except Exception as error:
        # Decoders raise almost any type of error for a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from None
    missing = ~np.isfinite(field)
    if missing.any():
        if fill is None:
            row, column = np.unravel_index(missing.argmax(), field.shape)
            raise ValueError(
                f"{path} has nan or inf in {missing.sum()} of its cells, first at row {row}, "
                f"column {column}; give those a temperature with --fill"
            )
        field[missing] = fill
    return field


def draw(field: Field, path: Path) -> None:
    """Spreads the colours over the field's range, unless that is only rounding noise."""
    shades = 255 * (field - field.min()) / max(np.ptp(field), 1e-4)
    stops = np.linspace(0, 255, len(COLOURS))
    palette = [np.interp(np.arange(256), stops, channel) for channel in np.transpose(COLOURS)]
    pixels = np.stack(palette, axis=1).round().astype("uint8")[shades.round().astype("uint8")]
    Image.fromarray(pixels).save(path, format="PNG", compress_level=3)


def run(options: argparse.Namespace) -> None:
    given = read_field(options.file, options.fill) if options.file else built_in_field(options.size)
    # Diffusion is linear, so the device works on temperatures mapped to [1, 2]. That suits
    # float32 whatever their units, and keeps clear of subnormal numbers, which are slow on CPUs.
    coldest, span = float(given.min()), float(given.max()) - float(given.min())
    if span == np.inf:
        raise ValueError(f"the temperatures in {options.file} span more than float64 can hold")
    field = (1 + (given - coldest) / (span or 1)).astype("float32", order="C")

    device = hal.device(options.device)
    print(f"{field.shape[0]} x {field.shape[1]} cells on {device.uri} ({device.info.name})")
    with hal.use(device):
        short, _ = diffuse(field, CHECKED_STEPS, options.rate, progress=False)
        error = abs(short - diffuse_with_numpy(field, CHECKED_STEPS, options.rate)).max()
        if not error < 1e-5:
            raise ValueError(f"{CHECKED_STEPS} steps differ from NumPy by {error:.1e} of the range")
        print(f"{CHECKED_STEPS} steps agree with NumPy to {error:.1e} of the range", flush=True)
        field, seconds = diffuse(field, options.steps, options.rate, progress=True)

    if options.steps:
        # Each step reads and writes every cell once.
        speed = 2 * field.nbytes * options.steps / seconds / 1e9
        print(f"{options.steps} steps in {seconds:.3f} s: {speed:,.2f} GB/s")
    result = coldest + (field.astype("float64") - 1) * span
    draw(field, options.output)
    print(f"wrote {options.output}: temperatures from {result.min():.6g} to {result.max():.6g}")
    if options.save:
        with options.save.open("wb") as file:
            np.save(file, result)
        print(f"wrote {options.save}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a .npy file or an image (default: a built-in pattern)")
    add("--device", help="such as cpu or cuda:0; `halden info` lists them (default: the best)")
    add("--steps", type=int, default=1000, help="how many time steps (default: %(default)s)")
    add("--size", type=int, default=2048, help="the built-in pattern's side (default: %(default)s)")
    add("--rate", type=float, default=0.2, help="diffusivity * dt / dx**2 (default: %(default)s)")
    add("--fill", type=float, help="the temperature of cells that hold nan or inf")
    add("-o", "--output", type=Path, default="heat.png", help="the PNG (default: %(default)s)")
    add("--save", type=Path, help="also write the final temperatures to this .npy file")
    options = parser.parse_args()

    if options.steps < 0:
        parser.error(f"--steps is {options.steps}; it cannot be negative")
    if options.size < 1:
        parser.error(f"--size is {options.size}; it must be 1 or more")
    if not 0 < options.rate <= 0.25:
        parser.error(f"--rate is {options.rate}; the method is stable above 0 and up to 0.25")
    if options.fill is not None and not np.isfinite(options.fill):
        parser.error(f"--fill is {options.fill}; it must be finite")
    for path in filter(None, [options.output, options.save]):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write {path}: name a file in a directory that exists")
        if options.file and path.resolve() == options.file.resolve():
            parser.error(f"writing {path} would replace the input; name another file")
    return options


def main() -> None:
    try:
        run(parse_options())
    except (ValueError, OSError, MemoryError, hal.HalError) as error:
        sys.exit(f"heat.py: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

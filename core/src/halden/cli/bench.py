"""Measure a device's launch cost and memory bandwidth, and check the results."""

import argparse
import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import halden as hal
from halden.cli import measurements
from halden.cli.measurements import SMALLEST, Rates
from halden.runtime.base import sizes

_KERNELS = ("copy kernel", "triad kernel")
_PICTURE_TYPES = (".png", ".svg", ".pdf")


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("uri", nargs="?", metavar="URI", help="default: the current device")
    parser.add_argument("--json", action="store_true", help="print JSON, in seconds and bytes")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")
    parser.add_argument("--max-size", metavar="SIZE", help="of each array, such as 1GiB")
    parser.add_argument(
        "--seconds", type=float, default=0.01, help="the length of a sample (default: 0.01)"
    )
    options = parser.parse_args(arguments)
    if not 0 < options.seconds <= 60:
        parser.error(f"--seconds must be above 0 and at most 60, not {options.seconds}")
    if options.plot:
        _check_plot(parser, options.plot)
    try:
        device = hal.device(options.uri)
        largest = _largest(device, options.max_size)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    def show(line: str = "") -> None:
        if not options.json:
            print(line, flush=True)

    show(f"{device.uri}: {device.name}\n")
    curve: list[Rates] = []
    with hal.use(device):
        costs = measurements.costs(options.seconds)
        for name, seconds in costs.items():
            show(f"{name:20}{seconds * 1e6:10.2f} us")
        show()
        for point in measurements.bandwidths(largest, options.seconds, bool(options.max_size)):
            if not curve:
                show(_row("GB/s", list(point.rates)))
            curve.append(point)
            show(_row(sizes.describe(point.nbytes), [_cell(point, name) for name in point.rates]))
    show("\nIn brackets: the share of the device copy's rate. All results were checked.")
    if options.json:
        bandwidth = [{"bytes": point.nbytes, "bytes_per_second": point.rates} for point in curve]
        report = {"uri": device.uri, "name": device.name, "seconds": costs, "bandwidth": bandwidth}
        print(json.dumps(report, indent=2))
    if options.plot:
        _plot(options.plot, f"{device.uri}: {device.name}", costs, curve)
    return 0


def _largest(device: hal.Device, asked: str | None) -> int:
    most = measurements.largest_size(device)
    if most < SMALLEST:
        raise ValueError(f"{device.uri} has no room for arrays of {sizes.describe(SMALLEST)}")
    if asked is None:
        return measurements.default_size(device)
    nbytes = sizes.parse(asked, device.limits.memory, "--max-size")
    if not SMALLEST <= nbytes <= most:
        raise ValueError(
            f"--max-size must be from {sizes.describe(SMALLEST)} to {sizes.describe(most)} on "
            f"{device.uri}, not {asked}"
        )
    return nbytes


def _row(first: str, cells: Sequence[str]) -> str:
    return f"{first:>9}" + "".join(f"{cell:>17}" for cell in cells)


def _cell(point: Rates, name: str) -> str:
    rate = point.rates[name] / 1e9
    text = f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"
    share = point.rates[name] / point.rates["device copy"]
    return f"{text} ({share:.2f})" if name in _KERNELS else text


def _check_plot(parser: argparse.ArgumentParser, path: Path) -> None:
    if path.suffix.lower() not in _PICTURE_TYPES:
        parser.error(f"--plot takes a file ending in {', '.join(_PICTURE_TYPES)}, not {path}")
    if not path.parent.is_dir():
        parser.error(f"--plot: there is no folder {path.parent}")
    if not find_spec("matplotlib"):
        parser.exit(1, f"{parser.prog}: error: --plot needs matplotlib; pip install matplotlib\n")


def _plot(path: Path, title: str, costs: Mapping[str, float], curve: Sequence[Rates]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    nbytes = [point.nbytes for point in curve]
    for name in curve[0].rates:
        rates = [point.rates[name] / 1e9 for point in curve]
        left.plot(nbytes, rates, "o-" if name in _KERNELS else "s--", label=name, markersize=4)
    left.set(xscale="log", yscale="log", xlabel="size of each array", ylabel="GB/s")
    left.set_xticks(nbytes, map(sizes.describe, nbytes))
    left.set_xticks([], minor=True)
    left.grid(alpha=0.3, which="both")
    left.legend()
    bars = right.barh(list(costs), [seconds * 1e6 for seconds in costs.values()])
    right.bar_label(bars, fmt="%.2f", padding=3)
    right.margins(x=0.25)
    right.set(xlabel="microseconds")
    right.invert_yaxis()
    figure.savefig(path, dpi=120)

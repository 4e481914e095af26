"""Draws bandwidth against size from the file that `gpu.py --json` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    sweeps = [row for row in report["rows"] if "points" in row]
    if not sweeps:
        parser.error(f"{options.results} has no sweep; run gpu.py with no filter, or with 'sweep'")

    figure = Figure(figsize=(3.2 * len(sweeps), 3.4), layout="constrained")
    figure.suptitle(report["title"])
    (panels,) = figure.subplots(1, len(sweeps), sharey=True, squeeze=False)
    for panel, sweep in zip(panels, sweeps, strict=True):
        for wait_each, style, suffix in ((False, "-", ""), (True, "--", ", waiting for each")):
            points = [point for point in sweep["points"] if point["wait_each"] == wait_each]
            sizes = [point["elements"] for point in points]
            for key, label, colour in (
                ("seconds", "halden", "C0"),
                ("peer_seconds", "memcpy", "C7"),
            ):
                rates = [point["bytes"] / point[key] / 1e9 for point in points]
                panel.plot(sizes, rates, style, color=colour, marker=".", label=label + suffix)
        panel.set_xscale("log", base=2)
        panel.set(title=sweep["name"].removeprefix("sweep of "), xlabel="elements")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("GB/s read and written")
    panels[0].legend(fontsize="small")
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()

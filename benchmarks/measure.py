"""Times halden beside a peer, in one run, and reports the ratio.

    table = Table("CPU", parse_arguments(__doc__))
    if table.wants("saxpy"):
        with table.row("saxpy"):
            table.compare("saxpy", Entry("halden", run, check), Entry("Numba", ...), target=1.1)
    table.finish()

A ratio is our time over the peer's, so lower is better, and `target` is the highest that passes.
For "0.95 of the peer's speed", give `target=1 / 0.95`.
"""

import argparse
import contextlib
import json
import platform
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One side of a comparison.

    `run(count)` does the operation `count` times and waits for it. It may return the seconds that
    this took, if it has a better clock than the caller's. `check()` raises unless the results are
    right; it is called after the first run, of one operation, and again after the last.
    """

    name: str
    run: Callable[[int], float | None]
    check: Callable[[], object]

    def seconds(self, count: int) -> float:
        start = time.perf_counter()
        own = self.run(count)
        return (time.perf_counter() - start if own is None else own) / count


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The options that `Table` reads. A script may add its own."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "only", nargs="*", help="run only the rows whose names contain one of these"
    )
    parser.add_argument(
        "--rounds", type=int, default=15, help="samples of each side (default %(default)s)"
    )
    parser.add_argument(
        "--sample", type=float, default=0.05, help="seconds a sample (default %(default)s)"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def parse_arguments(description: str | None) -> argparse.Namespace:
    return argument_parser(description).parse_args()


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


class Table:
    """Prints a row as each comparison ends. `pause` seconds of rest come before each sample."""

    def __init__(self, title: str, options: argparse.Namespace, pause: float = 0.0) -> None:
        self.title = title
        self.options = options
        self.pause = pause
        self.rows: list[dict[str, Any]] = []
        self.failed = False
        print(f"{title}\nratio = halden's time / the peer's: median (quartiles)\n")
        print(f"{'':38}{'halden':>10}{'peer':>10}  {'':20}{'ratio':22}target", flush=True)

    def wants(self, name: str) -> bool:
        return not self.options.only or any(w.lower() in name.lower() for w in self.options.only)

    @contextlib.contextmanager
    def row(self, name: str, *absent: type[Exception]) -> Iterator[None]:
        """Lets the table go on after an error. Any but an `absent` one fails the run at its end."""
        try:
            yield
        except absent as error:
            self.missing(name, str(error))
        except Exception as error:
            traceback.print_exc()
            self.missing(name, f"FAILED with {type(error).__name__}")
            self.failed = True

    def compare(
        self,
        name: str,
        ours: Entry,
        peer: Entry,
        *,
        target: float | None = None,
        per: int = 1,
        nbytes: int | None = None,
        rounds: int | None = None,
    ) -> dict[str, Any]:
        """Alternates the two. Times are divided by `per`, and `nbytes` adds a rate in GB/s."""
        sides = ours, peer
        counts = [self._warm_up(side) for side in sides]
        samples: tuple[list[float], list[float]] = [], []
        for number in range(max(rounds or self.options.rounds, 2)):
            for index in (0, 1) if number % 2 else (1, 0):
                time.sleep(self.pause)
                samples[index].append(sides[index].seconds(counts[index]) / per)
        for side in sides:
            side.check()
        ratios = [mine / theirs for mine, theirs in zip(*samples, strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        mine, theirs = map(statistics.median, samples)
        met = None if target is None else ratio <= target
        row = {
            "name": name, "peer": peer.name, "seconds": mine, "peer_seconds": theirs,
            "ratio": ratio, "quartiles": [low, high], "target": target, "met": met,
            "bytes": nbytes, "samples": samples[0], "peer_samples": samples[1],
        }  # fmt: skip
        self.rows.append(row)
        verdict = "" if target is None else f"{target:.2f} {'met' if met else 'MISSED'}"
        if nbytes:
            verdict = f"{verdict:12} {nbytes / mine / 1e9:.1f} and {nbytes / theirs / 1e9:.1f} GB/s"
        print(
            f"{name:38}{format_seconds(mine):>10}{format_seconds(theirs):>10}  {peer.name:20}"
            f"{f'{ratio:.2f} ({low:.2f} to {high:.2f})':22}{verdict}",
            flush=True,
        )
        return row

    def _warm_up(self, side: Entry) -> int:
        """Checks the side, and gives the number of operations that fill a sample."""
        side.run(1)
        side.check()
        count = 1
        while (
            elapsed := side.seconds(count) * count
        ) < self.options.sample / 4 and count < 1 << 22:
            count *= 4
        return max(1, round(count * min(self.options.sample / max(elapsed, 1e-9), 4)))

    def missing(self, name: str, reason: str) -> None:
        """Reports a row that could not be measured."""
        self.rows.append({"name": name, "missing": reason})
        print(f"{name:38}not measured: {reason}", flush=True)

    def finish(self) -> None:
        judged = [row["met"] for row in self.rows if row.get("met") is not None]
        absent = sum("missing" in row for row in self.rows)
        print(f"\n{sum(judged)} of {len(judged)} targets met; {absent} rows not measured")
        if self.options.json:
            report = {"title": self.title, "python": platform.python_version(), "rows": self.rows}
            self.options.json.write_text(json.dumps(report, indent=1) + "\n")
        if self.failed:
            raise SystemExit(1)

"""Reads a trace, and refuses one that breaks the rules of the Trace Event Format.

The rules are those that Perfetto applies: slices of one thread nest perfectly, both ends of a flow
lie inside slices, and a flow ends no earlier than it starts.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple


class Slice(NamedTuple):
    """Times are in nanoseconds."""

    process: str
    thread: str
    category: str
    name: str
    start: int
    end: int
    args: dict[str, Any]


class TraceFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        document = json.loads(Path(path).read_text(encoding="utf-8"))
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
        self.notes: dict[str, Any] = document["otherData"]
        #: In the order of their start.
        self.slices: list[Slice] = []
        self.arrows: list[tuple[Slice, Slice]] = []
        #: The samples of each process's counters, in the order of time.
        self.counters: dict[tuple[str, str], list[dict[str, int]]] = {}
        phases: dict[str, list[dict[str, Any]]] = {phase: [] for phase in "MXsfC"}
        for event in sorted(document["traceEvents"], key=lambda event: event.get("ts", 0)):
            _require(event["ph"] in phases, "an unknown phase", event)
            _require(isinstance(event["name"], str), "a name that is no text", event)
            _require(event.get("ts", 0) >= 0 and event.get("dur", 0) >= 0, "a negative time", event)
            phases[event["ph"]].append(event)
        self._names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in phases["M"]}
        self._threads: dict[tuple[int, int], list[Slice]] = {}
        self._read_slices(phases["X"])
        self._read_flows(phases["s"], phases["f"])
        for event in phases["C"]:
            _require(all(type(v) is int for v in event["args"].values()), "no number", event)
            key = self._names[event["pid"], None], event["name"]
            self.counters.setdefault(key, []).append(event["args"])

    def find(self, **fields: str) -> list[Slice]:
        """The slices with these values, such as `category="kernel"`."""
        return [s for s in self.slices if all(getattr(s, k) == v for k, v in fields.items())]

    def _read_slices(self, events: list[dict[str, Any]]) -> None:
        open_ends: dict[tuple[int, int], list[int]] = {}
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            thread = event["pid"], event["tid"]
            start = round(event["ts"] * 1000)
            end = start + round(event["dur"] * 1000)
            ends = open_ends.setdefault(thread, [])
            while ends and ends[-1] <= start:
                ends.pop()
            _require(not ends or end <= ends[-1], "slices that overlap without nesting", event)
            ends.append(end)
            place = self._names[event["pid"], None], self._names[thread]
            self.slices.append(
                Slice(*place, event["cat"], event["name"], start, end, event["args"])
            )
            self._threads.setdefault(thread, []).append(self.slices[-1])

    def _read_flows(self, starts: list[dict[str, Any]], ends: list[dict[str, Any]]) -> None:
        waiting = {(e["cat"], e["name"], e["id"]): e for e in starts}
        _require(len(waiting) == len(starts) == len(ends), "flows that do not pair up", starts)
        for end in ends:
            start = waiting.pop((end["cat"], end["name"], end["id"]))
            _require(start["ts"] <= end["ts"] and end["bp"] == "e", "a backward flow", end)
            self.arrows.append((self._enclosing(start), self._enclosing(end)))

    def _enclosing(self, event: dict[str, Any]) -> Slice:
        time = round(event["ts"] * 1000)
        slices = self._threads.get((event["pid"], event["tid"]), [])
        around = [each for each in slices if each.start < time < each.end]
        _require(bool(around), "a flow outside any slice", event)
        return around[-1]


def _require(holds: bool, fault: str, event: object) -> None:
    if not holds:
        raise ValueError(f"the trace has {fault}: {event}")

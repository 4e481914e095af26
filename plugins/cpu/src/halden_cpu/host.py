"""What this machine offers the process: instruction sets, cores and memory."""

import contextlib
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from halden.backend import DriverUnavailableError
from halden_cpu.targets import TARGETS, Target

MAX_THREADS = 1024
_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def _fields(path: str) -> dict[str, str]:
    """The first paragraph of a file of `name: value` lines."""
    fields = {}
    with contextlib.suppress(OSError), Path(path).open(errors="replace") as lines:
        for line in lines:
            name, colon, value = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields


def processor() -> tuple[str, tuple[Target, ...]]:
    """Its name, and the targets that it runs, the best last. `HALDEN_CPU_TARGET` caps them."""
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None or os.name != "posix" or sys.maxsize < 2**32:
        raise DriverUnavailableError(
            f"the cpu driver needs a 64-bit Python for Linux or macOS on x86-64 or Arm, and "
            f"this is {platform.system()} on {platform.machine()}"
        )
    fields = _fields("/proc/cpuinfo")
    flags = set(fields.get("flags", "").split())
    targets: list[Target] = []
    for target in TARGETS:
        if target.architecture == architecture:
            if not target.flags <= flags:
                break
            targets.append(target)
    names = [target.name for target in targets]
    cap = os.environ.get("HALDEN_CPU_TARGET", "").strip().lower() or names[-1]
    if cap not in names:
        raise DriverUnavailableError(
            f"HALDEN_CPU_TARGET is {cap!r}, but this processor runs only {', '.join(names)}"
        )
    return fields.get("model name", f"{architecture} CPU"), tuple(targets[: names.index(cap) + 1])


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The directories whose limits apply to this process, in cgroup versions 1 and 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in memberships:
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controllers and controller)
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            yield mount / each


def _numbers(*files: Path) -> list[int]:
    """The numbers in the files, or none if one is missing or says "max"."""
    try:
        return [int(text) for file in files for text in file.read_text().split()]
    except (OSError, ValueError):
        return []


def thread_count(root: Path = Path("/")) -> int:
    """`HALDEN_CPU_THREADS`, or else the cores that affinity and any cgroup quota allow."""
    if setting := os.environ.get("HALDEN_CPU_THREADS", "").strip():
        if not (setting.isdecimal() and len(setting) < 9 and 1 <= int(setting) <= MAX_THREADS):
            raise DriverUnavailableError(
                f"HALDEN_CPU_THREADS is {setting!r}; set it to a number from 1 to {MAX_THREADS}"
            )
        return int(setting)
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max")
        quota = quota or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return min(count, MAX_THREADS)


def memory_bytes(root: Path = Path("/")) -> int:
    """Physical memory, or a cgroup's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _counters(file: Path) -> dict[str, int]:
    """The lines of a file that hold a name and then a number."""
    try:
        rows = [line.split() for line in file.read_text(errors="replace").splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def available_bytes(root: Path = Path("/")) -> int | None:
    """What the process could still touch without being killed. Caches and swap count as free."""
    machine = _counters(root / "proc/meminfo")
    if not {"MemTotal:", "MemAvailable:"} <= machine.keys():
        return None
    available = 1024 * (machine["MemAvailable:"] + machine.get("SwapFree:", 0))
    for group in _control_groups(root, "memory"):
        figures = _numbers(group / "memory.max", group / "memory.current") or _numbers(
            group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"
        )
        if len(figures) != 2 or figures[0] >= 1024 * machine["MemTotal:"]:
            continue
        # Without these figures, a group full of cache would look as if it had no room.
        if counters := _counters(group / "memory.stat"):
            caches = ("active_file", "inactive_file", "slab_reclaimable")
            cached = sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in caches)
            available = min(available, figures[0] - max(figures[1] - cached, 0))
    return max(available, 0)

"""Cores and memory, as the environment and control groups limit them."""

import os

import pytest

import halden as hal
from halden_cpu import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(files)` makes a root directory with those files, for a process with 16 cores."""
    monkeypatch.delenv("HALDEN_CPU_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 16),
    ],
)
def test_threads_follow_affinity_and_quota(machine, membership, files, threads):
    assert host.thread_count(machine(membership, files)) == threads


def test_memory_follows_the_tightest_group(machine):
    assert (
        host.memory_bytes(machine("0::/a", {"memory.max": "5000", "a/memory.max": "max"})) == 5000
    )


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1025", "9" * 5000])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("HALDEN_CPU_THREADS", setting)
    with pytest.raises(hal.DriverUnavailableError, match="from 1 to 1024"):
        host.thread_count()


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("HALDEN_CPU_TARGET", "riscv")
    with pytest.raises(hal.DriverUnavailableError, match="runs only"):
        host.processor()


def test_further_devices_exist_on_request_with_their_own_memory():
    assert [info.uri for info in hal.devices("cpu")] == ["cpu:0"]
    first, second = hal.device("cpu:21"), hal.device("cpu:22")
    buffer = first.allocator.allocate(1 << 20)
    assert (first.allocator.stats().live, second.allocator.stats().live) == (buffer.nbytes, 0)


MEMINFO = "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 600 kB\nSwapFree: 100 kB\n"
GROUP = {"memory.max": "5000", "memory.current": "4900"}
OLD_GROUP = {"memory/memory.limit_in_bytes": "5000", "memory/memory.usage_in_bytes": "4900"}
CACHES = "anon 900\nshmem 500\nactive_file 1000\ninactive_file 2000\nslab_reclaimable 300\n"


@pytest.mark.parametrize(
    ("membership", "files", "available"),
    [
        ("", {}, 700 * 1024),
        ("0::/", {**GROUP, "memory.max": "max", "memory.stat": CACHES}, 700 * 1024),
        ("0::/a", {**GROUP, "memory.stat": CACHES}, 3400),
        ("0::/", {**GROUP, "memory.current": "6000", "memory.stat": "anon 6000"}, 0),
        ("0::/", GROUP, 700 * 1024),
        (
            "4:memory:/",
            {**OLD_GROUP, "memory/memory.stat": "active_file 1\ntotal_active_file 70"},
            170,
        ),
    ],
)
def test_available_memory_counts_caches_as_free(machine, membership, files, available):
    root = machine(membership, files)
    assert host.available_bytes(root) is None
    (root / "proc/meminfo").write_text(MEMINFO)
    assert host.available_bytes(root) == available


def test_an_allocation_past_the_available_memory_is_refused(monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 1 << 20)
    with pytest.raises(hal.OutOfMemoryError, match="free"):
        hal.device("cpu:23").allocator.allocate(8 << 20)

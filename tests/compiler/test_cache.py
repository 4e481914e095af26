import hashlib
import os
import time

import pytest

from halden.compiler import cache


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HALDEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("HALDEN_CACHE_SIZE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def entry(root):
    cache.store(key(0), b"payload")
    (path,) = root.iterdir()
    return path


@pytest.mark.parametrize("payload", [b"", b"code" * 10_000], ids=len)
def test_what_is_stored_is_fetched(payload):
    assert cache.fetch(key(0)) is None
    cache.store(key(0), payload)
    assert cache.fetch(key(0)) == payload


def test_any_damage_is_a_miss_that_the_next_store_repairs(entry):
    whole = entry.read_bytes()
    cut = [whole[:n] for n in range(len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in [*cut, *flipped, whole + b"\0"]:
        entry.write_bytes(damaged)
        assert cache.fetch(key(0)) is None
    cache.store(key(0), b"payload")
    assert cache.fetch(key(0)) == b"payload"


def test_an_entry_under_another_keys_name_is_a_miss(entry):
    entry.rename(entry.with_name(entry.name.replace(key(0), key(1))))
    assert cache.fetch(key(1)) is None


def test_an_entry_that_others_can_write_is_a_miss(entry):
    entry.chmod(0o666)
    assert cache.fetch(key(0)) is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_an_entry_that_is_not_a_file_is_a_miss(entry, root, make):
    entry.unlink()
    make(entry)
    assert cache.fetch(key(0)) is None
    cache.store(key(0), b"payload")
    assert list(root.iterdir()) == [entry]


def test_a_directory_that_cannot_be_made_is_a_miss(root):
    root.write_text("a file")
    cache.store(key(0), b"payload")
    assert cache.fetch(key(0)) is None


def test_a_key_cannot_be_a_path():
    with pytest.raises(ValueError, match="64 lower-case hex"):
        cache.store("../elsewhere", b"")


def test_size_zero_switches_the_cache_off(entry, root, monkeypatch):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", "0")
    cache.store(key(1), b"payload")
    assert cache.fetch(key(0)) is None
    assert list(root.iterdir()) == [entry]


@pytest.mark.parametrize(("text", "size"), [("123", 123), ("1.5k", 1500), ("2 GiB", 2 << 30)])
def test_sizes_take_units(monkeypatch, text, size):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", text)
    assert cache.size_limit() == size


def test_a_bad_size_warns_and_uses_the_default(monkeypatch):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", "plenty")
    with pytest.warns(UserWarning, match="'plenty'"):
        assert cache.size_limit() == cache.DEFAULT_SIZE


def test_the_default_directory_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.delenv("HALDEN_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative/paths/are/ignored")
    cache.store(key(0), b"payload")
    assert tmp_path in cache.directory().parents
    assert cache.directory().stat().st_mode & 0o077 == 0


def test_eviction_spares_what_is_used_and_what_is_not_ours(entry, root, monkeypatch):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", "64KiB")
    foreign, abandoned = root / "notes.txt", root / f"{entry.name}.{'0' * 16}.partial"
    for path in (foreign, abandoned):
        path.write_text("old")
        os.utime(path, (0, 0))
    for number in range(1, 40):
        for path in root.glob("*.kernel"):
            os.utime(path, (time.time(), path.stat().st_mtime - 10))
        assert cache.fetch(key(0)) == b"payload"
        cache.store(key(number), bytes(8000))
        assert sum(path.stat().st_size for path in root.iterdir()) <= 64 << 10
    assert cache.fetch(key(1)) is None
    assert cache.fetch(key(38)) == bytes(8000)
    assert foreign.exists()
    assert not abandoned.exists()


def test_a_large_cache_stays_bounded_with_few_sweeps(root, monkeypatch):
    monkeypatch.setenv("HALDEN_CACHE_SIZE", "2MiB")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
    for number in range(800):
        cache.store(key(number), b"code")
    assert len(listings) < 200
    assert len(list(root.iterdir())) * 4096 <= 2 << 20


def test_sixteen_processes_never_see_a_torn_entry(root, run_child):
    source = """
import multiprocessing
from halden.compiler import cache

def churn(worker):
    hits = 0
    for turn in range(60):
        number = (turn + worker) % 12
        key = f"{number:064x}"
        cache.store(key, bytes([number, worker]) * 20_000)
        if found := cache.fetch(key):
            assert found[0] == number and found == found[:2] * 20_000
            hits += 1
    return hits

with multiprocessing.get_context("fork").Pool(16) as pool:
    print(sum(pool.map(churn, range(16), 1)))
"""
    assert int(run_child(source, env={"HALDEN_CACHE_SIZE": "400K"}).stdout) > 0
    assert all(path.suffix == ".kernel" for path in root.iterdir())

"""Compiled kernels on disk, shared by all of a user's processes. Any fault is a miss.

An entry is one file: a tag, a SHA-256 of its key and payload, and the payload. It appears by a
rename, so readers see all of it or none, and nobody takes a lock. Nothing is synced, because the
checksum exposes an entry that a crash left incomplete.

`HALDEN_CACHE_DIR` names the directory. `HALDEN_CACHE_SIZE` bounds the entries' total size, in
bytes or with a suffix (`500MB`, `2GiB`); 0 switches the cache off.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
import warnings
from pathlib import Path

from halden import settings

DEFAULT_SIZE = 1 << 30

_TAG = b"halden cache 1\n"
_HEADER_BYTES = len(_TAG) + hashlib.sha256().digest_size
_KEY = re.compile(r"[0-9a-f]{64}")
#: Eviction touches nothing else, so the directory may be one that holds other files.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{16}\.partial)?")
#: A file system spends whole blocks on a file.
_BLOCK_BYTES = 4096
#: A partial file this old has lost its writer.
_ABANDONED_SECONDS = 3600
#: The directory is measured about this many times while the limit's worth of bytes is stored.
_SWEEPS_PER_LIMIT = 64


def directory() -> Path | None:
    """Where entries live, or None for a user with no home."""
    try:
        if chosen := settings.read("HALDEN_CACHE_DIR"):
            return Path(chosen).expanduser()
        variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
        base = Path(os.environ.get(variable, ""))
        if not base.is_absolute():
            base = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    except RuntimeError:
        return None
    return base / "halden"


def size_limit() -> int:
    """The bound in bytes. Zero means that the cache is off."""
    try:
        if text := settings.read("HALDEN_CACHE_SIZE"):
            return settings.parse_size(text, "HALDEN_CACHE_SIZE")
    except ValueError as error:
        warnings.warn(f"{error}; the default of 1GiB applies", stacklevel=1)
    return DEFAULT_SIZE


def fetch(key: str) -> bytes | None:
    """The payload stored under `key`, a SHA-256 in hex, if it is there and intact."""
    path, limit = _entry(key), size_limit()
    if path is None or not limit:
        return None
    try:
        # Opening a pipe of that name would otherwise wait for a writer.
        with open(path, "rb", opener=_open_without_waiting) as file:
            facts = os.fstat(file.fileno())
            if not _trusted(facts) or facts.st_size > limit:
                return None
            header, payload = file.read(_HEADER_BYTES), file.read()
    except OSError:
        return None
    if header != _header(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


def store(key: str, payload: bytes) -> None:
    """Keeps `payload` under `key` if it can, and evicts the entries used longest ago."""
    path, limit = _entry(key), size_limit()
    cost = _on_disk(_HEADER_BYTES + len(payload))
    if path is None or cost > limit:
        return
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(partial, "xb", opener=_open_without_waiting) as file:
            file.write(_header(key, payload) + payload)
        partial.replace(path)
        # Listing a large cache costs more than a compile, and processes share no counter. So
        # each store sweeps by chance, in proportion to its size, and a sweep leaves headroom.
        if int.from_bytes(os.urandom(4)) * limit < (cost * _SWEEPS_PER_LIMIT) << 32:
            _sweep(path, limit - limit // 4)
    except OSError:
        pass
    finally:
        _remove(partial)


def _entry(key: str) -> Path | None:
    if not _KEY.fullmatch(key):
        raise ValueError(f"a cache key is 64 lower-case hex digits, not {key!r}")
    root = directory()
    return None if root is None else root / f"{key}.kernel"


def _header(key: str, payload: bytes) -> bytes:
    return _TAG + hashlib.sha256(key.encode() + payload).digest()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o644)


def _trusted(facts: os.stat_result) -> bool:
    """An entry is machine code, so one that another user could have written is not run."""
    if not stat.S_ISREG(facts.st_mode):
        return False
    if sys.platform == "win32":
        return True
    return facts.st_uid in (0, os.geteuid()) and not facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _sweep(newest: Path, target: int) -> None:
    """Removes abandoned partial files, then old entries until `target` bytes are left."""
    entries = []
    with os.scandir(newest.parent) as listing:
        for entry in listing:
            if not _OUR_FILE.fullmatch(entry.name):
                continue
            # Another process may be sweeping too.
            with contextlib.suppress(OSError):
                facts = entry.stat(follow_symlinks=False)
                if entry.name.endswith(".kernel"):
                    entries.append((facts.st_mtime_ns, _on_disk(facts.st_size), entry.name))
                elif time.time() - facts.st_mtime > _ABANDONED_SECONDS:
                    Path(entry).unlink()
    total = sum(cost for _, cost, _ in entries)
    for _, cost, name in sorted(entries):
        if total <= target:
            break
        if name != newest.name:
            _remove(newest.with_name(name))
            total -= cost


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

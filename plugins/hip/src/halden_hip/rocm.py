"""Finds ROCm's libraries, and ties AMD's bindings to the ones that were found."""

from __future__ import annotations

import importlib
import os
import platform
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from halden.backend import DriverUnavailableError, guard_lock
from halden.backend.loader import Library, load_library

_CURE = "install ROCm 6.3 or newer, and set ROCM_PATH if it is not in /opt/rocm"
_OLD_CPP_CURE = (
    "that ROCm needs a newer C++ library than this process has loaded, so start Python with "
    "LD_PRELOAD set to the libstdc++.so.6 that came with it"
)

# A leaf lock: nothing of halden's is called while it is held.
_binding_lock = guard_lock(threading.Lock())


def find(title: str, stem: str, versions: Sequence[int], beside: Library | None = None) -> Library:
    """Opens `lib<stem>.so`, from the same installation as `beside` if that has one."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise DriverUnavailableError(
            f"AMD's Python bindings exist only for x86-64 Linux, not {platform.machine()} "
            f"{sys.platform}; use halden's Vulkan backend"
        )
    names = [*(f"lib{stem}.so.{version}" for version in versions), f"lib{stem}.so"]
    directories = [*([Path(beside.path).parent] if beside else []), *_directories(stem)]
    try:
        return load_library(title, names, cure=_CURE, directories=dict.fromkeys(directories))
    except DriverUnavailableError as error:
        if "libstdc++.so.6: version" in str(error):
            raise DriverUnavailableError(str(error).replace(_CURE, _OLD_CPP_CURE)) from None
        raise


def _directories(stem: str) -> Iterator[Path]:
    for variable in ("ROCM_PATH", "ROCM_HOME"):
        if os.environ.get(variable):
            yield Path(os.environ[variable], "lib")
    yield from _wheel_directories(stem)
    yield Path("/opt/rocm/lib")
    if Path(sys.prefix, "conda-meta").is_dir():
        yield Path(sys.prefix, "lib")


def _wheel_directories(stem: str) -> list[Path]:
    """AMD's wheels spread the libraries over several packages, so each is asked for by name."""
    try:
        paths = importlib.import_module("rocm_sdk").find_libraries(stem)
    except Exception:  # For a package that is not installed, it can raise UnboundLocalError.
        return []
    return [Path(path).parent for path in paths]


def bindings(module: str, library: Library) -> Any:
    """The module `rocm.bindings.<module>`, calling into `library`.

    The bindings open their library at the first call, by a search of their own. That search knows
    no versioned name and ignores a runtime that is already loaded, so it is answered for them.
    """
    try:
        bound = importlib.import_module(f"rocm.bindings.{module}")
        paths: Any = importlib.import_module("rocm.bindings.util.paths")
    except ImportError as error:
        raise DriverUnavailableError(
            f"AMD's Python bindings cannot be imported ({error}); reinstall halden-hip, which "
            "depends on them"
        ) from error
    with _binding_lock:
        search = paths.get_library_path
        stem = Path(library.path).name.removeprefix("lib").partition(".")[0]

        def answer(name: str, *args: Any, **kwargs: Any) -> Any:
            return os.fsencode(library.path) if name == stem else search(name, *args, **kwargs)

        try:
            paths.get_library_path = answer
            bound.has_symbol("")
        finally:
            paths.get_library_path = search
    return bound

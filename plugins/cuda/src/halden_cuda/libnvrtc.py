"""Chooses NVRTC's library. The wheels for CUDA 12 and 13 may both be installed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import sys
from pathlib import Path

from halden.backend import DriverUnavailableError
from halden.backend.loader import Library, load_library
from halden_cuda import libcuda

#: The wheel for each major version of CUDA.
_WHEELS = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}


def _usable_majors() -> list[int]:
    """Those whose code the driver runs. That of the bindings, which PyTorch pins, comes first."""
    majors = list(_WHEELS)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        bindings = importlib.metadata.version("cuda-bindings")
        majors.sort(key=lambda major: not bindings.startswith(f"{major}."))
    with contextlib.suppress(DriverUnavailableError):
        majors = [major for major in majors if major <= libcuda.load().version[0]]
    return majors


def cure() -> str:
    """How to get an NVRTC that suits this machine."""
    for major in _usable_majors():
        extra = "cuda12" if major == 12 else "cuda"
        return f"install halden's extra {extra!r}, or pip install {_WHEELS[major]}"
    return "update the driver to version 525 or newer"


def _from_wheel(major: int) -> Library | None:
    try:
        files = [Path(file.locate()) for file in importlib.metadata.files(_WHEELS[major]) or ()]
    except importlib.metadata.PackageNotFoundError:
        return None
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    # NVRTC opens its built-in functions by their bare name, and 13.0 does not look beside itself.
    for file in files:
        if file.name.startswith(("libnvrtc-builtins.so", "nvrtc-builtins64")):
            load_library("NVRTC's builtins", [file.name], cure=cure(), directories=[file.parent])
    folders = [file.parent for file in files if file.name == name]
    return load_library("NVRTC", [name], cure=cure(), directories=folders) if folders else None


def load() -> Library:
    """A wheel's library, or else that of conda or a toolkit."""
    for major in _usable_majors():
        if library := _from_wheel(major):
            return library
    try:
        from cuda import pathfinder

        found = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DriverUnavailableError(f"NVRTC could not be loaded ({reason}); {cure()}") from error
    return load_library("NVRTC", [str(found)], cure=cure())

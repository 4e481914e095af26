"""Channels over NVIDIA's collective communication library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from halden.backend import DriverUnavailableError
from halden.backend.loader import Library, load_library
from halden.backend.nccl import NcclTransport

#: It is no dependency, because the two wheels install one file, and PyTorch pins one of them.
_CURE = "pip install nvidia-nccl-cu13, or nvidia-nccl-cu12 for CUDA 12"


class Nccl(NcclTransport):
    name = "nccl"
    driver = "cuda"

    def load(self) -> Library:
        # The finder knows the wheels, conda and the toolkit, and prefers a copy that is loaded.
        try:
            from cuda import pathfinder

            found = pathfinder.load_nvidia_dynamic_lib("nccl").abs_path
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise DriverUnavailableError(f"NCCL could not be loaded ({reason}); {_CURE}") from error
        return load_library("NCCL", [found or "libnccl.so.2"], cure=_CURE)

    def run_on(self, device: Any, function: Callable[[], None]) -> None:
        device.vendor.context.run(function)

"""The names of what code is compiled for, and which GPUs run it."""

from __future__ import annotations

import re

import attrs

from halden.backend import UnsupportedError


@attrs.frozen
class Target:
    """Machine code is named like "sm_90", and PTX, which the driver compiles, "compute_90"."""

    #: Ten times the major compute capability, plus the minor.
    architecture: int
    ptx: bool = False

    @classmethod
    def parse(cls, name: str) -> Target:
        match = re.fullmatch(r"(sm|compute)_([1-9][0-9]{1,2})", name)
        if match is None:
            raise UnsupportedError(
                f"{name!r} is not a CUDA target; use one such as 'sm_90' for machine code, "
                "or 'compute_80' for PTX that newer GPUs run too"
            )
        return cls(int(match[2]), match[1] == "compute")

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}"

    def fitness(self, gpu: Target) -> int:
        """Zero if `gpu` cannot run this. Machine code beats PTX, and newer beats older."""
        if self.architecture > gpu.architecture:
            return 0
        if self.ptx:
            return self.architecture
        return 1000 + self.architecture if self.architecture // 10 == gpu.architecture // 10 else 0

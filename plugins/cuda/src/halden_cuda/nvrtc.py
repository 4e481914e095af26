"""NVIDIA's run-time compiler, which needs no GPU and no driver."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

from halden.backend import (
    CompileError,
    DriverUnavailableError,
    KernelInfo,
    OutOfMemoryError,
    UnsupportedError,
)
from halden_cuda.target import Target

#: For generated code. It never reads a variable before assigning it, whatever NVRTC suspects.
_KERNEL_OPTIONS = ("--std=c++17", "--disable-warnings")
_ARCHITECTURE_OPTIONS = ("-arch", "--gpu-architecture")
_OUT_OF_MEMORY = 1
_MESSAGE_CHARACTERS = 4000


class Nvrtc:
    def __init__(self) -> None:
        try:
            from cuda import pathfinder
            from cuda.bindings import nvrtc

            self.path = os.path.realpath(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or "")
            self._api: Any = nvrtc
            self.version: tuple[int, int] = tuple(self._call(nvrtc.nvrtcVersion))
            (self.architectures,) = self._call(nvrtc.nvrtcGetSupportedArchs)
        except (ImportError, OSError, RuntimeError, CompileError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise DriverUnavailableError(
                f"NVRTC could not be loaded ({reason}); "
                "pip install cuda-bindings cuda-pathfinder nvidia-cuda-nvrtc"
            ) from error

    def describe(self) -> str:
        return f"{self.version[0]}.{self.version[1]} at {self.path}"

    def toolchain(self) -> str:
        # NVRTC does not tell its patch level, but the file's size changes with it.
        size = os.stat(self.path).st_size  # noqa: PTH116
        return f"NVRTC {self.version[0]}.{self.version[1]}, {size} bytes, {_KERNEL_OPTIONS}"

    def compile(
        self,
        source: str,
        target: Target,
        options: Sequence[str] = (),
        kernel: KernelInfo | None = None,
    ) -> bytes:
        """A cubin, or PTX if that is asked for or the GPU is newer than the compiler.

        `kernel` is the Python kernel that `source` was generated from, if any.
        """
        if any("\0" in text for text in (source, *options)):
            raise CompileError("CUDA source and options cannot hold a NUL character")
        # NVRTC's own cache starts the driver, after which a forked child cannot use it.
        options = ["--no-cache", *(_KERNEL_OPTIONS if kernel else ()), *options]
        if not any(option.startswith(_ARCHITECTURE_OPTIONS) for option in options):
            options.append(f"--gpu-architecture={self._nearest(target)}")
        if "#include" in source:
            options += _include_options()
        api = self._api
        text = source.encode(errors="replace")
        (program,) = self._call(api.nvrtcCreateProgram, text, b"source.cu", 0, [], [])
        try:
            (code,) = api.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
            if code:
                raise self._refusal(program, code, kernel)
            image = self._output(program, "CUBIN") or self._output(program, "PTX")
        finally:
            api.nvrtcDestroyProgram(program)
        if not image.rstrip(b"\0"):
            raise CompileError(f"NVRTC made neither a cubin nor PTX with the options {options}")
        return image

    def _nearest(self, target: Target) -> Target:
        if target.architecture in self.architectures:
            return target
        older = [number for number in self.architectures if number < target.architecture]
        if not older:
            raise UnsupportedError(
                f"NVRTC {self.describe()} cannot compile for {target}; "
                f"its oldest target is sm_{min(self.architectures)}"
            )
        return Target(max(older), ptx=True)

    def _refusal(self, program: Any, code: Any, kernel: KernelInfo | None) -> Exception:
        if code == _OUT_OF_MEMORY:
            return OutOfMemoryError("NVRTC ran out of host memory")
        log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        subject = f"kernel {kernel.name!r}" if kernel else "the source"
        message = f"NVRTC refused {subject} ({code.name}):\n{log[:_MESSAGE_CHARACTERS]}"
        return CompileError(message, (kernel.location,) if kernel else (), log)

    def _output(self, program: Any, kind: str) -> bytes:
        (size,) = self._call(getattr(self._api, f"nvrtcGet{kind}Size"), program)
        data = bytearray(size)
        if size:
            self._call(getattr(self._api, f"nvrtcGet{kind}"), program, data)
        return bytes(data)

    @staticmethod
    def _call(function: Any, *arguments: Any) -> Any:
        code, *results = function(*arguments)
        if code:
            raise CompileError(f"{function.__name__} failed with {code.name}")
        return results


@functools.cache
def _include_options() -> list[str]:
    """Where headers such as cuda_fp16.h are, if a toolkit or its wheels are installed."""
    from cuda import pathfinder

    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    return [f"--include-path={folder}" for folder in folders if folder]


@functools.cache
def load() -> Nvrtc:
    return Nvrtc()

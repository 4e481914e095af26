"""NVIDIA's run-time compiler, which needs no GPU and no driver."""

from __future__ import annotations

import ctypes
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
from halden_cuda import libnvrtc
from halden_cuda.target import Target

#: For generated code. It never reads a variable before assigning it, whatever NVRTC suspects.
#: Its two entry points are optimised side by side, which saves a long kernel a third of the time.
_KERNEL_OPTIONS = ("--std=c++17", "--disable-warnings", "--split-compile=2")
_ARCHITECTURE_OPTIONS = ("-arch", "--gpu-architecture")
#: The first version with `__maxnreg__`, and the first with a cache of its own.
_OLDEST_VERSION, _CACHING_VERSION = (12, 4), (12, 9)
#: Generated code needs Volta's `__grid_constant__`, `__nanosleep` and independent lanes.
_OLDEST_ARCHITECTURE = 70
_OUT_OF_MEMORY = 1
_MESSAGE_CHARACTERS = 4000


class Nvrtc:
    def __init__(self) -> None:
        self._library = libnvrtc.load()
        self.path = self._library.path
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        if self.version < _OLDEST_VERSION:
            raise DriverUnavailableError(
                f"NVRTC {self.describe()} is older than 12.4; {libnvrtc.cure()} --upgrade"
            )
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", known)
        self.architectures = [number for number in known if number >= _OLDEST_ARCHITECTURE]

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
        options = [*(_KERNEL_OPTIONS if kernel else ()), *options]
        if self.version >= _CACHING_VERSION:
            # NVRTC's own cache starts the driver, after which a forked child cannot use it.
            options.append("--no-cache")
        if not any(option.startswith(_ARCHITECTURE_OPTIONS) for option in options):
            options.append(f"--gpu-architecture={self.nearest(target)}")
        if "#include" in source:
            options += _include_options()
        program, text = ctypes.c_void_p(), source.encode(errors="replace")
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        self._call("CreateProgram", ctypes.byref(program), text, b"source.cu", 0, None, None)
        try:
            if code := self._library.function("nvrtcCompileProgram")(program, len(words), words):
                raise self._refusal(program, code, kernel)
            image = self._output(program, "CUBIN") or self._output(program, "PTX")
        finally:
            self._call("DestroyProgram", ctypes.byref(program))
        if not image.rstrip(b"\0"):
            raise CompileError(f"NVRTC made neither a cubin nor PTX with the options {options}")
        return image

    def nearest(self, target: Target) -> Target:
        """What `compile` makes for `target`."""
        if target.architecture in self.architectures:
            return target
        older = [number for number in self.architectures if number < target.architecture]
        if not older:
            raise UnsupportedError(
                f"halden cannot compile for {target} with NVRTC {self.describe()}; "
                f"its oldest target is sm_{min(self.architectures)}"
            )
        return Target(max(older), ptx=True)

    def _refusal(self, program: Any, code: int, kernel: KernelInfo | None) -> Exception:
        if code == _OUT_OF_MEMORY:
            return OutOfMemoryError("NVRTC ran out of host memory")
        log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        subject = f"kernel {kernel.name!r}" if kernel else "the source"
        message = f"NVRTC refused {subject} ({self._name(code)}):\n{log[:_MESSAGE_CHARACTERS]}"
        return CompileError(message, (kernel.location,) if kernel else (), log)

    def _output(self, program: Any, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{kind}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"Get{kind}", program, data)
        return data.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if code := self._library.function(f"nvrtc{name}")(*arguments):
            raise CompileError(f"nvrtc{name} failed with {self._name(code)}")

    def _name(self, code: int) -> str:
        name: bytes = self._library.function("nvrtcGetErrorString", result=ctypes.c_char_p)(code)
        return name.decode()


@functools.cache
def _include_options() -> list[str]:
    """Where headers such as cuda_fp16.h are, if a toolkit or its wheels are installed."""
    from cuda import pathfinder

    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    return [f"--include-path={folder}" for folder in folders if folder]


@functools.cache
def load() -> Nvrtc:
    return Nvrtc()

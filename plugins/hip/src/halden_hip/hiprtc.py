"""Compiles HIP C++ to a code object. It needs no GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halden.backend import CompileError, KernelInfo, UnsupportedError
from halden_hip import rocm
from halden_hip.target import generation

# Parsing HIP's header takes four fifths of the time, and generated kernels use none of it.
_NO_HEADER = "--hiprtc-no-builtin-header"
# Generated code asks for an atomic instruction only where it is right. Without the second option,
# some releases would make a loop of it all the same.
_KERNEL_OPTIONS = ("-std=c++17", "-munsafe-fp-atomics")
_TARGET_OPTIONS = ("--offload-arch", "--gpu-architecture", "--cuda-gpu-arch", "-mcpu")
_ENVIRONMENT = ("HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND")


class Compiler:
    def __init__(self) -> None:
        self.library = rocm.find("hiprtc", "hiprtc", (7, 6))
        self._comgr = rocm.find("AMD's compiler library", "amd_comgr", (3, 2), self.library)
        self._hiprtc = rocm.bindings("hiprtc", self.library)

    def toolchain(self) -> str:
        """hiprtc's own version number never changes, so the files stand for it."""
        files = [Path(library.path) for library in (self.library, self._comgr)]
        parts = [f"{file.name} ({file.stat().st_size} bytes)" for file in files]
        parts += [f"{name}={os.environ[name]}" for name in _ENVIRONMENT if name in os.environ]
        return ", ".join(parts)

    @functools.cached_property
    def targets(self) -> tuple[str, ...]:
        count, name = ctypes.c_size_t(), ctypes.c_char_p()
        self._comgr.function("amd_comgr_get_isa_count")(ctypes.byref(count))
        get_name = self._comgr.function("amd_comgr_get_isa_name")
        found = []
        for index in range(count.value):
            get_name(ctypes.c_size_t(index), ctypes.byref(name))
            found.append((name.value or b"").decode().rpartition("--")[2])
        return tuple(filter(_is_supported, found))

    def check_target(self, target: str) -> None:
        """hiprtc crashes on a target that it does not know, so it must never see one."""
        generation(target)
        if target not in self.targets:
            raise UnsupportedError(
                f"hiprtc at {self.library.path} cannot compile for {target}; install a newer "
                f"ROCm, or use one of {', '.join(self.targets)}"
            )

    def compile_kernel(self, source: str, target: str, kernel: KernelInfo) -> bytes:
        """Compiles generated source, which builds with or without HIP's header."""
        code, log = self._run(source, target, [*_KERNEL_OPTIONS, _NO_HEADER])
        if code is None and _NO_HEADER in log:
            code, log = self._run(source, target, _KERNEL_OPTIONS)
        if code is None:
            message = f"hiprtc could not compile {kernel.name} for {target}:\n{log}"
            raise CompileError(message, (kernel.location,), log)
        return code

    def compile(self, source: str, target: str, options: Sequence[str] = ()) -> bytes:
        if any("\0" in text for text in (source, *options)):
            raise ValueError("HIP source and compiler options cannot hold a null character")
        for option in options:
            if any(name in option for name in _TARGET_OPTIONS):
                raise ValueError(f"the device sets the target, {target}; leave out {option!r}")
        if any(option.startswith("-mllvm") for option in options):
            _try_in_child(target, options)
        code, log = self._run(source, target, ["-std=c++17", *options])
        if code is None:
            raise CompileError(f"hiprtc could not compile the source for {target}:\n{log}", log=log)
        return code

    def _run(self, source: str, target: str, options: Sequence[str]) -> tuple[bytes | None, str]:
        """The code object, if there is one, and the log."""
        self.check_target(target)
        rtc = self._hiprtc
        words = [word.encode() for word in (f"--offload-arch={target}", *options)]
        # An empty source would be refused with no log.
        status, program = rtc.hiprtcCreateProgram(f"{source}\n".encode(), b"source.hip", 0, [], [])
        if status:
            return None, status.name
        try:
            (status,) = rtc.hiprtcCompileProgram(program, len(words), words)
            log = _fetch(rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog, program)
            code = b"" if status else _fetch(rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode, program)
        finally:
            rtc.hiprtcDestroyProgram(program.createRef())
        text = log.rstrip(b"\0\n").decode(errors="replace")
        return code or None, text or f"it gave no code object and no log ({status.name})"


def _try_in_child(target: str, options: Sequence[str]) -> None:
    """LLVM ends the process when it is given an option that it does not know."""
    script = f"import sys, {__name__} as h; h.load()._run('', sys.argv[1], sys.argv[2:])"
    command = [sys.executable, "-P", "-c", script, target, *options]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode:
        log = child.stderr.strip()
        raise CompileError(f"hiprtc refused the options {list(options)}:\n{log}", log=log)


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    size = get_size(program)[1]
    content = bytearray(size + 1)
    if size:
        get(program, content)
    return bytes(content[:size])


def _is_supported(target: str) -> bool:
    try:
        generation(target)
    except UnsupportedError:
        return False
    return True


@functools.cache
def load() -> Compiler:
    return Compiler()

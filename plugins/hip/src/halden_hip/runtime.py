"""The HIP runtime: its version, its errors, and calls made with one device current."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from halden.backend import (
    DeviceLostError,
    DriverUnavailableError,
    HalError,
    InvalidExecutableError,
    OutOfMemoryError,
)
from halden_hip import rocm

OLDEST_VERSION = (6, 3)
NOT_READY = 600

_KERNEL_DRIVER = "/dev/kfd"
_ERROR_TYPES: dict[str, type[HalError]] = {
    "hipErrorOutOfMemory": OutOfMemoryError,
    "hipErrorInvalidImage": InvalidExecutableError,
    "hipErrorInvalidKernelFile": InvalidExecutableError,
    "hipErrorNoBinaryForGpu": InvalidExecutableError,
    "hipErrorNotFound": InvalidExecutableError,
    "hipErrorSharedObjectInitFailed": InvalidExecutableError,
    "hipErrorSharedObjectSymbolNotFound": InvalidExecutableError,
    "hipErrorAssert": DeviceLostError,
    "hipErrorECCNotCorrectable": DeviceLostError,
    "hipErrorIllegalAddress": DeviceLostError,
    "hipErrorLaunchFailure": DeviceLostError,
    "hipErrorLaunchTimeOut": DeviceLostError,
}


class Runtime:
    def __init__(self) -> None:
        loaded_here = not _is_loaded("libamdhip64.so.6")
        # Version 5 is looked for only so that it can be refused by name.
        self.library = rocm.find("the HIP runtime", "amdhip64", (7, 6, 5))
        number = ctypes.c_int()
        self.library.function("hipRuntimeGetVersion")(ctypes.byref(number))
        self.version = number.value // 10_000_000, number.value // 100_000 % 100
        if self.version < OLDEST_VERSION:
            raise DriverUnavailableError(
                f"the HIP runtime is too old ({self.describe()}); install ROCm 6.3 or newer, "
                "and point ROCM_PATH at it"
            )
        self.hip = rocm.bindings("hip", self.library)
        off_main_thread = threading.current_thread() is not threading.main_thread()
        if self.version[0] == 6 and loaded_here and off_main_thread:
            _skip_teardown()

    def describe(self) -> str:
        return f"{self.version[0]}.{self.version[1]} at {self.library.path}"

    def count_devices(self) -> int:
        code, count = self.hip.hipGetDeviceCount()
        if code or not count:
            self.hip.hipGetLastError()
            raise DriverUnavailableError(f"HIP {self.describe()} found no GPU; {_no_gpu_cure()}")
        return int(count)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls one of the bindings, and gives its result, or a tuple if there are several."""
        result = function(*arguments)
        if result[0]:
            raise self.error(result[0], function.__name__)
        return result[1] if len(result) == 2 else result[1:]

    def call_on(self, ordinal: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """The same, with a device current."""
        return self.run_on(ordinal, self.call, function, *arguments)

    def run_on(self, ordinal: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls any function with a device current. The thread's own is put back afterwards."""
        current = self.hip.hipGetDevice()[1]
        if current == ordinal:
            return function(*arguments)
        try:
            self.call(self.hip.hipSetDevice, ordinal)
            return function(*arguments)
        finally:
            self.hip.hipSetDevice(current)

    def error(self, code: int, doing: str) -> HalError:
        # From ROCm 7 an error stays until it is fetched, and another library would trip over it.
        self.hip.hipGetLastError()
        name = self.hip.hipError_t(code).name
        return _ERROR_TYPES.get(name, HalError)(f"{doing} failed with {name}")


@functools.cache
def load() -> Runtime:
    """A failure is not remembered, so a runtime that is installed later is found."""
    return Runtime()


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return False
    return True


def _skip_teardown() -> None:
    """Makes C's `exit` flush its files and end the process just before HIP's destructors.

    HIP 6.3.3 frees the exiting thread's record twice, and crashes, if that thread has called HIP
    but another one loaded it. Python has finished by then. The exit handlers that are skipped
    are those that the crash would cut off, and the exit code is kept.
    """
    libc = ctypes.CDLL(None)
    # The last to be registered runs first, and `on_exit` passes its handler the exit code.
    libc.on_exit(libc["_exit"], None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def _no_gpu_cure() -> str:
    for variable in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if variable in os.environ:
            return f"{variable}={os.environ[variable]!r} may hide it"
    if not Path(_KERNEL_DRIVER).exists():
        return (
            f"there is no {_KERNEL_DRIVER}: load the amdgpu driver, or give the container "
            f"{_KERNEL_DRIVER} and /dev/dri"
        )
    if not os.access(_KERNEL_DRIVER, os.R_OK | os.W_OK):
        return f"this user cannot open {_KERNEL_DRIVER}: join the groups render and video"
    return "run rocminfo to see whether this release of ROCm supports the GPU"

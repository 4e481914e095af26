"""The NVIDIA driver's library: finding it, starting it, and turning its codes into errors."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from halden.backend import DeviceLostError, DriverUnavailableError, HalError, OutOfMemoryError
from halden.backend.loader import load_library

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
STUB_LIBRARY = 34
NO_DEVICE = 100
INVALID_CONTEXT = 201
NO_BINARY_FOR_GPU = 209
UNSUPPORTED_PTX_VERSION = 222
NOT_FOUND = 500
NOT_READY = 600
PEER_ACCESS_ALREADY_ENABLED = 704
SYSTEM_DRIVER_MISMATCH = 803

#: After one of these every call in the context fails: a kernel's fault, a failed memory or link,
#: or a context that somebody else has destroyed.
STICKY = frozenset({4, 214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911})

_CURE = "install the NVIDIA driver, version 525 or newer, from your system's packages or NVIDIA"
_INIT_CURES = {
    NO_DEVICE: "check nvidia-smi and CUDA_VISIBLE_DEVICES; a container must be given the GPU",
    STUB_LIBRARY: "take the CUDA toolkit's 'stubs' folder off LD_LIBRARY_PATH",
    SYSTEM_DRIVER_MISMATCH: "the kernel module is of another version, so restart the machine",
}
#: Besides those of the first CUDA versions, what the backend cannot do without.
_REQUIRED = ("cuGetProcAddress_v2", "cuLaunchKernelEx", "cuGraphAddKernelNode_v2")
#: What `Device.load` needs to learn a module's kernels and their parameters.
_REFLECTION = ("cuModuleEnumerateFunctions", "cuFuncGetName", "cuFuncGetParamInfo")


class Libcuda:
    def __init__(self) -> None:
        if sys.platform == "darwin":
            raise DriverUnavailableError("NVIDIA has no CUDA for macOS; use the Vulkan backend")
        names = ["nvcuda.dll"] if sys.platform == "win32" else ["libcuda.so.1", "libcuda.so"]
        self.library = load_library("the NVIDIA driver", names, cure=_CURE)
        number = ctypes.c_int()
        self.library.function("cuDriverGetVersion")(ctypes.byref(number))
        self.version = number.value // 1000, number.value % 1000 // 10
        self.has_reflection = all(map(self.library.has, _REFLECTION))

    def describe(self) -> str:
        return f"{self.version[0]}.{self.version[1]} at {self.library.path}"

    def initialise(self) -> int:
        """Starts the driver and counts its GPUs, of which there is at least one."""
        count = ctypes.c_int()
        code = self.library.function("cuInit")(0)
        code = code or self.library.function("cuDeviceGetCount")(ctypes.byref(count))
        if code or not count.value:
            code = code or NO_DEVICE
            raise DriverUnavailableError(
                f"the NVIDIA driver (CUDA {self.describe()}) did not start: {self.explain(code)}; "
                + _INIT_CURES.get(code, "check that nvidia-smi works for this user")
            )
        self.library.require(*_REQUIRED)
        return count.value

    def explain(self, code: int) -> str:
        """The driver's own words for a result code, and its name."""
        texts = []
        for symbol in ("cuGetErrorString", "cuGetErrorName"):
            text = ctypes.c_char_p()
            if self.library.has(symbol):
                self.library.function(symbol)(code, ctypes.byref(text))
            texts.append((text.value or b"").decode(errors="replace"))
        return f"{texts[0] or 'unknown error'} ({texts[1] or code})"

    def error(self, code: int, doing: str) -> HalError:
        message = f"{doing}: {self.explain(code)}"
        if code == OUT_OF_MEMORY:
            return OutOfMemoryError(message)
        if code in STICKY:
            return DeviceLostError(
                f"{message}. CUDA cannot recover from this in the same process. The usual cause "
                "is a bad address in an unchecked or precompiled kernel; compute-sanitizer finds it"
            )
        return HalError(message)


@functools.cache
def load() -> Libcuda:
    return Libcuda()


def call(function: Any, *arguments: Any) -> Any:
    """Calls one of cuda-bindings' driver functions, and gives what it returns besides its code."""
    code, *results = function(*arguments)
    if code:
        raise load().error(int(code), f"{function.__name__} failed")
    return results[0] if len(results) == 1 else results

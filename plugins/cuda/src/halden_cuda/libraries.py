"""cuBLAS, cuFFT and cuSOLVER, through NVIDIA's bindings."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, ClassVar

from halden.backend import Device, DriverUnavailableError, Stream
from halden.backend.gpu_libraries import Binding, Blas, BoundLibrary, Fft, Solver

_CURE = "install halden's extra 'cuda-libraries', or 'cuda12-libraries' for CUDA 12"
#: The bindings take any number for an enum.
CONSTANTS = {
    "OP_N": 0, "OP_T": 1, "FILL_MODE_LOWER": 0, "SIDE_LEFT": 0, "ATOMICS_NOT_ALLOWED": 0,
    "R_16F": 2, "R_16BF": 14, "COMPUTE_32F": 68, "GEMM_DEFAULT": -1,
    "DISALLOW_REDUCED_PRECISION_REDUCTION": 16, "EIG_MODE_NOVECTOR": 0, "EIG_MODE_VECTOR": 1,
    "C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C,
}  # fmt: skip


def python_name(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


class Nvmath(Binding):
    """`library` is the name of the file, and `module` that of the bindings for its functions."""

    def __init__(self, library: str, module: str) -> None:
        try:
            from cuda import pathfinder

            self._module = importlib.import_module(f"nvmath.bindings.{module}")
            # The bindings ask the same finder. It prefers a copy that PyTorch or CuPy has loaded.
            path = pathfinder.load_nvidia_dynamic_lib(library).abs_path
            part = importlib.import_module(f"nvmath.bindings.{library}").get_property
            self.description = f"{part(0)}.{part(1)}.{part(2)} at {path}"
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise DriverUnavailableError(f"it could not be loaded ({reason}); {_CURE}") from error
        self._prefix = module
        self._functions: dict[str, Callable[..., Any]] = {}

    def function(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            function = getattr(self._module, python_name(name))

            def call(*arguments: Any) -> Any:
                try:
                    return function(*arguments)
                except Exception as error:
                    if not hasattr(error, "status"):
                        raise
                    raise self.failure(self._prefix + name, str(error)) from None

            self._functions[name] = call
        return self._functions[name]

    def constant(self, name: str) -> int:
        return CONSTANTS[name]


_binding = functools.cache(Nvmath)


class _OnCuda(BoundLibrary):
    names: ClassVar[tuple[str, str]]

    @classmethod
    def load(cls) -> Binding:
        return _binding(*cls.names)

    def runner(self) -> Any:
        device: Any = self.device
        return device.vendor.context.run


class CuBlas(_OnCuda, Blas):
    names = "cublas", "cublas"

    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        # Otherwise the parts of a float16 sum may be rounded to float16 before they are added.
        self.call("SetMathMode", self.handle, CONSTANTS["DISALLOW_REDUCED_PRECISION_REDUCTION"])


class CuFft(_OnCuda, Fft):
    names = "cufft", "cufft"
    keeps_input = True


class CuSolver(_OnCuda, Solver):
    names = "cusolver", "cusolverDn"

"""hipBLAS, hipFFT and hipSOLVER, through AMD's bindings."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from halden.backend import DriverUnavailableError
from halden.backend.gpu_libraries import Binding, Blas, BoundLibrary, Fft, Solver
from halden_hip import rocm, runtime

#: For each library, the prefix of its functions and the versions of its file, the newest first.
_LIBRARIES = {
    "hipblas": ("hipblas", (3, 2)),
    "hipfft": ("hipfft", (0,)),
    "hipsolver": ("hipsolverDn", (1, 0)),
}
#: The module, the enum and the members' prefix, by the start of a constant's name.
_ENUMS = {
    "OP": ("hipblas", "hipblasOperation_t", "HIPBLAS"),
    "FILL": ("hipblas", "hipblasFillMode_t", "HIPBLAS"),
    "SIDE": ("hipblas", "hipblasSideMode_t", "HIPBLAS"),
    "ATOMICS": ("hipblas", "hipblasAtomicsMode_t", "HIPBLAS"),
    "COMPUTE": ("hipblas", "hipblasComputeType_t", "HIPBLAS"),
    "GEMM": ("hipblas", "hipblasGemmAlgo_t", "HIPBLAS"),
    "R": ("hip", "hipDataType", "HIP"),
    "EIG": ("hipsolver", "hipsolverEigMode_t", "HIPSOLVER"),
}
_TRANSFORMS = "hipfft", "hipfftType_t", "HIPFFT"


class RocmBinding(Binding):
    def __init__(self, stem: str) -> None:
        try:
            importlib.import_module(f"rocm.bindings.{stem}")
        except ImportError as error:
            raise DriverUnavailableError(
                f"its bindings cannot be imported ({error}); install halden's extra 'hip-libraries'"
            ) from error
        self._prefix, versions = _LIBRARIES[stem]
        self._library = rocm.find(stem, stem, versions, beside=runtime.load().library)
        self._module = rocm.bindings(stem, self._library)
        version = Path(self._library.path).name.partition(".so.")[2] or "unknown version"
        self.description = f"{version} at {self._library.path}"

    def function(self, name: str) -> Callable[..., Any]:
        function = getattr(self._module, self._prefix + name)

        def call(*arguments: Any) -> Any:
            status, *results = function(*arguments)
            if status:
                raise self.failure(self._prefix + name, status.name)
            return results[0] if results else None

        return call

    def constant(self, name: str) -> Any:
        module, enum, prefix = _ENUMS.get(name.partition("_")[0], _TRANSFORMS)
        return getattr(importlib.import_module(f"rocm.bindings.{module}"), enum)[f"{prefix}_{name}"]

    def has(self, name: str) -> bool:
        # Where there is a second version, as in ROCm 6, the first takes other enums than ours.
        symbol = self._prefix + name
        return self._library.has(symbol) and not self._library.has(f"{symbol}_v2")


_binding = functools.cache(RocmBinding)


class _OnHip(BoundLibrary):
    stem: ClassVar[str]

    @classmethod
    def load(cls) -> Binding:
        return _binding(cls.stem)

    def runner(self) -> Callable[..., Any]:
        return functools.partial(runtime.load().run_on, self.device.info.ordinal)


class HipBlas(_OnHip, Blas):
    stem = "hipblas"


class HipFft(_OnHip, Fft):
    stem = "hipfft"


class HipSolver(_OnHip, Solver):
    stem = "hipsolver"

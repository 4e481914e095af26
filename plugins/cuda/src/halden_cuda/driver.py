"""Finds NVIDIA GPUs, and compiles for them whether or not one is present."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from halden.backend import (
    Binary,
    Device,
    DeviceFactory,
    DeviceInfo,
    DriverUnavailableError,
    ir,
)
from halden_cuda import libcuda, libnvrtc, nvrtc
from halden_cuda.target import Target


class CudaDriver(DeviceFactory):
    name = "cuda"
    default_allocator = "pool"
    default_command_buffer = "graph"

    def devices(self) -> Sequence[DeviceInfo]:
        driver = libcuda.load()
        count = driver.initialise()
        compiler = nvrtc.load()
        # A driver runs machine code from any compiler of its own major version, or an older one.
        if driver.version[0] < compiler.version[0]:
            raise DriverUnavailableError(
                f"the NVIDIA driver (CUDA {driver.describe()}) cannot run code from NVRTC "
                f"{compiler.describe()}; {libnvrtc.cure()}"
            )
        try:
            from halden_cuda.device import describe
        except ModuleNotFoundError as error:
            raise DriverUnavailableError(f"{error}; pip install cuda-bindings") from error

        found = [describe(ordinal) for ordinal in range(count)]
        oldest = min(compiler.architectures)
        usable = [info for info in found if Target.parse(info.target).architecture >= oldest]
        if not usable:
            # CUDA 13 has dropped Volta.
            volta = any(info.target in ("sm_70", "sm_72") for info in found)
            cure = "install halden's extra 'cuda12'" if volta else "use a newer GPU"
            raise DriverUnavailableError(
                f"{found[0].name} is {found[0].target}, and with NVRTC {compiler.describe()} "
                f"halden needs sm_{oldest} or newer; {cure}, or use halden's Vulkan backend"
            )
        return usable

    def libraries(self) -> Mapping[str, str]:
        found = {}
        with contextlib.suppress(DriverUnavailableError):
            found["libcuda"] = libcuda.load().describe()
        with contextlib.suppress(DriverUnavailableError):
            found["nvrtc"] = nvrtc.load().describe()
        return found

    def open(self, info: DeviceInfo) -> Device:
        from halden_cuda.device import CudaDevice

        return CudaDevice(info)

    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        from halden_cuda.dialect import compile_kernel, generate_cuda

        parsed = Target.parse(target)
        source, notes = generate_cuda(kernel)
        return Binary(compile_kernel(kernel, source, parsed), notes)

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden_cuda.dialect import generate_cuda

        Target.parse(target)
        return generate_cuda(kernel)[0]

    def toolchain(self) -> str:
        return nvrtc.load().toolchain()

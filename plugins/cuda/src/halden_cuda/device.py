"""An NVIDIA GPU: what it is, and how it loads other people's code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from cuda.bindings import driver as cu

from halden.backend import (
    DeviceInfo,
    Executable,
    Export,
    Feature,
    Limits,
    TileSupport,
    Triple,
    UnsupportedError,
)
from halden.backend.streams import Layout, ModuleExecutable, StreamDevice, sample
from halden_cuda import binaries, libcuda, nvrtc
from halden_cuda.target import Target
from halden_cuda.vendor import CudaVendor

_DLPACK_CUDA = 2
#: A kernel that can fail tells the rest of its group through shared memory.
_RESERVED_SHARED_BYTES = 16
_FEATURES = frozenset({
    Feature.FLOAT16, Feature.FLOAT64, Feature.GROUPS, Feature.SUBGROUPS, Feature.ATOMICS64,
    Feature.HOSTCALL, Feature.TIMERS, Feature.NATIVE_STREAMS,
})  # fmt: skip


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    device = libcuda.call(cu.cuDeviceGet, ordinal)
    return int(libcuda.call(cu.cuDeviceGetAttribute, attribute, device))


def describe(ordinal: int) -> DeviceInfo:
    """Creates no context, which would take a third of a second and some of the GPU's memory."""
    get = functools.partial(_attribute, ordinal)

    def triple(name: str) -> Triple:
        return get(f"{name}_X"), get(f"{name}_Y"), get(f"{name}_Z")

    device = libcuda.call(cu.cuDeviceGet, ordinal)
    name = libcuda.call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0]
    memory = int(libcuda.call(cu.cuDeviceTotalMem, device))
    features = set(_FEATURES)
    if get("STREAM_PRIORITIES_SUPPORTED"):
        features.add(Feature.PRIORITIES)
    if libcuda.load().has_reflection:
        features |= {Feature.EXECUTABLES, Feature.SOURCE}
    return DeviceInfo(
        driver="cuda",
        ordinal=ordinal,
        name=name.decode(errors="replace"),
        kind="integrated" if get("INTEGRATED") else "discrete",
        target=f"sm_{get('COMPUTE_CAPABILITY_MAJOR')}{get('COMPUTE_CAPABILITY_MINOR')}",
        limits=Limits(
            memory=memory,
            max_allocation=memory,
            max_group_items=get("MAX_THREADS_PER_BLOCK"),
            max_group_size=triple("MAX_BLOCK_DIM"),
            max_grid=triple("MAX_GRID_DIM"),
            shared_memory=get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - _RESERVED_SHARED_BYTES,
            subgroup_size=get("WARP_SIZE"),
            compute_units=get("MULTIPROCESSOR_COUNT"),
            max_binding=memory,
            binding_alignment=1,
        ),
        features=frozenset(features),
        dlpack=(_DLPACK_CUDA, ordinal),
    )


class CudaDevice(StreamDevice):
    def __init__(self, info: DeviceInfo) -> None:
        self._target = Target.parse(info.target)
        vendor = CudaVendor(info.ordinal, self._target)
        self._context = vendor.context
        super().__init__(info, vendor)

    def runs(self, target: str) -> int:
        try:
            return Target.parse(target).fitness(self._target)
        except UnsupportedError:
            return 0

    def tile_support(self) -> TileSupport:
        from halden_cuda import tiles  # It imports the compiler, which a bundle does without.

        return tiles.support(nvrtc.load().nearest(self._target))

    def owns(self, address: int) -> bool:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        code, ordinal = self._context.run(cu.cuPointerGetAttribute, attribute, address)
        return bool(code == cu.CUresult.CUDA_SUCCESS and ordinal == self.info.ordinal)

    def sample_executable(self) -> tuple[bytes, Export]:
        return self.compile(sample.SOURCE, ()), sample.EXPORT

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        return nvrtc.load().compile(source, self._target, options)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        if Feature.EXECUTABLES not in self.info.features:
            raise UnsupportedError(
                f"the NVIDIA driver (CUDA {libcuda.load().describe()}) cannot describe a module's "
                "kernels; update it to load precompiled code"
            )
        hints = binaries.inspect(data, self._target)
        most_shared = self.info.limits.shared_memory + _RESERVED_SHARED_BYTES
        limits = attrs.evolve(self.info.limits, shared_memory=most_shared)
        wanted = None if exports is None else {export.name for export in exports}
        describe_module = functools.partial(self._layouts, hints, wanted)
        return ModuleExecutable(self.vendor, limits, data, exports, describe_module)

    def _layouts(
        self, hints: Mapping[str, binaries.Hint], wanted: set[str] | None, module: int
    ) -> dict[str, Layout]:
        call = self._context.call
        count = call(cu.cuModuleGetFunctionCount, module)
        functions = call(cu.cuModuleEnumerateFunctions, count, module) if count else []
        names = [call(cu.cuFuncGetName, f).decode(errors="replace") for f in functions]
        # Describing a kernel loads it, so spare the rest of a large library.
        if wanted and wanted.issubset(names):
            names = [name for name in names if name in wanted]
        return {
            name: self._layout(
                call(cu.cuModuleGetFunction, module, name.encode()),
                hints.get(name, binaries.Hint()),
            )
            for name in names
        }

    def _layout(self, function: Any, hint: binaries.Hint) -> Layout:
        def get(name: str) -> int:
            attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            return int(self._context.call(cu.cuFuncGetAttribute, attribute, function))

        return Layout(
            parameters=tuple(self._parameters(function)),
            group_size=hint.group_size,
            exact_group_size=hint.exact,
            max_group_items=get("MAX_THREADS_PER_BLOCK"),
            static_shared_memory=get("SHARED_SIZE_BYTES"),
            alignment=hint.alignment,
        )

    def _parameters(self, function: Any) -> Iterator[tuple[int, int]]:
        for index in itertools.count():
            code, offset, size = self._context.run(cu.cuFuncGetParamInfo, function, index)
            if code == libcuda.INVALID_VALUE:
                return
            if code:
                raise libcuda.load().error(int(code), "cuFuncGetParamInfo failed")
            yield offset, size

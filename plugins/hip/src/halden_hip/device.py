"""An AMD GPU: what it is, and how it loads other people's code."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from halden.backend import (
    Binary,
    DeviceInfo,
    Executable,
    Export,
    Feature,
    KernelFunction,
    KernelInfo,
    Limits,
    Triple,
    UnsupportedError,
)
from halden.backend.streams import ModuleExecutable, StreamDevice, sample
from halden_hip import code_object, hiprtc, kernel, runtime
from halden_hip.target import emulates_host_atomics
from halden_hip.vendor import HipVendor

_DLPACK_ROCM = 10
_MOST_AXIS_ITEMS = 2**32 - 1
#: What a Python kernel may need beyond its own shared arrays, to stop a group that has failed.
_RESERVED_SHARED_BYTES = 16
_FEATURES = frozenset({
    Feature.FLOAT16, Feature.FLOAT64, Feature.GROUPS, Feature.SUBGROUPS, Feature.ATOMICS64,
    Feature.TIMERS, Feature.EXECUTABLES, Feature.SOURCE, Feature.NATIVE_STREAMS,
})  # fmt: skip


def describe(ordinal: int) -> DeviceInfo:
    api = runtime.load()
    hip = api.hip
    properties = api.call(hip.hipGetDeviceProperties, ordinal)

    def triple(name: str) -> Triple:
        attributes = [hip.hipDeviceAttribute_t[f"hipDeviceAttribute{name}{axis}"] for axis in "XYZ"]
        x, y, z = (api.call(hip.hipDeviceGetAttribute, each, ordinal) for each in attributes)
        return x, y, z

    group_size, grid = triple("MaxBlockDim"), triple("MaxGridDim")
    lowest, highest = api.call_on(ordinal, hip.hipDeviceGetStreamPriorityRange)
    # Code that names no feature, such as xnack, runs whichever way the device has it set.
    target = _text(properties.gcnArchName).partition(":")[0]
    optional = {
        Feature.PRIORITIES: lowest != highest,
        # Some boards and virtual machines pass no atomics over PCIe.
        Feature.HOSTCALL: properties.hostNativeAtomicSupported,
    }
    return DeviceInfo(
        driver="hip",
        ordinal=ordinal,
        name=_text(properties.name) or target,
        kind="integrated" if properties.integrated else "discrete",
        target=target,
        limits=Limits(
            memory=properties.totalGlobalMem,
            max_allocation=properties.totalGlobalMem,
            max_group_items=properties.maxThreadsPerBlock,
            max_group_size=group_size,
            # The hardware counts items, so this is the most groups that fit at any group size.
            max_grid=(min(grid[0], _MOST_AXIS_ITEMS // group_size[0]), grid[1], grid[2]),
            shared_memory=properties.sharedMemPerBlock - _RESERVED_SHARED_BYTES,
            subgroup_size=properties.warpSize,
            compute_units=properties.multiProcessorCount,
            max_binding=properties.totalGlobalMem,
            binding_alignment=1,
        ),
        features=_FEATURES | {feature for feature, present in optional.items() if present},
        dlpack=(_DLPACK_ROCM, ordinal),
    )


def _text(field: bytes | str) -> str:
    text = field.decode(errors="replace") if isinstance(field, bytes) else field
    return text.partition("\0")[0]


class HipDevice(StreamDevice):
    vendor: HipVendor

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info, HipVendor(info.ordinal, info.target))

    def sample_executable(self) -> tuple[bytes, Export]:
        return self.compile(sample.SOURCE, ()), sample.EXPORT

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        return hiprtc.load().compile(source, self.info.target, options)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        code = code_object.read(data, self.info.target)
        whole = self.info.limits.shared_memory + _RESERVED_SHARED_BYTES
        limits = attrs.evolve(self.info.limits, shared_memory=whole)
        return ModuleExecutable(self.vendor, limits, code.image, exports, lambda _: code.layouts)

    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        has_atomics = Feature.HOSTCALL in self.info.features
        if info.prints and not (has_atomics or emulates_host_atomics(self.info.target)):
            raise UnsupportedError(
                f"{info.name} cannot print on {self.info.uri}, whose link to the host carries no "
                "atomics; store the values in an array, or enable PCIe atomics on this machine"
            )
        return kernel.load_kernel(self.vendor, binary, info)

    def allocate(self, nbytes: int) -> int:
        # `hipMalloc` uses no stream, and the pool's can be stuck behind unrelated work.
        return self.vendor.allocate_device(max(nbytes, 1), self._memory_stream)

    @property
    def memory_stream(self) -> int:
        """The stream that `trim` waits for."""
        return self._memory_stream

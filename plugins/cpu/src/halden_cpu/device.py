"""An open CPU device. Devices differ only in the memory that the core accounts to each."""

from collections.abc import Sequence

from halden.backend import (
    Binary,
    Device,
    DeviceInfo,
    Executable,
    Export,
    KernelFunction,
    KernelInfo,
    Priority,
    Stream,
    TileSupport,
)
from halden_cpu import libc
from halden_cpu.executable import CpuExecutable
from halden_cpu.kernel import CpuKernel
from halden_cpu.native.pool import shared_pool, word_at
from halden_cpu.stream import CpuStream
from halden_cpu.targets import Target


class CpuDevice(Device):
    def __init__(self, info: DeviceInfo, targets: Sequence[Target]) -> None:
        self.info = info
        self._ranks = {target.name: rank for rank, target in enumerate(targets, 1)}
        self._architecture = targets[-1].architecture
        self._lanes = targets[-1].lanes
        self._pool = shared_pool(targets[-1], info.limits.compute_units)
        self._fault = word_at(libc.allocate_copy(bytes(8)))

    def create_stream(self, priority: Priority) -> Stream:
        return CpuStream(self._pool, self._fault)

    def load_kernel(self, binary: Binary, info: KernelInfo) -> KernelFunction:
        return CpuKernel(self._pool, self._architecture, binary, info)

    def runs(self, target: str) -> int:
        return self._ranks.get(target, 0)

    def load(self, data: bytes, exports: Sequence[Export] | None) -> Executable:
        return CpuExecutable(self._pool, self._architecture, data, exports)

    def sample_executable(self) -> tuple[bytes, Export]:
        from halden_cpu import sample

        return sample.build(self.info.target), sample.EXPORT

    def tile_support(self) -> TileSupport:
        return TileSupport(lanes=self._lanes)

    def can_copy_from(self, peer: Device) -> bool:
        return isinstance(peer, CpuDevice)

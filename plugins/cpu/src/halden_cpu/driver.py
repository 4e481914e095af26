"""The CPU driver: lists devices and compiles kernels."""

from collections.abc import Mapping, Sequence

import attrs

from halden.backend import (
    Binary,
    Device,
    DeviceFactory,
    DeviceInfo,
    Feature,
    Limits,
    ir,
)
from halden_cpu import host
from halden_cpu.native.layout import MAX_GRID_X, MAX_GRID_YZ
from halden_cpu.targets import SUBGROUP_SIZE, find_target

_FEATURES = frozenset({
    Feature.FLOAT16, Feature.FLOAT64, Feature.GROUPS, Feature.SUBGROUPS, Feature.ATOMICS64,
    Feature.HOSTCALL, Feature.HOST_MEMORY, Feature.TIMERS, Feature.EXECUTABLES,
    Feature.INDIRECT_DISPATCH,
})  # fmt: skip
_MAX_GROUP_ITEMS = 1024
_SHARED_BYTES = 1 << 20


class CpuDriver(DeviceFactory):
    """The modules that need a POSIX system, or take time to import, are imported on first use."""

    name = "cpu"
    default_allocator = "host"
    default_command_buffer = "native"
    survives_fork = True

    def devices(self) -> Sequence[DeviceInfo]:
        name, targets = host.processor()
        memory = host.memory_bytes()
        limits = Limits(
            memory=memory,
            max_allocation=memory,
            max_group_items=_MAX_GROUP_ITEMS,
            max_group_size=(_MAX_GROUP_ITEMS, _MAX_GROUP_ITEMS, _MAX_GROUP_ITEMS),
            max_grid=(MAX_GRID_X, MAX_GRID_YZ, MAX_GRID_YZ),
            shared_memory=_SHARED_BYTES,
            subgroup_size=SUBGROUP_SIZE,
            compute_units=host.thread_count(),
            max_binding=memory,
            binding_alignment=1,
        )
        info = DeviceInfo(
            driver=self.name,
            ordinal=0,
            name=name,
            kind="cpu",
            target=targets[-1].name,
            limits=limits,
            features=_FEATURES,
            dlpack=(1, 0),
        )
        return [info]

    def describe(self, ordinal: int) -> DeviceInfo:
        return attrs.evolve(self.devices()[0], ordinal=ordinal)

    def libraries(self) -> Mapping[str, str]:
        try:
            import llvmlite
        except ImportError:
            return {}
        return {"llvmlite": f"{llvmlite.__version__} ({llvmlite.__path__[0]})"}

    def open(self, info: DeviceInfo) -> Device:
        from halden_cpu.device import CpuDevice

        return CpuDevice(info, host.processor()[1])

    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        from halden_cpu.codegen import llvm, module

        chosen = find_target(target)
        text, notes = module.generate(kernel, chosen)
        return Binary(llvm.object_code(text, chosen), notes)

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden_cpu.codegen import llvm, module

        chosen = find_target(target)
        text, _ = module.generate(kernel, chosen)
        return f"; LLVM IR\n{text}\n; Assembly for {target}\n{llvm.assembly(text, chosen)}"

    def toolchain(self) -> str:
        from halden_cpu.codegen import llvm

        return f"llvmlite {llvm.version()}"

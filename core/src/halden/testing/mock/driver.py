"""Lists the mock's devices and compiles for them."""

from halden.backend import (
    Binary,
    DeviceFactory,
    DeviceInfo,
    Feature,
    Limits,
    UnsupportedError,
    ir,
)
from halden.testing.mock.device import MockDevice

_TARGET = "evaluator"
_LIMITS = Limits(
    memory=256 << 20,
    max_allocation=64 << 20,
    max_group_items=256,
    max_group_size=(256, 256, 64),
    max_grid=(64, 64, 64),
    shared_memory=16 << 10,
    subgroup_size=8,
    compute_units=1,
    max_binding=1 << 20,
    binding_alignment=256,
)
_FEATURES = frozenset(
    {
        Feature.ATOMICS64,
        Feature.EXECUTABLES,
        Feature.FLOAT16,
        Feature.FLOAT64,
        Feature.GROUPS,
        Feature.PRIORITIES,
        Feature.SUBGROUPS,
        Feature.TIMERS,
    }
)


class MockDriver(DeviceFactory):
    name = "mock"
    default_allocator = "pooled"
    default_command_buffer = "graph"

    def devices(self) -> list[DeviceInfo]:
        return [self.describe(0), self.describe(1)]

    def describe(self, ordinal: int) -> DeviceInfo:
        return DeviceInfo(
            driver=self.name,
            ordinal=ordinal,
            name="Strict mock for tests",
            kind="software",
            target=_TARGET,
            limits=_LIMITS,
            features=_FEATURES,
        )

    def open(self, info: DeviceInfo) -> MockDevice:
        return MockDevice(info)

    def compile(self, kernel: ir.Kernel, target: str) -> Binary:
        from halden.backend.codegen import kernel_to_bytes

        return Binary(kernel_to_bytes(self._lower(kernel, target)))

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden.backend.codegen import format_kernel

        return format_kernel(self._lower(kernel, target))

    def toolchain(self) -> str:
        return ""

    def _lower(self, kernel: ir.Kernel, target: str) -> ir.Kernel:
        from halden.backend.codegen import lower

        if target != _TARGET:
            raise UnsupportedError(f"{self.name} has no target {target!r}; use {_TARGET!r}")
        return lower(kernel, native_math=ir.LIBRARY_MATH | ir.APPROXIMATE_MATH)

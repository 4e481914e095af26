"""A strict backend for tests. It shows the mistakes that a CPU's shared memory would hide.

`mock:0` and `mock:1` are listed, and any other ordinal opens a further device on request. Each has
its own small memory, maps it without coherence, and runs work late and in the most awkward order
that is allowed. A broken rule of the backend interface loses the device, with the rule as the
message. `hal.device("mock:0").backend` is the `MockDevice`, which has the controls.
"""

from halden.backend import (
    RegisterAllocator,
    RegisterCommandBuffer,
    RegisterDeviceFactory,
    ReplayCommandBuffer,
    hookimpl,
)
from halden.testing.mock.allocator import ExactAllocator, MockAllocator
from halden.testing.mock.command_buffer import GraphCommandBuffer
from halden.testing.mock.device import MockDevice
from halden.testing.mock.driver import MockDriver
from halden.testing.mock.memory import FREED, UNINITIALISED
from halden.testing.mock.tiles import NO_TILES, PLAIN_TILES, SWIZZLED_TILES

__all__ = [
    "FREED",
    "NO_TILES",
    "PLAIN_TILES",
    "SWIZZLED_TILES",
    "UNINITIALISED",
    "MockDevice",
    "MockDriver",
]

API_VERSION = 1


@hookimpl
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    register(MockDriver())


@hookimpl
def halden_register_allocators(register: RegisterAllocator) -> None:
    register("mock", "pooled", MockAllocator)
    register("mock", "exact", ExactAllocator)


@hookimpl
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    register("mock", "graph", GraphCommandBuffer)
    register("mock", "replay", ReplayCommandBuffer)

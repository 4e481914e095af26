"""The pluggy hooks through which a plugin registers what it offers.

A plugin is a module named by an entry point in the group `halden.drivers`. It sets `API_VERSION`
to the literal number that it was written for, and marks its hooks with `hookimpl`. Importing it
loads no vendor library.
"""

from collections.abc import Callable

import pluggy

from halden.backend.interfaces import AllocatorFactory, CommandBufferFactory, DeviceFactory
from halden.backend.libraries import RegisterLibrary
from halden.backend.transports import Transport

API_VERSION = 1

hookspec = pluggy.HookspecMarker("halden")
hookimpl = pluggy.HookimplMarker("halden")

RegisterDeviceFactory = Callable[[DeviceFactory], None]
RegisterAllocator = Callable[[str, str, AllocatorFactory], None]
RegisterCommandBuffer = Callable[[str, str, CommandBufferFactory], None]
RegisterTransport = Callable[[Transport], None]


@hookspec
def halden_register_device_factories(register: RegisterDeviceFactory) -> None:
    """Call `register(factory)` for each driver."""


@hookspec
def halden_register_allocators(register: RegisterAllocator) -> None:
    """Call `register(driver, name, factory)` for each allocator. The driver may be another's."""


@hookspec
def halden_register_command_buffers(register: RegisterCommandBuffer) -> None:
    """Call `register(driver, name, factory)` for each kind of command buffer."""


@hookspec
def halden_register_transports(register: RegisterTransport) -> None:
    """Call `register(transport)` for each way to carry the calls of channels."""


@hookspec
def halden_register_libraries(register: RegisterLibrary) -> None:
    """Call `register(driver, name, library)` for each `Library` subclass, also for another's."""

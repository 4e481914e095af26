"""A backend for halden: a thread over host memory, which evaluates kernels in Python.

halden checks every argument, orders work, pools memory and tracks lifetimes. This module only
turns checked commands into actions.
"""

import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from halden import backend
from halden.backend import ir

API_VERSION = 1

NAME = "skeleton"
TARGET = "evaluator"
ALIGNMENT = 256


class Allocator(backend.Allocator):
    """Called rarely, since halden keeps freed blocks for reuse."""

    def __init__(self, device: "Device") -> None:
        self._blocks: dict[int, Any] = {}

    def allocate(self, nbytes: int, memory: backend.MemoryKind) -> backend.Allocation:
        try:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError as error:
            raise backend.OutOfMemoryError(f"{NAME} cannot allocate {nbytes} bytes") from error
        address = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._blocks[address] = block
        host = None if memory == "device" else address
        return backend.Allocation(address, nbytes, memory, host)

    def free(self, allocation: backend.Allocation) -> None:
        del self._blocks[allocation.address]


class Event(backend.Event):
    """A lock that starts held. Unlike `threading.Event`, it survives Ctrl-C at any point."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._reached = False
        self._latch = threading.Lock()
        self._latch.acquire()

    def reach(self) -> None:
        self._reached = True
        self._latch.release()

    def wait(self, timeout: float) -> bool:
        if not self._reached and self._latch.acquire(timeout=timeout):
            self._latch.release()
        reached = self._reached
        if fault := self._device.fault:
            raise backend.DeviceLostError(f"{self._device.info.uri} failed: {fault!r}") from fault
        return reached

    def block(self) -> None:
        while not self.wait(0.1):
            pass


class Stream(backend.Stream):
    """Runs its work in order on a thread. No method may wait for that work."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name=f"{NAME} stream", daemon=True).start()

    def execute(self, command: backend.Command) -> None:
        self._work.put(lambda: run(command))

    def record(self, timed: bool = False) -> Event:
        event = Event(self._device)
        self._work.put(event.reach)
        return event

    def wait_event(self, event: Any) -> None:
        self._work.put(event.block)

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        for action in iter(self._work.get, None):
            try:
                action()
            except Exception as error:
                self._device.fault = self._device.fault or error


def run(command: backend.Command) -> None:
    match command:
        case backend.Fill(dst, nbytes, pattern):
            ctypes.memmove(dst, pattern * (nbytes // len(pattern)), nbytes)
        case backend.Update(dst, data):
            ctypes.memmove(dst, data, len(data))
        case backend.Copy(dst, src, nbytes):
            ctypes.memmove(dst, src, nbytes)
        case backend.Launch(Kernel() as kernel, words):
            kernel.run(words)
        case _:
            raise backend.UnsupportedError(f"{NAME} cannot run {command}")


class Kernel(backend.KernelFunction):
    """A launch's words are a status address, the launch shape and then the arguments."""

    def __init__(self, binary: backend.Binary, info: backend.KernelInfo) -> None:
        # Imported at first use, since every program that lists drivers imports this module.
        from halden.backend import codegen

        self.info = info
        self.run = codegen.PreparedKernel(codegen.kernel_from_bytes(binary.code))

    def launcher(self) -> Callable[..., None]:
        return lambda stream, *words: stream.execute(backend.Launch(self, words))


class Device(backend.Device):
    def __init__(self, info: backend.DeviceInfo) -> None:
        self.info = info
        #: The first unexpected error of any stream. Every later wait reports it.
        self.fault: Exception | None = None

    def create_stream(self, priority: backend.Priority) -> Stream:
        return Stream(self)

    def load_kernel(self, binary: backend.Binary, info: backend.KernelInfo) -> Kernel:
        return Kernel(binary, info)


class Driver(backend.DeviceFactory):
    name = NAME
    default_allocator = "host"
    default_command_buffer = "replay"

    def devices(self) -> list[backend.DeviceInfo]:
        # Load vendor libraries here, and raise backend.DriverUnavailableError with the cure.
        limits = backend.Limits(
            memory=1 << 30,
            max_allocation=64 << 20,  # From 128 MiB, the suite launches millions of items.
            max_group_items=256,
            max_group_size=(256, 256, 64),
            max_grid=(65535, 65535, 65535),
            shared_memory=16 << 10,
            subgroup_size=8,
            compute_units=1,
            max_binding=64 << 20,
            binding_alignment=1,
        )
        info = backend.DeviceInfo(
            driver=NAME,
            ordinal=0,
            name="Python evaluator",
            kind="software",  # "discrete" or "integrated" can become the default device.
            target=TARGET,
            limits=limits,
            # Each feature that you add turns on its conformance tests.
            features=frozenset({backend.Feature.FLOAT64}),
        )
        return [info]

    def open(self, info: backend.DeviceInfo) -> Device:
        return Device(info)

    def compile(self, kernel: ir.Kernel, target: str) -> backend.Binary:
        from halden.backend import codegen

        return backend.Binary(codegen.kernel_to_bytes(lower(kernel, target)))

    def source(self, kernel: ir.Kernel, target: str) -> str:
        from halden.backend import codegen

        return codegen.format_kernel(lower(kernel, target))

    def toolchain(self) -> str:
        return ""


def lower(kernel: ir.Kernel, target: str) -> ir.Kernel:
    """Turns checks, printing and Python's arithmetic into plain loads, stores and branches."""
    from halden.backend import codegen

    if target != TARGET:
        raise backend.UnsupportedError(f"{NAME} has no target {target!r}; use {TARGET!r}")
    return codegen.lower(kernel, native_math=ir.LIBRARY_MATH)


@backend.hookimpl
def halden_register_device_factories(register: backend.RegisterDeviceFactory) -> None:
    register(Driver())


@backend.hookimpl
def halden_register_allocators(register: backend.RegisterAllocator) -> None:
    register(NAME, "host", Allocator)


@backend.hookimpl
def halden_register_command_buffers(register: backend.RegisterCommandBuffer) -> None:
    register(NAME, "replay", backend.ReplayCommandBuffer)

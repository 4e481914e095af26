"""What differs between the vendors: how a function is reached, and how a device is selected."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from halden.backend.gpu_libraries.workspace import item_bytes
from halden.backend.interfaces import Device, Stream
from halden.backend.libraries import Library, Operand, StreamPlan
from halden.errors import HalError, OutOfMemoryError, UnsupportedError

#: The libraries count in C's `int`.
MAX_INT = 2**31 - 1
#: The letter that starts the name of a function, by NumPy's letter for the dtype.
PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_ERRORS = {
    "ALLOC_FAILED": OutOfMemoryError,
    "NOT_SUPPORTED": UnsupportedError,
    "NOT_IMPLEMENTED": UnsupportedError,
    "INVALID_SIZE": UnsupportedError,
}


class Binding(ABC):
    """One loaded library. Names are those of C without the vendor's prefix."""

    #: Its version and path.
    description: str

    @abstractmethod
    def function(self, name: str) -> Callable[..., Any]:
        """Must give a function such as "Sgemm" or "Sgetrf_bufferSize".

        It takes C's arguments, with pointers as numbers. It returns what C would write through a
        last pointer to the host, such as a handle or a size, and raises `failure` for a status.
        """

    @abstractmethod
    def constant(self, name: str) -> Any:
        """Must give a member of an enum, such as "OP_N", "FILL_MODE_LOWER" or "C2C"."""

    def has(self, name: str) -> bool:
        """Should say whether this version has "SetWorkspace", or "GemmStridedBatchedEx"."""
        return True

    @staticmethod
    def failure(function: str, status: str) -> HalError:
        """The error for a status, given a text that has its name."""
        kind = next((kind for word, kind in _ERRORS.items() if word in status), HalError)
        return kind(f"{function} failed with {status}")


class BoundLibrary(Library, ABC):
    """What `Blas`, `Fft` and `Solver` share. A plugin implements `load` and `runner`.

    The device is a `halden.backend.streams.StreamDevice`.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        self.binding, self._run = self.load(), self.runner()

    @classmethod
    @abstractmethod
    def load(cls) -> Binding:
        """Must give the same binding each time, or raise `DriverUnavailableError`."""

    @abstractmethod
    def runner(self) -> Callable[..., Any]:
        """Must give `run(function, *arguments)`, which makes a call with `self.device` current."""

    @classmethod
    def describe(cls) -> str:
        return cls.load().description

    def call(self, name: str, *arguments: Any) -> Any:
        return self._run(self.binding.function(name), *arguments)

    def create_handle(self) -> Any:
        """A handle, or a plan of an FFT library, whose work goes to our stream."""
        handle = self.call("Create")
        try:
            self.call("SetStream", handle, self.stream.handle)
        except BaseException:
            self.call("Destroy", handle)
            raise
        return handle

    def write_pointers(self, table: int, stack: Operand, address: int) -> None:
        """Batched functions take the address of each matrix, in a table on the device."""
        device: Any = self.device
        ramp = address, item_bytes(stack), stack.shape[0]
        device.transfers.launch_ramp(table, *ramp, self.stream.handle)

    def plan(self, launch: Callable[..., object], workspace: int = 0, **more: Any) -> StreamPlan:
        return StreamPlan(functools.partial(self._run, launch), workspace, **more)

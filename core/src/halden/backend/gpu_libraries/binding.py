"""What differs between the vendors: how a function is reached, and how a device is selected."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from halden.backend.interfaces import Device, Stream
from halden.backend.libraries import Library, StreamPlan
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
    """What `Blas`, `Fft` and `Solver` share. A plugin implements `load` and `run_on`."""

    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        self.binding = self.load()

    @classmethod
    @abstractmethod
    def load(cls) -> Binding:
        """Must give the same binding each time, or raise `DriverUnavailableError`."""

    @abstractmethod
    def run_on(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Must call a function with `self.device` current, and give its result."""

    @classmethod
    def describe(cls) -> str:
        return cls.load().description

    def call(self, name: str, *arguments: Any) -> Any:
        return self.run_on(self.binding.function(name), *arguments)

    def create_handle(self) -> Any:
        """A handle, or a plan of an FFT library, whose work goes to our stream."""
        handle = self.call("Create")
        try:
            self.call("SetStream", handle, self.stream.handle)
        except BaseException:
            self.call("Destroy", handle)
            raise
        return handle

    def plan(self, launch: Callable[..., object], workspace: int = 0, **more: Any) -> StreamPlan:
        return StreamPlan(functools.partial(self.run_on, launch), workspace, **more)

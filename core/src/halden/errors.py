"""The exceptions that halden raises. Wrong arguments raise plain built-in ones instead."""

import builtins
import functools
from typing import Any

from numpy.linalg import LinAlgError

from halden.records import Frame


class HalError(Exception):
    """Base class of every halden error."""


class CompileError(HalError):
    """A kernel, or a backend's source text, was refused. `log` is the vendor compiler's output."""

    def __init__(self, message: str, frames: tuple[Frame, ...] = (), log: str = "") -> None:
        super().__init__(message)
        self.frames = frames
        self.log = log


class KernelError(HalError):
    """A work item failed. The instance is also the built-in exception that Python would raise.

    `frames` runs from the kernel down to the failing line. `values` holds the run-time values
    in the message: for a failed bounds check, the index and then the shape.
    """

    def __init__(
        self,
        message: str,
        kernel: str = "",
        work_item: tuple[int, ...] = (),
        frames: tuple[Frame, ...] = (),
        values: tuple[Any, ...] = (),
    ) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.work_item = work_item
        self.frames = frames
        self.values = values

    def __str__(self) -> str:
        # KeyError would otherwise quote the whole traceback.
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_kernel_error, (type(self).__bases__[-1].__name__, self.args), self.__dict__


def standard_exception(name: str) -> Any:
    """A class that a kernel's error can also be: a built-in one, or NumPy's `LinAlgError`."""
    return LinAlgError if name == "LinAlgError" else getattr(builtins, name, None)


@functools.cache
def kernel_error_type(builtin_name: str) -> type[KernelError]:
    """The KernelError that is also the named standard exception, where there is one."""
    base = standard_exception(builtin_name)
    if not (isinstance(base, type) and issubclass(base, Exception)) or base is Exception:
        return KernelError
    if issubclass(base, (StopIteration, StopAsyncIteration, BaseExceptionGroup)):
        return KernelError
    return type("KernelError", (KernelError, base), {"__module__": "halden"})


def _rebuild_kernel_error(builtin_name: str, args: tuple[Any, ...]) -> KernelError:
    return kernel_error_type(builtin_name)(*args)


class OutOfMemoryError(HalError, MemoryError):
    """An allocation does not fit. The device stays usable."""


class DeviceLostError(HalError, RuntimeError):
    """The device can no longer be used by this process."""


class DriverUnavailableError(HalError, RuntimeError):
    """A driver or device cannot be opened. The message gives the reason and the cure."""


class UnsupportedError(HalError, NotImplementedError):
    """The device lacks a feature that the call needs.

    - `frames`: from the kernel down to the line that needs it, if one line does.
    """

    frames: tuple[Frame, ...] = ()


class InvalidExecutableError(HalError, ValueError):
    """A binary is corrupt, in an unknown format, or built for another device."""


class DependencyError(HalError, RuntimeError):
    """A semaphore failed, or work was skipped because of that. `__cause__` is the first error."""


class DeadlockError(HalError, RuntimeError):
    """A wait was refused because it could never end."""

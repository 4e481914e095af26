"""A kernel launch in the forms that the driver takes it."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from halden.backend import Triple
from halden.backend.streams import KernelCall
from halden_cuda import libcuda

#: The null, legacy and per-thread streams mean whichever context is current. Other streams know
#: their own, so calls on them are first tried without switching.
LAST_DEFAULT_STREAM = 2

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0
#: CUlaunchConfig: grid, block, shared memory and stream, and then no attributes.
_CONFIG = struct.Struct("7IP16x")
_MOST_PARAMETER_BYTES = 32764


class Extra:
    """The `extra` argument of a launch, which hands over all parameters as one buffer."""

    def __init__(self, parameters: ctypes.Array[ctypes.c_char]) -> None:
        self._parameters = parameters
        self.size = ctypes.c_size_t(len(parameters))
        self._list = (ctypes.c_void_p * 5)(
            _BUFFER_POINTER,
            ctypes.addressof(parameters),
            _BUFFER_SIZE,
            ctypes.addressof(self.size),
            _END,
        )
        #: Valid while this object lives.
        self.address = ctypes.addressof(self._list) if len(parameters) else 0

    @classmethod
    def of(cls, parameters: bytes) -> Extra:
        return cls(ctypes.create_string_buffer(parameters, len(parameters)))


class Launcher:
    """cuLaunchKernelEx with its four arguments converted beforehand.

    Converting the eleven of cuLaunchKernel for each call would double the cost of a launch.
    """

    def __init__(
        self, function: int, parameters: ctypes.Array[ctypes.c_char], shared_memory: int
    ) -> None:
        self._shared_memory = shared_memory
        self._config = (ctypes.c_uint64 * (_CONFIG.size // 8))()
        self._extra = Extra(parameters)
        pointer: Any = ctypes.c_void_p.from_param
        self._fire: Callable[[], int] = functools.partial(
            libcuda.load().library.function("cuLaunchKernelEx"),
            pointer(ctypes.addressof(self._config)),
            pointer(function),
            None,
            pointer(self._extra.address),
        )

    def aim(self, stream: int, grid: Triple, block: Triple) -> Callable[[], int]:
        if stream <= LAST_DEFAULT_STREAM:
            return lambda: libcuda.INVALID_CONTEXT
        _CONFIG.pack_into(self._config, 0, *grid, *block, self._shared_memory, stream)
        return self._fire


class AnyLauncher:
    """Launches any function from one set of buffers, so its calls must not overlap."""

    def __init__(self) -> None:
        self._config = (ctypes.c_uint64 * (_CONFIG.size // 8))()
        self._parameters = ctypes.create_string_buffer(_MOST_PARAMETER_BYTES)
        self._extra = Extra(self._parameters)
        self._extra_pointer = ctypes.c_void_p(self._extra.address)
        self.function = libcuda.load().library.function("cuLaunchKernelEx")

    def prepare(self, call: KernelCall, stream: int) -> tuple[Any, ...]:
        """The arguments for `function`."""
        _CONFIG.pack_into(self._config, 0, *call.grid, *call.block, call.shared_memory, stream)
        self._parameters.raw = call.parameters
        self._extra.size.value = len(call.parameters)
        extra = self._extra_pointer if call.parameters else None
        return self._config, ctypes.c_void_p(call.function), None, extra

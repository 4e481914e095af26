"""The transport for libraries with NCCL's C interface, which RCCL has too.

It uses only functions that have been the same since version 2.10, and no versioned structure.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

import numpy as np

from halden.backend.interfaces import Device
from halden.backend.loader import Library
from halden.backend.transports import Part, Reduction, StreamCommunicator, Team, Transport
from halden.errors import DriverUnavailableError, HalError
from halden.locks import guard_lock

#: The first with `ncclAvg`.
OLDEST_VERSION = 21000
#: `ncclDataType_t`. There is none for bool, 16-bit integers or complex numbers.
DATA_TYPES = {
    "int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float16": 6,
    "float32": 7, "float64": 8, "bfloat16": 9,
}  # fmt: skip
#: `ncclRedOp_t`.
REDUCTIONS = {"sum": 0, "product": 1, "max": 2, "min": 3, "average": 4}

_BYTES = DATA_TYPES["uint8"]
#: How long an abort waits for a launch to return, before it takes the launch to be stuck.
_ABORT_PATIENCE_SECONDS = 1.0


class UniqueId(ctypes.Structure):
    """`ncclUniqueId`, which is passed by value."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)
_COMM_AND_STREAM = (c_void_p, c_void_p)
#: The parameters of each function that returns an `ncclResult_t`.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclCommDestroy": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_BUFFERS, c_int, *_COMM_AND_STREAM),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_COMM_AND_STREAM),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_COMM_AND_STREAM),
    "ncclAllGather": (*_BUFFERS, *_COMM_AND_STREAM),
    "ncclBroadcast": (*_BUFFERS, c_int, *_COMM_AND_STREAM),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, *_COMM_AND_STREAM),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, *_COMM_AND_STREAM),
}


class _Api:
    def __init__(self, library: Library) -> None:
        self._title = library.title
        self._functions = {
            name: library.function(name, arguments=types) for name, types in SIGNATURES.items()
        }
        self._explain = library.function("ncclGetErrorString", result=c_char_p, arguments=[c_int])
        version = c_int()
        self.call("ncclGetVersion", ctypes.byref(version))
        if version.value < OLDEST_VERSION:
            raise DriverUnavailableError(
                f"{library.title} at {library.path} has version code {version.value}; "
                "install 2.10 or newer"
            )

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self._functions[name](*arguments), name)

    def check(self, code: int, doing: str) -> None:
        if code:
            reason = (self._explain(code) or b"").decode(errors="replace")
            raise HalError(
                f"{self._title}: {doing} failed: {reason} ({code}); NCCL_DEBUG=WARN shows why"
            )

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """Calls inside it take effect together at its end, so one thread can serve many ranks."""
        self.call("ncclGroupStart")
        try:
            yield
        except BaseException:
            # The depth of groups belongs to the thread, which will be used again.
            self._functions["ncclGroupEnd"]()
            raise
        self.call("ncclGroupEnd")


class NcclTransport(Transport):
    """A plugin sets `name` and `driver`, and says how to load the library and select a device."""

    #: The driver whose devices it connects.
    driver: ClassVar[str]
    _api: _Api | None = None

    @abstractmethod
    def load(self) -> Library:
        """Must open the library, or raise `DriverUnavailableError`."""

    @abstractmethod
    def run_on(self, device: Device, function: Callable[[], None]) -> None:
        """Must call `function` with a device current."""

    def refusal(self, team: Team) -> str | None:
        devices = list(team.devices.values())
        for device in devices:
            if device.info.driver != self.driver:
                return f"it connects {self.driver} devices, and {device.info.uri} is not one"
            if devices.count(device) > 1:
                return f"it needs a device for each rank, and several have {device.info.uri}"
        try:
            self._loaded()
        except DriverUnavailableError as error:
            return str(error)
        return None

    def connect(self, team: Team) -> StreamCommunicator:
        api, identifier = self._loaded(), UniqueId()
        offer = b""
        try:
            if 0 in team.devices:
                api.call("ncclGetUniqueId", ctypes.byref(identifier))
                offer = bytes(identifier)
        finally:
            # The other processes wait for an answer, even if it is that there is none.
            offer = team.gather(offer)[0]
        if not offer:
            raise HalError(f"rank 0 could not start {self.name}")
        identifier = UniqueId.from_buffer_copy(offer)
        handles = {rank: c_void_p() for rank in team.devices}

        def join(rank: int) -> Callable[[], None]:
            handle = ctypes.byref(handles[rank])
            return lambda: api.call("ncclCommInitRank", handle, team.size, identifier, rank)

        def join_all() -> None:
            with api.group():
                for rank, device in team.devices.items():
                    self.run_on(device, join(rank))

        self.run_on(next(iter(team.devices.values())), join_all)
        return _Communicator(self, api, team, handles)

    def _loaded(self) -> _Api:
        if self._api is None:
            self._api = _Api(self.load())
        return self._api


class _Communicator(StreamCommunicator):
    def __init__(
        self, transport: NcclTransport, api: _Api, team: Team, handles: dict[int, c_void_p]
    ) -> None:
        self._run_on = transport.run_on
        self._api = api
        self._team = team
        #: Empty once they are released.
        self._handles = handles
        #: The library allows one thread at a time in a communicator. A leaf lock.
        self._lock = guard_lock(threading.Lock())

    def reduces(self, dtype: np.dtype[Any], op: Reduction) -> bool:
        return dtype.name in DATA_TYPES

    def launch(self, parts: Sequence[Part[int]]) -> None:
        devices = self._team.devices

        def launch_all() -> None:
            with self._api.group():
                for part in parts:
                    self._run_on(devices[part.rank], lambda: self._enqueue(part))  # noqa: B023

        with self._lock:
            self._run_on(devices[parts[0].rank], launch_all)

    def check(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            for rank, handle in list(self._handles.items()):
                code = c_int()
                self._api.call("ncclCommGetAsyncError", handle, ctypes.byref(code))
                self._api.check(code.value, f"the work of rank {rank}")
        finally:
            self._lock.release()

    def abort(self) -> None:
        # Aborting is also the only way to get a thread out of a launch whose peer has died.
        alone = self._lock.acquire(timeout=_ABORT_PATIENCE_SECONDS)
        try:
            self._release("ncclCommAbort")
        finally:
            if alone:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._release("ncclCommDestroy")

    def _release(self, function: str) -> None:
        handles, self._handles = self._handles, {}
        for rank, handle in handles.items():
            # One that fails must not leave the others' kernels running.
            with contextlib.suppress(HalError):
                self._run_on(self._team.devices[rank], lambda: self._api.call(function, handle))  # noqa: B023

    def _enqueue(self, part: Part[int]) -> None:
        handle = self._handles.get(part.rank)
        if handle is None:
            raise HalError("the communicator was aborted")
        call, dst, src = part.call, part.dst, part.src

        def enqueue(function: str, *arguments: int | None) -> None:
            self._api.call(function, *arguments, handle, part.stream.handle)

        if call.op is not None:
            common = src, dst, call.count, DATA_TYPES[call.dtype.name], REDUCTIONS[call.op]
            if call.verb == "reduce":
                enqueue("ncclReduce", *common, call.peer)
            else:
                scatters = call.verb == "reduce_scatter"
                enqueue("ncclReduceScatter" if scatters else "ncclAllReduce", *common)
        # What is only moved goes as bytes, which serves every type.
        elif call.verb == "all_gather":
            enqueue("ncclAllGather", src, dst, call.nbytes, _BYTES)
        elif call.verb == "broadcast":
            enqueue("ncclBroadcast", src or dst, dst, call.nbytes, _BYTES, call.peer)
        elif call.verb == "send":
            enqueue("ncclSend", src, call.nbytes, _BYTES, call.peer)
        elif call.verb == "receive":
            enqueue("ncclRecv", dst, call.nbytes, _BYTES, call.peer)
        else:
            assert src is not None
            assert dst is not None
            for peer in range(self._team.size):
                enqueue("ncclSend", src + peer * call.nbytes, call.nbytes, _BYTES, peer)
                enqueue("ncclRecv", dst + peer * call.nbytes, call.nbytes, _BYTES, peer)

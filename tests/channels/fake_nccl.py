"""A stand-in for NCCL over the mock's memory. Calls reach it through real C function pointers.

A group is carried out when it ends. One that lacks a rank would hang a GPU, so here it is a fault.
"""

import ctypes
import threading
from collections import defaultdict
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from halden.backend.nccl import NcclTransport

#: In the order of nccl.h, and written apart from the engine's tables.
TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
REDUCERS = [np.sum, np.prod, np.max, np.min, np.mean]
SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6


def memory(address, count, kind):
    dtype = np.dtype(TYPES[kind])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


class FakeNccl:
    title = "FakeNCCL"
    path = "nowhere"

    def __init__(self, serial=1, version=22700):
        self.serial, self.version = serial, version
        self.comms, self.calls, self.faults = [], [], []
        #: Functions that return an error, and functions to run inside others.
        self.failing, self.hooks = set(), {}
        self.async_error = 0
        self.released = threading.Semaphore(0)
        self.thread = threading.local()

    def function(self, name, result=ctypes.c_int, arguments=()):
        if name == "ncclGetErrorString":
            return lambda code: f"fake error {code}".encode()

        def enter(*values):
            self.calls.append(name)
            try:
                self.hooks.get(name, lambda: None)()
                handler = getattr(self, "_" + name.removeprefix("nccl").lower(), None)
                handler(*values) if handler else self._enqueue(name, *values)
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return INVALID_USAGE
            return SYSTEM_ERROR if name in self.failing else 0

        return ctypes.CFUNCTYPE(result, *arguments)(enter)

    def _getversion(self, out):
        out[0] = self.version

    def _getuniqueid(self, out):
        ctypes.memset(out, self.serial, 128)

    def _comminitrank(self, out, size, identifier, rank):
        assert self.thread.group is not None, "it would block this thread's other ranks"
        comm = SimpleNamespace(identifier=bytes(identifier), size=size, rank=rank, state="open")
        comm.device = self.thread.device
        self.comms.append(comm)
        out[0] = len(self.comms)

    def _comm(self, handle):
        comm = self.comms[handle - 1]
        assert comm.state == "open", "the communicator is gone"
        return comm

    def _commgetasyncerror(self, handle, out):
        self._comm(handle)
        out[0] = self.async_error

    def _commabort(self, handle, state="aborted"):
        self._comm(handle).state = state
        self.released.release()

    def _commdestroy(self, handle):
        self._commabort(handle, "destroyed")

    def _groupstart(self):
        assert getattr(self.thread, "group", None) is None, "a group was left open"
        self.thread.group = []

    def _enqueue(self, name, *values):
        *values, handle, stream = values
        comm = self._comm(handle)
        assert comm.device is self.thread.device, "another device is current"
        assert stream in [own.handle for own in comm.device.streams], "another device's stream"
        comm.stream = stream
        if name not in self.failing:
            self.thread.group.append((name, comm, values))

    def _groupend(self):
        group, self.thread.group = self.thread.group, None
        if self.failing:
            return
        routes, collective = defaultdict(dict), []
        for name, comm, values in group:
            if name in ("ncclSend", "ncclRecv"):
                address, count, kind, peer = values
                route = (comm.rank, peer) if name == "ncclSend" else (peer, comm.rank)
                routes[route][name] = memory(address, count, kind)
            else:
                collective.append((comm.rank, name, comm.size, values))
        for ends in routes.values():
            assert ends["ncclRecv"].shape == ends["ncclSend"].shape
            ends["ncclRecv"][...] = ends["ncclSend"]
        if collective:
            self._collect(sorted(collective))

    def _collect(self, parts):
        _, name, size, (_, _, count, kind, *rest) = parts[0]
        assert [(p[0], p[1], p[3][2:]) for p in parts] == [
            (rank, name, [count, kind, *rest]) for rank in range(size)
        ], "the ranks' calls do not match"
        taken = count * (size if name == "ncclReduceScatter" else 1)
        sources = [memory(values[0], taken, kind) for *_, values in parts]
        if name == "ncclAllGather":
            result = np.concatenate(sources)
        elif name == "ncclBroadcast":
            result = sources[rest[0]].copy()
        else:
            result = REDUCERS[rest[0]](sources, axis=0).astype(TYPES[kind])
        for rank, _, _, (src, dst, *_) in parts:
            if name != "ncclReduce" or rank == rest[1]:
                own = np.split(result, size)[rank] if name == "ncclReduceScatter" else result
                target = memory(dst, own.size, kind)
                assert src == dst or not np.shares_memory(target, sources[rank]), "they overlap"
                target[...] = own


class FakeTransport(NcclTransport):
    name = "fake"
    driver = "mock"

    def __init__(self, library):
        self.library = library

    def load(self):
        return self.library

    def run_on(self, device, function):
        thread = self.library.thread
        previous, thread.device = getattr(thread, "device", None), device
        try:
            function()
        finally:
            thread.device = previous

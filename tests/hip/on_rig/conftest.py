"""Fixtures for tests that run on AMD's runtime over the simulated GPUs."""

import contextlib
import ctypes
import os

import pytest

import halden as hal


class Rig:
    """The simulator's controls. GPUs are named by ordinal, and the host by -1."""

    def __init__(self, home):
        self._simulator = ctypes.CDLL(f"{home}/lib/libhsa-runtime64.so.1")
        self._hiprtc = ctypes.CDLL(f"{home}/lib/libhiprtc.so.6")
        self._hip = ctypes.CDLL(f"{home}/lib/libamdhip64.so.6")
        self._simulator.rig_memory_used.restype = ctypes.c_uint64

    @contextlib.contextmanager
    def held(self, gpu):
        """The GPU starts nothing in the block, so a call that waits for it never returns."""
        self._simulator.rig_hold(gpu, True)
        try:
            yield
        finally:
            self._simulator.rig_hold(gpu, False)

    @contextlib.contextmanager
    def failing_allocations(self, count, at_least):
        self._simulator.rig_fail_allocations(ctypes.c_long(count), ctypes.c_size_t(at_least))
        try:
            yield
        finally:
            self._simulator.rig_fail_allocations(ctypes.c_long(0), ctypes.c_size_t(0))

    @contextlib.contextmanager
    def pools_that(self, fault):
        """HIP's pools "fail" or "lose data" in the block."""
        self._hip.rig_set_pools(["work", "fail", "lose data"].index(fault))
        try:
            yield
        finally:
            self._hip.rig_set_pools(0)

    def refused_launches(self):
        return self._hip.rig_refused_launches()

    def compare_exchanges(self):
        return self._simulator.rig_compare_exchanges()

    def memory_used(self, gpu):
        return self._simulator.rig_memory_used(gpu)

    def code_objects(self):
        return self._simulator.rig_code_objects()

    def queues_with_priority(self, priority):
        return self._simulator.rig_queues_with_priority(["low", "normal", "high"].index(priority))

    def compilations(self):
        return self._hiprtc.rig_compilations()

    def with_source(self, code, source):
        """Another compiler's code object, with HIP C++ to run in place of its machine code."""
        arguments = code, ctypes.c_size_t(len(code)), source.encode()
        marked = ctypes.create_string_buffer(self._hiprtc.rig_add_source(*arguments, None))
        self._hiprtc.rig_add_source(*arguments, marked)
        return marked.raw


@pytest.fixture(scope="session")
def rig():
    return Rig(os.environ["HIP_RIG"])


@pytest.fixture
def device():
    """hip:0, made current with a new queue."""
    device = hal.device("hip:0")
    queue = device.queue()
    with hal.use(queue):
        yield device
    queue.synchronize(timeout=60)


@pytest.fixture(scope="session")
def hip():
    """AMD's bindings, as another library in the process would use them."""
    from rocm.bindings import hip

    return hip

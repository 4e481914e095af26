"""Ways to make a race repeatable: hold work on the host, or keep the device busy."""

import contextlib
import functools
import gc
import math
import time

import pytest

import halden as hal
from halden.backend import Fill, Launch
from halden.testing.conformance.workloads import MAX_ROUNDS, PATIENCE, as_bytes, spin, split_rounds
from halden.testing.direct import DirectDevice

_DELAY_SECONDS = 0.01
#: A host is rarely kept from running for this long, and then not three times in a row.
_LONG_SECONDS = 0.1
_LONG_ATTEMPTS = 3


def pytest_collection_finish():
    """Spares every later garbage collection the modules and the tests, which stay to the end."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def gate(device):
    """A semaphore that the test opens with `signal(1)`. It is opened anyway if the test fails."""
    semaphore = hal.Semaphore()
    yield semaphore
    if semaphore.value == 0:
        semaphore.signal(1)


def _spin(target, data, rounds):
    for part in split_rounds(rounds):
        target.launch(spin, data, part, 0, over=1)


@functools.cache
def _rounds_for_delay(device):
    data = hal.zeros(1, "uint8")

    def seconds(rounds):
        start = time.perf_counter()
        _spin(hal.queue(), data, rounds)
        hal.queue().synchronize(timeout=PATIENCE)
        return time.perf_counter() - start

    rounds, before = 16, math.inf
    while rounds < MAX_ROUNDS:
        taken = min(seconds(rounds), seconds(rounds))
        # On a loaded machine any wait is slow, so the time must also have grown with the work.
        if taken > max(_DELAY_SECONDS / 2, 1.5 * before) or taken > _LONG_SECONDS:
            return min(int(rounds * max(_DELAY_SECONDS / taken, 1)), MAX_ROUNDS)
        rounds, before = 2 * rounds, taken
    return MAX_ROUNDS


@pytest.fixture
def delay(device):
    """`delay(queue_or_commands, array_or_buffer)` adds a slow write that changes nothing.

    The backend sees gated work only once it is released, so only a busy device shows whether it
    orders its streams. No test depends on how long the delay is, except to notice a fault.
    """
    rounds = _rounds_for_delay(device)

    def add(target, memory):
        buffer = memory if isinstance(memory, hal.Buffer) else memory.buffer
        _spin(target, as_bytes(buffer), rounds)

    return add


@pytest.fixture
def direct(device):
    """The backend's own objects."""
    with contextlib.closing(DirectDevice(device)) as direct:
        yield direct


@pytest.fixture
def busy_work(device, direct):
    """`for work in busy_work(stream)` gives ever longer lists of launches to execute on it.

    A test stops at the first attempt in which it sees what it looks for, such as a call that
    returned while the work was still running. A stalled host can spoil one attempt, so the test
    fails only if the loop ends, which is after several long ones.
    """
    function = direct.kernel(spin, hal.empty(1, "uint8"), 0, 0)
    data = direct.allocate(256, "device")

    def attempts(stream):
        stream.execute(Fill(data.address, 256, b"\1"))
        rounds, long_attempts = _rounds_for_delay(device), 0
        while long_attempts < _LONG_ATTEMPTS:
            stream.finish()
            start = time.perf_counter()
            head = direct.status, 1, data.address, 1
            yield [Launch(function, (*head, part, 0)) for part in split_rounds(rounds)]
            stream.finish()
            long_attempts += time.perf_counter() - start > _LONG_SECONDS or rounds == MAX_ROUNDS
            rounds = min(2 * rounds, MAX_ROUNDS)

    return attempts

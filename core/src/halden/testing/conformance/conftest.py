"""Two ways to make a race repeatable: hold work on the host, or keep the device busy."""

import functools
import time

import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, as_bytes, spin

_DELAY_SECONDS = 0.01
_MAX_ROUNDS = 1 << 22


@pytest.fixture
def gate(device):
    """A semaphore that the test opens with `signal(1)`. It is opened anyway if the test fails."""
    semaphore = hal.Semaphore()
    yield semaphore
    if semaphore.value == 0:
        semaphore.signal(1)


@functools.cache
def _rounds_for_delay(device):
    data = hal.zeros(1, "uint8")

    def seconds(rounds):
        start = time.perf_counter()
        spin(data, rounds, 0, over=1)
        hal.queue().synchronize(timeout=PATIENCE)
        return time.perf_counter() - start

    rounds = 256
    while rounds < _MAX_ROUNDS and min(seconds(rounds), seconds(rounds)) < _DELAY_SECONDS:
        rounds *= 2
    return rounds


@pytest.fixture
def delay(device):
    """`delay(queue_or_commands, array_or_buffer)` adds a slow write that changes nothing.

    The backend sees gated work only once it is released, so only a busy device shows whether it
    orders its streams. No test depends on how long the delay is, except to notice a fault.
    """
    rounds = _rounds_for_delay(device)

    def add(target, memory):
        buffer = memory if isinstance(memory, hal.Buffer) else memory.buffer
        target.launch(spin, as_bytes(buffer), rounds, 0, over=1)

    return add

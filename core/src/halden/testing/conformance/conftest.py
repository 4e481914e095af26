"""Two ways to make a race repeatable: hold work on the host, or keep the device busy."""

import functools
import time

import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, as_bytes, spin

_DELAY_SECONDS = 0.01
#: Some devices stop a work item after 65,535 rounds of its loops.
_ROUNDS_A_LAUNCH = 1 << 15
_MAX_ROUNDS = 1 << 21


@pytest.fixture
def gate(device):
    """A semaphore that the test opens with `signal(1)`. It is opened anyway if the test fails."""
    semaphore = hal.Semaphore()
    yield semaphore
    if semaphore.value == 0:
        semaphore.signal(1)


def _spin(target, data, rounds):
    for _ in range(max(rounds // _ROUNDS_A_LAUNCH, 1)):
        target.launch(spin, data, min(rounds, _ROUNDS_A_LAUNCH), 0, over=1)


@functools.cache
def _rounds_for_delay(device):
    data = hal.zeros(1, "uint8")

    def seconds(rounds):
        start = time.perf_counter()
        _spin(hal.queue(), data, rounds)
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
        _spin(target, as_bytes(buffer), rounds)

    return add

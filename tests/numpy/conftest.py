"""Each new operation, dtype, rank or kind of layout costs a compile, so the tests share a few."""

import gc
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import halden as hal
from halden.testing.trace_file import TraceFile

# The module numpy_cases is shared by these tests.
sys.path.insert(0, str(Path(__file__).parent))


def _on_a_new_queue(device):
    queue = device.queue()
    with hal.use(queue):
        yield device
    queue.synchronize(timeout=60)


@pytest.fixture(params=[os.environ.get("HALDEN_DEVICE", "cpu")])
def device(request):
    """test_lavapipe.py runs the tests that take it once more, and so can you on a GPU."""
    yield from _on_a_new_queue(hal.device(request.param))


@pytest.fixture
def cpu():
    """For what does not depend on the backend."""
    yield from _on_a_new_queue(hal.device("cpu"))


@pytest.fixture(params=["all", "none"])
def either(request):
    """The CPU with NumPy's routines, and then with the kernels that other devices fall back on."""
    yield from _on_a_new_queue(hal.device(f"cpu?libraries={request.param}"))


@pytest.fixture
def rng(request):
    """Each test has numbers of its own, which are the same on every run."""
    return np.random.default_rng(list(request.node.name.encode()))


@pytest.fixture
def gate():
    """A semaphore that the test opens with `signal(1)`. It is opened anyway if the test fails."""
    semaphore = hal.Semaphore()
    yield semaphore
    if semaphore.value == 0:
        semaphore.signal(1)


@pytest.fixture
def kernels(tmp_path):
    """`kernels(function, *args)` gives the function's result and the number of its launches."""
    numbers = itertools.count()

    def count(function, *args):
        with hal.trace(tmp_path / f"{next(numbers)}.json", timeout=60) as trace:
            result = function(*args)
        return result, len(TraceFile(trace.path).find(category="kernel"))

    return count


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()

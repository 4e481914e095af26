import contextlib
import itertools
from types import SimpleNamespace

import pytest

import halden as hal
from halden.testing.trace_file import TraceFile

_ordinals = itertools.count(9000)


@pytest.fixture
def new_mock():
    """Opens mock devices that no other test has used."""
    opened = []

    def make(options=""):
        opened.append(hal.device(f"mock:{next(_ordinals)}{options}"))
        return opened[-1]

    yield make
    assert [device.backend.monitor.violations for device in opened] == [[]] * len(opened)


@pytest.fixture
def mock(new_mock):
    with hal.use(new_mock()) as device:
        yield device


@pytest.fixture
def traced(tmp_path):
    """`with traced() as run:` gives `run.trace`, and after the block the checked `run.file`."""
    numbers = itertools.count()

    @contextlib.contextmanager
    def record(**options):
        run = SimpleNamespace()
        with hal.trace(tmp_path / f"{next(numbers)}.json", **options) as run.trace:
            yield run
        run.file = TraceFile(run.trace.path)

    return record

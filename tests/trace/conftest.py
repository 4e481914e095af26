import contextlib
import itertools
from types import SimpleNamespace

import pytest

import halden as hal
from halden.testing.trace_file import TraceFile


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

import itertools

import pytest

import halden as hal

_ordinals = itertools.count(1000)


@pytest.fixture
def new_mock():
    """Opens mock devices that no other test has used, and checks that no rule was broken."""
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


@pytest.fixture(params=["cpu", "mock"])
def device(request, new_mock):
    chosen = hal.device("cpu") if request.param == "cpu" else new_mock()
    with hal.use(chosen.queue()):
        yield chosen

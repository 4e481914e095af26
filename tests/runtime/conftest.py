import pytest

import halden as hal


@pytest.fixture(params=["cpu", "mock"])
def device(request, new_mock):
    chosen = hal.device("cpu") if request.param == "cpu" else new_mock()
    with hal.use(chosen.queue()):
        yield chosen


@pytest.fixture
def compiled(mock):
    """Gives the number of kernels that the test has loaded."""
    with hal.use(mock.queue()):
        yield lambda: sum(call.name == "load_kernel" for call in mock.backend.monitor.calls)

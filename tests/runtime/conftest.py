import pytest

import halden as hal


@pytest.fixture(params=["cpu", "mock"])
def device(request, new_mock):
    chosen = hal.device("cpu") if request.param == "cpu" else new_mock()
    with hal.use(chosen.queue()):
        yield chosen

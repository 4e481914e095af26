import pytest

import halden as hal


@pytest.fixture(autouse=True)
def device():
    """The CPU, with a fresh current queue."""
    device = hal.device("cpu")
    with hal.use(device.queue()):
        yield device
        hal.synchronize()

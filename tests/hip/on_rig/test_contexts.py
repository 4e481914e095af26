"""Arrays that migrate between the rig's GPUs and other vendors' devices."""

import pytest

import halden as hal
from halden.testing.conformance.workloads import affine, assert_holds
from halden.testing.scheduling_model import Program


@pytest.fixture
def context(require_driver):
    require_driver("vulkan")
    return hal.Context(["cpu", "vulkan", "mock", "hip:0", "hip:1"])


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_over_four_drivers_match_the_serial_model(context, seed):
    Program(seed, context.devices, context.array).run(250)


def test_repeated_reads_move_no_bytes(context):
    x = context.empty(64, "int32")
    hal.device("hip:1").queue().fill(x, 5)
    for _ in range(3):
        for device in context.devices:
            with hal.use(device):
                seen = hal.empty(64, "int32")
                affine(seen, x, 2, 0, over=64)
                assert_holds(seen, 10)
        assert context.stats().moved == 4 * x.nbytes

"""Random programs over several queues and threads give the result of a serial model."""

import pytest

import halden as hal
from halden.testing.scheduling_model import Program


@pytest.mark.each_command_buffer
@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_matches_the_serial_model(device, seed):
    Program(seed, [device], lambda values: hal.array(values, device=device)).run(150)


def test_a_random_program_that_also_uses_another_memory_matches_the_model(device):
    # The same hardware under another URI is another device, with a copy of its own.
    twin = hal.device(f"{device.info.uri}?streams=3")
    context = hal.Context([device, twin])
    Program(3, context.devices, context.array).run(150)

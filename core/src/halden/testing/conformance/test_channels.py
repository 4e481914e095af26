"""Channels keep their place among a device's other work, over whichever transport it gets."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, affine, assert_holds, ints


@pytest.mark.parametrize("size", [1, 3])
def test_a_reduction_follows_slow_work_and_precedes_later_work(device, delay, size):
    channels = hal.channels([device] * size, timeout=PATIENCE)
    results = []
    for channel in channels:
        x, y, queue = ints(), ints(), channel.queue
        delay(queue, x)
        queue.fill(x, channel.rank + 1)
        channel.all_reduce(y, x)
        queue.fill(x, 0)
        queue.launch(affine, x, y, 2, 1, over=64)
        results.append(x)
    for x in results:
        assert_holds(x, size * (size + 1) + 1)


def test_ranks_swap_columns_of_their_arrays(device):
    arrays = [ints(start=100 * rank).reshape(8, 8) for rank in range(2)]
    for channel, x in zip(hal.channels([device] * 2, timeout=PATIENCE), arrays, strict=True):
        other = 1 - channel.rank
        channel.send_receive(x[:, 0], x[:, -1], source=other, to=other)
    for rank, x in enumerate(arrays):
        wanted = np.arange(64).reshape(8, 8) + 100 * rank
        wanted[:, 0] = np.arange(7, 64, 8) + 100 * (1 - rank)
        assert_holds(x, wanted)


@pytest.mark.each_command_buffer
def test_a_recorded_collective_stands_between_recorded_kernels(device):
    arrays = [ints(start=rank) for rank in range(2)]
    for channel, x in zip(hal.channels([device] * 2, timeout=PATIENCE), arrays, strict=True):
        commands, scratch = device.command_buffer(), ints()
        slot = commands.slot(like=x)
        commands.launch(affine, scratch, slot, 2, 0, over=64)
        channel.all_reduce(scratch, scratch, "max", queue=commands)
        commands.launch(affine, slot, scratch, 1, 3, over=64)
        commands.finish()
        for _ in range(2):
            channel.queue.submit(commands, bindings=[x])
    for x in arrays:
        assert_holds(x, (np.arange(1, 65) * 2 + 3) * 2 + 3)

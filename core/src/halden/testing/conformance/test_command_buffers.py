"""Recordings can be submitted again, while they still run, with other values in their slots."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, affine, assert_holds, ints

pytestmark = pytest.mark.each_command_buffer


def affine_with_slots(device):
    """Binds the destination, the source and the offset."""
    commands, like = device.command_buffer(), hal.empty(64, "int32")
    dst, src, offset = commands.slot(like=like), commands.slot(like=like), commands.slot(like=0)
    commands.launch(affine, dst, src, 2, offset, over=64)
    commands.finish()
    return commands


def test_an_empty_command_buffer_still_waits_and_signals(device, gate):
    commands, done = device.command_buffer(), hal.Semaphore()
    commands.finish()
    hal.queue().submit(commands, wait=[(gate, 1)], signal=[(done, 1)])
    assert done.value == 0
    gate.signal(1)
    done.wait(1, timeout=PATIENCE)


def test_recording_runs_nothing_and_each_submission_runs_once(device):
    x, commands = ints(), device.command_buffer()
    commands.launch(affine, x, x, 1, 1, over=64)
    commands.finish()
    for count in range(3):
        assert_holds(x, np.arange(64) + count)
        hal.queue().submit(commands)
    for _ in range(600):
        hal.queue().submit(commands)
    assert_holds(x, np.arange(64) + 603)


def test_a_replay_reads_its_input_afresh(device):
    src, dst, commands = ints(), ints(), device.command_buffer()
    commands.copy(dst, src)
    commands.launch(affine, dst, dst, 3, 0, over=64)
    commands.finish()
    for value in range(3):
        hal.queue().fill(src, value)
        hal.queue().submit(commands)
        assert_holds(dst, 3 * value)


def test_submissions_in_flight_keep_their_own_bindings(device, delay):
    commands, out = affine_with_slots(device), hal.zeros((100, 64), "int32")
    sources = [ints(start=start) for start in range(3)]
    hal.queue().submit(commands, bindings=[out[0], sources[1], 5])
    delay(hal.queue(), out)
    for row in range(100):
        hal.queue().submit(commands, bindings=[out[row], sources[row % 3], -row])
    rows = np.arange(100)[:, None]
    assert_holds(out, 2 * (np.arange(64) + rows % 3) - rows)


def test_transfers_are_rebound_in_flight(device, delay):
    out, fixed = hal.zeros((20, 64), "int32"), ints(16, start=100)
    saved = hal.zeros((20, 16), "int32")
    commands = device.command_buffer()
    row, copy = commands.slot(like=out[0]), commands.slot(like=saved[0])
    commands.fill(row, 7)
    commands.update(row[16:32], np.arange(16, dtype="int32"))
    commands.copy(row[33:49], fixed)
    commands.copy(copy, row[24:40])
    commands.finish()
    delay(hal.queue(), out)
    for number in range(20):
        hal.queue().submit(commands, bindings=[out[number], saved[number]])
    expected = [*[7] * 16, *range(16), 7, *range(100, 116), *[7] * 15]
    assert_holds(out, np.tile(expected, (20, 1)))
    assert_holds(saved, np.tile(expected[24:40], (20, 1)))


def test_bindings_can_swap_back_and_forth(device):
    commands, u, v = affine_with_slots(device), ints(), ints()
    for _ in range(10):
        hal.queue().submit(commands, bindings=[v, u, 1])
        u, v = v, u
    assert_holds(u, np.arange(64) * 1024 + 1023)


def test_one_array_can_fill_two_slots(device):
    x, y, commands = ints(), ints(), device.command_buffer()
    first, second = commands.slot(like=x), commands.slot(like=x)
    commands.launch(affine, first, first, 2, 0, over=64)
    commands.launch(affine, second, second, 1, 1, over=64)
    commands.finish()
    hal.queue().submit(commands, bindings=[x, y])
    hal.queue().submit(commands, bindings=[y, y])
    assert_holds(x, np.arange(64) * 2)
    assert_holds(y, np.arange(64) * 2 + 3)


def test_a_slot_can_be_bound_to_an_array_that_is_also_recorded(device):
    x, commands = ints(), device.command_buffer()
    slot = commands.slot(like=x)
    commands.fill(x, 4)
    commands.launch(affine, slot, slot, 2, 1, over=64)
    commands.finish()
    hal.queue().submit(commands, bindings=[x])
    assert_holds(x, 9)


def test_one_recording_runs_on_several_queues_at_once(device, delay):
    commands, source = affine_with_slots(device), ints()
    queues = [device.queue() for _ in range(4)]
    outs = [hal.zeros(64, "int32") for _ in queues]
    delay(queues[0], outs[0])
    for offset, (queue, out) in enumerate(zip(queues, outs, strict=True)):
        queue.submit(commands, bindings=[out, source, offset])
    for offset, out in enumerate(outs):
        assert_holds(out, np.arange(64) * 2 + offset)


def test_a_kernel_error_goes_to_the_queue_that_submitted_it(device):
    commands = device.command_buffer()
    commands.launch(affine, ints(), ints(63), 1, 1, over=64)
    commands.finish()
    # More queues than there are native streams, so that some share one.
    for queue in [device.queue() for _ in range(40)]:
        queue.submit(commands)
        with pytest.raises(hal.KernelError):
            queue.synchronize(timeout=PATIENCE)


def test_branches_start_after_earlier_work_and_end_before_later_work(device, delay):
    source, total = hal.zeros(64, "int32"), hal.zeros((4, 64), "int32")
    branches = [hal.zeros(64, "int32") for _ in range(4)]
    commands, queue = device.command_buffer(), hal.queue()
    for number, branch in enumerate(branches):
        commands.launch(affine, branch, source, number, 1, over=64)
        if number == 1:
            delay(commands, branch)
        commands.launch(affine, branch, branch, 2, 0, over=64)
    commands.finish()
    delay(queue, source)
    queue.fill(source, 5)
    queue.submit(commands)
    for number, branch in enumerate(branches):
        queue.copy(total[number], branch)
    assert_holds(total, np.repeat([[2], [12], [22], [32]], 64, axis=1))


def test_a_command_waits_for_every_branch_that_it_reads(device, delay):
    parts, joined = [hal.zeros(16, "int32") for _ in range(4)], hal.zeros(64, "int32")
    result, commands = hal.zeros(64, "int32"), device.command_buffer()
    for number, part in enumerate(parts):
        if number == 2:
            delay(commands, part)
        commands.fill(part, number)
        commands.copy(joined[16 * number : 16 * number + 16], part)
    commands.launch(affine, result, joined, 1, 1, over=64)
    commands.fill(joined, -1)
    commands.finish()
    hal.queue().submit(commands)
    assert_holds(result, np.repeat([1, 2, 3, 4], 16))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_graph_gives_the_serial_result(device, seed):
    random = np.random.default_rng(seed)
    expected = random.integers(100, size=(8, 16), dtype="int32")
    rows, commands = hal.array(expected), device.command_buffer()
    steps = random.integers(8, size=(80, 3)).tolist()
    for dst, src, offset in steps:
        commands.launch(affine, rows[dst], rows[src], 3, offset, over=16)
    commands.finish()
    for _ in range(2):
        hal.queue().submit(commands)
        for dst, src, offset in steps:
            expected[dst] = expected[src] * 3 + offset
    assert_holds(rows, expected)

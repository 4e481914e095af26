"""Timelines order the host and the queues, and carry failure to all that depend on them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, affine, assert_holds, ints


def test_a_queue_takes_a_timeline_through_all_64_bits(device):
    semaphore = hal.Semaphore()
    for value in (1, 2**31, 2**32 + 1, 2**63, 2**64 - 1):
        hal.queue().fill(ints(), 0)
        hal.queue().signal(semaphore, value)
        semaphore.wait(value, timeout=PATIENCE)
        assert semaphore.value == value


def test_a_signal_comes_after_the_work_before_it(device, delay):
    buffer, done = device.allocator.allocate(256, memory="mapped"), hal.Semaphore()
    for value in range(1, 4):
        delay(hal.queue(), buffer)
        hal.queue().fill(buffer, bytes([value]))
        hal.queue().signal(done, value)
        done.wait(value, timeout=PATIENCE)
        assert done.value == value
        with buffer.map() as host:
            np.testing.assert_array_equal(host, value)


def test_work_starts_although_nobody_waits_for_it(device):
    x, reached = ints(), threading.Event()
    affine(x, x, 1, 1, over=64)
    hal.queue().call(reached.set)
    assert reached.wait(PATIENCE)


def test_polling_alone_sees_a_signal(device):
    x, done, pause = ints(), hal.Semaphore(), threading.Event()
    affine(x, x, 1, 1, over=64)
    hal.queue().signal(done, 1)
    assert any(done.value == 1 or pause.wait(0.001) for _ in range(1000 * PATIENCE))


def test_a_wait_times_out_and_can_be_repeated(device, gate):
    done = hal.Semaphore()
    hal.queue().wait(gate, 1)
    hal.queue().signal(done, 1)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError):
            done.wait(1, timeout=timeout)
        with pytest.raises(TimeoutError):
            hal.queue().synchronize(timeout=timeout)
    gate.signal(1)
    done.wait(1, timeout=PATIENCE)
    done.wait(1, timeout=0)


def test_a_jump_releases_every_smaller_wait_and_no_larger_one(device):
    timeline, x = hal.Semaphore(), hal.zeros(4, "int32")
    queues = [device.queue() for _ in range(4)]
    for number, queue in enumerate(queues):
        queue.wait(timeline, 10 * number + 5)
        queue.fill(x[number : number + 1], 1)
    hal.queue().signal(timeline, 30)
    for queue in queues[:3]:
        queue.synchronize(timeout=PATIENCE)
    assert_holds(x, [1, 1, 1, 0])
    timeline.signal(35)
    queues[3].synchronize(timeout=PATIENCE)
    assert_holds(x, 1)


def test_consumers_can_be_submitted_before_their_producers(device, delay):
    x, timeline = hal.zeros(64, "int32"), hal.Semaphore()
    for stage in reversed(range(1, 7)):
        queue = device.queue()
        queue.wait(timeline, stage)
        if stage == 2:
            delay(queue, x)
        queue.launch(affine, x, x, 10, stage, over=64)
        queue.signal(timeline, stage + 1)
    timeline.signal(1)
    timeline.wait(7, timeout=PATIENCE)
    assert_holds(x, 123456)


def test_two_queues_play_ping_pong(device):
    x, ball = hal.zeros(64, "int32"), hal.Semaphore()
    for player, queue in enumerate([device.queue(), device.queue()]):
        for turn in range(player, 20, 2):
            queue.wait(ball, turn)
            queue.launch(affine, x, x, 2, player, over=64)
            queue.signal(ball, turn + 1)
    ball.wait(20, timeout=PATIENCE)
    assert_holds(x, int("01" * 10, 2))


@pytest.mark.each_command_buffer
def test_a_submission_waits_for_the_host_and_the_device_and_signals_twice(device, delay, gate):
    x, y, commands = hal.zeros(64, "int32"), ints(), device.command_buffer()
    commands.launch(affine, y, x, 2, 0, over=64)
    commands.finish()
    produced, first, second = hal.Semaphore(), hal.Semaphore(), hal.Semaphore()
    signals = [(first, 1), (second, 9)]
    device.queue().submit(commands, wait=[(gate, 1), (produced, 1)], signal=signals)
    delay(hal.queue(), x)
    hal.queue().fill(x, 21)
    hal.queue().signal(produced, 1)
    assert (first.value, second.value) == (0, 0)
    gate.signal(1)
    hal.wait_all(signals, timeout=PATIENCE)
    assert (first.value, second.value) == (1, 9)
    assert_holds(y, 42)


def test_any_needs_one_signal_and_all_needs_each(device, delay, gate):
    held, free = hal.Semaphore(), hal.Semaphore()
    other = device.queue()
    other.wait(gate, 1)
    other.signal(held, 1)
    delay(hal.queue(), ints())
    hal.queue().signal(free, 1)
    both = [(held, 1), (free, 1)]
    hal.wait_any(both, timeout=PATIENCE)
    assert (held.value, free.value) == (0, 1)
    with pytest.raises(TimeoutError):
        hal.wait_all(both, timeout=0.01)
    gate.signal(1)
    hal.wait_all(both, timeout=PATIENCE)
    assert held.value == 1


def test_no_waiter_misses_a_signal_or_returns_early(device):
    x, timeline = ints(), hal.Semaphore()

    def follow():
        seen = []
        for value in range(1, 101):
            hal.wait_any([(hal.Semaphore(), 1), (timeline, value)], timeout=PATIENCE)
            seen.append(timeline.value >= value)
        return seen

    with ThreadPoolExecutor(4) as pool:
        followers = [pool.submit(follow) for _ in range(4)]
        for value in range(1, 101):
            hal.queue().fill(x, value)
            hal.queue().signal(timeline, value)
    assert [follower.result() for follower in followers] == [[True] * 100] * 4


def test_awaiting_leaves_the_event_loop_running(device, gate):
    queue, x, done = hal.queue(), ints(), hal.Semaphore()
    queue.wait(gate, 1)
    queue.fill(x, 3)
    queue.signal(done, 1)

    async def main():
        asyncio.get_running_loop().call_soon(gate.signal, 1)
        await asyncio.gather(done.wait_async(1), queue.synchronize_async())

    asyncio.run(main())
    assert done.value == 1
    assert_holds(x, 3)


@pytest.mark.parametrize("wait", ["one", "any", "all"])
def test_a_failure_reaches_the_end_of_a_chain_and_skips_its_work(device, wait):
    x, queues = hal.zeros(64, "int32"), [device.queue(), device.queue()]
    links, bystander = [hal.Semaphore() for _ in range(4)], hal.Semaphore()
    for number in range(3):
        queue = queues[number % 2]
        queue.wait(links[number], 1)
        queue.fill(x, 1)
        queue.signal(links[number + 1], 1)
    cause = OSError("the input is missing")
    links[0].fail(cause)
    with pytest.raises(hal.DependencyError, match="the input is missing") as caught:
        if wait == "one":
            links[3].wait(1, timeout=PATIENCE)
        else:
            wait_for = hal.wait_any if wait == "any" else hal.wait_all
            wait_for([(bystander, 1), (links[3], 1)], timeout=PATIENCE)
    assert caught.value.__cause__ is cause
    bystander.signal(1)
    assert_holds(x, 0)


def test_a_kernel_error_fails_the_signal_after_it(device):
    queue, done = device.queue(), hal.Semaphore()
    queue.launch(affine, ints(), ints(63), 1, 1, over=64)
    queue.signal(done, 1)
    for _ in range(2):
        with pytest.raises(hal.DependencyError) as caught:
            done.wait(1, timeout=PATIENCE)
        assert isinstance(caught.value.__cause__, hal.KernelError)


def test_a_queue_is_usable_once_its_failure_has_been_raised(device):
    x, broken = hal.zeros(64, "int32"), hal.Semaphore()
    broken.fail(OSError("first"))
    broken.fail(OSError("second"))
    hal.queue().wait(broken, 1)
    hal.queue().fill(x, 1)
    with pytest.raises(hal.DependencyError, match="first"):
        hal.synchronize()
    affine(x, x, 1, 5, over=64)
    assert_holds(x, 5)

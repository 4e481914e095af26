"""Work that conflicts is ordered across queues, threads and tasks. Other work is not."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, affine, assert_holds, ints

#: Queues share native streams, so one pair of them may hide a missing wait.
PAIRS = 3


def test_a_read_follows_a_write_on_another_queue(device, delay):
    for value in range(1, PAIRS + 1):
        x, y, writer = ints(), ints(), device.queue()
        delay(writer, x)
        writer.fill(x, value)
        device.queue().copy(y, x)
        assert_holds(y, value)


def test_a_write_follows_a_read_on_another_queue(device, delay):
    for start in range(1, PAIRS + 1):
        x, y, reader = ints(start=start), ints(), device.queue()
        delay(reader, y)
        reader.copy(y, x)
        device.queue().fill(x, -1)
        assert_holds(y, np.arange(64) + start)


def test_a_write_follows_a_partly_overlapping_write_on_another_queue(device, delay):
    for _ in range(PAIRS):
        x, first = ints(), device.queue()
        delay(first, ints())
        first.fill(x[:33], 1)
        device.queue().fill(x[32:], 2)
        assert_holds(x, [1] * 32 + [2] * 32)


def test_each_wait_between_two_queues_is_for_its_own_point(device, delay):
    x, out = ints(), hal.zeros((4, 64), "int32")
    writer, reader = device.queue(), device.queue()
    for row in range(4):
        delay(writer, x)
        writer.fill(x, row)
        reader.launch(affine, out[row], x, 1, 1, over=64)
    assert_holds(out, np.repeat([[1], [2], [3], [4]], 64, axis=1))


def test_held_queues_block_no_other(device, gate):
    x = hal.zeros(64, "int32")
    held = [device.queue() for _ in range(40)]
    for queue in held:
        queue.wait(gate, 1)
        queue.launch(affine, x[:32], x[:32], 1, 1, over=32)
    hal.queue().fill(x[32:], 7)
    assert_holds(x, [0] * 32 + [7] * 32)
    gate.signal(1)
    for queue in held:
        queue.synchronize(timeout=PATIENCE)
    assert_holds(x, [40] * 32 + [7] * 32)


def test_threads_share_an_array_without_waiting(device):
    x = hal.zeros(64, "int32")

    def add(amount):
        with hal.use(device):
            for _ in range(50):
                affine(x, x, 1, amount, over=64)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [1, 100, 10_000, 1_000_000]))
    assert_holds(x, 50_505_050)


def test_a_task_reads_what_another_task_has_only_queued(device, delay):
    async def produce():
        x = hal.zeros(64, "int32")
        delay(hal.queue(), x)
        hal.queue().fill(x, 20)
        return x, hal.queue()

    async def consume(x):
        affine(x, x, 2, 2, over=64)
        await hal.queue().synchronize_async()
        return hal.queue()

    async def main():
        x, producer = await asyncio.create_task(produce())
        assert await asyncio.create_task(consume(x)) is not producer
        return x

    assert_holds(asyncio.run(main()), 42)


def test_queues_of_every_priority_stay_ordered(device, delay):
    x = hal.zeros(64, "int32")
    for digit, priority in enumerate(["low", "high", "normal", "high"], 1):
        queue = device.queue(priority=priority)
        if priority == "low":
            delay(queue, x)
        queue.launch(affine, x, x, 10, digit, over=64)
    assert_holds(x, 1234)


def test_a_host_call_runs_between_the_work_around_it(device, delay):
    buffer, queue = device.allocator.allocate(256, memory="mapped"), hal.queue()
    x, threads = buffer.view("int32", (64,)), []

    def triple():
        threads.append(threading.current_thread())
        with buffer.map() as host:
            host.view("int32")[:] *= 3

    delay(queue, buffer)
    queue.fill(x, 5)
    queue.call(triple, writes=[buffer])
    affine(x, x, 1, 1, over=64)
    assert_holds(x, 16)
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_host_call_can_allocate_launch_and_wait(device):
    results = []

    def work():
        with hal.use(device):
            x = ints()
            affine(x, x, 0, len(results), over=64)
            results.append(int(x.numpy()[0]))

    for _ in range(10):
        hal.queue().fill(ints(), 0)
        hal.queue().call(work)
    hal.queue().synchronize(timeout=PATIENCE)
    assert results == list(range(10))


def test_other_queues_run_during_a_host_call(device, gate):
    x, other = ints(), device.queue()
    other.call(lambda: gate.wait(1, timeout=PATIENCE))
    hal.queue().fill(x, 1)
    assert_holds(x, 1)
    gate.signal(1)
    other.synchronize(timeout=PATIENCE)


def test_a_host_call_that_raises_skips_later_work(device, gate):
    x = hal.zeros(64, "int32")
    hal.queue().wait(gate, 1)
    hal.queue().call(lambda: {}["missing"])
    hal.queue().fill(x, 1)
    gate.signal(1)
    with pytest.raises(KeyError, match="missing"):
        hal.synchronize()
    assert_holds(x, 0)


@pytest.mark.needs(hal.Feature.TIMERS)
def test_timers_nest_and_count_seconds(device, delay):
    queue, x = hal.queue(), ints()
    hal.synchronize()
    start = time.perf_counter()
    with queue.timer() as outer:
        with queue.timer() as inner:
            delay(queue, x)
        delay(queue, x)
    assert 0 < inner.seconds() < outer.seconds()
    # Clocks differ a little; a wrong unit is off by a factor of a thousand.
    assert outer.seconds() < 2 * (time.perf_counter() - start)

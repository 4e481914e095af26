import asyncio
import threading

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import affine, assert_holds
from halden.testing.scheduling_model import Program


@pytest.mark.parametrize("seed", range(10, 18))
def test_random_programs_match_the_serial_model(device, seed):
    Program(seed, [device], lambda values: hal.array(values, device=device)).run(300)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_on_one_shared_stream_match_the_serial_model(new_mock, seed):
    device = new_mock("?streams=1")
    Program(seed, [device], lambda values: hal.array(values, device=device)).run(300)


def test_threads_that_race_over_one_array_lose_no_update(device):
    total = hal.zeros(8, "int32")

    def add():
        with hal.use(device):
            for turn in range(200):
                part = total if turn % 2 else total[:4]
                affine(part, part, 1, 1, over=part.size)

    threads = [threading.Thread(target=add) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_holds(total, [1200] * 4 + [600] * 4)


def test_many_slices_of_one_array_stay_ordered_between_queues(device):
    queues, gate = [device.queue() for _ in range(3)], hal.Semaphore()
    x, expected = hal.zeros(400, "int32"), np.zeros(400, "int32")
    release = threading.Event()
    queues[0].call(release.wait)
    rng = np.random.default_rng(0)
    for turn in range(600):
        start = int(rng.integers(0, 396))
        part = slice(start, start + 4)
        affine(x[part], x[part], -1, turn, over=4, queue=queues[turn // 100 % 3])
        expected[part] = turn - expected[part]
        if turn == 250:
            release.set()
    queues[1].signal(gate, 1)
    assert_holds(x, expected)


def test_interleaved_device_scopes_of_tasks_keep_apart(new_mock):
    devices = [new_mock(), new_mock()]

    async def work(device, mine, theirs):
        with hal.use(device):
            mine.set()
            await theirs.wait()
            queue = hal.queue()
            child = await asyncio.create_task(observe())
            threaded = await asyncio.to_thread(lambda: (hal.device(), hal.queue()))
            assert hal.queue() is queue
            assert child[0] is threaded[0] is hal.zeros(1).device is device
            assert len({queue, child[1], threaded[1]}) == 3

    async def observe():
        return hal.device(), hal.queue()

    async def main():
        first, second = asyncio.Event(), asyncio.Event()
        await asyncio.gather(work(devices[0], first, second), work(devices[1], second, first))

    asyncio.run(main())

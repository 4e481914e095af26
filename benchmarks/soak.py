"""Stresses the scheduler: a long run from many threads and tasks, deep backlogs, and idling.

Exits with an error on a wrong result or a missed target.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import halden as hal

THREADS, TASKS, ITEMS = 8, 1000, 64


@hal.kernel
def add(dst, first, second):
    i = hal.global_id(0)
    dst[i] = first[i] + second[i]


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def task(rounds, ones, shared, progress):
    """Every launch writes a new temporary; now and then one updates an array that all share."""
    total = hal.zeros(ITEMS, "int32")
    for turn in range(1, rounds + 1):
        total, previous = hal.empty(ITEMS, "int32"), total
        add(total, previous, ones, over=ITEMS)
        if turn % 50 == 0:
            add(shared, shared, ones, over=ITEMS)
            progress()
            await (hal.queue().synchronize_async() if turn % 250 == 0 else asyncio.sleep(0))
    return (total.numpy() == rounds).all()


def soak(device, submissions):
    rounds = submissions // TASKS
    ones, shared = hal.full(ITEMS, 1, "int32"), hal.zeros(ITEMS, "int32")
    updates = rounds // 50 * TASKS
    counter, samples, lock = itertools.count(1), [], threading.Lock()

    def progress():
        if next(counter) % max(updates // 10, 1) == 0:
            with lock:
                samples.append(resident_mib())

    async def tasks():
        with hal.use(device):
            jobs = [task(rounds, ones, shared, progress) for _ in range(TASKS // THREADS)]
            return all(await asyncio.gather(*jobs))

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        right = all(threads.map(lambda _: asyncio.run(tasks()), range(THREADS)))
    right = right and (shared.numpy() == updates).all()
    print(
        f"{rounds * TASKS + updates:,} launches from {THREADS} threads and {TASKS:,} tasks in "
        f"{time.perf_counter() - start:.0f} s: results {'right' if right else 'WRONG'}"
    )
    print("resident MiB after each tenth:", *(f"{sample:.0f}" for sample in samples))
    return right and samples[-1] < 1.1 * samples[len(samples) // 3]


def backlog(device, pending, held):
    """Seconds for each of `pending` submissions that cannot start yet, and for running each."""
    queue, gate, release = device.queue(), hal.Semaphore(), threading.Event()
    ones, total = hal.full(ITEMS, 1, "int32"), hal.zeros(ITEMS, "int32")
    if held:
        queue.wait(gate, 1)
    else:
        queue.call(release.wait)
    start = time.perf_counter()
    for _ in range(pending):
        add(total, total, ones, over=ITEMS, queue=queue)
    submitted = time.perf_counter()
    gate.signal(1)
    release.set()
    if not (total.numpy() == pending).all():
        sys.exit("a backlog gave a wrong result")
    return (submitted - start) / pending, (time.perf_counter() - submitted) / pending


def scaling(device):
    met = True
    for held, cause in [(True, "a semaphore"), (False, "a host call")]:
        runs = [[backlog(device, count, held) for count in (10_000, 100_000)] for _ in range(3)]
        for phase, name in enumerate(["submit", "release"]):
            few, many = (statistics.median(run[n][phase] for run in runs) for n in (0, 1))
            print(
                f"{name} behind {cause}: {1e6 * few:.1f} us with 10,000 pending, "
                f"{1e6 * many:.1f} us with 100,000: ratio {many / few:.2f} (target 2)"
            )
            met = met and many < 2 * few
    return met


def idling():
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(2)
    used = time.process_time() - start
    print(f"CPU time over 2 idle seconds: {1e3 * used:.2f} ms")
    return used < 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a URI; by default the best device")
    parser.add_argument("--submissions", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.submissions < 50 * TASKS:
        parser.error(f"--submissions must be at least {50 * TASKS}")
    with hal.use(hal.device(options.device)) as device:
        print(device)
        results = [soak(device, options.submissions), scaling(device), idling()]
    sys.exit(0 if all(results) else "a target was missed")


if __name__ == "__main__":
    main()

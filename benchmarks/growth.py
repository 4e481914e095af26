"""Checks that bookkeeping and compiling grow no faster than the work, on any device.

Each row times a case at ten times a size. Its peer is ten times the time at that size, so a ratio
of about 1 is linear growth, and 10 is quadratic.
"""

import gc
import time

import numpy as np
from measure import Entry, Table, argument_parser
from numpy.testing import assert_allclose, assert_array_equal

import halden as hal

FACTOR = 10
#: It leaves room for a logarithm, and for a case that has outgrown the processor's caches.
TARGET = 1.5
#: Elements in each view or array.
WIDTH = 16
#: Seconds after which a lost signal fails its row.
TIMEOUT = 300
FRESH = np.random.default_rng()


@hal.kernel
def add(counts, amount):
    counts[hal.global_id(0)] += amount


# A case gives a function that runs it once and returns the seconds, and a check of its results.


def disjoint_slots(size):
    """Submits a command buffer whose slots are bound to disjoint views of one array."""
    array, queue = hal.zeros((size, WIDTH), "int32"), hal.device().queue()
    views, commands = [array[i] for i in range(size)], hal.device().command_buffer()
    for i, view in enumerate(views):
        commands.launch(add, commands.slot(like=view), i + 1, over=WIDTH)
    commands.finish()
    submissions = 0

    def once():
        nonlocal submissions
        submissions += 1
        start = time.perf_counter()
        queue.submit(commands, bindings=views)
        queue.synchronize(TIMEOUT)
        return time.perf_counter() - start

    def check():
        amounts = np.arange(1, size + 1).repeat(WIDTH)
        assert_array_equal(array.numpy().ravel(), submissions * amounts)

    return once, check


def chained_queues(size):
    """Queue `i` waits for `i + 1`, fills a shared array and signals `i + 2`, last queue first."""
    results = []

    def once():
        # Queues that outlived a run would weigh on the other size's runs too, and hide the growth.
        gc.collect()
        queues = [hal.device().queue() for _ in range(size)]
        array, semaphore = hal.zeros(WIDTH, "int32"), hal.Semaphore()
        hal.synchronize()
        start = time.perf_counter()
        for i in reversed(range(size)):
            queues[i].wait(semaphore, i + 1)
            queues[i].fill(array, i + 1)
            queues[i].signal(semaphore, i + 2)
        semaphore.signal(1)
        semaphore.wait(size + 1, TIMEOUT)
        seconds = time.perf_counter() - start
        results.append(array.numpy())
        return seconds

    return once, lambda: assert_array_equal(results, size)


def sine_sites(size):
    """Compiles and runs a kernel that calls `np.sin` at this many places."""
    angles = np.linspace(0, 1, WIDTH, dtype="float32")
    x, out, results = hal.array(angles), hal.empty(WIDTH, "float32"), []

    def once():
        # New constants keep a driver's own cache from answering.
        shifts = tuple(FRESH.random(size).tolist())

        @hal.kernel
        def sines(out, x):
            i = hal.global_id(0)
            out[i] = sum(np.sin(x[i] + shift) for shift in shifts)

        start = time.perf_counter()
        sines(out, x, over=WIDTH)
        hal.synchronize()
        seconds = time.perf_counter() - start
        results.append(out.numpy() - sum(np.sin(angles + shift) for shift in shifts))
        return seconds

    return once, lambda: assert_allclose(results, 0, atol=1e-4)


def entry(name, case, size, scale=1):
    once, check = case(size)
    return Entry(name, lambda count: scale * sum(once() for _ in range(count)), check)


ROWS = [
    ("slots on views of one array", disjoint_slots, 300),
    ("queues in a chain", chained_queues, 200),
]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--device", metavar="URI", help="the device (default: halden's choice)")
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    with hal.use(hal.device(options.device)) as device:
        # The pause lets the previous sample's queues be closed in the background.
        table = Table(f"Growth on {device.uri}, {device.name}", options, pause=0.2)
        for title, case, size in ROWS:
            if table.wants(name := f"{FACTOR * size:,} {title}"):
                with table.row(name):
                    large = entry("halden", case, FACTOR * size)
                    small = entry(f"{FACTOR} times {size:,}", case, size, scale=FACTOR)
                    table.compare(name, large, small, target=TARGET)
        if table.wants(name := "compiling 30 sites of np.sin"):
            # The function itself is compiled once, so here the peer is not multiplied.
            with table.row(name):
                sides = entry("halden", sine_sites, 30), entry("3 sites", sine_sites, 3)
                table.compare(name, *sides, target=TARGET if device.uri.startswith("cpu") else None)
        table.finish()


if __name__ == "__main__":
    main()

"""Times halden on Vulkan: beside halden on CUDA on the same GPU, or on lavapipe beside two peers.

The lavapipe rows need Quadrants and wgpu, and lavapipe as the only device (set VK_DRIVER_FILES).
`operations.py` times the small operations beside CUDA.
"""

import functools

import cpu_peers
import gpu_kernels as kernels
import gpu_math
import gpu_sums as sums
import numpy as np
from gpu_kernels import PERIOD
from measure import Entry, Table, parse_arguments
from twins import AbsentError, twin

import halden as hal

SMALL = 256
CHAIN = 1000
LARGE = 1 << 28
SIDE = 1 << 14
MATRIX = 4096
TRANSFER = 1 << 26
#: Eighths, on which the kernels' arithmetic is exact in any order.
VALUES = np.random.default_rng(0).integers(1, 4096, PERIOD) / 8


@hal.kernel
def increment(counts):
    counts[hal.global_id(0)] += 1


# Each workload is built on the current queue, and gives an operation and a check of its results.


def repeating(size, dtype="float32"):
    array = hal.empty(size, dtype)
    kernels.repeat(array, hal.array(VALUES.astype(dtype)), over=size)
    return array


def check_samples(array, expected):
    """Compares runs at both ends and at random places with `expected(indices)`."""
    starts = np.random.default_rng(1).integers(0, array.size - 4096, 30).tolist()
    for start in (0, *starts, array.size - 4096):
        actual = array[start : start + 4096].numpy()
        np.testing.assert_array_equal(actual, expected(np.arange(start, start + 4096)))


def copy(dtype):
    dst, src = hal.zeros(LARGE, dtype), repeating(LARGE, dtype)
    check = functools.partial(check_samples, dst, lambda i: VALUES[i % PERIOD])
    return kernels.copy.bind(dst, src, over=LARGE), check


def queue_copy():
    dst, src, queue = hal.zeros(LARGE, "float32"), repeating(LARGE), hal.queue()
    check = functools.partial(check_samples, dst, lambda i: VALUES[i % PERIOD])
    return functools.partial(queue.copy, dst, src), check


def triad():
    a, b, c = hal.zeros(LARGE, "float32"), repeating(LARGE), repeating(LARGE)
    check = functools.partial(check_samples, a, lambda i: 4 * VALUES[i % PERIOD])
    return kernels.triad.bind(a, b, c, 3.0, over=LARGE), check


def stencil():
    dst, src = hal.zeros(SIDE * SIDE, "float32"), repeating(SIDE * SIDE)

    def expected(i):
        around = sum(VALUES[(i + step) % PERIOD] for step in (-SIDE, SIDE, -1, 1))
        inside = (i // SIDE % (SIDE - 1) != 0) & (i % SIDE % (SIDE - 1) != 0)
        return inside * (0.5 * VALUES[i % PERIOD] + 0.125 * around)

    grids = dst.reshape((SIDE, SIDE)), src.reshape((SIDE, SIDE))
    launch = kernels.stencil.bind(*grids, over=(SIDE - 2, SIDE - 2))
    return launch, functools.partial(check_samples, dst, expected)


def reduction():
    block = kernels.GROUP * kernels.PER_ITEM
    sums, groups = hal.zeros(LARGE // block, "float32"), LARGE // block
    running = np.concatenate([[0], np.cumsum(np.tile(VALUES, 2))])
    starts = np.arange(groups) * block % PERIOD
    expected = running[starts + block] - running[starts]
    launch = kernels.sum_blocks.bind(
        sums, repeating(LARGE), groups=groups, group_size=kernels.GROUP
    )
    return launch, lambda: np.testing.assert_array_equal(sums.numpy(), expected)


def matrix_product():
    a, b = np.random.default_rng(2).integers(-8, 9, (2, MATRIX, MATRIX), "int8").astype("float32")
    c, expected = hal.zeros(a.shape, "float32"), a @ b
    shape = {"groups": (MATRIX // kernels.TILE,) * 2, "group_size": (kernels.TILE,) * 2}
    launch = kernels.multiply_tiles.bind(c, hal.array(a), hal.array(b), **shape)
    return launch, lambda: np.testing.assert_array_equal(c.numpy(), expected)


def transfer(upload):
    values = np.resize(VALUES.astype("float32"), TRANSFER)
    if upload:
        array = hal.zeros(TRANSFER, "float32")
        return lambda: array.copy_from(values), lambda: np.testing.assert_equal(
            array.numpy(), values
        )
    array, host = hal.array(values), np.zeros_like(values)
    return lambda: array.numpy(out=host), lambda: np.testing.assert_equal(host, values)


def counted(call, read, increments=1):
    """Checks that every call added `increments` to each count."""
    calls = 0

    def operation():
        nonlocal calls
        calls += 1
        call()

    return operation, lambda: np.testing.assert_array_equal(read(), calls * increments)


def launch_and_wait():
    counts, queue = hal.zeros(SMALL, "int32"), hal.queue()

    def call():
        increment(counts, over=SMALL)
        queue.synchronize()

    return counted(call, counts.numpy)


def replay(rebind):
    arrays, queue = [hal.zeros(SMALL, "int32") for _ in range(1 + rebind)], hal.queue()
    commands = hal.device().command_buffer()
    counts = commands.slot(like=arrays[0]) if rebind else arrays[0]
    for _ in range(CHAIN):
        commands.launch(increment, counts, over=SMALL)
    commands.finish()

    def call():
        arrays.reverse()
        queue.submit(commands, bindings=arrays[:rebind])

    return counted(call, lambda: sum(each.numpy() for each in arrays), CHAIN)


def entry(name, uri, workload):
    queue = hal.device(uri).queue()
    with hal.use(queue):
        operation, check = workload()

    def run(count):
        with hal.use(queue):
            for _ in range(count):
                operation()
            queue.synchronize()

    return Entry(name, run, check)


def peer_entry(name, make):
    operation, check = counted(*make(SMALL))

    def run(count):
        for _ in range(count):
            operation()

    return Entry(name, run, check)


BANDWIDTH = 1 / 0.9
BESIDE_CUDA = [
    (
        "copy, 2^28 float32",
        functools.partial(copy, "float32"),
        {"target": BANDWIDTH, "nbytes": 8 * LARGE},
    ),
    (
        "copy, 2^28 float64",
        functools.partial(copy, "float64"),
        {"target": BANDWIDTH, "nbytes": 16 * LARGE},
    ),
    ("queue.copy, 1 GiB", queue_copy, {"target": BANDWIDTH, "nbytes": 8 * LARGE}),
    ("triad, 2^28 float32", triad, {"target": BANDWIDTH, "nbytes": 12 * LARGE}),
    ("stencil, 16384^2 float32", stencil, {"target": BANDWIDTH, "nbytes": 8 * SIDE**2}),
    ("reduction, 2^28 float32", reduction, {"target": BANDWIDTH, "nbytes": 4 * LARGE}),
    ("matrix product, 4096^2 float32", matrix_product, {}),
    ("dot product, 2^28 float32", sums.dot, {"target": BANDWIDTH, "nbytes": 8 * sums.DOT}),
    *(
        (name, functools.partial(sums.histogram, *shape), {"target": BANDWIDTH})
        for name, shape in sums.HISTOGRAMS.items()
    ),
    *((name, functools.partial(gpu_math.workload, *rest), {}) for name, *rest in gpu_math.ROWS),
    ("replay, a launch of 1,000", functools.partial(replay, False), {"target": 2, "per": CHAIN}),
    ("replay with other bindings", functools.partial(replay, True), {"target": 2, "per": CHAIN}),
    ("upload 256 MiB from NumPy", functools.partial(transfer, True), {"nbytes": 4 * TRANSFER}),
    ("download 256 MiB to NumPy", functools.partial(transfer, False), {"nbytes": 4 * TRANSFER}),
]
LAVAPIPE_PEERS = {"Quadrants": cpu_peers.quadrants_increment, "wgpu": cpu_peers.wgpu_increment}


def beside_cuda(table, info):
    for name, workload, options in BESIDE_CUDA:
        if not table.wants(name):
            continue
        with table.row(name, AbsentError):
            peer = entry("halden on CUDA", twin(info, "cuda").uri, workload)
            ours = entry("halden", info.uri, workload)
            table.compare(name, ours, peer, **options)


def on_lavapipe(table, info):
    for peer, make in LAVAPIPE_PEERS.items():
        if not table.wants(name := f"launch and wait ({peer})"):
            continue
        with table.row(name, *cpu_peers.ABSENT):
            theirs = peer_entry(peer, make)
            ours = entry("halden", info.uri, launch_and_wait)
            table.compare(name, ours, theirs, target=1)


def main():
    options = parse_arguments(__doc__)
    info = hal.device("vulkan").info
    table = Table(f"Vulkan on {info.name}", options)
    (on_lavapipe if info.kind == "software" else beside_cuda)(table, info)
    table.finish()


if __name__ == "__main__":
    main()

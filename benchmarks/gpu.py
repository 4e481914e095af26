"""Times halden on an NVIDIA GPU beside CuPy, PyTorch and CUDA C++, with checks on.

It needs those two packages. With --json, `gpu_plot.py` can draw the "sweep" rows. `operations.py`
times the small operations.
"""

import functools
import statistics

import cupy as cp
import gpu_kernels as kernels
import gpu_math
import gpu_sums as sums
import numpy as np
import torch
from gpu_kernels import PERIOD, saxpy
from measure import Entry, Table, parse_arguments
from tally import SMALL, Tally, our_tally
from twins import AbsentError, twin

import halden as hal

CHAIN = 1000
LARGE = 1 << 28
SIDE = 1 << 14
MATRIX = 4096
TRANSFER = 1 << 26
STREAM = cp.cuda.Stream(non_blocking=True)
PEERS = cp.RawModule(code=kernels.CUDA_SOURCE + gpu_math.CUDA_SOURCE)


def repeated(operation, wait):
    def run(count):
        for _ in range(count):
            operation()
        wait()

    return run


def check_equal(actual, expected):
    """For NumPy or CuPy arrays. It is much quicker than `np.testing` on large ones."""
    if actual.shape != expected.shape or not (actual == expected).all():
        raise AssertionError("the result is wrong")


def random_period(dtype, seed):
    """Eighths, on which the kernels' arithmetic is exact in any order."""
    return (np.random.default_rng(seed).integers(1, 4096, PERIOD) / 8).astype(dtype)


def repeating(values, size):
    array = hal.empty(size, values.dtype)
    kernels.repeat(array, hal.array(values), over=size)
    return array


def check_repeats(array, values, margin=0, width=None):
    """Compares every element on the device, and the ends on the host as well."""
    width = width or array.size
    start, stop = margin * width, array.size - margin * width
    count = hal.zeros(1, "int32")
    arguments = count, array, hal.array(values), start, margin, width
    kernels.count_differences(*arguments, over=stop - start)
    np.testing.assert_equal(count.numpy(), 0)
    for first in (start + margin, stop - margin - 1000):
        expected = values[np.arange(first, first + 1000) % PERIOD]
        np.testing.assert_array_equal(array[first : first + 1000].numpy(), expected)


# Replay


def our_replay(rebind=False, name="halden"):
    queue, commands = hal.queue(), hal.device().command_buffer()
    tallies = [our_tally() for _ in range(2 if rebind else 1)]
    y, x = tallies[0].y, tallies[0].x
    if rebind:
        y, x = commands.slot(like=y), commands.slot(like=x)
    for _ in range(CHAIN):
        commands.launch(saxpy, y, x, 1.0, over=SMALL)
    commands.finish()

    def run(count):
        for _ in range(count):
            tallies.reverse()
            tally = tallies[0]
            queue.submit(commands, bindings=[tally.y, tally.x] if rebind else [])
            tally.launches += CHAIN
        queue.synchronize()

    return Entry(name, run, lambda: [tally.check() for tally in tallies])


def replay(table, name, rebind):
    """The peer is a graph of a C++ kernel, whose replay is one call of cudaGraphLaunch."""
    tally, kernel = Tally(cp.array, cp.asnumpy), PEERS.get_function("saxpy")
    STREAM.begin_capture()
    for _ in range(CHAIN):
        kernel((1,), (SMALL,), (tally.y, tally.x, np.float32(1), np.int32(SMALL)))
    graph = STREAM.end_capture()
    peer = tally.entry("CUDA graph", repeated(graph.launch, STREAM.synchronize), CHAIN)
    table.compare(name, our_replay(rebind), peer, target=1.5 if rebind else 1.1, per=CHAIN)


# Bandwidth


def waiting(operation, wait, wait_each):
    return repeated((lambda: (operation(), wait())) if wait_each else operation, wait)


def memcpy(traffic, wait_each=False):
    """A copy by the driver that reads and writes `traffic` bytes in all."""
    src = cp.arange(traffic // 8, dtype="uint32")
    dst = cp.zeros_like(src)
    kind = cp.cuda.runtime.memcpyDeviceToDevice
    arguments = dst.data.ptr, src.data.ptr, src.nbytes, kind, STREAM.ptr
    operation = functools.partial(cp.cuda.runtime.memcpyAsync, *arguments)
    run = waiting(operation, STREAM.synchronize, wait_each)
    return Entry("device memcpy", run, lambda: check_equal(dst, src))


def our_streaming(kernel, dtype, size, wait_each=False, name="halden"):
    """The entry, and the bytes that one launch reads and writes."""
    b, c = random_period(dtype, 1), random_period(dtype, 2)
    queue, dst = hal.queue(), hal.zeros(size, dtype)
    if kernel == "copy":
        arguments, expected, arrays = (repeating(b, size),), b, 2
    else:
        arguments, expected, arrays = (repeating(b, size), repeating(c, size), 3.0), b + 3 * c, 3
    launch = functools.partial(getattr(kernels, kernel), dst, *arguments, over=size, queue=queue)
    run = waiting(launch, queue.synchronize, wait_each)

    def check():
        with hal.use(queue):
            check_repeats(dst, expected)

    return Entry(name, run, check), arrays * size * b.itemsize


def streaming(table, name, kernel, dtype):
    ours, traffic = our_streaming(kernel, dtype, LARGE)
    table.compare(name, ours, memcpy(traffic), target=1 / 0.95, nbytes=traffic)


def sweep(table, name, kernel, dtype):
    """The data for the plot: seconds a launch at each size, with and without a wait."""
    points = []
    for power in range(12, LARGE.bit_length(), 2):
        for wait_each in (False, True):
            ours, traffic = our_streaming(kernel, dtype, 1 << power, wait_each)
            sides, count = (ours, memcpy(traffic, wait_each)), min(400, 1 + (1 << 33) // traffic)
            samples = [[side.seconds(count) for side in sides] for _ in range(4)][1:]
            for side in sides:
                side.check()
            mine, theirs = map(statistics.median, zip(*samples, strict=True))
            point = {"elements": 1 << power, "bytes": traffic, "wait_each": wait_each}
            points.append({**point, "seconds": mine, "peer_seconds": theirs})
    table.rows.append({"name": name, "points": points})
    rates = " ".join(f"{p['bytes'] / p['seconds'] / 1e9:.0f}" for p in points[::2])
    print(f"{name:38}GB/s at 2^12, 2^14, ... elements: {rates}", flush=True)


def stencil(table, name):
    values = random_period("float32", 3)
    src, dst = repeating(values, SIDE * SIDE), hal.zeros(SIDE * SIDE, "float32")
    grids = dst.reshape((SIDE, SIDE)), src.reshape((SIDE, SIDE))
    expected = 0.5 * values + 0.125 * sum(np.roll(values, n) for n in (SIDE, -SIDE, 1, -1))
    run = repeated(lambda: kernels.stencil(*grids, over=(SIDE - 2, SIDE - 2)), hal.synchronize)
    ours = Entry("halden", run, lambda: check_repeats(dst, expected, margin=1, width=SIDE))
    table.compare(name, ours, memcpy(8 * SIDE * SIDE), target=1 / 0.8, nbytes=8 * SIDE * SIDE)


def reduction(table, name):
    values, block = random_period("float32", 4), kernels.GROUP * kernels.PER_ITEM
    groups = LARGE // block
    running = np.concatenate([[0], np.cumsum(np.tile(values, 2), dtype="float64")])
    starts = np.arange(groups) * block % PERIOD
    check = functools.partial(
        np.testing.assert_array_equal, running[starts + block] - running[starts]
    )
    ours = hal.zeros(groups, "float32"), repeating(values, LARGE)
    theirs = cp.zeros(groups, "f"), cp.resize(cp.array(values), LARGE), np.int32(LARGE)
    launch = functools.partial(kernels.sum_blocks, *ours, groups=groups, group_size=kernels.GROUP)
    peer = functools.partial(PEERS.get_function("sum_blocks"), (groups,), (kernels.GROUP,), theirs)
    table.compare(
        name,
        Entry("halden", repeated(launch, hal.synchronize), lambda: check(ours[0].numpy())),
        Entry("CUDA C++", repeated(peer, STREAM.synchronize), lambda: check(theirs[0].get())),
        target=1 / 0.9,
        nbytes=4 * LARGE,
    )


def matrix_product(table, name):
    a, b = np.random.default_rng(5).integers(-8, 9, (2, MATRIX, MATRIX), "int8").astype("f")
    expected = a @ b
    groups, size = (MATRIX // kernels.TILE,) * 2, (kernels.TILE,) * 2
    ours = hal.zeros(a.shape, "float32"), hal.array(a), hal.array(b)
    theirs = cp.zeros(a.shape, "f"), cp.array(a), cp.array(b), np.int32(MATRIX)
    launch = functools.partial(kernels.multiply_tiles, *ours, groups=groups, group_size=size)
    peer = functools.partial(PEERS.get_function("multiply_tiles"), groups, size, theirs)

    check = functools.partial(check_equal, expected=expected)
    table.compare(
        name,
        Entry("halden", repeated(launch, hal.synchronize), lambda: check(ours[0].numpy())),
        Entry("CUDA C++", repeated(peer, STREAM.synchronize), lambda: check(theirs[0].get())),
        target=1 / 0.9,
    )


def arithmetic(table, name, case, fast_math):
    """The peer always uses `rsqrtf`, `__sinf` and their like."""
    launch, our_check = gpu_math.workload(case, fast_math)
    function, arrays, check = case()
    size, kernel = arrays[0].shape[-1], PEERS.get_function(function.__name__)
    theirs = *map(cp.array, arrays), np.int32(size)
    peer = functools.partial(kernel, (size // kernels.GROUP,), (kernels.GROUP,), theirs)
    table.compare(
        name,
        Entry("halden", repeated(launch, hal.synchronize), our_check),
        Entry("CUDA C++", repeated(peer, STREAM.synchronize), lambda: check(theirs[0].get())),
        target=1.1 if fast_math else None,
    )


def transfer(table, name, upload, pinned):
    values = np.resize(random_period("float32", 6), TRANSFER)
    blank = np.zeros_like(values)
    on_host, on_device = (values, blank) if upload else (blank, values)
    array, host = hal.array(on_device), on_host.copy()
    tensor, peer_host = torch.from_numpy(on_device).cuda(), torch.from_numpy(on_host.copy())
    if pinned:
        peer_host = peer_host.pin_memory()
        host = hal.device().allocator.allocate(values.nbytes, "pinned").view("float32", TRANSFER)
        host.copy_from(on_host)
        ours = functools.partial(hal.queue().copy, *((array, host) if upload else (host, array)))
    elif upload:
        ours = functools.partial(array.copy_from, host)
    else:
        ours = functools.partial(array.numpy, out=host)
    dst, src = (tensor, peer_host) if upload else (peer_host, tensor)

    def check(result):
        result = result if isinstance(result, np.ndarray) else result.numpy()
        check_equal(result, values)

    run = waiting(ours, hal.synchronize, wait_each=True)
    peer_run = waiting(lambda: dst.copy_(src), torch.cuda.synchronize, wait_each=True)
    table.compare(
        name,
        Entry("halden", run, lambda: check(array if upload else host)),
        Entry("PyTorch", peer_run, lambda: check(dst.cpu())),
        target=1 / 0.95 if pinned else 0.5 if upload else 1,
        nbytes=values.nbytes,
    )


# Atomics


def our_sum(driver, workload):
    with hal.use(twin(hal.device().info, driver)):
        queue, (operation, check) = hal.queue(), workload()

    def run(count):
        with hal.use(queue):
            repeated(operation, queue.synchronize)(count)

    return Entry("halden", run, check)


def tensor_of(values, size):
    return torch.from_numpy(values).cuda().repeat(size // len(values) + 1)[:size]


def dot_product(table, name, driver):
    """`torch.dot` is one call of cublasSdot."""
    operation = functools.partial(torch.dot, *(tensor_of(x, sums.DOT) for x in sums.factors()))
    run = repeated(operation, torch.cuda.synchronize)
    peer = Entry("cuBLAS", run, lambda: sums.check_dot(operation().item()))
    table.compare(name, our_sum(driver, sums.dot), peer, target=2, nbytes=8 * sums.DOT)


def histogram(table, name, driver, bins, skewed):
    values = tensor_of(sums.samples(bins, skewed), sums.COUNTED)
    operation = functools.partial(torch.histc, values, bins, 0, bins)
    run = repeated(operation, torch.cuda.synchronize)
    peer = Entry("torch.histc", run, lambda: sums.check_histogram(operation().cpu(), bins, skewed))
    table.compare(name, our_sum(driver, lambda: sums.histogram(bins, skewed)), peer, target=2)


# Vulkan


def vulkan_streaming(table, name, kernel):
    with hal.use(twin(hal.device().info, "vulkan")):
        ours, traffic = our_streaming(kernel, "float32", LARGE)
    peer, _ = our_streaming(kernel, "float32", LARGE, name="halden on CUDA")
    table.compare(name, ours, peer, target=1 / 0.9, nbytes=traffic)


def vulkan_replay(table, name):
    with hal.use(twin(hal.device().info, "vulkan")):
        ours = our_replay()
    table.compare(name, ours, our_replay(name="halden on CUDA"), target=2, per=CHAIN)


STREAMING = [(kernel, dtype) for kernel in ("copy", "triad") for dtype in ("float32", "float64")]
ROWS = [
    ("replay, a launch of 1,000", replay, False),
    ("replay with other bindings", replay, True),
    *((f"{kernel}, 2^28 {dtype}", streaming, kernel, dtype) for kernel, dtype in STREAMING),
    ("stencil, 16384^2 float32", stencil),
    ("reduction, 2^28 float32", reduction),
    ("matrix product, 4096^2 float32", matrix_product),
    *((name, arithmetic, *arguments) for name, *arguments in gpu_math.ROWS),
    ("upload 256 MiB from NumPy", transfer, True, False),
    ("download 256 MiB to NumPy", transfer, False, False),
    ("upload 256 MiB, pinned", transfer, True, True),
    ("download 256 MiB, pinned", transfer, False, True),
    ("dot product, 2^28 float32", dot_product, "cuda"),
    *((name, histogram, "cuda", *shape) for name, shape in sums.HISTOGRAMS.items()),
    ("Vulkan dot product", dot_product, "vulkan"),
    *((f"Vulkan {name}", histogram, "vulkan", *shape) for name, shape in sums.HISTOGRAMS.items()),
    ("Vulkan copy", vulkan_streaming, "copy"),
    ("Vulkan triad", vulkan_streaming, "triad"),
    ("Vulkan replay", vulkan_replay),
    *((f"sweep of {kernel}, {dtype}", sweep, kernel, dtype) for kernel, dtype in STREAMING),
]


def main():
    options = parse_arguments(__doc__)
    with hal.use("cuda"), STREAM:
        table = Table(hal.device().info.name, options)
        for name, row, *arguments in ROWS:
            if not table.wants(name):
                continue
            with table.row(name, AbsentError):
                row(table, name, *arguments)
            hal.device().allocator.trim()
            cp.get_default_memory_pool().free_all_blocks()
        table.finish()


if __name__ == "__main__":
    main()

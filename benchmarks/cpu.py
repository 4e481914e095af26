"""Compares halden's CPU backend with Numba, PoCL, Warp, Quadrants and wgpu, in one run.

Install the peers with `pip install numba pyopencl warp-lang quadrants wgpu`, and PoCL from the
system's packages or from conda-forge (`pocl-cpu`, with OCL_ICD_VENDORS set to its
etc/OpenCL/vendors). A row says if its peer is absent.
"""

import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cpu_kernels as kernels
import cpu_peers as peers
import numpy as np
from measure import Entry, Table, parse_arguments
from numpy.testing import assert_allclose, assert_array_equal

import halden as hal

TINY = 64
REPLAYED = 1000
#: Elements in the rows that vary an array's shape.
SHAPED = 3 << 20

START_HALDEN = """
import numpy as np
import halden as hal

@hal.kernel
def saxpy(y, x, a):
    i = hal.global_id(0)
    y[i] += a * x[i]

x, y = hal.array(np.arange(1000, dtype="float32")), hal.zeros(1000, "float32")
saxpy(y, x, 2.0, over=1000)
print(y.numpy().sum())
"""

START_NUMBA = """
import numba
import numpy as np

@numba.njit(parallel=True, cache=True)
def saxpy(y, x, a):
    for i in numba.prange(len(y)):
        y[i] += a * x[i]

x, y = np.arange(1000, dtype="float32"), np.zeros(1000, "float32")
saxpy(y, x, np.float32(2))
print(y.sum())
"""


def looped(name, loop, check):
    """An entry whose `loop(count)` does that many operations. `check` is told how many have run."""
    done = 0

    def run(count):
        nonlocal done
        loop(count)
        done += count

    return Entry(name, run, lambda: check(done))


def repeated(name, operation, check, wait=lambda: None):
    """An entry that repeats the operation and then waits."""

    def loop(count):
        for _ in range(count):
            operation()
        wait()

    return looped(name, loop, check)


def ours(operation, check):
    return repeated("halden", operation, check, hal.synchronize)


def random(*shape):
    return np.random.default_rng(0).random(shape, dtype="float32")


def saxpy(table, name):
    peer, size = peers.numba_kernels().saxpy, 32 << 20
    # Small whole numbers keep every sum exact.
    x, y = np.floor(random(size) * 8), np.zeros(size, "float32")
    dx, dy = hal.array(x), hal.array(y)
    table.compare(
        name,
        ours(
            lambda: kernels.saxpy(dy, dx, 2.0, over=size),
            lambda done: assert_array_equal(dy.numpy(), 2 * done * x),
        ),
        repeated(
            "Numba parallel",
            lambda: peer(y, x, np.float32(2)),
            lambda done: assert_array_equal(y, 2 * done * x),
        ),
        target=1.1,
        nbytes=3 * x.nbytes,
    )


def against_numba(table, name, kernel, peer, source, expected, target):
    """For a kernel that fills one array from another."""
    out = np.zeros_like(source)
    device_out, device_source = hal.array(out), hal.array(source)
    table.compare(
        name,
        ours(
            lambda: kernel(device_out, device_source, over=source.shape),
            lambda _: assert_allclose(device_out.numpy(), expected, rtol=1e-5),
        ),
        repeated(
            "Numba parallel",
            lambda: peer(out, source),
            lambda _: assert_allclose(out, expected, rtol=1e-5),
        ),
        target=target,
        nbytes=2 * source.nbytes,
    )


def stencil(table, name):
    u = random(2048, 2048)
    inner = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    peer = peers.numba_kernels().stencil
    against_numba(table, name, kernels.stencil, peer, u, np.pad(inner, 1), 1.1)


def wave(table, name, dtype):
    x = random(4 << 20).astype(dtype) * 20 - 10
    expected = np.sin(x, dtype="float64") * np.exp(-x, dtype="float64")
    against_numba(table, name, kernels.wave, peers.numba_kernels().wave, x, expected, 1 / 3)


def shaped(table, name, kernel, inputs, over, expected, accumulates=False, target=None):
    """For a kernel of the same name on both sides, whose first argument is its result."""
    theirs = np.zeros_like(expected), *inputs
    mine = list(map(hal.array, theirs))
    launch, peer = getattr(kernels, kernel), getattr(peers.numba_kernels(), kernel)

    def check(read):
        if accumulates:
            return lambda done: assert_array_equal(read(), done * expected)
        return lambda _: assert_allclose(read(), expected, rtol=1e-5)

    table.compare(
        name,
        ours(lambda: launch(*mine, over=over), check(mine[0].numpy)),
        repeated("Numba parallel", lambda: peer(*theirs), check(lambda: theirs[0])),
        target=target,
    )


def short_rows(table, name, width):
    x = random(SHAPED // width, width)
    shaped(table, name, "brighten", [x], x.shape, 2 * x + 1)


def scaled_columns(table, name, width):
    x, weights = random(SHAPED // width, width), random(width)
    shaped(table, name, "scale_columns", [x, weights], x.shape, weights * x)


def row_sums(table, name, width):
    a = random(SHAPED // width, width)
    shaped(table, name, "row_sums", [a], len(a), a.sum(axis=1))


def histogram(table, name, size):
    bins = np.random.default_rng(0).integers(0, size, SHAPED, dtype="int32")
    counts = np.bincount(bins, minlength=size)
    shaped(table, name, "histogram", [bins], len(bins), counts, accumulates=True, target=1.3)


def against_pocl(table, name, kernel, inputs, expected, groups, group_size, *scalars):
    cl = peers.pocl()
    arrays = np.zeros_like(expected), *inputs
    mine, theirs = list(map(hal.array, arrays)), list(map(cl.upload, arrays))
    items = tuple(count * size for count, size in zip(groups, group_size, strict=True))
    launch, peer = getattr(kernels, kernel), getattr(cl, kernel)
    table.compare(
        name,
        ours(
            lambda: launch(*mine, groups=groups, group_size=group_size),
            lambda _: assert_allclose(mine[0].numpy(), expected, rtol=1e-4),
        ),
        repeated(
            cl.name,
            lambda: peer(cl.queue, items[::-1], group_size[::-1], *theirs, *scalars),
            lambda _: assert_allclose(cl.download(theirs[0], expected), expected, rtol=1e-4),
            cl.queue.finish,
        ),
        target=1.0,
    )


def reduction(table, name):
    x = random(16 << 20)
    sums = x.reshape(-1, kernels.GROUP).sum(axis=1)
    against_pocl(table, name, "group_sums", [x], sums, sums.shape, (kernels.GROUP,))


def matmul(table, name):
    size, tile = 512, kernels.TILE
    a, b = random(2, size, size)
    groups = (size // tile,) * 2
    against_pocl(table, name, "matmul", [a, b], a @ b, groups, (tile, tile), np.int32(size))


def counted(read, each=1):
    return lambda done: assert_array_equal(read(), np.full(TINY, done * each))


# The tiny launches spell out their loops, since a wrapper's call would be a large part of each.


def launch_and_wait():
    counts, increment, synchronize = hal.zeros(TINY, "int32"), kernels.increment, hal.synchronize

    def loop(count):
        for _ in range(count):
            increment(counts, over=TINY)
            synchronize()

    return looped("halden", loop, counted(counts.numpy))


def keyword_launch_and_wait():
    counts, increment, synchronize = hal.zeros(TINY, "int32"), kernels.increment, hal.synchronize

    def loop(count):
        for _ in range(count):
            increment(counts=counts, over=TINY)
            synchronize()

    return looped("halden", loop, counted(counts.numpy))


def launch_on_numpy():
    """A call with a NumPy argument waits by itself."""
    counts, increment = np.zeros(TINY, "int32"), kernels.increment

    def loop(count):
        for _ in range(count):
            increment(counts, over=TINY)

    return looped("halden", loop, counted(lambda: counts))


def tiny_launch(table, name, workload, target):
    counts, increment = np.zeros(TINY, "int32"), peers.numba_kernels().increment

    def loop(count):
        for _ in range(count):
            increment(counts)

    peer = looped("Numba parallel", loop, counted(lambda: counts))
    table.compare(name, workload(), peer, target=target)


def replay(table, name):
    call, read = peers.warp_graph(TINY, REPLAYED)
    counts, commands, queue = hal.zeros(TINY, "int32"), hal.device().command_buffer(), hal.queue()
    for _ in range(REPLAYED):
        commands.launch(kernels.increment, counts, over=TINY)
    commands.finish()
    table.compare(
        name,
        ours(lambda: queue.submit(commands), counted(counts.numpy, REPLAYED)),
        repeated("Warp's CPU graph", call, counted(read, REPLAYED)),
        target=1.0,
        per=REPLAYED,
    )


def process_start(table, name, warm):
    """Cold is an empty cache of kernels. Python's own bytecode is cached on both sides."""
    peers.numba_kernels()
    with tempfile.TemporaryDirectory() as folder:

        def entry(title, source, variable):
            script, outputs = Path(folder, f"start_{variable.lower()}.py"), set()
            script.write_text(source)

            def run(count):
                start = time.perf_counter()
                for _ in range(count):
                    cache = folder if warm else tempfile.mkdtemp(dir=folder)
                    environment = {**os.environ, variable: cache, "HALDEN_DEVICE": "cpu"}
                    environment.pop("PYTHONDONTWRITEBYTECODE", None)
                    outputs.add(subprocess.check_output([sys.executable, script], env=environment))
                return time.perf_counter() - start

            return Entry(title, run, lambda: assert_array_equal(list(outputs), [b"999000.0\n"]))

        table.compare(
            name,
            entry("halden", START_HALDEN, "HALDEN_CACHE_DIR"),
            entry("Numba parallel", START_NUMBA, "NUMBA_CACHE_DIR"),
            target=0.6 if warm else 1.0,
            rounds=min(table.options.rounds, 7),
        )


def lavapipe(table, name, title, make_peer):
    # Quadrants picks its own Vulkan device, so there must be no other.
    found = hal.devices("vulkan")
    if not found or any("llvmpipe" not in each.name for each in found):
        raise peers.MissingPeerError("lavapipe must be the only Vulkan device; set VK_DRIVER_FILES")
    call, read = make_peer(TINY)
    with hal.use(found[0].uri):
        table.compare(name, launch_and_wait(), repeated(title, call, counted(read)), target=1.0)


def prices(table, name, dtype):
    """The mean of max(exp(z) - 1, 0) for normal z, as in pricing an option."""
    paths, steps = 4096, 1024
    exact = math.exp(0.5) * (1 + math.erf(0.5**0.5)) / 2 - 0.5
    means, rng, found = hal.empty(paths, dtype), np.random.Generator(np.random.Philox(0)), []

    def with_numpy():
        # In pieces that stay in the cache.
        pieces = (rng.standard_normal(16 * steps, dtype) for _ in range(paths // 16))
        found[:] = [np.maximum(np.exp(z) - 1, 0).mean() for z in pieces]

    table.compare(
        name,
        ours(
            lambda: kernels.payoffs(means, 0, steps, over=paths),
            lambda _: assert_allclose(means.numpy().mean(), exact, rtol=0.01),
        ),
        repeated(
            "NumPy, one thread", with_numpy, lambda _: assert_allclose(np.mean(found), exact, 0.01)
        ),
        target=1.0,
    )


ROWS = {
    "saxpy, 32M float32": saxpy,
    "5-point stencil, 2048 x 2048": stencil,
    "sin(x) * exp(-x), 4M float32": functools.partial(wave, dtype="float32"),
    "sin(x) * exp(-x), 4M float64": functools.partial(wave, dtype="float64"),
    "reduction, 16M float32": reduction,
    "tiled matrix product, 512 x 512": matmul,
    **{f"2 * x + 1, 3M in rows of {n}": functools.partial(short_rows, width=n) for n in (1, 3, 30)},
    **{f"w[j] * x, 3M in rows of {n}": functools.partial(scaled_columns, width=n) for n in (3, 30)},
    **{f"row sums, 3M in rows of {n}": functools.partial(row_sums, width=n) for n in (3, 30, 1000)},
    **{f"histogram, 3M in {n} bins": functools.partial(histogram, size=n) for n in (256, 65536)},
    **{
        f"Monte Carlo, 4M {t} normals": functools.partial(prices, dtype=t)
        for t in ("float32", "float64")
    },
    "tiny launch and wait": functools.partial(tiny_launch, workload=launch_and_wait, target=1.0),
    "tiny launch and wait, NumPy argument": functools.partial(
        tiny_launch, workload=launch_on_numpy, target=2.0
    ),
    "tiny launch and wait, by keyword": functools.partial(
        tiny_launch, workload=keyword_launch_and_wait, target=2.0
    ),
    "replay, for each tiny launch": replay,
    "start to first result, cold": functools.partial(process_start, warm=False),
    "start to first result, warm": functools.partial(process_start, warm=True),
    "lavapipe launch and wait (Quadrants)": functools.partial(
        lavapipe, title="Quadrants", make_peer=peers.quadrants_increment
    ),
    "lavapipe launch and wait (wgpu)": functools.partial(
        lavapipe, title="wgpu", make_peer=peers.wgpu_increment
    ),
}


def main():
    options = parse_arguments(__doc__)
    with hal.use("cpu"):
        info = hal.device().info
        title = f"{info.name}, {info.target}, {info.limits.compute_units} threads"
        # Each side's threads spin for a while after its last call, and must not slow the other.
        table = Table(title, options, pause=0.05)
        for name, row in ROWS.items():
            if table.wants(name):
                with table.row(name, *peers.ABSENT, hal.DriverUnavailableError):
                    row(table, name)
        table.finish()


if __name__ == "__main__":
    main()

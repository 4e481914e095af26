"""Times `halden.numpy` beside the libraries that people use for the same work.

On CUDA the peer is CuPy or PyTorch, whichever is faster for the row. On Vulkan it is halden's own
CUDA backend if that is named first, and on any other device NumPy. With --first-use, it instead
times each operation's first call in a new process, with an empty cache and then with a full one.
"""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from measure import Entry, Table, argument_parser

import halden as hal
import halden.numpy as xp

#: Inputs repeat this many random values, which is much quicker than drawing them all.
PERIOD = 4_000_037
VULKAN_OVER_CUDA = 1.3


def chain(xp, x, y):
    return xp.sqrt(x * x + y) * 2 - x


def softmax(xp, m):
    e = xp.exp(m - m.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


fused_chain, fused_softmax = hal.fuse(chain), hal.fuse(softmax)


@dataclass(frozen=True)
class Row:
    """Each function takes the inputs, with the library as `xp`. PyTorch's is by default `run`."""

    name: str
    target: float
    run: Callable
    torch: Callable | None = None
    ours: Callable | None = None
    peers: tuple = ("CuPy", "PyTorch")
    #: For results that are not NumPy's, what must hold of them.
    holds: Callable | None = None
    #: Whether a CPU must keep up with NumPy.
    on_cpu: bool = True
    #: In place of `inputs_for`.
    inputs: Callable | None = None


def is_uniform(result, inputs):
    sample = result[:: max(len(result) >> 16, 1)]
    return 0 <= sample.min() <= sample.max() < 1 and abs(sample.std() - 12**-0.5) < 0.03


def is_running_sum(result, inputs):
    """NumPy's own float32 sums stop growing at 2**24."""
    return np.allclose(result, np.cumsum(inputs.x, dtype=np.float64), 0.01)


def is_histogram(result, inputs):
    return np.abs(result - np.histogram(inputs.x, 256, (0, 1))[0]).max() <= inputs.x.size >> 20


def is_order(result, inputs):
    return (np.diff(inputs.x[result]) >= 0).all() and np.bincount(result).max() == 1


ROWS = [
    Row("x + y, 256", 1.0, lambda a: a.small + a.other, peers=("CuPy",), on_cpu=False),
    Row(
        "float(sum(x)), 256", 1.0, lambda a: float(a.xp.sum(a.small)), peers=("CuPy",), on_cpu=False
    ),
    Row("x + y", 1.03, lambda a: a.x + a.y),
    Row("exp(x)", 1.03, lambda a: a.xp.exp(a.x)),
    Row("matrix + row", 1.03, lambda a: a.m + a.row),
    Row("matrix + column", 1.03, lambda a: a.m + a.column),
    Row("x[::2] + y[::2]", 1.03, lambda a: a.x[::2] + a.y[::2]),
    Row("matrix.T + matrix", 1.03, lambda a: a.m.T + a.n),
    Row("sum", 1.05, lambda a: a.x.sum()),
    Row("sum, axis 0", 1.05, lambda a: a.m.sum(0)),
    Row("sum, axis 1", 1.05, lambda a: a.m.sum(1)),
    Row("argmax", 1.05, lambda a: a.x.argmax()),
    Row("argmax, axis 0", 1.05, lambda a: a.m.argmax(0)),
    Row("argmax, axis 1", 1.05, lambda a: a.m.argmax(1)),
    Row("cumulative_sum", 1.1, lambda a: a.x.cumsum(0), holds=is_running_sum),
    Row("x[mask]", 1.1, lambda a: a.x[a.mask]),
    Row(
        "histogram",
        1.1,
        lambda a: a.xp.histogram(a.x, 256, (0, 1))[0],
        lambda a: a.xp.histc(a.x, 256, 0, 1),
        holds=is_histogram,
    ),
    Row(
        "random",
        1.1,
        lambda a: a.rng.random(a.x.shape, dtype="float32"),
        lambda a: a.xp.rand_like(a.x),
        holds=is_uniform,
    ),
    Row("sort", 1.3, lambda a: a.xp.sort(a.x), lambda a: a.x.sort()[0], on_cpu=False),
    Row("argsort", 1.3, lambda a: a.xp.argsort(a.x), holds=is_order, on_cpu=False),
    Row(
        "fused chain of five",
        0.35,
        lambda a: chain(a.xp, a.x, a.y),
        ours=lambda a: fused_chain(xp, a.x, a.y),
        peers=("CuPy",),
    ),
    Row(
        "fused softmax",
        1.0,
        lambda a: softmax(a.xp, a.m),
        lambda a: a.xp.softmax(a.m, -1),
        lambda a: fused_softmax(xp, a.m),
        peers=("PyTorch",),
    ),
]


def namespace(library):
    """`library` is "NumPy", a peer's name, or the URI of one of our devices."""
    if library == "NumPy":
        module, convert, wait = np, np.asarray, lambda: None
    elif library == "CuPy":
        module = importlib.import_module("cupy")
        convert, wait = module.asarray, module.cuda.Device().synchronize
    elif library == "PyTorch":
        module = importlib.import_module("torch")
        convert, wait = lambda x: module.from_numpy(x).cuda(), module.cuda.synchronize
    else:
        module, convert, wait = xp, functools.partial(hal.array, device=library), hal.synchronize
    return SimpleNamespace(xp=module, convert=convert, wait=wait)


@functools.cache
def inputs_for(library, side):
    a = namespace(library)
    draws = np.random.default_rng(0).random((2, min(PERIOD, side * side)), "float32")
    x, y = (np.resize(each, side * side) for each in draws)
    a.x, a.y, a.mask = map(a.convert, (x, y, y < 0.5))
    a.m, a.n = a.x.reshape(side, side), a.y.reshape(side, side)
    a.row, a.column, a.small, a.other = a.y[:side], a.y[:side, None], a.x[:256], a.y[:256]
    a.rng = None if library == "PyTorch" else a.xp.random.default_rng(0)
    return a


@functools.lru_cache(maxsize=1)
def expected(row, side):
    return row.run(inputs_for("NumPy", side))


def on_host(result):
    if hasattr(result, "cpu"):
        return result.cpu().numpy()
    return result.get() if hasattr(result, "get") else np.asarray(result)


def entry(row, library, side):
    inputs = row.inputs or inputs_for
    a, last = inputs(library, side), [None]
    ours = a.xp is xp
    function = (row.ours if ours else row.torch if library == "PyTorch" else None) or row.run

    def run(count):
        with hal.use(library if ours else hal.device()):
            start = time.perf_counter()
            for _ in range(count):
                last[0] = None
                last[0] = function(a)
            a.wait()
            return time.perf_counter() - start

    def check():
        if not ours:
            return
        result = on_host(last[0])
        if row.holds:
            right = row.holds(result, inputs("NumPy", side))
        else:
            exact = result.dtype.kind != "f"
            right = np.allclose(
                result, expected(row, side), 0 if exact else 1e-4, 0 if exact else 1e-6
            )
        if not right:
            raise AssertionError(f"{row.name} is wrong on {library}")

    return Entry(f"halden {library}" if ours else library, run, check)


def faster(entries):
    def seconds(each):
        each.run(2)
        return min(each.seconds(10) for _ in range(3))

    return min(entries, key=seconds)


def measure(table, device, options):
    driver = hal.device(device).info.driver
    on_gpu = hal.device(device).info.kind in ("discrete", "integrated")
    side = (8192 if on_gpu else 4096) // options.shrink
    beside_cuda = driver == "vulkan" and hal.device(options.device[0]).info.driver == "cuda"
    for row in ROWS:
        name = f"{device}: {row.name}"
        if not table.wants(name):
            continue
        with table.row(name, ImportError):
            if driver == "cuda":
                peer, target = faster([entry(row, each, side) for each in row.peers]), row.target
            elif beside_cuda:
                peer = entry(row, options.device[0], side)
                target = None if row.name.endswith("256") else VULKAN_OVER_CUDA
            else:
                peer, target = entry(row, "NumPy", side), 1.0 if row.on_cpu else None
            table.compare(name, entry(row, device, side), peer, target=target)


def first_call(device, number, side):
    """Prints the seconds that a row takes, once the device has compiled some other kernel."""
    with hal.use(device):
        a, row = inputs_for(device, side), ROWS[number]
        (-a.small).numpy()
        start = time.perf_counter()
        (row.ours or row.run)(a)
        a.wait()
        print(time.perf_counter() - start)


def first_uses(device, options):
    print(f"{device + ': first use':38}{'cold':>10}{'cached':>10}")
    for number, row in enumerate(ROWS):
        if options.only and not any(word.lower() in row.name.lower() for word in options.only):
            continue
        command = [sys.executable, __file__, f"--device={device}", f"--first-call={number}"]
        with tempfile.TemporaryDirectory() as cache:
            # The drivers' own caches would hide part of the cost.
            env = os.environ | {"HALDEN_CACHE_DIR": cache}
            env |= {"CUDA_CACHE_PATH": cache, "__GL_SHADER_DISK_CACHE_PATH": cache}
            times = [float(subprocess.check_output(command, env=env)) for _ in range(2)]
        print(f"{row.name:38}{times[0]:8.2f} s{times[1]:8.2f} s", flush=True)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--device", action="append", help="may be repeated (default: the best)")
    parser.add_argument("--shrink", type=int, default=1, help="divides the side of the matrices")
    parser.add_argument("--first-use", action="store_true", help="time first calls instead")
    parser.add_argument("--first-call", type=int, help="what --first-use runs for a row's number")
    options = parser.parse_args()
    options.device = options.device or [hal.device().uri]
    if options.first_call is not None:
        return first_call(options.device[0], options.first_call, 1024)
    if options.first_use:
        for device in options.device:
            first_uses(device, options)
        return None
    table = Table("The array library", options)
    for device in options.device:
        measure(table, device, options)
    table.finish()


if __name__ == "__main__":
    main()

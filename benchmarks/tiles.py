"""Times kernels that compute with vectors, rows and tiles, with checks on.

On an NVIDIA GPU, through CUDA or Vulkan, the peers need PyTorch and Triton. On other devices the
peer is NumPy. The bfloat16 rows need ml_dtypes.
"""

import functools
import importlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tile_kernels as kernels
from measure import Entry, Table, argument_parser

import halden as hal

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

#: Inputs repeat this many random values, which is much quicker than drawing them all.
PERIOD = 1_000_003
#: The error allowed in a row of a result, relative to its norm. TF32 would exceed float32's.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}


@dataclass(frozen=True)
class Work:
    """A launch of `kernel(out, *inputs)`, where `out` has `shape` and the first input's dtype.

    `expected` holds the rows `sample` of the result, in float64, with its leading axes merged.
    `out` is filled with `initial` before a launch is checked.
    """

    kernel: hal.Kernel
    inputs: tuple
    shape: tuple
    over: int | tuple
    sample: slice
    expected: np.ndarray
    initial: float = np.nan
    nbytes: int | None = None

    def check(self, rows):
        errors = np.linalg.norm(rows.astype(np.float64) - self.expected, axis=1)
        worst = (errors / np.linalg.norm(self.expected, axis=1)).max()
        if not worst <= TOLERANCES[self.inputs[0].dtype.name]:
            raise AssertionError(f"a row of the result has a relative error of {worst:.2g}")


@functools.cache
def normals(seed):
    return np.random.default_rng(seed).standard_normal(PERIOD, "float32")


def random(seed, shape, dtype="float32"):
    if dtype == "bfloat16":
        dtype = importlib.import_module("ml_dtypes").bfloat16
    return np.resize(normals(seed).astype(dtype), shape)


def sample_of(rows, step=61):
    """It ends at the last row. The step is prime, to reach many places within tiles."""
    return slice((rows - 1) % step, rows, step)


def blocks(extent, tile):
    return -(-extent // tile)


def softmax_of(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


# Workloads


def pull(stars):
    """The last star pulls all the others. It is far away, so that no distance is 0."""
    position, sample = random(1, (stars, 3)), sample_of(stars - 1, 1021)
    position[-1] = 10
    d = position[-1] - position[sample].astype(np.float64)
    expected = d / np.linalg.norm(d, axis=1, keepdims=True) ** 3
    inputs = position, stars - 1
    return Work(kernels.pull, inputs, (stars, 3), stars - 1, sample, expected, 0, 36 * stars)


def n_body(stars):
    position, mass = random(1, (stars, 3)), abs(random(2, stars)) / stars
    sample = sample_of(stars, 4093)
    d = position - position[sample, None].astype(np.float64)
    strength = mass * ((d * d).sum(axis=2) + kernels.SOFTENING) ** -1.5
    expected = (strength[..., None] * d).sum(axis=1)
    return Work(kernels.attract, (position, mass), (stars, 3), stars, sample, expected)


def softmax(rows, width):
    x, sample = random(3, (rows, width)), sample_of(rows)
    expected = softmax_of(x[sample].astype(np.float64))
    return Work(kernels.softmax, (x,), x.shape, rows, sample, expected, nbytes=2 * x.nbytes)


def layer_norm(rows, width):
    x, sample = random(3, (rows, width)), sample_of(rows)
    inputs = x, random(4, width), random(5, width)
    d = x[sample] - x[sample].mean(axis=1, dtype=np.float64, keepdims=True)
    expected = d / np.sqrt(d.var(axis=1, keepdims=True) + kernels.EPSILON) * inputs[1] + inputs[2]
    return Work(kernels.layer_norm, inputs, x.shape, rows, sample, expected, nbytes=2 * x.nbytes)


def transpose(side):
    x, sample, over = random(3, (side, side)), sample_of(side), (blocks(side, 64),) * 2
    expected = x.T[sample].astype(np.float64)
    return Work(kernels.transpose, (x,), x.shape, over, sample, expected, nbytes=2 * x.nbytes)


def product(side, dtype):
    """The result has the dtype of the factors."""
    a, b, sample = random(6, (side, side), dtype), random(7, (side, side), dtype), sample_of(side)
    expected = a[sample].astype(np.float64) @ b.astype(np.float64)
    return Work(kernels.product, (a, b), a.shape, (blocks(side, 128),) * 2, sample, expected)


def attention(heads, length):
    example = importlib.import_module("attention")
    q, k, v = (random(seed, (heads, length, 64), "float16") for seed in (8, 9, 10))
    sample = sample_of(heads * length)
    head, row = np.divmod(np.arange(heads * length)[sample], length)
    expected = [example.attend_with_numpy(q[h, row[head == h]], k[h], v[h]) for h in range(heads)]
    over = heads, blocks(length, example.TILE)
    return Work(example.attend, (q, k, v), q.shape, over, sample, np.concatenate(expected))


# Sides


def ours(work, name="halden"):
    out, queue = hal.empty(work.shape, work.inputs[0].dtype), hal.queue()
    inputs = [hal.array(x) if isinstance(x, np.ndarray) else x for x in work.inputs]
    launch = work.kernel.bind(out, *inputs, over=work.over)

    def run(count):
        for _ in range(count):
            launch()
        queue.synchronize()

    def check():
        queue.fill(out, work.initial)
        launch()
        work.check(out.reshape((-1, work.shape[-1]))[work.sample].numpy())

    return Entry(name, run, check)


def in_scalars(kernel):
    return lambda work: ours(replace(work, kernel=kernel), "halden in scalars")


def on_nvidia(name):
    """A peer in `tile_peers`, which is imported only if a row needs it."""

    def peer(work):
        return getattr(importlib.import_module("tile_peers"), name)(work)

    return peer


def in_numpy(function):
    def peer(work):
        out = np.full(work.shape, np.nan, work.inputs[0].dtype)

        def run(count):
            for _ in range(count):
                function(*work.inputs, out=out)

        return Entry("NumPy", run, lambda: work.check(out[work.sample]))

    return peer


def softmax_in_place(x, out):
    np.exp(np.subtract(x, x.max(axis=1, keepdims=True), out=out), out=out)
    out /= out.sum(axis=1, keepdims=True)


# A row is its name, its workload with that function's arguments, its peer, and its targets.


def gpu_rows(size):
    vectors = {"cuda": 1.02, "vulkan": 1.02}
    stars, many = size(1 << 16), size(1 << 12) ** 2
    yield f"n-body, {stars} stars", (n_body, stars), in_scalars(kernels.attract_in_scalars), vectors
    yield f"n-body, one pulls {many}", (pull, many), in_scalars(kernels.pull_in_scalars), vectors

    side, by_rows = size(8192), {"cuda": 1.1, "vulkan": 1.25}
    square, short = (side, side), (side * side // 100, 100)
    for title, workload, shape, targets in [
        ("softmax", softmax, square, by_rows),
        ("softmax", softmax, short, by_rows),
        ("softmax", softmax, (side, side - 1), {}),
        ("layer norm", layer_norm, square, by_rows),
        ("layer norm", layer_norm, short, by_rows),
    ]:
        name = f"{title}, {shape[0]} x {shape[1]}"
        yield name, (workload, *shape), on_nvidia(workload.__name__), targets
    targets = {"cuda": 1.15, "vulkan": 1.15}
    yield f"transpose, {side}^2", (transpose, side), on_nvidia("memcpy"), targets

    side, half = size(4096), {"cuda": 1.5, "vulkan": 2.0}
    whole = {"float32": {"cuda": 1.3, "vulkan": 1.5}, "float16": half, "bfloat16": half}
    for dtype, targets in whole.items():
        name, work = f"product, {side}^2 {dtype}", (product, side, dtype)
        yield name, work, on_nvidia("cublas"), targets
        yield f"{name}, Triton", work, on_nvidia("triton_product"), {}
    for ragged in (size(4000), side - 1):
        for dtype in ("float32", "float16"):
            yield f"product, {ragged}^2 {dtype}", (product, ragged, dtype), on_nvidia("cublas"), {}
    yield f"attention, 32 heads of {side}", (attention, 32, side), on_nvidia("attention"), {}


def cpu_rows(size):
    stars = size(1 << 12)
    yield f"n-body, {stars} stars", (n_body, stars), in_scalars(kernels.attract_in_scalars), {}
    side = size(4096)
    for shape in [(side, side), (side * side // 100, 100)]:
        yield f"softmax, {shape[0]} x {shape[1]}", (softmax, *shape), in_numpy(softmax_in_place), {}
    for side, targets in [(size(1024), {"cpu": 1.5}), (size(1000), {})]:
        yield f"product, {side}^2 float32", (product, side, "float32"), in_numpy(np.matmul), targets


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(rounds=7, sample=0.02)
    parser.add_argument(
        "--device",
        action="append",
        help="such as cuda, vulkan or cpu; may be repeated (default: the best)",
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide every side by this")
    options = parser.parse_args()
    if not 1 <= options.shrink <= 256:
        parser.error("--shrink must be from 1 to 256")
    devices = [hal.device(name) for name in options.device or [None]]
    table = Table("; ".join(f"{each.info.uri} is {each.info.name}" for each in devices), options)
    build = functools.lru_cache(1)(lambda workload, *arguments: workload(*arguments))
    for device in devices:
        nvidia = device.info.driver == "cuda" or "NVIDIA" in device.info.name
        # A BLAS's threads spin for a while after its last call, and must not slow the other side.
        table.pause = 0 if nvidia else 0.2
        rows = (gpu_rows if nvidia else cpu_rows)(lambda extent: extent // options.shrink)
        for title, workload, peer, targets in rows:
            name = f"{device.info.driver} {title}" if len(devices) > 1 else title
            if not table.wants(name):
                continue
            with table.row(name, ImportError), hal.use(device):
                work, target = build(*workload), targets.get(device.info.driver)
                table.compare(name, ours(work), peer(work), target=target, nbytes=work.nbytes)
    table.finish()


if __name__ == "__main__":
    main()

"""Times products, Fourier transforms, solvers and sorts, beside the libraries' other callers.

On a GPU the peer is CuPy or PyTorch, whichever is faster for the row. So on Vulkan, or with
`?libraries=none`, halden's own kernels stand beside NVIDIA's libraries. Elsewhere it is NumPy.
"""

import functools

import numpy as np
from arrays import Row, entry, faster, namespace
from measure import Table, argument_parser

import halden as hal

#: OpenBLAS's threads spin for about this long after a call, and would slow the other side.
BLAS_PAUSE = 0.2


def row(name, run, *shapes, dtype="float32", peers=("CuPy", "PyTorch"), targets):
    """`run` takes the library and an array for each shape. `targets` is by driver."""

    @functools.lru_cache(maxsize=2)
    def values(shrink):
        rng, found = np.random.default_rng(0), []
        for shape in shapes:
            shape = [max(n // shrink, 2) for n in shape]
            parts = rng.standard_normal((*shape, 2 if dtype.startswith("c") else 1), "float32")
            found.append(parts.view("complex64" if dtype.startswith("c") else "float32")[..., 0])
        if "solve" in name:
            found[0] = found[0] + np.eye(found[0].shape[-1]) * 3 * found[0].shape[-1] ** 0.5
        return [np.ascontiguousarray(each, dtype) for each in found]

    @functools.lru_cache(maxsize=4)
    def inputs(library, shrink):
        a = namespace(library)
        a.given = list(map(a.convert, values(shrink)))
        return a

    def holds(result, a):
        wanted = run(np, *[x.astype(np.result_type(x, "float32")) for x in a.given])
        error = np.linalg.norm((result - wanted).ravel()) / np.linalg.norm(wanted.ravel())
        return error < (2e-3 if dtype == "float16" else 2e-5)

    return Row(
        name, 0, lambda a: run(a.xp, *a.given), None, None, peers, holds, inputs=inputs
    ), targets


def product(xp, a, b):
    return a @ b


def solve(xp, a, b):
    return xp.linalg.solve(a, b)


def rows():
    square, cuda, cpu = (4096, 4096), {"cuda": 1.05}, {"cpu": 1.05}
    transform, untargeted = {"cuda": 1.05, "vulkan": 2.0}, {"cuda": None, "vulkan": None}
    yield row("product, 64²", product, (64, 64), (64, 64), targets=cuda)
    yield row("product, 1024²", product, (1024, 1024), (1024, 1024), targets=cpu)
    yield row("product, 4096²", product, square, square, targets=untargeted | cuda)
    yield row("product, 4096² float16", product, square, square, dtype="float16", targets=cuda)
    yield row("product, 64 of 512²", product, *[(64, 512, 512)] * 2, targets=untargeted)
    yield row(
        "(x * y) @ z, 256²",
        lambda xp, x, y, z: (x * y) @ z,
        *[(256, 256)] * 3,
        peers=("CuPy",),
        targets={"cuda": 1.0, "cpu": None},
    )
    for name, shape, targets in (
        ("FFT, 2²⁰", (1 << 20,), transform | cpu),
        ("FFT, 256³", (256, 256, 256), transform),
        ("FFT, 1000²", (1000, 1000), untargeted | {"cpu": None}),
        ("FFT, 1,000,003", (1_000_003,), untargeted),
    ):
        yield row(name, lambda xp, x: xp.fft.fftn(x), shape, dtype="complex64", targets=targets)
    yield row("real FFT, 2²⁴", lambda xp, x: xp.fft.rfft(x), (1 << 24,), targets=untargeted)
    yield row("solve, 1024²", solve, (1024, 1024), (1024,), targets={"cpu": None})
    yield row("solve, 4096²", solve, square, (4096,), targets=cuda)
    yield row("solve, 10⁵ of 8²", solve, (10**5, 8, 8), (10**5, 8, 2), targets={"cuda": None})
    yield row("sort, 2²⁴", lambda xp, x: xp.sort(x), (1 << 24,), targets=cpu)


def measure(table, device, shrink):
    info = hal.device(device).info
    on_gpu = info.kind in ("discrete", "integrated")
    table.pause = 0 if on_gpu or shrink > 1 else BLAS_PAUSE
    for each, targets in rows():
        name, kind = f"{device}: {each.name}", info.driver if on_gpu else "cpu"
        if kind not in targets or not table.wants(name):
            continue
        with table.row(name, ImportError):
            peer = faster([entry(each, p, shrink) for p in (each.peers if on_gpu else ["NumPy"])])
            target = None if "libraries=" in device else targets[kind]
            table.compare(name, entry(each, device, shrink), peer, target=target)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--device", action="append", help="may be repeated (default: the best)")
    parser.add_argument("--shrink", type=int, default=1, help="divides the length of each axis")
    options = parser.parse_args()
    table = Table("Products, transforms and solvers", options)
    for device in options.device or [hal.device().uri]:
        measure(table, device, options.shrink)
    table.finish()


if __name__ == "__main__":
    main()

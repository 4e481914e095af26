"""Workloads that are bound by float32 math: their kernels, the same in CUDA C++, and checks."""

import functools

import numpy as np

import halden as hal

STARS = 1 << 17
SOFTENING = 0.01
WALKERS, STEPS = 1 << 20, 256


def attract(force, position, mass):
    i = hal.global_id(0)
    x, y, z = position[0, i], position[1, i], position[2, i]
    fx = fy = fz = np.float32(0)
    for j in range(len(mass)):
        dx, dy, dz = position[0, j] - x, position[1, j] - y, position[2, j] - z
        square = dx * dx + dy * dy + dz * dz + SOFTENING
        strength = mass[j] / (square * np.sqrt(square))
        fx, fy, fz = fx + strength * dx, fy + strength * dy, fz + strength * dz
    force[0, i], force[1, i], force[2, i] = fx, fy, fz


def settle(value, drive):
    """A step of an iteration that converges, so that errors do not grow."""
    return drive + 0.25 * np.sin(value) * np.exp(-value) + 0.25 * np.log(1 + value) / (2 + value)


def iterate(out, drives):
    i = hal.global_id(0)
    value = drive = drives[i]
    for _ in range(STEPS):
        value = settle(value, drive)
    out[i] = value


CUDA_SOURCE = f"""
extern "C" __global__ void attract(float* force, const float* position, const float* mass, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const float *xs = position, *ys = position + n, *zs = position + 2 * n;
    float x = xs[i], y = ys[i], z = zs[i], fx = 0, fy = 0, fz = 0;
    for (int j = 0; j < n; ++j) {{
        float dx = xs[j] - x, dy = ys[j] - y, dz = zs[j] - z;
        float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + {SOFTENING}f);
        float strength = mass[j] * inverse * inverse * inverse;
        fx += strength * dx, fy += strength * dy, fz += strength * dz;
    }}
    force[i] = fx, force[n + i] = fy, force[2 * n + i] = fz;
}}

extern "C" __global__ void iterate(float* out, const float* drives, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float drive = drives[i], value = drive;
    for (int step = 0; step < {STEPS}; ++step)
        value = drive + 0.25f * __sinf(value) * __expf(-value)
            + __fdividef(0.25f * __logf(1 + value), 2 + value);
    out[i] = value;
}}
"""


# A case gives the function, its arrays, of which the first is the result, and a check of that.


@functools.cache
def n_body():
    random = np.random.default_rng(7)
    position = random.standard_normal((3, STARS), "float32")
    mass = random.random(STARS, "float32") / STARS
    chosen = [0, *random.integers(0, STARS, 30), STARS - 1]
    offsets = position[:, None, :].astype("float64") - position[:, chosen, None]
    expected = (mass * offsets * ((offsets**2).sum(axis=0) + SOFTENING) ** -1.5).sum(axis=2)

    def check(force):
        np.testing.assert_allclose(force[:, chosen], expected, atol=2e-5)

    return attract, (np.zeros_like(position), position, mass), check


@functools.cache
def elementary():
    drives = np.random.default_rng(8).random(WALKERS, "float32")
    expected = drives.astype("float64")
    for _ in range(20):
        expected = settle(expected, drives)
    check = functools.partial(np.testing.assert_allclose, desired=expected, atol=5e-6)
    return iterate, (np.zeros_like(drives), drives), check


def workload(case, fast_math):
    """A launch on the current queue, and a check of its result."""
    function, arrays, check = case()
    arguments = list(map(hal.array, arrays))
    launch = hal.kernel(function, fast_math=fast_math).bind(*arguments, over=arrays[0].shape[-1])
    return launch, lambda: check(arguments[0].numpy())


#: Each row's name, case, and whether it has `fast_math`.
ROWS = [
    (f"{title}{', fast_math' * fast_math}", case, fast_math)
    for title, case in (("n-body, 2^17", n_body), ("sin, exp, log and /", elementary))
    for fast_math in (False, True)
]

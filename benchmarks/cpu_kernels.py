"""The portable kernels that `cpu.py` times, with their bounds checks on."""

import numpy as np

import halden as hal

GROUP = 256
TILE = 16


@hal.kernel
def saxpy(y, x, a):
    i = hal.global_id(0)
    y[i] += a * x[i]


@hal.kernel
def stencil(out, u):
    i, j = hal.global_id(0), hal.global_id(1)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@hal.kernel
def wave(y, x):
    i = hal.global_id(0)
    y[i] = np.sin(x[i]) * np.exp(-x[i])


@hal.kernel
def group_sums(sums, x):
    partial = hal.shared(GROUP, np.float32)
    me = hal.local_id(0)
    partial[me] = x[hal.global_id(0)]
    hal.barrier()
    half = GROUP // 2
    while half > 0:
        if me < half:
            partial[me] += partial[me + half]
        hal.barrier()
        half //= 2
    if me == 0:
        sums[hal.group_id(0)] = partial[0]


@hal.kernel
def matmul(c, a, b):
    left = hal.shared((TILE, TILE), np.float32)
    right = hal.shared((TILE, TILE), np.float32)
    y, x = hal.local_id(0), hal.local_id(1)
    row, column = hal.global_id(0), hal.global_id(1)
    total = np.float32(0)
    for tile in range(a.shape[1] // TILE):
        left[y, x] = a[row, tile * TILE + x]
        right[y, x] = b[tile * TILE + y, column]
        hal.barrier()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        hal.barrier()
    c[row, column] = total


@hal.kernel
def increment(counts):
    counts[hal.global_id(0)] += 1


@hal.kernel
def brighten(out, x):
    i, j = hal.global_id(0), hal.global_id(1)
    out[i, j] = 2 * x[i, j] + 1


@hal.kernel
def scale_columns(out, x, weights):
    i, j = hal.global_id(0), hal.global_id(1)
    out[i, j] = weights[j] * x[i, j]


@hal.kernel
def payoffs(means, seed, steps):
    i = hal.global_id(0)
    rng = hal.Random(seed, i)
    total = 0.0
    for _ in range(steps):
        total += max(np.exp(rng.standard_normal(means.dtype)) - 1, 0)
    means[i] = total / steps


@hal.kernel
def row_sums(sums, a):
    i = hal.global_id(0)
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += a[i, k]
    sums[i] = total


@hal.kernel
def histogram(counts, bins):
    hal.atomic_add(counts, bins[hal.global_id(0)], 1)

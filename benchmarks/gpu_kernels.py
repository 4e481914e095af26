"""The kernels of the GPU benchmarks: plain portable Python, and the same in CUDA C++."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import halden as hal

GROUP = 256
PER_ITEM = 16
TILE = 16


@hal.kernel
def saxpy(y, x, a):
    i = hal.global_id(0)
    y[i] += a * x[i]


class Operands(NamedTuple):
    y: hal.Array
    x: hal.Array
    w: hal.Array
    a: float


@dataclass
class OperandFields:
    y: hal.Array
    x: hal.Array
    w: hal.Array
    a: float


@hal.kernel
def weighted(y, x, w, a):
    i = hal.global_id(0)
    y[i] += a * w[i] * x[i]


@hal.kernel
def weighted_record(r):
    i = hal.global_id(0)
    r.y[i] += r.a * r.w[i] * r.x[i]


class Weighted:
    def __init__(self, y, x, w, a):
        self.y, self.x, self.w, self.a = y, x, w, a

    @hal.kernel
    def step(self):
        i = hal.global_id(0)
        self.y[i] += self.a * self.w[i] * self.x[i]


@hal.kernel
def copy(dst, src):
    i = hal.global_id(0)
    dst[i] = src[i]


@hal.kernel
def triad(a, b, c, scale):
    i = hal.global_id(0)
    a[i] = b[i] + scale * c[i]


@hal.kernel
def stencil(dst, src):
    i, j = hal.global_id(0) + 1, hal.global_id(1) + 1
    around = src[i - 1, j] + src[i + 1, j] + src[i, j - 1] + src[i, j + 1]
    dst[i, j] = 0.5 * src[i, j] + 0.125 * around


@hal.kernel
def sum_blocks(sums, values):
    item, group = hal.local_id(0), hal.group_id(0)
    partial = hal.shared(GROUP, np.float32)
    total = np.float32(0)
    for turn in range(PER_ITEM):
        i = (group * PER_ITEM + turn) * GROUP + item
        if i < len(values):
            total += values[i]
    partial[item] = total
    hal.barrier()
    step = GROUP // 2
    while step > 0:
        if item < step:
            partial[item] += partial[item + step]
        hal.barrier()
        step //= 2
    if item == 0:
        sums[group] = partial[0]


@hal.kernel
def multiply_tiles(c, a, b):
    row, column = hal.global_id(0), hal.global_id(1)
    i, j = hal.local_id(0), hal.local_id(1)
    a_tile = hal.shared((TILE, TILE), np.float32)
    b_tile = hal.shared((TILE, TILE), np.float32)
    total = np.float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[i, j] = a[row, start + j]
        b_tile[i, j] = b[start + i, column]
        hal.barrier()
        for k in range(TILE):
            total += a_tile[i, k] * b_tile[k, j]
        hal.barrier()
    c[row, column] = total


CUDA_SOURCE = f"""
constexpr int GROUP = {GROUP}, PER_ITEM = {PER_ITEM}, TILE = {TILE};

extern "C" __global__ void saxpy(float* y, const float* x, float a, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}}

extern "C" __global__ void checked_saxpy(
    float* y, long ny, const float* x, long nx, double a, long n, int* failed) {{
    long i = (long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    if (i < ny && i < nx) y[i] += (float)a * x[i];
    else *failed = 1;
}}

extern "C" __global__ void sum_blocks(float* sums, const float* values, int n) {{
    __shared__ float partial[GROUP];
    int item = threadIdx.x;
    float total = 0;
    for (int turn = 0; turn < PER_ITEM; ++turn) {{
        int i = (blockIdx.x * PER_ITEM + turn) * GROUP + item;
        if (i < n) total += values[i];
    }}
    partial[item] = total;
    __syncthreads();
    for (int step = GROUP / 2; step > 0; step /= 2) {{
        if (item < step) partial[item] += partial[item + step];
        __syncthreads();
    }}
    if (item == 0) sums[blockIdx.x] = partial[0];
}}

extern "C" __global__ void multiply_tiles(float* c, const float* a, const float* b, int n) {{
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int i = threadIdx.y, j = threadIdx.x;
    int row = blockIdx.y * TILE + i, column = blockIdx.x * TILE + j;
    float total = 0;
    for (int start = 0; start < n; start += TILE) {{
        a_tile[i][j] = a[row * n + start + j];
        b_tile[i][j] = b[(start + i) * n + column];
        __syncthreads();
        for (int k = 0; k < TILE; ++k) total += a_tile[i][k] * b_tile[k][j];
        __syncthreads();
    }}
    c[row * n + column] = total;
}}
"""

#: Large inputs repeat this many random values, so that the host knows each of them.
PERIOD = 100_003


@hal.kernel
def repeat(dst, values):
    i = hal.global_id(0)
    dst[i] = values[i % PERIOD]


@hal.kernel
def count_differences(count, array, values, start, margin, width):
    """Compares all but `margin` elements at either end of each row with the repeated values."""
    i = start + hal.global_id(0)
    if margin <= i % width < width - margin and array[i] != values[i % PERIOD]:
        hal.atomic_add(count, 0, 1)

"""Kernels of the shapes that users write."""

import numpy as np

import halden as hal

TILE = 4
GROUP = 8


def triad(out, a, b, scale):
    i = hal.global_id(0)
    out[i] = a[i] + scale * b[i]


def guarded(out, a, n):
    i = hal.global_id(0)
    if i < n:
        out[i] = a[i]


def shifted(out, a, shift):
    i = hal.global_id(0)
    out[i] = a[i + shift]


def strided(out, a, step, start):
    i = hal.global_id(0)
    out[i] = a[start + i * step]


def backwards(out, a):
    i = hal.global_id(0)
    out[i] = a[-1 - i] + a[len(a) - 1 - i] + a[-1]


def pairs(out, a):
    i = hal.global_id(0)
    out[i] = a[2 * i] - a[2 * i + 1] + a[i // 2]


def joined(out, a, b):
    i = hal.global_id(0)
    out[i] = a[i] if i < len(a) else b[i - len(a)]


def optional(out, a, b, wanted):
    i = hal.global_id(0)
    total = a[i]
    if wanted:
        total += b[i]
    out[i] = total


def gather(out, a, where):
    i = hal.global_id(0)
    out[i] = a[where[i]]


def write_then_gather(out, a, where):
    i = hal.global_id(0)
    out[i] = 1
    if where[i] == 3:
        return
    out[i] += a[where[i]]


def histogram(counts, where):
    hal.atomic_add(counts, where[hal.global_id(0)], 1)


def window(out, a, radius):
    i = hal.global_id(0)
    total = np.float32(0)
    for k in range(-radius, radius + 1):
        if 0 <= i + k < len(a):
            total += a[i + k]
    out[i] = total


def ragged(out, a, starts):
    i = hal.global_id(0)
    total = np.float32(0)
    for k in range(starts[i], starts[i + 1]):
        total += a[k]
    out[i] = total


def all_pairs(out, a):
    i = hal.global_id(0)
    total = np.float32(0)
    for j in range(len(out)):
        if j != i:
            total += a[j] - a[i]
    out[i] = total


def copy2(out, a):
    i, j = hal.global_id()
    out[i, j] = a[i, j]


def transpose(out, a):
    i, j = hal.global_id()
    out[i, j] = a[j, i]


def stencil(out, u):
    i, j = hal.global_id()
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]


def stencil_returning(out, u):
    i, j = hal.global_id()
    n, m = u.shape
    if i == 0 or j == 0 or i == n - 1 or j == m - 1:
        out[i, j] = u[i, j]
        return
    out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


def stencil_clamped(out, u):
    i, j = hal.global_id()
    n, m = u.shape
    across = u[i, max(j - 1, 0)] + u[i, min(j + 1, m - 1)]
    out[i, j] = u[max(i - 1, 0), j] + u[min(i + 1, n - 1), j] + across


def stencil_periodic(out, u):
    i, j = hal.global_id()
    n, m = u.shape
    across = u[i, (j - 1 + m) % m] + u[i, (j + 1) % m]
    out[i, j] = u[(i - 1) % n, j] + u[(i + 1) % n, j] + across


def stencil_wrapping(out, u):
    i, j = hal.global_id()
    out[i, j] = u[i - 1, j] + u[i, j - 1]


def flat(out, a, width):
    i, j = hal.global_id()
    out[i * width + j] = a[i * width + j]


def matmul(c, a, b):
    i, j = hal.global_id()
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    c[i, j] = total


def copy_any(out, a):
    place = hal.global_id()
    out[place] += a[place]


def tree_sum(out, a):
    t, i = hal.local_id(0), hal.global_id(0)
    cells = hal.shared(GROUP, np.float32)
    cells[t] = a[i] if i < len(a) else 0
    hal.barrier()
    half = GROUP // 2
    while half > 0:
        if t < half:
            cells[t] += cells[t + half]
        hal.barrier()
        half //= 2
    if t == 0:
        out[hal.group_id(0)] = cells[0]


def striding_sum(out, a, n):
    total = np.float32(0)
    for i in range(hal.global_id(0), n, hal.group_count(0) * hal.group_size(0)):
        total += a[i]
    total = hal.subgroup_add(total)
    if hal.subgroup_lane() == 0:
        hal.atomic_add(out, 0, total)


def striding_while(out, a):
    i = hal.global_id(0)
    while i < len(a):
        out[i] = a[i]
        i += hal.group_count(0) * hal.group_size(0)


def scan(out, a):
    t, i = hal.local_id(0), hal.global_id(0)
    cells = hal.shared(GROUP, np.float32)
    cells[t] = a[i]
    reach = 1
    while reach < GROUP:
        hal.barrier()
        before = cells[t - reach] if t >= reach else np.float32(0)
        hal.barrier()
        cells[t] += before
        reach *= 2
    out[i] = cells[t]


def tiled_matmul(c, a, b):
    y, x = hal.local_id()
    row, column = hal.global_id()
    left, right = hal.shared((TILE, TILE), np.float32), hal.shared((TILE, TILE), np.float32)
    total = np.float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0
        right[y, x] = b[start + y, column] if start + y < len(b) and column < b.shape[1] else 0
        hal.barrier()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        hal.barrier()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


def group_gather(out, a, where):
    t, i = hal.local_id(0), hal.global_id(0)
    cells = hal.shared(GROUP, np.float32)
    for turn in range(3):
        cells[t] = a[where[i] + turn]
        hal.barrier()
        out[i] += cells[where[i] - turn]
        hal.barrier()
    if t % 2:
        return
    out[i] += a[where[i] + 3]


def until_settled(out, a, step):
    """A failed item would leave the loop's condition true for ever."""
    t, i = hal.local_id(0), hal.global_id(0)
    left = hal.shared(1, np.int64)
    if t == 0:
        left[0] = 5
    hal.barrier()
    while left[0] > 0:
        hal.barrier()
        if t == 0:
            assert step > 0
            left[0] -= step
        out[i] += a[i]
        hal.barrier()

"""The kernels of `tiles.py`, which compute with whole arrays, and two of them in scalars."""

import numpy as np

import halden as hal

SOFTENING = 0.01
EPSILON = 1e-5


@hal.kernel
def pull(force, position, j):
    i = hal.global_id(0)
    d = position[j] - position[i]
    force[i] += d / np.linalg.norm(d) ** 3


@hal.kernel
def pull_in_scalars(force, position, j):
    i = hal.global_id(0)
    dx = position[j, 0] - position[i, 0]
    dy = position[j, 1] - position[i, 1]
    dz = position[j, 2] - position[i, 2]
    cube = np.sqrt(dx * dx + dy * dy + dz * dz) ** 3
    fx, fy, fz = force[i, 0] + dx / cube, force[i, 1] + dy / cube, force[i, 2] + dz / cube
    force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@hal.kernel
def attract(force, position, mass):
    i = hal.global_id(0)
    here = position[i].copy()
    total = np.zeros(3, np.float32)
    for j in range(len(mass)):
        d = position[j] - here
        square = d @ d + SOFTENING
        total += mass[j] / (square * np.sqrt(square)) * d
    force[i] = total


@hal.kernel
def attract_in_scalars(force, position, mass):
    i = hal.global_id(0)
    x, y, z = position[i, 0], position[i, 1], position[i, 2]
    fx = fy = fz = np.float32(0)
    for j in range(len(mass)):
        dx, dy, dz = position[j, 0] - x, position[j, 1] - y, position[j, 2] - z
        square = dx * dx + dy * dy + dz * dz + SOFTENING
        strength = mass[j] / (square * np.sqrt(square))
        fx, fy, fz = fx + strength * dx, fy + strength * dy, fz + strength * dz
    force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@hal.kernel
def softmax(out, x):
    i = hal.global_id(0)
    e = np.exp(x[i] - x[i].max())
    out[i] = e / e.sum()


@hal.kernel
def layer_norm(out, x, weight, bias):
    i = hal.global_id(0)
    d = x[i] - x[i].mean()
    out[i] = d / np.sqrt((d * d).mean() + EPSILON) * weight + bias


@hal.kernel
def transpose(out, x):
    i, j = hal.global_id()
    hal.store(out, (64 * j, 64 * i), hal.load(x, (64 * i, 64 * j), (64, 64)).T)


@hal.kernel
def product(c, a, b):
    i, j = hal.global_id()
    total = np.zeros((128, 128), np.float32)
    for k in range(0, a.shape[1], 64):
        left = hal.load(a, (128 * i, k), (128, 64))
        right = hal.load(b, (k, 128 * j), (64, 128))
        total += np.matmul(left, right, dtype=np.float32)
    hal.store(c, (128 * i, 128 * j), total)

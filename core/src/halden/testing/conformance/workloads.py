"""The data and kernels that the runtime's tests share. Each further kernel costs a compile."""

import numpy as np

import halden as hal

KIB = 1 << 10
MIB = 1 << 20
#: Seconds allowed for something that must happen.
PATIENCE = 60


@hal.kernel
def affine(dst, src, scale, offset):
    i = hal.global_id(0)
    dst[i] = src[i] * scale + offset


@hal.kernel
def spin(data, rounds, zero):
    """Takes time and counts as a write, but changes nothing: xorshift never reaches zero."""
    state = np.uint32(data[0]) | 1
    for _ in range(rounds):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    if state == zero:
        data[0] = 0


def noise(nbytes, seed=0):
    return np.random.default_rng([seed, nbytes]).integers(0, 256, nbytes, np.uint8)


def ints(count=64, start=0):
    return hal.array(np.arange(start, start + count, dtype="int32"))


def as_bytes(buffer):
    return buffer.view("uint8", (buffer.nbytes,))


def upload(device, data, memory="device"):
    """A new buffer that holds `data`."""
    buffer = device.allocator.allocate(data.nbytes, memory=memory)
    as_bytes(buffer).copy_from(data)
    return buffer


def assert_holds(actual, expected):
    """Compares an array, or a buffer's bytes, with NumPy values or one repeated value."""
    array = as_bytes(actual) if isinstance(actual, hal.Buffer) else actual
    np.testing.assert_array_equal(array.numpy(timeout=PATIENCE), expected)

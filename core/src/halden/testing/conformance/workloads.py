"""The data and kernels that the runtime's tests share. Each further kernel costs a compile."""

import numpy as np

import halden as hal

KIB = 1 << 10
MIB = 1 << 20
#: Seconds allowed for something that must happen.
PATIENCE = 60
#: Some devices stop a work item after 65,535 rounds of its loops.
ROUNDS_A_LAUNCH = 1 << 15
#: These launches leave room for a test's own commands among the 512 that a stream must take.
MAX_ROUNDS = 256 * ROUNDS_A_LAUNCH


@hal.kernel
def affine(dst, src, scale, offset):
    i = hal.global_id(0)
    dst[i] = src[i] * scale + offset


def _xorshift(state):
    state ^= state << 13
    state ^= state >> 17
    return state ^ state << 5


def _four_xorshifts(state):
    return _xorshift(_xorshift(_xorshift(_xorshift(state))))


@hal.kernel
def spin(data, rounds, zero):
    """Takes time and counts as a write, but changes nothing: xorshift never reaches zero."""
    state = np.uint32(data[0]) | 1
    for _ in range(rounds):
        # Long rounds let a few launches keep a fast device busy for a tenth of a second.
        state = _four_xorshifts(_four_xorshifts(_four_xorshifts(_four_xorshifts(state))))
    if state == zero:
        data[0] = 0


def split_rounds(rounds):
    """The rounds of each launch of `spin` that together make so many."""
    whole, rest = divmod(rounds, ROUNDS_A_LAUNCH)
    return [ROUNDS_A_LAUNCH] * whole + [rest] * bool(rest)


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

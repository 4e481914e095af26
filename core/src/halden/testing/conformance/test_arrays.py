"""Arrays of every type and layout reach the device and come back with their values."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import MIB, affine, assert_holds, ints, noise

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
LAYOUTS = {
    "whole": lambda a: a,
    "one plane": lambda a: a[1],
    "transposed": lambda a: a.T,
    "inner block": lambda a: a[1:3, 1:-1, 2:],
    "stepped": lambda a: a[::2, :, 1::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "column": lambda a: a[:, 2, 3],
    "no axes": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, 2:2],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def block(dtype="int32", seed=0):
    """Random bits, so floats include subnormals and NaNs with payloads."""
    bits = noise(120 * np.dtype(dtype).itemsize, seed)
    return (bits % 2 if dtype == "bool" else bits).view(dtype).reshape(4, 5, 6)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_and_host_layout_round_trips_bit_for_bit(device, dtype):
    for layout in LAYOUTS.values():
        host = layout(block(dtype))
        array = hal.array(host)
        assert (array.shape, array.dtype, array.size) == (host.shape, host.dtype, host.size)
        assert_identical(array.numpy(), host)


@pytest.mark.parametrize("dtype", DTYPES)
def test_full_and_zeros_of_every_type(device, dtype):
    value = block(dtype).max() if np.dtype(dtype).kind in "biu" else -1.5
    assert_identical(hal.full((3, 7), value, dtype).numpy(), np.full((3, 7), value, dtype))
    assert_identical(hal.zeros((3, 7), dtype).numpy(), np.zeros((3, 7), dtype))


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(np.broadcast_to(np.arange(3), (4, 3)), id="broadcast"),
        pytest.param(np.arange(5, dtype=">i4"), id="big-endian"),
        pytest.param(np.frombuffer(bytes(range(17)), "int32", offset=1), id="unaligned, read-only"),
        pytest.param(np.asfortranarray(block()), id="Fortran order"),
    ],
)
def test_unusual_host_arrays_keep_their_values(device, host):
    assert_holds(hal.array(host), host)


@each_layout
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_view_downloads_its_own_elements(device, layout, dtype):
    assert_identical(layout(hal.array(block(dtype))).numpy(), layout(block(dtype)))


@each_layout
def test_a_download_into_a_host_view_spares_its_neighbours(device, layout):
    actual, expected = block(), block()
    layout(expected)[...] = layout(block(seed=1))
    hal.array(layout(block(seed=1))).numpy(out=layout(actual))
    assert_identical(actual, expected)


@each_layout
@pytest.mark.parametrize("verb", ["upload", "copy", "fill"])
def test_a_write_to_a_view_spares_its_neighbours(device, layout, verb):
    array, expected, values = hal.array(block()), block(), layout(block(seed=1))
    if verb == "fill":
        values = 7
        hal.queue().fill(layout(array), values)
    else:
        layout(array).copy_from(values if verb == "upload" else hal.array(values))
    layout(expected)[...] = values
    assert_identical(array.numpy(), expected)


def test_a_reshaped_array_shares_its_elements(device):
    array = ints(24)
    hal.queue().fill(array.reshape((4, 6))[1], -1)
    assert_holds(array, [*range(6), *[-1] * 6, *range(12, 24)])


def test_a_download_is_a_copy(device):
    array = ints()
    first = array.numpy()
    hal.queue().fill(array, 1)
    array.numpy()[:] = 2
    assert_holds(array, 1)
    np.testing.assert_array_equal(first, np.arange(64))


def test_a_large_array_round_trips(device):
    host = noise(20 * MIB + 13)
    assert_identical(hal.array(host).numpy(), host)


def test_a_kernel_takes_numpy_arrays_and_finishes_before_it_returns(device):
    host = np.zeros(66, "int32")
    source = np.frombuffer(np.arange(64, dtype="int32").tobytes(), "int32")
    affine(host[1:-1], source, 2, 1, over=64)
    np.testing.assert_array_equal(host, [0, *range(1, 128, 2), 0])


def test_read_only_host_memory_is_never_written(device):
    storage = bytes(256)
    read_only = np.frombuffer(storage, "int32")
    with pytest.raises(ValueError, match="read-only"):
        ints().numpy(out=read_only)
    with pytest.raises(ValueError, match="read-only"):
        affine(read_only, ints(), 1, 1, over=64)
    hal.synchronize()
    assert not any(storage)

"""Indices are Python's, views are NumPy's, and a failed check touches no memory."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, run


@hal.kernel
def move(data, to, source):
    data[to] = data[source] + 100


def between_sentinels():
    whole = hal.array(np.arange(12, dtype="int32"))
    return whole, whole[4:8]


@pytest.mark.parametrize(("to", "source"), [(0, 3), (-1, -4), (-4, -1)])
def test_negative_indices_count_from_the_end(device, to, source):
    whole, view = between_sentinels()
    move(view, to, source, over=1)
    wanted = np.arange(12)
    wanted[4:8][to] = wanted[4:8][source] + 100
    np.testing.assert_array_equal(whole.numpy(), wanted)


@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**32), 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("storing", [False, True])
def test_an_index_out_of_range_raises_and_touches_nothing(device, index, storing):
    whole, view = between_sentinels()
    move(view, *((index, 0) if storing else (0, index)), over=1)
    with pytest.raises(IndexError) as caught:
        hal.synchronize()
    assert caught.value.values == (index, 4)
    np.testing.assert_array_equal(whole.numpy(), np.arange(12))


def test_each_axis_is_checked_by_itself(device):
    @hal.kernel
    def poke(grid, row, column):
        grid[row, column] = 1

    grid = hal.zeros((3, 4), "int32")
    for row, column in [(0, np.uint64(4)), (-4, np.uint64(0)), (0, np.uint64(2**64 - 1))]:
        poke(grid, row, column, over=1)
        with pytest.raises(IndexError):
            hal.synchronize()
    assert not grid.numpy().any()


@hal.kernel
def copy(dst, src):
    i = hal.global_id()
    dst[i] = src[i]


def test_strided_and_reversed_views_of_four_axes(device):
    host = np.arange(4 * 3 * 6 * 5, dtype="int16").reshape(4, 3, 6, 5)
    wanted = host[::-1, 1:, ::2, ::-2].T
    out = hal.zeros((3, 3, 2, 6), "int16")
    copy(out[..., 1:5], hal.array(host)[::-1, 1:, ::2, ::-2].T, over=wanted.shape)
    np.testing.assert_array_equal(out.numpy(), np.pad(wanted, [(0, 0)] * 3 + [(1, 1)]))


def test_a_launch_of_eight_axes_gives_each_item_its_ids(device):
    host = np.arange(2 * 3 * 2 * 2 * 3 * 2, dtype="uint8").reshape(2, 1, 3, 2, 1, 2, 3, 2)
    out = hal.zeros(host.shape, "uint8")
    copy(out, hal.array(host), over=host.shape)
    np.testing.assert_array_equal(out.numpy(), host)


def test_rows_slices_and_arrays_without_axes(device):
    def kernel(out, grid, scale):
        i = hal.global_id(0)
        row = grid[i]
        out[i][0] = row[-1] * scale[()] + len(row) + grid.size + grid.ndim
        for k, value in enumerate(row[i - 2 : 4]):
            out[i, 1] += k * value
        for above, beside in zip(grid[::-1, i], reversed(grid.T[i]), strict=True):
            out[i, 2] += above * beside

    grid = np.arange(30, dtype="int32").reshape(5, 6)
    agrees(kernel, np.zeros((5, 3), "int32"), grid, np.array(3, "int32"), over=5)


def test_unchecked_kernels_still_take_negative_indices(device):
    def kernel(out, x):
        i = hal.global_id(0)
        out[i] = x[i - 1]

    x = np.arange(70, dtype="float32")
    out, _ = run(kernel, np.zeros_like(x), x, over=70, checked=False)
    np.testing.assert_array_equal(out, np.roll(x, 1))


def test_each_item_has_its_own_local_array(device):
    def sort_rows(rows):
        i = hal.global_id(0)
        mine = hal.local(6, rows.dtype)
        for k in range(6):
            value, place = rows[i, k], k
            while place > 0 and mine[place - 1] > value:
                mine[place] = mine[place - 1]
                place -= 1
            mine[place] = value
        for k in range(6):
            rows[i, k] = mine[k]

    rows = np.random.default_rng(0).integers(-99, 99, (70, 6), "int32")
    np.testing.assert_array_equal(run(sort_rows, rows, over=70)[0], np.sort(rows))


@hal.kernel
def look_up(out, table, indices):
    i = hal.global_id(0)
    out[i] = table[indices[i]] if np.int64(indices[i]) < 3 else -1


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_narrow_indices_keep_their_sign(device, dtype):
    out = np.zeros(5, "int32")
    look_up(out, np.array([10, 11, 12, 13], "int32"), np.array([-4, -1, 0, 2, 3], dtype), over=5)
    assert out.tolist() == [10, 13, 10, 12, -1]


def test_numbers_and_tuples_are_broadcast_to_a_part(device):
    def paint(out, image):
        i = hal.global_id(0)
        r, g, b = image[i, 0]
        out[i] = i
        out[i, 1:3] = b, g, r
        out[i, 3:, ::-2] = [r / np.float32(2)]
        out[i, 0, i:i] = 99

    agrees(paint, np.zeros((9, 5, 3), "int16"), np.arange(54, dtype="u1").reshape(9, 2, 3), over=9)


def test_parts_are_copied_to_and_from_scratch_arrays(device):
    def stage(out, x):
        i = hal.global_id(0)
        rows = hal.local((3, 4), "int32")
        rows[:] = x[i]
        rows[1] = x[i, -1:]
        rows[2, 1:] = 0
        out[i] = rows.T

    agrees(stage, np.zeros((9, 4, 3), "int8"), 50 * np.arange(36).reshape(9, 4), over=9)


@pytest.mark.parametrize(("stop", "last", "error"), [(3, 2, ValueError), (2, 256, OverflowError)])
def test_a_failed_store_to_a_part_writes_nothing(device, stop, last, error):
    @hal.kernel
    def write(out, stop, last):
        out[:stop] = 1, last + hal.global_id(0)

    out = hal.zeros(4, "uint8")
    write(out, stop, last, over=1)
    with pytest.raises(error):
        hal.synchronize()
    assert not out.numpy().any()


def test_a_bool_is_one_byte_and_any_but_zero_is_true(device):
    @hal.kernel
    def kernel(flags, numbers):
        i = hal.global_id(0)
        numbers[i] = flags[i]
        flags[i] = not flags[i]

    data, numbers = hal.array(np.array([0, 1, 2, 128, 255, 7], "uint8")), hal.zeros(5, "int32")
    kernel(data.buffer.view("bool"), numbers, over=5)
    assert numbers.numpy().tolist() == [0, 1, 1, 1, 1]
    assert data.numpy().tolist() == [1, 0, 0, 0, 0, 7]

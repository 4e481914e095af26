"""Arithmetic on whole arrays: small ones in a thread's variables, large ones over a group.

The data are mostly small integers, whose sums are exact in any order. Unless a device has matrix
units, its values fit in 16 KiB of shared memory, and also in the local arrays of one thread.
"""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, in_python, run
from halden.testing.conformance.workloads import KIB, MIB, PATIENCE, assert_holds

needs_float16 = pytest.mark.needs(hal.Feature.FLOAT16)


def integers(*shape, dtype="float32", most=4):
    return np.random.default_rng(shape).integers(-most, most + 1, shape).astype(dtype)


@pytest.fixture
def is_emulated(device):
    """Such a device takes seconds to compile each dozen elements that a thread holds."""
    return device.info.kind == "software"


@pytest.fixture
def tile(device, is_emulated):
    """The m, n and k of a product's step."""
    if is_emulated:
        return 16, 8, 16
    has_room = device.limits.shared_memory >= 40 * KIB
    return (
        (128, 128, 64) if has_room and device.backend.tile_support().matrix_units else (32, 32, 16)
    )


def test_small_vectors_and_matrices(device):
    def kernel(force, out, position):
        i = hal.global_id(0)
        a, b = np.zeros(3, np.float32), np.array([1, 2, i], np.float32)
        for j in range(len(position)):
            d = position[j] - position[i]
            if d.any():
                force[i] += d / np.linalg.norm(d) ** 3
                a, b = b, a + np.cross(d, position[i])
        m = np.outer(a, b) + np.eye(3, dtype=np.float32)
        m[i % 3] = a[[2, 0, i % 3]]
        out[i] = np.where(a > 0, m @ position[i], m.T.sum(axis=1)) + np.float32(b.argmax())

    args = integers(19, 3), np.zeros((19, 3), "float32"), integers(19, 3, most=3)
    (force, out, _), wanted = run(kernel, *args, over=19), in_python(kernel, *args, over=19)
    np.testing.assert_allclose(force, wanted[0], 1e-5, 1e-5)
    np.testing.assert_array_equal(out, wanted[1])


def test_rows_of_a_length_that_nothing_divides(is_emulated):
    def kernel(softmax, sums, places, x):
        i = hal.global_id(0)
        e = np.exp(x[i] - x[i].max())
        softmax[i] = e / e.sum()
        sums[i] = np.cumsum(x[i])[::-1] + x[i, : 30 * i].sum()
        places[i] = x[i].argmin(), (x[i] > 0).sum()

    x = integers(3, 67 if is_emulated else 1031)
    x[1, -1], x[2, 40] = -9, np.nan
    args = np.zeros_like(x), np.zeros_like(x), np.zeros((3, 2), "int32"), x
    (softmax, *found), (wanted, *exact) = (each(kernel, *args, over=3) for each in (run, in_python))
    np.testing.assert_allclose(softmax, wanted, 1e-5)
    np.testing.assert_equal(found, exact)


def test_tiles_reach_past_every_edge_and_reduce_along_each_axis(is_emulated):
    m, n = (11, 7) if is_emulated else (33, 24)

    def kernel(transposed, rows, columns, x):
        i, j = hal.global_id()
        top, left = m * i - 5, n * (j - 1) - 2
        tile = hal.load(x, (top, left), (m, n), fill=-7)
        rows[i, j] = tile.sum(axis=1) + tile.argmax(axis=1)
        columns[i, j] = tile.min(axis=0)
        hal.store(transposed[1:-1], (left, top), (tile - tile.max(1, keepdims=True)).T)

    outputs = [(n + 3, m + 4), (2, 3, m), (2, 3, n)]
    blank = [np.full(shape, 99, "int32") for shape in outputs]
    agrees(kernel, *blank, integers(m + 4, n + 2, dtype="int16"), over=(2, 3))


def test_views_alias_and_results_are_copies(device):
    side = 9

    def kernel(out, x, same):
        i = hal.global_id(0)
        value = x[i] + 1
        view, copy = value.T[1:], value.copy()
        view += value[:-1]
        value[i, -1] = copy[-1, i] * 3
        for step in range(i):
            copy = copy.T + value if step else copy[::-1] * 2
        out[i] = copy + value.reshape(-1)[::-1].reshape(side, side)
        x[i, 1:] += same[i, :-1]
        x[i, 0, 0] = same[i, -1, -1]
        x[i] = same[i].T

    x = integers(3, side, side, dtype="int32")
    out, placed, wanted = hal.zeros(x.shape, x.dtype), hal.array(x), np.zeros_like(x)
    hal.kernel(kernel)(out, placed, placed, over=3)
    hal.kernel(kernel).interpret(wanted, x, x, over=3)
    assert_holds(out, wanted)
    assert_holds(placed, x)


def product(c, a, b, tile, flips):
    """An operand that `flips` is given transposed."""
    i, j = hal.global_id()
    m, n, k = tile
    total = np.zeros((m, n), np.float32)
    for at in range(0, len(b.T if flips[1] else b), k):
        left = hal.load(a.T if flips[0] else a, (m * i, at), (m, k))
        right = hal.load(b, (n * j, at), (n, k)).T if flips[1] else hal.load(b, (at, n * j), (k, n))
        total += np.matmul(left, right, dtype=np.float32)
    hal.store(c, (m * i, n * j), total)


def assert_multiplies(kernel, a, b, tile, flips=(False, False), offset=0):
    """The operands begin `offset` elements after an aligned address."""

    def placed(x, flip):
        x = x.T if flip else x
        return hal.array(np.pad(x.ravel(), (offset, 0)))[offset:].reshape(x.shape)

    c = hal.full((len(a), b.shape[1]), np.nan, "float32")
    over = tuple(-(-extent // step) for extent, step in zip(c.shape, tile, strict=False))
    constants = (tuple(map(hal.constant, each)) for each in (tile, flips))
    kernel(c, *map(placed, (a, b), flips), *constants, over=over)
    assert_holds(c, a.astype("float64") @ b.astype("float64"))


@pytest.fixture
def each_way(device, monkeypatch):
    """`for kernel in each_way(function)` has it with the device's matrix units, and without."""

    def kernels(function):
        yield hal.kernel(function)
        if device.backend.tile_support().matrix_units:
            monkeypatch.setenv("HALDEN_MATRIX_UNITS", "0")
            yield hal.kernel(function)

    return kernels


@pytest.mark.parametrize("is_odd", [False, True], ids=["plain tile", "odd tile"])
def test_a_float32_product_keeps_every_bit(tile, is_odd):
    m, n, _ = tile = (13, 6, 7) if is_odd else (*tile[:2], 8)
    a, b = integers(m + 3, 20), integers(20, n + 4)
    # No shorter float holds these.
    a[:, ::2], b[1::2] = integers(m + 3, 10, most=1 << 17), integers(10, n + 4, most=1 << 17)
    assert_multiplies(hal.kernel(product), a, b, tile)


@pytest.mark.parametrize(
    ("dtype", "flips"),
    [pytest.param("float16", (False, False), marks=needs_float16), ("bfloat16", (True, True))],
    ids=["float16", "bfloat16-transposed"],
)
def test_a_product_of_short_floats_is_summed_in_float32(each_way, tile, dtype, flips):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    for kernel in each_way(product):
        # Rows begin at aligned addresses only if `extra` is 8 and the offset is 0.
        for extra, offset in [(8, 0), (8, 1), (3, 0)]:
            m, n, k = tile[0] + extra, tile[1] + extra, 4 * tile[2] + extra
            a, b = integers(m, k, dtype=dtype, most=100), integers(k, n, dtype=dtype, most=100)
            assert_multiplies(kernel, a, b, tile, flips, offset)


@needs_float16
@pytest.mark.large(64 * MIB)
def test_a_product_is_reduced_and_multiplied_again(each_way, tile):
    rows, width = min(tile[0], 64), min(tile[1:])

    def kernel(out, q, k):
        queries = hal.load(q, (0, 0), (rows, width))
        total = np.ones((rows, width), np.float32)
        for j in range(0, len(k), width):
            keys = hal.load(k, (j, 0), (width, width))
            scores = np.matmul(queries, keys.T, dtype=np.float32)
            weights = (scores - scores.max(axis=1, keepdims=True)).astype(np.float16)
            total = total * 2 + np.matmul(weights, keys, dtype=np.float32)
        hal.store(out, (0, 0), total)

    q, k = (integers(n, width, dtype="float16", most=3) for n in (rows - 3, 2 * width + 5))
    wanted = in_python(kernel, np.zeros(q.shape, "float32"), q, k, over=1)[0]
    for each in each_way(kernel):
        out = hal.zeros(q.shape, "float32")
        each(out, hal.array(q), hal.array(k), over=1)
        assert_holds(out, wanted)


def _looked_up(table, keys):
    return table[keys]


@hal.kernel
def look_up(out, table, keys):
    i, j = hal.global_id()
    found = _looked_up(table, keys[i, j])
    total = found.sum(dtype=np.int32)
    assert total >= 0, f"the sum is {total}"
    out[i, j] = found - total


def look_up_arguments():
    keys = integers(2, 3, 70, dtype="int32", most=9)
    table = np.arange(10, dtype="int32")
    wanted = table[keys] - table[keys].sum(-1, keepdims=True)
    return hal.zeros(keys.shape, "int32"), table, keys, wanted


def test_an_error_in_a_large_value_names_the_users_item(device):
    out, table, keys, wanted = look_up_arguments()
    wrong = keys.copy()
    wrong[1, 2, 67] = 10
    look_up(out, hal.array(table), hal.array(wrong), over=(2, 3))
    with pytest.raises(IndexError, match="index 10 is out of bounds") as raised:
        hal.queue().synchronize(timeout=PATIENCE)
    assert raised.value.work_item == (1, 2)
    assert [frame.function for frame in raised.value.frames] == ["look_up", "_looked_up"]

    wrong[:], wrong[0, 1] = 0, 1
    look_up(out, hal.array(-table), hal.array(wrong), over=(2, 3))
    with pytest.raises(AssertionError, match="the sum is -70") as raised:
        hal.queue().synchronize(timeout=PATIENCE)
    assert raised.value.work_item == (0, 1)

    out = hal.zeros(out.shape, "int32")
    look_up(out, hal.array(table), hal.array(keys), over=(2, 3))
    assert_holds(out, wanted)


@pytest.mark.each_command_buffer
def test_large_values_are_recorded_and_replayed(device):
    out, table, keys, wanted = look_up_arguments()
    commands = device.command_buffer()
    slots = commands.slot(out), commands.slot(hal.array(table))
    commands.launch(look_up, *slots, hal.array(keys), over=(2, 3))
    commands.finish()
    for factor in (1, 3):
        out = hal.zeros(out.shape, "int32")
        hal.queue().submit(commands, [out, hal.array(table * factor)])
        assert_holds(out, wanted * factor)

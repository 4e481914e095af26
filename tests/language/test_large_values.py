"""Values that are spread over a group: what its threads must agree on, and what that may cost."""

import numpy as np
import pytest

import halden as hal
from halden.compiler import ir
from halden.compiler.signature import Type
from halden.compiler.tiles import storage
from halden.testing import mock as mocks

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype="float32"):
    return RANDOM.integers(-4, 5, shape).astype(dtype)


def test_a_step_does_not_write_where_other_threads_still_read(agree):
    def suffix_sums(out, x):
        out[:] = np.cumsum(x.sum(axis=0)[::-1])

    agree(suffix_sums, integers(32), integers(8, 32))


@pytest.mark.parametrize("length", [0, 1])
def test_every_thread_sees_a_write_along_an_axis_of_one(agree, length):
    def replace_sum(out, x, n):
        total = x.sum(keepdims=True)
        total[:n] = 7
        if total[0] == 7:
            out[:] = (x * 2)[::-1] + total

    agree(replace_sum, integers(200), integers(200), length)


def test_a_local_array_keeps_its_contents_from_round_to_round(agree):
    def delayed(out, x):
        last = hal.local(100, np.float32)
        for n in range(len(x)):
            out[n] = (x[n] * 2)[::-1]
            if n:
                out[n] += last[::-1]
            last[:] = x[n] + 1
            last[0] = 5

    agree(delayed, integers(3, 100), integers(3, 100))


@pytest.mark.parametrize(
    "update", ["k += 16", "k = r + 16", "k = 48 - r", "s = a[1]", "a[0, 0, k + 16] = 9"]
)
def test_a_product_fetches_ahead_only_what_it_can_foresee(define, agree, update):
    source = f"""
        def f(c, a, b):
            total, k, s = np.zeros((16, 16), np.float32), 0, a[0]
            for r in range(0, 48, 16):
                total += hal.load(s, (0, k + r), (16, 16)) @ hal.load(b, (k, 0), (16, 16))
                {update}
            c[:] = total
    """
    agree(define(source), integers(16, 16), integers(2, 16, 96), integers(64, 16))


@pytest.mark.parametrize("tiles", [mocks.NO_TILES, mocks.PLAIN_TILES, mocks.SWIZZLED_TILES])
@pytest.mark.parametrize("column", [0, 1])
def test_a_product_is_stored_at_any_alignment(mock, tiles, column):
    @hal.kernel
    def product(c, a):
        hal.store(c, (0, column), a @ a)

    mock.backend.tiles = tiles
    a, c = integers(16, 16, dtype="float16"), hal.zeros((16, 18), "float16")
    product(c, hal.array(a), over=1)
    np.testing.assert_array_equal(c.numpy(), np.pad(a @ a, ((0, 0), (column, 2 - column))))
    assert ("+= float16[" in product.ir(c, hal.array(a), over=1)) == bool(tiles.matrix_units)


def test_no_thread_goes_on_after_another_has_failed(mock):
    @hal.kernel
    def gather(out, x, index, n):
        found = x[index]
        if n == 0:
            raise ValueError("Python never comes here")
        out[:] = found

    index = np.zeros(100, "int64")
    index[5] = 1000
    gather(hal.zeros(100), hal.zeros(100), hal.array(index), 0, over=1)
    with pytest.raises(IndexError, match="index 1000 is out of bounds"):
        hal.synchronize()


def test_a_branch_on_memory_takes_one_threads_reading(mock):
    """Arguments may overlap, so another item may be writing one that this kernel only reads."""

    def scale(out, x, flag):
        if flag[0]:
            out[:] = (x * 2)[::-1]

    text = hal.kernel(scale).ir(hal.zeros(100), hal.zeros(100), hal.zeros(1), over=1)
    assert "broadcast" in text


def test_a_huge_product_is_refused_before_it_is_written_out(mock):
    @hal.kernel
    def whole(c, a):
        c[0] = (a @ a.T).sum()

    with pytest.raises(hal.CompileError, match="for each thread, and the limit is 32,768"):
        whole(hal.zeros(1, "float32"), hal.zeros((1 << 16, 16), "float32"), over=1)


def test_code_grows_in_step_with_nested_loops_of_products(mock, define):
    def lines(depth):
        source = "def f(out, x):\n total = x * 2\n"
        for n in range(1, depth + 1):
            source += f"{' ' * n}for i{n} in range(len(out)):\n"
            source += f"{' ' * n} total += hal.load(x, (0, 16 * i{n}), (16, 16)) @ x\n"
        kernel, x = hal.kernel(define(source + " out[:] = total")), hal.zeros((16, 16), "float32")
        return kernel.ir(x, x, over=1).count("\n")

    assert lines(4) < 2.2 * lines(2)


def test_pools_do_not_depend_on_the_order_of_a_steps_arrays():
    """That is the order of a set, which differs between processes."""
    first, second, later = (ir.Scratch(f"array{n}", Type.F32, 8, "shared") for n in range(3))
    body = ir.Barrier(), ir.Return()

    def pools(*together):
        touched = dict(zip(body, (together, [later]), strict=True))
        return storage.pool(body, {first, second, later}, touched.get)

    assert pools(first, second) == pools(second, first)

"""Matrix products, with whole numbers, so that they are exact in any order."""

import asyncio
import threading

import numpy as np
import pytest
from numpy_cases import PATIENCE, assert_same, strided, whole

import halden as hal
import halden.numpy as xp
from halden.testing.trace_file import TraceFile


def test_small_products(device, rng):
    for m, k, n in [(2, 0, 3), *rng.integers(2, 15, (4, 3))]:
        a, b = whole(rng, (m, k)), whole(rng, (k, n))
        assert_same(hal.array(a) @ hal.array(b), a @ b)


def test_small_products_of_other_dtypes(either, rng):
    for left, right in ("?", "?"), ("int8", "int8"), ("float16", "float16"), ("int16", "complex64"):
        a, b = whole(rng, (3, 9), left, 9), whole(rng, (9, 4), right, 9)
        for _ in range(2):
            assert_same(hal.array(a) @ hal.array(b), a @ b)


def test_large_products_with_partial_tiles(either, rng):
    """The second has so few tiles that its sums are cut into parts. The third is a batch."""
    for *rows, k, n in [(61, 301, 131), (17, 8201, 19), (2, 61, 301, 131)]:
        a, b = whole(rng, (*rows, k), bound=9), whole(rng, (n, k), bound=9)
        assert_same(hal.array(a) @ hal.array(b).T, a @ b.T)


def test_vectors_and_batches(either, rng):
    for left, right in [((9,), (9,)), ((4, 9), (9,)), ((9,), (9, 4)), ((2, 1, 4, 9), (3, 9, 5))]:
        a, b = whole(rng, left), whole(rng, right)
        assert_same(xp.matmul(hal.array(a), hal.array(b)), a @ b)


def test_sums_over_chosen_axes(either, rng):
    a, b, axes = whole(rng, (3, 4, 5)), whole(rng, (2, 5, 3)), ((0, 2), (2, 1))
    x, y = hal.array(a), hal.array(b)
    assert_same(xp.tensordot(x, y, axes=axes), np.tensordot(a, b, axes))
    assert_same(x.dot(y), a.dot(b))


def test_a_product_in_place_reads_the_old_values(either, rng):
    a = whole(rng, (6, 6))
    x = before = hal.array(a)
    x @= x
    assert x is before
    assert_same(x, a @ a)


def test_the_first_vector_is_conjugated(either, rng):
    a, b = (whole(rng, 20).view("complex64") for _ in range(2))
    assert_same(xp.vecdot(hal.array(a), hal.array(b)), np.vecdot(a, b))


@pytest.fixture
def with_blas(device):
    if not device.libraries("matmul"):
        pytest.skip("the device has no library for products")


def test_what_blas_can_read_is_not_copied(device, with_blas, rng, tmp_path):
    a, b = (whole(rng, (3, 2, 140, 140), bound=9) for _ in range(2))
    views = [
        lambda a, b: (a[0, 0].T, b[0, 0, 3:].T[:, 2:9]),
        lambda a, b: (a[..., :130], b[0, 1, 5:135]),
        lambda a, b: (a[0, 0], b[:, 1].mT),
        lambda a, b: (a.mT, b),
        lambda a, b: (a[1, 1], b[0, 0, :, 4]),
        lambda a, b: (a[1, 1, :, 2], b),
    ]
    x, y = hal.array(a), hal.array(b)
    with hal.trace(tmp_path / "trace.json", timeout=PATIENCE) as trace:
        products = [xp.matmul(*view(x, y)) for view in views * 2]
    for product, view in zip(products, views * 2, strict=True):
        assert_same(product, np.matmul(*view(a, b)))
    assert [each.category for each in TraceFile(trace.path).slices] == ["library"] * len(products)


def test_other_operands_are_copied_for_it(device, with_blas, rng, tmp_path):
    a, b = whole(rng, (3, 2, 9, 20)), whole(rng, (2, 20, 5))
    pairs = [
        (strided(rng, a), strided(rng, b)),
        (hal.array(a, "int16"), hal.array(b)),
        (hal.array(a.swapaxes(0, 1)).transpose(1, 0, 2, 3), hal.array(b)),
    ]
    with hal.trace(tmp_path / "trace.json", timeout=PATIENCE) as trace:
        for x, y in pairs:
            assert_same(x @ y, a @ b)
    assert len(TraceFile(trace.path).find(category="library")) == len(pairs)
    repeated = xp.broadcast_to(hal.array(b[0, 0]), (20, 5))
    assert_same(hal.array(a) @ repeated, a @ np.broadcast_to(b[0, 0], (20, 5)))


def test_what_is_broadcast_is_never_spelt_out_for_a_library(device, with_blas):
    limit = device.allocator.stats().live + (50 << 20)
    for left, within, right, dtype in [
        ((6000,), (6000, 6000), (6000,), "float32"),
        ((64, 64), (4000, 64, 64), (64, 1), "int8"),
        ((100, 1, 64, 64), (100, 1, 64, 64), (1, 100, 64, 1), "float32"),
    ]:
        x, y = xp.broadcast_to(xp.ones(left, dtype), within), xp.ones(right, "float32")
        device.allocator.limit = limit
        try:
            assert ((x @ y).numpy(timeout=PATIENCE) == within[-1]).all()
        finally:
            device.allocator.limit = None


def test_a_fused_function_may_hold_a_product(cpu, rng):
    a = whole(rng, (20, 20), bound=9)
    for _ in range(2):
        assert_same(hal.fuse(lambda x: (x * x) @ x + x)(hal.array(a)), (a * a) @ a + a)


@pytest.fixture
def stall(device, gate):
    """`stall(x)` queues a write of `x` that does not end until `stall.end()`.

    It keeps the device itself busy if it can, so that not even a library can wait for it.
    """
    ended = threading.Event()

    def wait():
        assert ended.wait(PATIENCE)

    @hal.kernel
    def hold(x):
        hal.hostcall(wait)
        x[0, 0] += 0

    def stall(x):
        if hal.Feature.HOSTCALL in device.features:
            hold(x, over=1)
        else:
            hal.queue().wait(gate, 1)
            hal.queue().call(wait, writes=[x])

    stall.end = lambda: (ended.set(), gate.value or gate.signal(1))
    yield stall
    stall.end()


def chain(x, y, z):
    return (x * y) @ z


def test_a_kernel_and_a_product_make_no_wait_on_the_host(device, rng, stall):
    given = [whole(rng, (256, 256), bound=9) for _ in range(3)]
    x, y, z = map(hal.array, given)
    assert_same(chain(x, y, z), chain(*given))  # A driver may wait when it first loads code.
    stall(x)
    result = chain(x, y, z)
    with pytest.raises(TimeoutError):
        result.numpy(timeout=0.01)
    stall.end()
    assert_same(result, chain(*given))


def test_nor_do_they_in_several_tasks_at_once(device, rng, stall):
    given = [whole(rng, (256, 256), bound=9) for _ in range(3)]
    x, y, z = map(hal.array, given)
    assert_same(chain(x, y, z), chain(*given))
    queued = []

    async def task(number):
        result = chain(x, y, z[:, number:])
        queued.append(hal.queue())
        await hal.queue().synchronize_async(timeout=PATIENCE)
        assert_same(result, chain(*given)[:, number:])

    async def main():
        tasks = [asyncio.create_task(task(number)) for number in range(12)]
        await asyncio.sleep(0)
        assert len(set(queued)) == len(tasks)
        assert hal.Feature.HOSTCALL not in device.features or not any(t.done() for t in tasks)
        stall.end()
        await asyncio.gather(*tasks)

    for number in range(12):
        chain(x, y, z[:, number:])
    hal.synchronize()
    stall(x)
    asyncio.run(main())

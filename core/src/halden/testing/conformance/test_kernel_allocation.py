"""Arrays whose length is known only at run time, which come from the device's heap."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.kernel_oracle import agrees, run
from halden.testing.conformance.workloads import KIB, MIB, PATIENCE

needs_groups = pytest.mark.needs(hal.Feature.GROUPS)
CELL = np.dtype([("id", "uint8"), ("mass", "float32"), ("pair", "int16", (2,))])


@pytest.fixture(autouse=True)
def allocator(device):
    device.allocator.heap_size = MIB
    yield device.allocator
    device.allocator.heap_size = None


@hal.kernel
def mark_both_ends(out, lengths):
    """Gives its number back only if no other item was given either end of its arrays."""
    i = hal.global_id(0)
    first, second = np.empty(lengths[i], np.int32), np.empty(lengths[i], np.int32)
    first[0], first[-1], second[0], second[-1] = i, 2 * i, 3 * i, 5 * i
    out[i] = first[0] + first[-1] + second[0] - second[-1]


def assert_marked(lengths):
    out = hal.zeros(len(lengths), "int32")
    mark_both_ends(out, hal.array(lengths), over=len(lengths))
    np.testing.assert_array_equal(out.numpy(timeout=PATIENCE), np.arange(len(lengths)))


def test_allocation_works_in_branches_loops_and_helpers(device):
    def squares(n):
        made = np.empty(n, np.int64)
        for k in range(n):
            made[k] = k * k
        return made

    def kernel(out):
        i, j = hal.global_id()
        if j == 3:
            return
        values = squares(i + 1) if j % 2 else squares(j + 2)
        for more in range(3):
            longer = squares(len(values) + more)
            for k in range(len(values)):
                longer[k] += values[k]
                if k + more == 5:
                    out[i, j] = -longer[k]
                    return
            values = longer
        out[i, j] = values[-2] + len(np.empty(i - i, np.uint8))

    agrees(kernel, np.zeros((7, 5), "int64"), over=(7, 5))


def test_allocation_takes_any_shape_and_dtype(device):
    def kernel(out, n):
        i = hal.global_id(0)
        flags, cells = np.empty(n, np.bool_), np.empty(n + i, CELL)
        table = np.empty((n, 2, i + 1), np.complex64)
        for k in range(n):
            flags[k], table[k, 1, i], table[k, 0, 0] = k == 1, complex(k, i), 7
            cells[k]["id"], cells[k]["mass"], cells[k]["pair"][1] = k, k / 2, -i
        for k in range(n):
            record = cells[k]["mass"] + cells[k]["id"] + cells[k]["pair"][1]
            out[i, k] = record + flags[k] + table[k, 1, i].real * table[k, 1, i].imag

    agrees(kernel, np.zeros((9, 3), "float32"), 3, over=9)


def test_an_allocation_of_zeros_forgets_what_earlier_items_wrote(device, allocator):
    def kernel(out, n):
        counts = np.zeros(n, np.int32)
        for k in range(n):
            out[hal.global_id(0)] += counts[k]
            counts[k] = 1

    allocator.heap_size = 64 * KIB
    assert not run(kernel, np.zeros(300, "int32"), 3, over=300)[0].any()


@pytest.mark.parametrize(("heap", "items"), [(32 * KIB, 2500), (MIB, 3000)])
def test_allocations_end_with_their_items(device, allocator, heap, items):
    allocator.heap_size = heap
    assert_marked(np.random.default_rng(0).integers(2, 512, items))


@pytest.mark.large(64 * MIB)
@pytest.mark.parametrize("length", [64, MIB // 2])
def test_a_few_allocations_can_fill_the_heap_exactly(device, allocator, length):
    allocator.heap_size = 2 * 4 * length
    assert_marked([length])
    with pytest.raises(MemoryError):
        assert_marked([length + 1])
    allocator.heap_size = 3 * 2 * 4 * length + 96 * KIB * (length < KIB)
    assert_marked([length] * 3)


@pytest.mark.parametrize("length", [MIB, 1 << 36, 1 << 59])
def test_a_failed_allocation_names_its_item_and_the_setting(device, length):
    with pytest.raises(MemoryError, match="HALDEN_HEAP_SIZE") as raised:
        assert_marked([length if i == 77 else 2 for i in range(100)])
    error = raised.value
    assert isinstance(error, hal.KernelError)
    assert error.work_item == (77,)
    assert "np.empty" in error.frames[-1].text
    assert f"{4 * length} bytes" in str(error)
    assert f"{MIB} bytes" in str(error)
    assert_marked([100] * 100)


@pytest.mark.parametrize(
    ("rows", "columns"), [(1 << 32, 1 << 32), (1 << 31, 1 << 31), (1 << 62, 1)]
)
def test_the_size_of_an_allocation_does_not_wrap(device, rows, columns):
    def kernel(out, rows, columns):
        out[0] = len(np.empty((rows, columns), np.int32))

    with pytest.raises(MemoryError, match=rf"shape \({rows}, {columns}\)"):
        run(kernel, np.zeros(1, "int64"), rows, columns, over=1)


@pytest.mark.parametrize(
    "launch",
    [
        {"over": (40, 90)},
        pytest.param({"groups": (20, 30), "group_size": (2, 3)}, marks=needs_groups),
    ],
)
def test_a_check_after_an_allocation_names_the_users_item(device, allocator, launch):
    def kernel(n):
        i, j = hal.global_id()
        np.empty(n, np.uint8)[n if (i, j) == (39, 71) else 0] = 1

    allocator.heap_size = 64 * KIB
    with pytest.raises(IndexError) as raised:
        run(kernel, 5, **launch)
    assert raised.value.work_item == (39, 71)
    assert set(raised.value.values) == {5}


@needs_groups
def test_allocation_works_between_barriers_and_returns(device, allocator):
    def kernel(out, n):
        me, group = hal.local_id(0), hal.group_id(0)
        if group % 5 == 4:
            return
        common, own = hal.shared(3, np.int64), np.empty(n + me, np.int64)
        for step in range(2):
            common[me] = own[step] = group * me + step
            hal.barrier()
            own[step] += common[2 - me]
            if group % 7 == step:
                return
            if step == 0:
                hal.barrier()
        if me == 1:
            return
        out[group, me] = own[0] * own[1] + common[1] + hal.group_count(0)

    allocator.heap_size = 32 * KIB
    (out,) = run(kernel, np.zeros((1100, 3), "int64"), 2, groups=1100, group_size=3)
    group, me = np.indices(out.shape)
    wanted = 2 * group * (2 * group + 2) + group + 1 + 1100
    returned = (group % 5 == 4) | (group % 7 < 2) | (me == 1)
    np.testing.assert_array_equal(out, np.where(returned, 0, wanted))


@pytest.mark.each_command_buffer
def test_recorded_allocations_start_afresh_on_each_queue_and_after_a_failure(device):
    commands = device.command_buffer()
    lengths = commands.slot(hal.empty(3, "int64"))
    outs = []
    for _ in range(2):
        outs.append(commands.slot(hal.empty(3, "int32")))
        commands.launch(mark_both_ends, outs[-1], lengths, over=3)
    commands.finish()

    def submit(queue, length):
        results = [hal.zeros(3, "int32") for _ in outs]
        queue.submit(commands, [hal.full(3, length, "int64"), *results])
        return results

    failing, queues = device.queue(), [device.queue() for _ in range(2)]
    submit(failing, MIB)
    # Each launch takes three quarters of the heap.
    results = [each for queue in queues * 2 for each in submit(queue, MIB // 32)]
    assert [each.numpy(timeout=PATIENCE).tolist() for each in results] == [[0, 1, 2]] * 8
    with pytest.raises(MemoryError):
        failing.synchronize(timeout=PATIENCE)
    assert submit(failing, MIB // 32)[1].numpy(timeout=PATIENCE).tolist() == [0, 1, 2]

"""An exception in a work item reaches the next wait once, and leaves the device usable."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE


def wait():
    hal.queue().synchronize(timeout=PATIENCE)


def reciprocal(x, y):
    return x // y


@hal.kernel
def fail(out, how, x):
    i = hal.global_id(0)
    if how == 1:
        out[i] = reciprocal(i, x)
    elif how == 2:
        assert i < x, f"item {i} has {np.float32(i) / 4:.2f}"
    elif how == 3:
        raise KeyError(f"no {x}")
    elif how == 4:
        out[i] = x
    elif how == 5:
        out[i] = np.float32(x) * np.float32(np.inf)
    elif how == 6:
        for k in range(x):
            last = k
        out[i] = last
    elif how == 7:
        out[i] = 1 << x
    elif how == 8:
        out[i] = 5
        out[i + x] = 6
        out[i] = 7
    else:
        out[i] = 1


@pytest.mark.parametrize(
    ("how", "x", "builtin", "message"),
    [
        (1, 0, ZeroDivisionError, "by zero"),
        (2, 5, AssertionError, "item 5 has 1.25"),
        (3, -7, KeyError, "no -7"),
        (4, 2**31, OverflowError, "2147483648 out of bounds for int32"),
        (5, 0, ValueError, "NaN"),
        (5, 1, OverflowError, "inf out of bounds for int32"),
        (6, 0, UnboundLocalError, "'last'"),
        (7, -1, ValueError, "negative shift count"),
    ],
)
def test_an_item_raises_what_python_would(device, how, x, builtin, message):
    out = hal.zeros(6, "int32")
    fail(out, how, x, over=6)
    with pytest.raises(builtin, match=message) as caught:
        wait()
    assert isinstance(caught.value, hal.KernelError)
    assert not out.numpy().any()


def test_the_report_names_the_item_and_each_frame(device):
    fail(hal.zeros(1, "int32"), 1, 0, over=1)
    with pytest.raises(hal.KernelError) as caught:
        wait()
    error = caught.value
    assert (error.kernel, error.work_item) == ("fail", (0,))
    assert [(frame.function, frame.text.strip()) for frame in error.frames] == [
        ("fail", "out[i] = reciprocal(i, x)"),
        ("reciprocal", "return x // y"),
    ]
    assert error.frames[1].line == reciprocal.__code__.co_firstlineno + 1


def test_a_failed_item_keeps_its_earlier_writes_and_makes_no_later_one(device):
    out = hal.zeros(1, "int32")
    fail(out, 8, 1, over=1)
    with pytest.raises(IndexError):
        wait()
    assert out.numpy().tolist() == [5]


@pytest.mark.parametrize("items", [3000, pytest.param(10**6, marks=pytest.mark.large(1 << 27))])
def test_of_many_failing_items_exactly_one_reports(device, items):
    out = hal.zeros(10, "int32")
    fail(out, 0, 0, over=items)
    with pytest.raises(IndexError) as caught:
        wait()
    # A report mixed from several items would not agree with itself.
    assert caught.value.values == (*caught.value.work_item, 10)
    wait()
    fail(out, 4, 3, over=10)
    assert out.numpy().tolist() == [3] * 10


def test_a_python_int_that_every_item_narrows_is_refused_at_the_launch(device):
    @hal.kernel
    def add(out, amount):
        out[hal.global_id(0)] += amount

    out = hal.zeros(2, "uint32")
    for amount in (-1, 2**32, 2**64):
        with pytest.raises(OverflowError):
            add(out, amount, over=2)
    add(out, 2**32 - 1, over=2)
    assert out.numpy().tolist() == [2**32 - 1] * 2


@hal.kernel
def rotate(out, culprit, when):
    me = hal.local_id(0)
    ring = hal.shared(70, "int32")
    mine = np.int32(me)
    for k in range(3):
        ring[me + (100 if hal.global_id(0) == culprit and k == when else 0)] = mine
        hal.barrier()
        mine = ring[me - 1]
        hal.barrier()
    out[hal.global_id(0)] = mine


@pytest.mark.needs(hal.Feature.GROUPS)
@pytest.mark.parametrize(("culprit", "when"), [(0, 0), (69, 1), (103, 2)])
def test_a_failure_before_a_barrier_hangs_nobody(device, culprit, when):
    out = hal.full(140, -1, "int32")
    rotate(out, culprit, when, groups=2, group_size=70)
    with pytest.raises(IndexError) as caught:
        wait()
    assert caught.value.work_item == (culprit,)
    # Its group computes nothing from the element that was never written.
    assert (out.numpy().reshape(2, 70)[culprit // 70] == -1).all()
    rotate(out, -1, 0, groups=2, group_size=70)
    np.testing.assert_array_equal(out.numpy(), np.tile(np.roll(np.arange(70), 3), 2))


@pytest.mark.needs(hal.Feature.GROUPS)
def test_a_loop_that_waits_for_a_failed_item_ends(device):
    @hal.kernel
    def kernel(divisor):
        done = hal.shared(1, "int32")
        while True:
            if hal.local_id(0) == 5:
                done[0] = 0
                done[0] = 1 // divisor
            hal.barrier()
            if done[0]:
                break
            hal.barrier()

    kernel(0, groups=2, group_size=40)
    with pytest.raises(ZeroDivisionError):
        wait()

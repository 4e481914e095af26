"""Arguments reach a kernel intact, and launches are ordered with the transfers around them."""

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.submitting import OnAQueue, Recorded, ThroughSlots
from halden.testing.conformance.workloads import affine, assert_holds, ints


@hal.kernel
def gather(out, a, b, c, d, e, f, g, h, signed, unsigned, real):
    """Its arguments take more than 256 bytes, which is more than some APIs pass by value."""
    i, j = hal.global_id(0), hal.global_id(1)
    low = a[i, j] + 2 * b[i, j] + 3 * c[i, j] + 4 * d[i, j]
    high = 5 * e[i, j] + 6 * f[i, j] + 7 * g[i, j] + 8 * h[i, j]
    out[i, j] = low + high + signed + np.int64(unsigned >> 20) + np.int64(real * 4)


class Launches:
    def test_many_strided_arrays_and_wide_scalars(self, device):
        hosts = [np.arange(60).reshape(6, 10) * 10**power for power in range(8)]
        views = [hal.array(host)[::-2, 1::2] for host in hosts]
        scalars = (-(2**40) - 1, np.uint64(2**63 + 2**21), np.float32(-2.25))
        out = hal.zeros((3, 5), "int64")
        self.run(lambda to, *args: to.launch(gather, *args, over=(3, 5)), out, *views, *scalars)
        expected = sum(weight * host[::-2, 1::2] for weight, host in enumerate(hosts, 1))
        assert_holds(out, expected - 2**40 - 1 + 2**43 + 2 - 9)

    @pytest.mark.parametrize("count", [0, 1, 63, 257, 1025, 4099])
    def test_a_launch_on_unaligned_views_runs_each_item_once(self, device, count):
        x = ints(count + 8)
        self.run(lambda target, v: target.launch(affine, v, v, 1, 7, over=count), x[1 : count + 4])
        expected = np.arange(count + 8)
        expected[1 : count + 1] += 7
        assert_holds(x, expected)

    def test_each_launch_keeps_its_own_arguments(self, device):
        def record(target, out, src):
            for row in range(600):
                target.launch(affine, out[row], src, row, -row, over=4)

        out = hal.zeros((600, 4), "int32")
        self.run(record, out, ints(4))
        assert_holds(out, np.outer(np.arange(600), np.arange(4) - 1))

    def test_transfers_and_launches_feed_each_other(self, device, delay):
        a, b, c = (hal.zeros(64, "int32") for _ in range(3))

        def record(target, first, second, third):
            target.fill(first, 3)
            target.launch(affine, second, first, 2, 1, over=64)
            target.update(first, np.arange(64, dtype="int32"))
            target.launch(affine, third, first, 5, 0, over=64)
            target.copy(first, second)
            target.launch(affine, second, third, 1, 2, over=64)
            target.fill(third[32:], -1)

        delay(hal.queue(), a)
        self.run(record, a, b, c)
        assert_holds(a, 7)
        assert_holds(b, np.arange(64) * 5 + 2)
        assert_holds(c, [*range(0, 160, 5), *[-1] * 32])

    def test_a_failed_check_is_raised_once_and_the_queue_goes_on(self, device):
        x, short = ints(), ints(63)

        def record(target, dst, src):
            target.launch(affine, dst, src, 1, 1, over=64)

        for _ in range(2):
            self.run(record, x, short)
            with pytest.raises(hal.KernelError, match="affine") as caught:
                hal.synchronize()
            assert caught.value.work_item == (63,)
            hal.synchronize()
        self.run(record, x, ints())
        assert_holds(x, np.arange(64) + 1)


class TestOnAQueue(OnAQueue, Launches):
    pass


class TestRecorded(Recorded, Launches):
    pass


class TestThroughSlots(ThroughSlots, Launches):
    pass


def test_a_bound_call_can_be_repeated(device):
    x = ints()
    step = affine.bind(x, x, 1, 2, over=64)
    for _ in range(10):
        step()
    assert_holds(x, np.arange(64) + 20)


def test_a_kernel_error_belongs_to_its_own_queue(device):
    failing, x, y, short = device.queue(), ints(), ints(), ints(63)
    failing.launch(affine, x, short, 1, 1, over=64)
    affine(y, y, 1, 1, over=64)
    assert_holds(y, np.arange(64) + 1)
    with pytest.raises(IndexError):
        failing.synchronize()

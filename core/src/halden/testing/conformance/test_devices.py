"""What a driver says about itself and its devices."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import MIB, affine, assert_holds, ints, noise


def siblings(device):
    return [hal.device(info.uri) for info in hal.devices(device.info.driver)]


def test_the_driver_is_listed_with_its_parts(device):
    (driver,) = [row for row in hal.drivers() if row.name == device.info.driver and row.available]
    assert driver.reason is None
    assert driver.allocators
    assert driver.command_buffers
    assert all(isinstance(text, str) for pair in driver.libraries.items() for text in pair)


def test_each_listed_device_opens_as_itself(device):
    listed = hal.devices(device.info.driver)
    assert len({info.uri for info in listed}) == len(listed) > 0
    for info in listed:
        opened = hal.device(info.uri)
        assert opened is hal.device(info.uri)
        assert (opened.info.uri, opened.info.name) == (info.uri, info.name)
        assert (opened.limits, opened.features) == (info.limits, info.features)


def test_the_description_is_consistent(device):
    info, limits = device.info, device.limits
    assert info.name.strip()
    assert info.target
    assert info.kind in ("discrete", "integrated", "cpu", "software")
    assert all(isinstance(feature, hal.Feature) for feature in info.features)
    assert min(limits.memory, limits.max_allocation, limits.max_binding, limits.compute_units) > 0
    assert min(*limits.max_grid, *limits.max_group_size) > 0
    assert max(limits.max_group_size) <= limits.max_group_items
    assert limits.binding_alignment.bit_count() == 1
    assert limits.subgroup_size.bit_count() == 1
    assert limits.subgroup_size <= 64


def test_one_kernel_runs_on_each_device(device):
    for other in siblings(device):
        with hal.use(other):
            x = ints()
            affine(x, x, 2, 1, over=64)
            assert_holds(x, np.arange(64) * 2 + 1)


@pytest.mark.parametrize("nbytes", [1, 4099, 3 * MIB + 1])
def test_a_copy_to_each_device_follows_the_writer_and_precedes_the_next(device, delay, nbytes):
    for other in siblings(device):
        source, replacement = hal.zeros(nbytes, "uint8"), hal.array(noise(nbytes))
        delay(hal.queue(), source)
        hal.queue().copy(source, replacement)
        moved = source.to(other)
        if moved is not source:
            hal.queue().fill(source, 0)
        assert moved.device is other
        assert_holds(moved, noise(nbytes))


def test_a_device_works_from_threads_that_did_not_open_it(device):
    together = threading.Barrier(4)

    def work(start):
        together.wait()
        with hal.use(device):
            x = ints(start=start)
            for _ in range(20):
                affine(x, x, 1, 1, over=64)
            return x.numpy()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    np.testing.assert_array_equal(results, np.add.outer(np.arange(4), np.arange(64)) + 20)

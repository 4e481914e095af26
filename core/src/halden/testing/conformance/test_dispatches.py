"""Precompiled code gets its bindings, constants and grid, and is ordered like any other work.

These tests run the function that `Device.sample_executable` describes.
"""

import gc
import math

import attrs
import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.submitting import OnAQueue, Recorded, ThroughSlots
from halden.testing.conformance.workloads import affine, assert_holds

#: Elements that put a binding at an offset which every backend accepts.
MARGIN = 256


def values(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, 2**32, count, np.uint32)


class Job:
    """A dispatch over a grid, whose rows and planes have gaps that it must leave alone."""

    def __init__(self, function, grid=(2, 1, 1), scale=0x9E3779B1):
        self.function, self.grid, self._scale = function, grid, np.uint32(scale)
        self._extents = np.multiply((*grid, 1, 1)[:3], function.export.group_size)
        width, height, depth = self._extents
        self._row, self._plane = width + 1, (width + 1) * height + 2
        self.count = int(max(self._plane * depth, 1))
        self.constants = np.array([self._row, self._plane, scale], np.uint32)

    def add_to(self, target, dst, src, grid=None):
        grid = self.grid if grid is None else grid
        target.dispatch(self.function, [dst, src], self.constants, grid=grid)

    def result(self, dst, src):
        x, y, z = np.indices(self._extents).reshape(3, math.prod(self._extents))
        touched = x + y * self._row + z * self._plane
        result = dst.copy()
        result[touched] += src[touched] * self._scale
        return result


@pytest.fixture(scope="module")
def loaded():
    return {}


@pytest.fixture
def function(device, sample_executable, loaded):
    binary, export = sample_executable
    if device not in loaded:
        loaded[device] = device.load(binary, [export])[export.name]
    return loaded[device]


class Dispatches:
    @pytest.mark.parametrize("grid", [(1,), (7,), (3, 2), (2, 3, 5), (3, 0, 2)], ids=str)
    def test_each_item_of_a_grid_runs_once_between_sentinels(self, device, function, grid):
        job = Job(function, grid)
        margin = max(MARGIN, device.limits.binding_alignment // 4)
        dst, src = values(job.count + 3 * margin), values(job.count + 3 * margin, 1)
        first, second = slice(margin, margin + job.count), slice(2 * margin, 2 * margin + job.count)
        array = hal.array(dst)
        self.run(job.add_to, array[first], hal.array(src)[second])
        dst[first] = job.result(dst[first], src[second])
        assert_holds(array, dst)

    def test_each_dispatch_keeps_its_own_constants_and_grid(self, device, function):
        jobs = [Job(function, (1 + n % 3, 1 + n % 2), scale=n * n) for n in range(40)]
        count = max(job.count for job in jobs)
        dst, src = values(count), values(count, 1)
        array = hal.array(dst)

        def record(target, *arrays):
            for job in jobs:
                job.add_to(target, *arrays)

        self.run(record, array, hal.array(src))
        for job in jobs:
            dst = job.result(dst, src)
        assert_holds(array, dst)

    def test_dispatches_transfers_and_launches_feed_each_other(self, device, function, delay):
        job = Job(function)
        a, b, c = (hal.zeros(job.count, "uint32") for _ in range(3))
        data = values(job.count)

        def record(target, first, second, third):
            target.update(first, data)
            job.add_to(target, second, first)
            target.fill(first, 5)
            job.add_to(target, first, second)
            signed = b.buffer.view("int32")
            target.launch(affine, signed, signed, 3, 0, over=job.count)
            target.copy(third, first)
            job.add_to(target, third, second)

        delay(hal.queue(), a)
        self.run(record, a, b, c)
        second = job.result(0 * data, data)
        first = job.result(0 * data + 5, second)
        assert_holds(a, first)
        assert_holds(c, job.result(first, second * 3))

    def test_an_indirect_grid_is_read_when_the_dispatch_runs(self, device, function, delay):
        job = Job(function, (3, 4, 2))
        dst, src = values(job.count), values(job.count, 1)
        array, grids = hal.array(dst), hal.array(np.ones(5, "uint32"))

        def record(target, to, source, grid):
            for counts in (job.grid, (3, 4, 0), job.grid):
                target.update(grid, np.array(counts, "uint32"))
                job.add_to(target, to, source, grid)

        delay(hal.queue(), grids)
        self.run(record, array, hal.array(src), grids[1:4])
        assert_holds(array, job.result(job.result(dst, src), src))


class TestOnAQueue(OnAQueue, Dispatches):
    pass


class TestRecorded(Recorded, Dispatches):
    pass


class TestThroughSlots(ThroughSlots, Dispatches):
    pass


@pytest.mark.parametrize("memory", ["device", "pinned", "mapped"])
def test_bindings_may_be_in_any_kind_of_memory(device, function, memory):
    job = Job(function)
    dst, src = (device.allocator.allocate(4 * job.count, memory).view("uint32") for _ in range(2))
    dst.copy_from(values(job.count))
    src.copy_from(values(job.count, 1))
    job.add_to(hal.queue(), dst.buffer, src.buffer)
    assert_holds(dst, job.result(values(job.count), values(job.count, 1)))


@pytest.mark.large(1 << 27)
@pytest.mark.parametrize("axis", range(3))
def test_a_grid_may_be_as_long_as_the_limit_says(device, function, axis):
    limits, grid = device.limits, [1, 1, 1]
    # A group with its gaps takes at most 1 KiB.
    grid[axis] = min(limits.max_grid[axis], 70_001, limits.max_binding >> 10)
    job = Job(function, tuple(grid))
    dst = hal.zeros(job.count, "uint32")
    job.add_to(hal.queue(), dst, hal.full(job.count, 1, "uint32"))
    assert_holds(dst, job.result(np.zeros(job.count, "uint32"), np.ones(job.count, "uint32")))


@pytest.mark.each_command_buffer
@pytest.mark.parametrize("indirect", [False, True], ids=["direct", "indirect"])
def test_dispatches_in_flight_keep_their_own_bindings(device, function, delay, indirect):
    job, commands = Job(function), device.command_buffer()
    # Every other indirect grid is empty.
    grids = [hal.array(np.array(job.grid, "uint32") * (n % 2)) for n in range(4)]
    arrays = [hal.zeros(job.count, "uint32") for _ in grids]
    sources = [hal.array(values(job.count, n)) for n in range(4)]
    dst, src, grid = (commands.slot(like=each[0]) for each in (arrays, sources, grids))
    job.add_to(commands, dst, src, grid if indirect else None)
    commands.finish()
    delay(hal.queue(), arrays[0])
    for bindings in zip(arrays, sources, grids, strict=True):
        hal.queue().submit(commands, bindings=bindings)
    for n, array in enumerate(arrays):
        added = job.result(np.zeros(job.count, "uint32"), values(job.count, n))
        assert_holds(array, 0 if indirect and n % 2 == 0 else added)


def test_a_dispatch_is_ordered_with_other_queues(device, function, delay):
    job, writer = Job(function), device.queue()
    dst, src = hal.zeros(job.count, "uint32"), hal.zeros(job.count, "uint32")
    delay(writer, src)
    writer.fill(src, 3)
    job.add_to(device.queue(), dst, src)
    device.queue().fill(src, 0)
    assert_holds(dst, job.result(np.zeros(job.count, "uint32"), np.full(job.count, 3, "uint32")))


def test_an_executable_can_be_dropped_while_it_runs(device, sample_executable, function, delay):
    binary, export = sample_executable
    job, src = Job(function), values(Job(function).count)
    dst, source = hal.zeros(job.count, "uint32"), hal.array(src)
    dropped = Job(device.load(binary, [export])[export.name])
    delay(hal.queue(), dst)
    dropped.add_to(hal.queue(), dst, source)
    del dropped
    gc.collect(0)
    hal.synchronize()
    job.add_to(hal.queue(), dst, source)
    assert_holds(dst, job.result(job.result(0 * src, src), src))


def test_a_function_describes_itself(function, sample_executable):
    export = function.export
    assert (export.name, export.bindings, export.constants) == (sample_executable[1].name, 2, 3)
    assert 1 <= math.prod(export.group_size) <= 64


@pytest.mark.parametrize(
    "change", [{"name": "absent"}, {"bindings": 3}, {"constants": 4}], ids=lambda c: next(iter(c))
)
def test_an_export_that_the_binary_lacks_is_refused(device, sample_executable, change):
    binary, export = sample_executable
    with pytest.raises(hal.InvalidExecutableError):
        device.load(binary, [attrs.evolve(export, **change)])


@pytest.mark.parametrize("share", [1 / 16, 1 / 2])
def test_a_truncated_binary_is_refused(device, sample_executable, share):
    binary, export = sample_executable
    with pytest.raises(hal.InvalidExecutableError):
        device.load(binary[: int(len(binary) * share)], [export])

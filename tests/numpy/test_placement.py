"""Where and when the library's work runs, and what memory it holds."""

import attrs
import numpy as np
import pytest
from numpy_cases import PATIENCE, assert_same, whole

import halden as hal
import halden.numpy as xp
from halden.testing.mock import MockDriver


def everything(m, x, index):
    """A use of each engine whose result has a shape that is known beforehand."""
    y = x + x
    y[1:] += y[:-1]
    y[index] = x
    y[x > 0] = 0.5
    counts, _ = m.histogram(x, 10)
    return y, y.sum(), y.cumsum(), m.argsort(y, stable=True), y[index], x @ x, counts


def check(results, a, index):
    for actual, expected in zip(results, everything(np, a, index), strict=True):
        assert_same(actual, expected)


def operands(rng, length):
    return whole(rng, length, bound=9), rng.integers(length, size=length)


def test_nothing_waits_on_the_host(cpu, rng, gate):
    a, index = operands(rng, 40_000)
    x = hal.zeros(len(a), "float32")
    hal.queue().wait(gate, 1)
    x[...] = a
    results = everything(xp, x, hal.array(index))
    mixed, drawn = a + x[index], xp.random.default_rng(0).random(9, xp.float32)
    with pytest.raises(TimeoutError):
        mixed.numpy(timeout=0)
    gate.signal(1)
    check(results, a, index)
    assert_same(mixed, a + a[index])
    assert drawn.numpy(timeout=PATIENCE).max() < 1


def test_work_follows_its_operands_to_their_device(cpu, rng, new_mock):
    other, (a, index) = new_mock(), operands(rng, 20)
    x = hal.array(a, device=other)
    results = everything(xp, x, index)
    more = a + x, xp.concat([x, x]), xp.zeros_like(x), x.copy(), xp.zeros(3, device=other)
    assert {each.device for each in (*results, *more)} == {other}
    assert hal.device() is cpu
    check(results, a, index)


def test_operands_on_two_devices_are_refused_but_an_assignment_copies(cpu, new_mock):
    here, there = hal.zeros(3, "float32"), hal.full(3, 1.0, "float32", device=new_mock())
    for use in (
        here.__add__,
        hal.fuse(here.__add__),
        here.dot,
        lambda x: here[x.view("int32")],
        lambda x: xp.add(here, here, out=x),
        lambda x: xp.concat([here, x]),
    ):
        with pytest.raises(ValueError, match=f"one of its arrays is on {there.device.uri}"):
            use(there)
    assert xp.full_like(here, there[0]).device is cpu
    here[:] = there
    assert_same(here, np.ones(3, "float32"))


def test_a_contexts_arrays_go_to_the_current_device(cpu, rng, new_mock):
    context, (a, index) = hal.Context([cpu, new_mock()]), operands(rng, 20)
    x = context.array(a)
    assert (x.context, x[1:].context, hal.array(a).context) == (context, context, None)
    for device in (*context.devices, cpu):
        with hal.use(device):
            x += x[::-1]
            results = everything(xp, x, context.array(index))
        a += a[::-1]
        assert {each.device for each in results} == {device}
        check(results, a, index)
    assert_same(x, a)


def test_a_contexts_array_is_used_within_it_when_the_current_device_is_outside(mock):
    x = hal.Context(["cpu"]).full(3, 1.0, "float32")
    assert (x + x).device is hal.device("cpu")
    assert hal.fuse(x.__add__)(x).tolist() == [2, 2, 2]


def test_a_scope_frees_all_that_is_not_kept_and_the_library_keeps_nothing(cpu, rng):
    a, index = operands(rng, 5000)
    x = hal.array(a)
    for _ in range(2):
        with cpu.allocator.scope() as scope:
            results = [scope.keep(each) for each in everything(xp, x, index)]
            dropped = x + x
        check(results, a, index)
        with pytest.raises(ValueError, match="freed"):
            dropped + x


def test_temporaries_are_released_without_the_garbage_collector(mock, no_collector):
    x = hal.full(100, 1.0, "float32")
    before = mock.allocator.stats().live
    for wrap in (lambda function: function, hal.fuse):
        assert float(wrap(lambda y: (y + y).sum())(x)) == 200
        assert mock.allocator.stats().live == before


def test_a_device_without_groups(new_mock, monkeypatch, rng):
    describe = MockDriver.describe

    def plain(driver, ordinal):
        return attrs.evolve(describe(driver, ordinal), features=frozenset())

    monkeypatch.setattr(MockDriver, "describe", plain)
    a = whole(rng, 4500, bound=9)
    with hal.use(new_mock()) as device:
        assert hal.Feature.GROUPS not in device.features
        x, rows = hal.array(a), a.reshape(45, 100)
        assert_same(x.sum(), a.sum())
        assert_same(x.cumsum(), a.cumsum())
        assert_same(xp.argsort(x), np.argsort(a, stable=True))
        assert_same(xp.histogram(x, 5, (-9, 9))[0], np.histogram(a, 5, (-9, 9))[0])
        centred = hal.fuse(lambda y: y - y.max(axis=1, keepdims=True))
        assert_same(centred(hal.array(rows)), centred(rows))
        assert (xp.ones(1).dtype, xp.asarray([0.5]).dtype) == (np.float32, np.float32)
        wide = hal.array(np.ones(len(a)))
        for use in (x.__add__, x.dot, xp.sum, lambda y: x.mean(dtype=y.dtype)):
            with pytest.raises(hal.UnsupportedError, match="cannot compute in float64"):
                use(wide)
        x[:] = wide
        assert_same(x, np.ones_like(a))

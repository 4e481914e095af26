"""`hal.fuse` launches fewer kernels, and nothing else about a function changes."""

import concurrent.futures
import operator

import numpy as np
import pytest
from numpy_cases import PATIENCE, assert_same, strided, whole

import halden as hal
import halden.numpy as xp

SCALE = 2


@pytest.fixture
def a(rng):
    """Other values for each test, so that no recycled memory holds the right result by chance."""
    return rng.integers(1, 200, 8).astype("float32")


def softmax(x, m=xp):
    e = m.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def standardise(x, m=xp):
    return (x - x.mean(axis=-1, keepdims=True)) / x.std(axis=-1, keepdims=True)


def chain(x, m=xp):
    return m.sqrt(abs(x * 3 + x) + 1)


@pytest.mark.parametrize("function", [chain, softmax, standardise])
def test_one_kernel(device, rng, kernels, function):
    for shape in [(7, 100), (300, 127)]:
        a = rng.standard_normal(shape, "float32")
        result, count = kernels(hal.fuse(function), hal.array(a))
        assert_same(result, function(a, np), rtol=1e-5, atol=1e-6)
        assert count == 1


def test_a_reduction_takes_in_the_steps_before_it(cpu, a, kernels):
    def function(x):
        return (x * x + x).sum()

    assert kernels(function, hal.array(a))[1] == 3
    result, count = kernels(hal.fuse(function), hal.array(a))
    assert (float(result), count) == (function(a), 1)


def test_rows_that_no_group_can_hold(cpu, rng):
    a = whole(rng, (2, 50_000))
    centred = hal.fuse(lambda x: x - x.sum(axis=1, keepdims=True))
    assert_same(centred(hal.array(a)), centred(a))


def test_the_sum_of_a_long_row_is_accurate(cpu, kernels):
    a = np.full((2, 16_000), 0.1, "float32")
    result, count = kernels(hal.fuse(lambda x: x.sum(axis=1) + 1), hal.array(a))
    assert_same(result, a.sum(axis=1) + 1, rtol=1e-6)
    assert count == 1


def random_program(seed):
    """Its integers wrap, so any order of work gives the same bits."""

    def program(m, *values):
        rng, values = np.random.default_rng(seed), list(values)
        for _ in range(8):
            # Mostly the latest, so that steps build on each other.
            x, y = values[-min(rng.geometric(0.6), 3)], values[rng.integers(len(values))]
            combine = rng.choice([operator.add, operator.sub, operator.mul, operator.xor])
            axis = int(rng.integers(2))
            match rng.integers(8):
                case 0:
                    values.append(x.sum(axis, m.int32, keepdims=True))
                case 1:
                    values.append(x.max(axis, keepdims=True))
                case 2:
                    values.append(x[::-1] if axis else x.T)
                case 3 if np.broadcast_shapes(x.shape, y.shape) == x.shape:
                    x += y
                case 4:
                    values.append(combine(x, int(rng.integers(100))))
                case _:
                    values.append(combine(x, y))
        return [values[0], values[1], values[rng.integers(len(values))], values[-1]]

    return program


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program(cpu, rng, seed):
    side = int(rng.integers(2, 40))
    a, b, c = (whole(rng, shape, "int32") for shape in [(side, side), (side, side), (1, side)])
    program = random_program(seed)
    results = hal.fuse(program)(xp, hal.array(a), strided(rng, b), hal.array(c))
    for actual, expected in zip(results, program(np, a, b, c), strict=True):
        assert_same(actual, expected)


def test_a_chain_too_long_for_one_kernel(cpu, a, kernels):
    @hal.fuse
    def count_up(x):
        for _ in range(640):
            x = x + 1
        return x

    result, count = kernels(count_up, hal.array(a))
    assert_same(result, a + 640)
    assert 1 < count < 40


def test_more_arrays_than_a_kernel_takes(cpu, a):
    arrays = [hal.array(a * n) for n in range(300)]
    assert_same(hal.fuse(sum)(arrays), a * sum(range(300)))


@hal.kernel
def clear(x):
    x[hal.global_id(0)] = 0


def by_bound_call(x):
    return clear.bind(x, over=len(x))


def by_command_buffer(x):
    commands = hal.device().command_buffer()
    commands.launch(clear, x, over=len(x))
    commands.finish()
    return lambda: hal.queue().submit(commands)


def by_slot(x):
    commands = hal.device().command_buffer()
    commands.fill(commands.slot(x), 0)
    commands.finish()
    return lambda: hal.queue().submit(commands, bindings=[x])


def in_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(PATIENCE)


#: Each prepares a call that sets an array to zero.
CLEARINGS = {
    "kernel": lambda x: lambda: clear(x, over=len(x)),
    "bound call": by_bound_call,
    "command buffer": by_command_buffer,
    "slot": by_slot,
    "fill of a view": lambda x: lambda: x[::-1].fill(0),
    "upload": lambda x: lambda: x.copy_from(np.zeros(8, "float32")),
    "operator": lambda x: lambda: operator.imul(x, 0),
    "another queue": lambda x: lambda: x.device.queue().fill(x, 0),
    "another thread": lambda x: lambda: in_another_thread(lambda: x.fill(0)),
    "host call": lambda x: lambda: hal.queue().call(lambda: x.fill(0), writes=[x]),
}
each_clearing = pytest.mark.parametrize("prepare", CLEARINGS.values(), ids=CLEARINGS)


@each_clearing
def test_an_input_is_read_before_it_is_overwritten(cpu, a, prepare):
    x = hal.array(a)
    overwrite = prepare(x)
    overwrite()  # a repeated call takes shortcuts.
    x[...] = a

    @hal.fuse
    def function():
        before = x + 1
        overwrite()
        return before, x + 1

    before, after = function()
    assert_same(before, a + 1)
    assert_same(after, np.ones_like(a))


@each_clearing
def test_a_result_is_written_before_it_is_overwritten(cpu, a, prepare):
    @hal.fuse
    def function(x):
        y = x + 1
        prepare(y)()
        return y, y + 1

    y, after = function(hal.array(a))
    assert_same(y, 0 * a)
    assert_same(after, np.ones_like(a))


def test_a_host_operand_is_read_at_the_step(cpu, a):
    @hal.fuse
    def function(x, host):
        y = x + host
        host[:] = 0
        return y

    assert_same(function(hal.array(a), a.copy()), 2 * a)


def test_arrays_that_are_freed_inside(cpu, a):
    @hal.fuse
    def function(x):
        y = x + 1
        z = y + 1
        for each in (x, y):
            each.free()
            with pytest.raises(ValueError, match="freed"):
                each + 1
        return z, [hal.zeros(8, "float32") for _ in range(4)]

    assert_same(function(hal.array(a))[0], a + 2)


def test_a_scope_inside(cpu, a):
    @hal.fuse
    def function():
        with cpu.allocator.scope() as scope:
            y = hal.array(a) + 1
            z = scope.keep(y + 1)
        return y, z, [hal.zeros(8, "float32") for _ in range(4)]

    y, z, _ = function()
    assert_same(z, a + 2)
    with pytest.raises(ValueError, match="freed"):
        y.numpy()


def test_a_result_from_before_a_scope_outlives_it(cpu, a):
    @hal.fuse
    def function(x):
        y = x + 1
        with cpu.allocator.scope():
            assert float(y[0]) == a[0] + 1
        return y

    assert_same(function(hal.array(a)), a + 1)


def views(x):
    y = x + 1
    return y[::-1] + 1, y[2:] + 1, y[:1] + 1, y.view("int32") + 1, y.reshape(2, 4) + 1, y[None] + 1


def updates(x):
    y = x + 1
    alias, earlier = y[None], y + 1
    y += 1
    return alias, earlier


def updates_of_parts(x):
    y = x + 1
    y[4:] += 1
    y += y[::-1]
    return y, x


def branches(x):
    limit = float(x.sum()) + 20
    while x.sum() < limit:
        x = x + 1
    return (x[x > 100] + 1,)


@pytest.mark.parametrize("function", [views, updates, updates_of_parts, branches])
def test_it_means_what_it_does_in_numpy(cpu, a, function):
    results = hal.fuse(function)(hal.array(a))
    for actual, expected in zip(results, function(a.copy()), strict=True):
        assert_same(actual, expected)


def test_a_reduction_has_the_shape_of_its_terms_and_not_of_their_operands(cpu, a):
    @hal.fuse
    def function(x):
        y = x + 1
        xp.add(x[0], 1, out=y)
        return y.sum(), (x + 1)[None].sum(0)

    total, same = function(hal.array(a))
    assert_same(total, 8 * (a[0] + 1))
    assert_same(same, a + 1)


def test_what_escapes_has_its_values_also_after_an_exception(cpu, a, kernels):
    seen = []

    @hal.fuse
    def function(x):
        seen.append(x + 1)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        function(hal.array(a))
    assert_same(seen[0], a + 1)
    assert kernels(lambda: seen[0] + 1 + 1)[1] == 2


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(hal.Array.numpy, id="download"),
        pytest.param(lambda y: np.from_dlpack(y).copy(), id="export"),
        pytest.param(lambda y: in_another_thread(y.numpy), id="thread"),
        pytest.param(lambda y: in_another_thread(lambda: np.asarray(y + 0)), id="thread's step"),
    ],
)
def test_a_result_can_be_read_inside(cpu, a, read):
    np.testing.assert_array_equal(hal.fuse(lambda x: read(x + 1))(hal.array(a)), a + 1)


def test_a_mistake_raises_at_its_own_step(cpu, a):
    @hal.fuse
    def function(x):
        y = x + 1
        with pytest.raises(ValueError, match="broadcast"):
            y + x[:3]
        return y

    assert_same(function(hal.array(a)), a + 1)


def test_each_call_sees_the_present_globals(cpu, a, monkeypatch):
    function, x = hal.fuse(lambda x: x + SCALE), hal.array(a)
    assert_same(function(x), a + 2)
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert_same(function(x), a + 5)


def test_each_step_goes_to_the_queue_that_was_current(cpu, a, gate):
    held = cpu.queue()
    held.wait(gate, 1)

    @hal.fuse
    def function(x):
        first = x + 1
        with hal.use(held):
            second = x + 2
        return first, second, x + 3

    first, second, third = function(hal.array(a))
    assert_same(first, a + 1)
    assert_same(third, a + 3)
    with hal.use(held):
        with pytest.raises(TimeoutError):
            second.numpy(timeout=0)
        gate.signal(1)
        assert_same(second, a + 2)


def test_a_step_before_a_wait_is_not_held_by_it(cpu, a, gate):
    @hal.fuse
    def function(x):
        y = x + 1
        hal.queue().wait(gate, 1)
        return y

    y = function(hal.array(a))
    with hal.use(cpu.queue()):
        assert_same(y, a + 1)


def test_a_fused_call_waits_for_nothing(cpu, a, gate):
    x = hal.zeros(8, "float32")
    hal.queue().wait(gate, 1)
    x[...] = a
    y = hal.fuse(lambda: x + 1 + 1)()
    gate.signal(1)
    assert_same(y, a + 2)


def test_methods_and_nested_calls(cpu, a, kernels):
    class Counter:
        @hal.fuse
        def add(self, x, *, times):
            """Adds ones."""
            return self.add(x + 1, times=times - 1) if times else x

    result, count = kernels(lambda: Counter().add(hal.array(a), times=2))
    assert_same(result, a + 2)
    assert (count, Counter.add.__name__, Counter.add.__doc__) == (1, "add", "Adds ones.")
    with pytest.raises(TypeError, match="takes a function"):
        hal.fuse(3)


def test_a_kernel_cannot_call_a_fused_function(cpu):
    double = hal.fuse(lambda x: 2 * x)

    @hal.kernel
    def call(x):
        x[0] = double(x[0])

    with pytest.raises(hal.CompileError, match=r"cannot call double\(\)(?s:.*)from the host"):
        call(hal.zeros(1), over=1)

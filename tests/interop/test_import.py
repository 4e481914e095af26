"""hal.from_dlpack, and foreign arrays as arguments, on the CPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal

pytestmark = pytest.mark.usefixtures("cpu")
VERSIONS = pytest.mark.parametrize("version", [None, (1, 0), (1, 9)])


@hal.kernel
def add(y, x, a):
    i = hal.global_id(0)
    y[i] = x[i] + a


@pytest.fixture
def base():
    return np.arange(24, dtype="int32")


@VERSIONS
@pytest.mark.parametrize(
    ("shape", "strides", "offset", "select"),
    [
        ((4, 6), None, 0, lambda x: x.reshape(4, 6)),
        ((2, 3), None, 20, lambda x: x[5:11].reshape(2, 3)),
        ((6, 4), (1, 6), 0, lambda x: x.reshape(4, 6).T),
        ((8,), (-3,), 92, lambda x: x[::-3]),
        ((4, 3), (-6, 2), 76, lambda x: x.reshape(4, 6)[::-1, 1::2]),
        # How CuPy spells a stride of -1.
        ((24,), (2**62 - 1,), 92, lambda x: x[::-1]),
        ((), None, 28, lambda x: x[7, ...]),
        ((0, 3), None, 0, lambda x: x[:0].reshape(0, 3)),
    ],
)
def test_an_import_shares_just_its_elements(
    producer, base, version, shape, strides, offset, select
):
    wanted = base.copy()
    array = hal.from_dlpack(producer(base, shape, strides, offset, version))
    np.testing.assert_array_equal(array.numpy(), select(wanted), strict=True)
    hal.queue().fill(array, -1)
    hal.synchronize()
    select(wanted)[...] = -1
    np.testing.assert_array_equal(base, wanted)


@pytest.mark.parametrize("dtype", "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())  # noqa: SIM905
def test_every_type_goes_there_and_back(dtype):
    values = np.arange(5).astype(dtype)
    back = np.from_dlpack(hal.from_dlpack(values))
    np.testing.assert_array_equal(back, values, strict=True)
    assert back.ctypes.data == values.ctypes.data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"version": (2, 0)}, "version 2.0"),
        ({"code": 4, "bits": 8}, "type code 4, 8 bits"),
        ({"lanes": 4}, "4 lanes"),
        ({"bits": 4}, "4 bits"),
        ({"bits": 24}, "24 bits"),
        ({"ndim": -1}, "-1 axes"),
        ({"ndim": 1 << 30}, "limit is 32"),
        ({"shape": (-4,)}, "negative"),
        ({"shape": (1 << 40, 1 << 40)}, "beyond the limit"),
        ({"strides": (-(1 << 58),)}, "within memory"),
        ({"data": 0}, "within memory"),
        ({"offset": 2}, "multiple of 4"),
        ({"device_type": 8}, r"DLPack device \(8, 0\)"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused(producer, base, options, message):
    with pytest.raises(BufferError, match=message):
        hal.from_dlpack(producer(base, **{"shape": (4,), **options}))


def test_what_is_no_array_is_refused():
    with pytest.raises(TypeError, match=r"list .*hal\.array"):
        hal.from_dlpack([1, 2])


@pytest.mark.parametrize("kind", ["flag", "bytes", "broadcast"])
def test_a_read_only_import_is_a_source_but_no_destination(producer, base, kind):
    source, wanted = {
        "flag": (producer(base, (4,), flags=1), base[:4]),
        "bytes": (np.frombuffer(base.tobytes(), "int32", 4), base[:4]),
        "broadcast": (producer(base, (4,), (0,), 4), np.ones(4)),
    }[kind]
    array, out = hal.from_dlpack(source), hal.empty(4, "int32")
    for given in (array, source):
        add(out, given, 1, over=4)
        np.testing.assert_array_equal(out.numpy(), wanted + 1)
        with pytest.raises(ValueError, match="read-only"):
            add(given, out, 1, over=4)
    with pytest.raises(ValueError, match="read-only"):
        array[1:].copy_from(0)
    assert not np.from_dlpack(array).flags.writeable


@VERSIONS
def test_the_deleter_runs_once_after_our_last_read(producer, base, gate, version):
    source, out = producer(base, (24,), version=version), hal.empty(24, "int32")
    opened = gate(hal.queue())
    add(out, hal.from_dlpack(source), 1, over=24)
    # Releases run in order, so the first would have run by the time that a later one has.
    other = producer(base.copy(), (24,))
    hal.from_dlpack(other)
    assert other.released.wait(30)
    assert source.releases == 0
    opened.set()
    assert source.released.wait(30)
    np.testing.assert_array_equal(out.numpy(), base + 1)
    assert source.releases == 1


def test_the_deleter_waits_for_a_running_kernel(producer):
    @hal.kernel
    def wait_for(flag, x):
        while hal.atomic_add(flag, 0, 0) == 0:
            pass
        x[0] = 7

    flag = np.zeros(1, "int32")
    source, other = (producer(np.zeros(1, "int32"), (1,)) for _ in range(2))
    try:
        wait_for(hal.from_dlpack(flag), hal.from_dlpack(source), over=1)
        hal.from_dlpack(other)
        assert other.released.wait(30)
        assert source.releases == 0
    finally:
        flag[0] = 1
    assert source.released.wait(30)
    assert source.base[0] == 7


def test_free_releases_an_import(producer, base):
    source = producer(base, (24,))
    array = hal.from_dlpack(source)
    array.free()
    assert source.released.wait(30)
    with pytest.raises(ValueError, match="freed"):
        array.numpy()


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_is_consumed_once(base, max_version):
    capsule = base.__dlpack__(max_version=max_version)
    assert hal.from_dlpack(capsule).address == base.ctypes.data
    with pytest.raises(ValueError, match="consumed already"):
        hal.from_dlpack(capsule)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_imports_stay_in_order(cpu, base, gate, order):
    parts = base[:12], base[12:], base[6:18]
    imported = {n: hal.from_dlpack(parts[n]) for n in order}
    writer, out = cpu.queue(), hal.empty(12, "int32")
    opened = gate(writer)
    writer.fill(imported[0], 1)
    writer.fill(imported[1], 2)
    add(out, imported[2], 0, over=12)
    with pytest.raises(TimeoutError):
        hal.synchronize(timeout=0.01)
    opened.set()
    assert out.numpy().tolist() == [1] * 6 + [2] * 6


def test_separate_imports_do_not_wait_for_each_other(cpu, base, gate):
    first, second = hal.from_dlpack(base[:12]), hal.from_dlpack(base[12:])
    gate(cpu.queue(), writes=[first])
    np.testing.assert_array_equal(second.numpy(timeout=30), base[12:])


def test_a_copy_between_overlapping_imports_is_refused(base):
    with pytest.raises(ValueError, match="overlap"):
        hal.queue().copy(hal.from_dlpack(base[:12]), hal.from_dlpack(base[6:18]))


def test_our_own_export_comes_back_in_order(cpu, gate):
    arrays = [hal.zeros(8, "int32") for _ in range(100)]
    aliases = [hal.from_dlpack(np.from_dlpack(array)[2:]) for array in arrays]
    writer = cpu.queue()
    opened = gate(writer)
    for array in arrays[::33]:
        writer.fill(array, 5)
    for alias in aliases[::33]:
        with hal.use(cpu.queue()), pytest.raises(TimeoutError):
            alias.numpy(timeout=0.01)
    assert not aliases[1].numpy(timeout=30).any()
    opened.set()
    assert aliases[99].numpy().tolist() == [5] * 6


@pytest.mark.parametrize("owner", ["numpy", "halden"])
def test_a_numpy_argument_follows_work_on_the_array_that_shares_it(cpu, base, gate, owner):
    array = hal.from_dlpack(base) if owner == "numpy" else hal.array(base)
    shared, out, writer = np.from_dlpack(array), np.zeros(4, "int32"), cpu.queue()
    add(out, shared[4:8], 1, over=4)
    opened = gate(writer)
    writer.fill(array, 5)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(add, out, shared[4:8], 1, over=4, queue=hal.queue())
        try:
            with pytest.raises(TimeoutError):
                call.result(0.05)
        finally:
            opened.set()
        call.result(30)
    assert out.tolist() == [6] * 4


def test_imports_work_in_a_command_buffer(cpu, base):
    low, high = hal.from_dlpack(base[:12]), hal.from_dlpack(base[12:])
    commands = cpu.command_buffer()
    commands.launch(add, low, commands.slot(like=high), 100, over=12)
    commands.finish()
    hal.queue().submit(commands, bindings=[high])
    hal.synchronize()
    np.testing.assert_array_equal(base[:12], base[12:] + 100)


def test_copy_and_device_are_honoured(base):
    copied, moved = hal.from_dlpack(base, copy=True), hal.from_dlpack(base, device="mock")
    base[:] = 0
    assert (copied.device.uri, moved.device.uri) == ("cpu:0", "mock:0")
    assert copied.numpy().tolist() == moved.numpy().tolist() == list(range(24))
    with pytest.raises(BufferError, match="needs a copy"):
        hal.from_dlpack(base, device="mock", copy=False)


@pytest.mark.parametrize("uri", ["cpu", "mock"])
def test_a_host_tensor_is_an_argument_like_a_numpy_array(producer, base, uri):
    out = np.zeros(8, "int32")
    arguments = producer(out, (8,)), producer(base, (8,), (-3,), 92)
    with hal.use(uri):
        add(*arguments, 1, over=8)
        np.testing.assert_array_equal(out, base[::-3] + 1)
        bound = add.bind(*arguments, 2, over=8)
        base *= 2
        bound()
        np.testing.assert_array_equal(out, base[::-3] + 2)
        add.interpret(*arguments, 3, over=8)
        np.testing.assert_array_equal(out, base[::-3] + 3)
        assert add.ir(*arguments, 3, over=8) == add.ir(out, base[::-3], 3, over=8)

        array = hal.array(arguments[1])
        np.testing.assert_array_equal(array.numpy(), base[::-3], strict=True)
        array.copy_from(arguments[0])
        np.testing.assert_array_equal(array.numpy(), out)


def test_errors_name_the_argument_and_the_cure(producer, base):
    with pytest.raises(BufferError, match=r"argument 'x'.*type code 3"):
        add(base, producer(base, (4,), code=3, bits=16), 1, over=4)
    with pytest.raises(TypeError, match=r"hal\.from_dlpack"):
        hal.queue().fill(producer(base, (4,)), 0)

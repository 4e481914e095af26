"""Array.__dlpack__ on devices without native streams, and the life of a capsule."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halden as hal

pytestmark = pytest.mark.usefixtures("cpu")
VALUES = np.arange(24, dtype="float32").reshape(4, 6)
VERSIONS = pytest.mark.parametrize("max_version", [None, (1, 0)])


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[::-1, ::-2],
        lambda x: x[2, 3, ...],
        lambda x: x[:0],
    ],
)
def test_a_view_is_shared_in_place(select):
    array, wanted = hal.array(VALUES), VALUES.copy()
    shared = np.from_dlpack(select(array), copy=False)
    np.testing.assert_array_equal(shared, select(VALUES), strict=True)
    if np.lib.NumpyVersion(np.__version__) >= "2.2.5":  # Before, its imports were read-only.
        shared[...] = select(wanted)[...] = -1
        np.testing.assert_array_equal(array.numpy(), wanted)


@pytest.mark.parametrize(
    ("max_version", "name"),
    [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((7, 3), b"dltensor_versioned"),
    ],
)
def test_the_capsule_is_one_that_the_consumer_reads(read_capsule, max_version, name):
    array = hal.array(VALUES)[1:]
    fields = read_capsule(array.__dlpack__(max_version=max_version))
    assert fields["name"] == name
    assert not fields["flags"]
    assert fields["data"] + fields["offset"] == array.address
    assert (fields["device_type"], fields["device_id"]) == array.__dlpack_device__() == (1, 0)


def test_a_copy_says_so(read_capsule):
    array = hal.array(VALUES)
    assert read_capsule(array.__dlpack__(max_version=(1, 0), copy=True))["flags"] == 2
    copied = np.from_dlpack(array.T, copy=True)
    array.copy_from(0)
    hal.synchronize()
    np.testing.assert_array_equal(copied, VALUES.T)


def test_a_legacy_capsule_cannot_drop_the_read_only_flag(read_capsule):
    array = hal.from_dlpack(np.frombuffer(bytes(8), "uint8"))
    assert read_capsule(array.__dlpack__(max_version=(1, 0)))["flags"] == 1
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()
    assert read_capsule(array.__dlpack__(copy=True))["data"] != array.address


def test_an_export_waits_for_another_queue(cpu, gate):
    array, writer = hal.zeros(4), cpu.queue()
    opened = gate(writer)
    writer.fill(array, 3)
    with ThreadPoolExecutor(1) as pool:
        values = pool.submit(lambda: np.from_dlpack(array).tolist())
        try:
            with pytest.raises(TimeoutError):
                values.result(0.05)
        finally:
            opened.set()
        assert values.result(30) == [3] * 4


def test_an_export_raises_the_error_of_the_work_that_wrote_it():
    @hal.kernel
    def overrun(x):
        x[hal.global_id(0) + 1] = 1

    array = hal.zeros(4)
    overrun(array, over=4)
    with pytest.raises(hal.KernelError):
        np.from_dlpack(array)


def test_bad_requests_are_refused():
    array = hal.zeros(4)
    with pytest.raises(ValueError, match="stream must be None"):
        array.__dlpack__(stream=5)
    with pytest.raises(TypeError, match="stream"):
        array.__dlpack__(stream="default")
    with pytest.raises(BufferError, match=r"not \(2, 0\)"):
        array.__dlpack__(dl_device=(2, 0))
    assert not hasattr(array, "__cuda_array_interface__")
    array.free()
    with pytest.raises(ValueError, match="freed"):
        array.__dlpack__()
    with pytest.raises(ValueError, match="freed"):
        array.address  # noqa: B018


@pytest.mark.parametrize("kind", ["mock", "vulkan", "context"])
def test_memory_that_cannot_be_shared_is_copied_only_on_request(require_driver, kind):
    if kind == "context":
        array = hal.Context(["cpu", "mock"]).array(VALUES)
    else:
        require_driver(kind)
        array = hal.array(VALUES, device=kind)
    with pytest.raises(BufferError, match=r"\.to\(device\)"):
        np.from_dlpack(array)
    with pytest.raises(BufferError, match="needs a copy"):
        np.from_dlpack(array, device="cpu", copy=False)
    np.testing.assert_array_equal(np.from_dlpack(array.T, device="cpu"), VALUES.T)


@VERSIONS
def test_an_unused_capsule_keeps_the_memory_until_it_is_dropped(cpu, max_version):
    def taken():
        stats = cpu.allocator.stats()
        return (stats.live + stats.pending) >> 24

    before = taken()
    array = hal.empty(1 << 24, "uint8")
    capsule = array.__dlpack__(max_version=max_version)
    array.free()
    assert taken() == before + 1
    del capsule
    assert taken() == before


def test_freed_memory_is_not_reused_while_a_consumer_has_it(cpu):
    with cpu.allocator.scope():
        shared = np.from_dlpack(hal.full(1000, 7))
    hal.zeros(1000).numpy()
    assert (shared == 7).all()


def test_consumers_may_release_from_native_threads_and_at_exit(run_child):
    done = run_child(
        """
        import ctypes
        import numpy as np
        import halden as hal

        api, libc, pointer = ctypes.pythonapi, ctypes.CDLL(None), ctypes.c_void_p
        api.PyCapsule_GetPointer.restype = pointer
        used = ctypes.create_string_buffer(32)

        def consume(name, max_version, deleter_at):
            capsule = ctypes.py_object(hal.zeros(1000).__dlpack__(max_version=max_version))
            managed = api.PyCapsule_GetPointer(capsule, name)
            used.value = b"used_" + name
            api.PyCapsule_SetName(capsule, used)
            return pointer.from_address(managed + deleter_at), pointer(managed)

        live = lambda: hal.device().allocator.stats().live
        for kind in (b"dltensor", None, 56), (b"dltensor_versioned", (1, 0), 16):
            before, thread = live(), pointer()
            deleter, managed = consume(*kind)
            assert live() > before
            assert libc.pthread_create(ctypes.byref(thread), None, deleter, managed) == 0
            libc.pthread_join(thread, None)
            assert live() == before
            # As a C++ static's destructor would, after the interpreter has gone.
            libc["__cxa_atexit"](*consume(*kind), None)

        consumer, unused = np.from_dlpack(hal.zeros(4)), hal.zeros(4).__dlpack__()
        imported = hal.from_dlpack(np.zeros(4))
        chain = np.from_dlpack(imported)
        print("done")
        """,
        env={"HALDEN_DEVICE": "cpu"},
    )
    assert (done.stdout, done.stderr) == ("done\n", "")

"""DLPack and shared streams, with AMD's bindings in the part of another library.

A kernel that spins on a flag holds one stream still, so a missing wait gives a wrong value.
"""

import contextlib
import ctypes

import numpy as np
import pytest

import halden as hal

N = 64
NBYTES = 4 * N


@hal.kernel
def spin(flag):
    while hal.atomic_add(flag, 0, 0) == 0:
        pass


@hal.kernel
def add(y, x, a):
    i = hal.global_id(0)
    y[i] = x[i] + a


def checked(result):
    assert not result[0], result[0]
    return result[-1]


class Peer:
    """Another library, whose stream has a hardware queue to itself."""

    def __init__(self, hip, device):
        self.hip = hip
        _, _, highest = hip.hipDeviceGetStreamPriorityRange()
        self.stream = int(checked(hip.hipStreamCreateWithPriority(1, highest)))
        self.queue = device.wrap_stream(self.stream)

    def fill(self, address, value):
        checked(self.hip.hipMemsetD32Async(address, value, N, self.stream))

    def copy(self, dst, src, stream=None):
        kind = self.hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        stream = self.stream if stream is None else stream
        checked(self.hip.hipMemcpyAsync(dst, src, NBYTES, kind, stream))

    def read(self, address, stream=None):
        checked(self.hip.hipStreamSynchronize(self.stream if stream is None else stream))
        # The simulated GPUs' memory is the host's.
        (value,) = set((ctypes.c_int32 * N).from_address(address))
        return value


class Tensor:
    """The peer's array. It follows the array API standard, and may tell its stream."""

    def __init__(self, peer, tells_stream=True, ordinal=0):
        self._peer, self._ordinal = peer, ordinal
        self.address = int(checked(peer.hip.hipMalloc(NBYTES)))
        peer.fill(self.address, 0)
        peer.read(self.address)
        if tells_stream:
            self.__cuda_array_interface__ = {"stream": peer.stream}

    def __dlpack_device__(self):
        return 10, self._ordinal

    def __dlpack__(self, stream):
        hip = self._peer.hip
        event = checked(hip.hipEventCreate())
        checked(hip.hipEventRecord(event, self._peer.stream))
        checked(hip.hipStreamWaitEvent(stream, event, 0))
        capsule = np.ctypeslib.as_array(
            (ctypes.c_int32 * N).from_address(self.address)
        ).__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(pointer + 8)[:] = self.__dlpack_device__()
        return capsule


@pytest.fixture
def peer(hip, device):
    scratch = hal.zeros(N, "int32")
    add(scratch, scratch, 1, over=N)
    hal.synchronize()
    peer = Peer(hip, device)
    yield peer
    peer.queue.synchronize(timeout=60)
    checked(hip.hipStreamDestroy(peer.stream))


@pytest.fixture
def stopped(device):
    """`with stopped(queue):` holds that queue's stream still, on the device."""

    @contextlib.contextmanager
    def stop(queue):
        buffer = device.allocator.allocate(4, memory="mapped")
        with buffer.map() as flag:
            flag[:] = 0
        spin(buffer.view("int32"), over=1, queue=queue)
        try:
            yield
            # Gives work that wrongly does not wait the time to run.
            with pytest.raises(TimeoutError):
                queue.synchronize(timeout=0.1)
        finally:
            flag[0] = 1

    return stop


@pytest.mark.parametrize("stream", [None, 0, "own"])
def test_the_consumers_stream_waits_for_our_work(peer, stopped, stream):
    array, out = hal.zeros(N, "int32"), Tensor(peer)
    stream = peer.stream if stream == "own" else stream
    hal.synchronize()
    with stopped(hal.queue()):
        add(array, array, 5, over=N)
        array.__dlpack__(stream=stream)
        peer.copy(out.address, array.address, stream or 0)
    assert peer.read(out.address, stream or 0) == 5


def test_stream_values_follow_the_standard(device, stopped):
    array = hal.zeros(N, "int32")
    assert array.__dlpack_device__() == (10, 0)
    assert hal.zeros(1, device="hip:1").__dlpack_device__() == (10, 1)
    assert not hasattr(array, "__cuda_array_interface__")
    for stream in (1, 2, -2):
        with pytest.raises(ValueError, match="None, -1, 0 or a stream's handle"):
            array.__dlpack__(stream=stream)
    held, semaphore = device.queue(), hal.Semaphore()
    held.wait(semaphore, 1)
    held.fill(array, 1)
    with hal.use(held):
        assert hal.from_dlpack(array.__dlpack__(stream=-1)).address == array.address
    semaphore.signal(1)
    assert np.from_dlpack(array, device="cpu").tolist() == [1] * N


def test_every_queue_follows_the_producer_of_an_import(device, peer, stopped):
    tensor, out = Tensor(peer), hal.empty(N, "int32")
    with stopped(peer.queue):
        peer.fill(tensor.address, 5)
        array = hal.from_dlpack(tensor)
        add(out, array, 1, over=N, queue=device.queue("low"))
    assert array.address == tensor.address
    assert out.numpy().tolist() == [6] * N


@pytest.mark.parametrize("slow", ["ours", "theirs"])
@pytest.mark.parametrize("how", ["call", "bind", "array", "copy_from"])
def test_an_argument_is_in_order_both_ways(peer, stopped, how, slow):
    tensor, out = Tensor(peer), hal.empty(N, "int32")
    bound = add.bind(out, tensor, 0, over=N)
    with stopped(hal.queue() if slow == "ours" else peer.queue):
        peer.fill(tensor.address, 5)
        if how == "call":
            add(out, tensor, 0, over=N)
        elif how == "bind":
            bound()
        elif how == "array":
            out = hal.array(tensor)
        else:
            out.copy_from(tensor)
        peer.fill(tensor.address, 6)
    assert out.numpy().tolist() == [5] * N
    assert peer.read(tensor.address) == 6


def test_an_argument_is_in_order_behind_a_host_call(peer):
    tensor, ran = Tensor(peer), []
    hal.queue().call(lambda: ran.append(peer.fill(tensor.address, 5) or peer.read(tensor.address)))
    add(tensor, tensor, 1, over=N)
    assert (peer.read(tensor.address), ran) == (6, [5])


def test_a_skipped_launch_is_not_handed_back_as_done(peer):
    tensor = Tensor(peer)
    hal.queue().call(lambda: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        add(tensor, tensor, 1, over=N)


def test_the_call_waits_if_the_producers_stream_is_unknown(peer):
    tensor = Tensor(peer, tells_stream=False)
    add(tensor, tensor, 1, over=N)
    hal.synchronize(timeout=0)
    assert peer.read(tensor.address) == 1


def test_an_array_of_another_device_needs_a_copy(peer):
    tensor = Tensor(peer)
    peer.fill(tensor.address, 5)
    with hal.use("hip:1"):
        with pytest.raises(ValueError, match=r"'y' is on hip:0 .*hal\.array\(x, device='hip:1'\)"):
            add(tensor, tensor, 1, over=N)
        assert hal.from_dlpack(tensor).device.uri == "hip:0"
        assert hal.array(tensor).numpy().tolist() == [5] * N


def test_a_dropped_export_is_not_reused_while_foreign_work_may_remain(device, peer, stopped):
    device.allocator.trim()
    array, out = hal.full(N, 4, "int32"), Tensor(peer)
    address, pending = array.address, device.allocator.stats().pending
    hal.synchronize()
    with stopped(peer.queue):
        array.__dlpack__(stream=peer.stream)
        peer.copy(out.address, address)
        del array
        others = [hal.full(N, -1, "int32") for _ in range(4)]
        hal.synchronize(timeout=60)
        assert address not in [other.address for other in others]
        assert device.allocator.stats().pending >= pending + NBYTES
    assert peer.read(out.address) == 4
    device.allocator.trim()
    assert device.allocator.stats().pending == 0


def test_exports_in_a_loop_stay_within_the_limit(device):
    allocator = device.allocator
    allocator.limit = allocator.stats().live + (3 << 20)
    try:
        for _ in range(20):
            hal.empty(1 << 20, "uint8").__dlpack__()
        stats = allocator.stats()
        assert stats.live + stats.cached + stats.pending <= allocator.limit
    finally:
        allocator.limit = None


def test_a_library_runs_between_our_kernels_with_no_host_wait(device, peer, stopped):
    x, y = hal.zeros(N, "int32"), hal.zeros(N, "int32")
    before, after = device.queue("low"), device.queue("high")
    hal.synchronize()
    with stopped(before):
        add(x, x, 5, over=N, queue=before)
        with hal.queue().native(reads=[x], writes=[y]) as stream:
            peer.copy(y.address, x.address, stream)
        add(y, y, 1, over=N, queue=after)
        after.fill(x, -1)
    assert y.numpy().tolist() == [6] * N


def test_native_waits_for_held_work_and_survives_errors(device):
    queue, x, semaphore = hal.queue(), hal.zeros(N, "int32"), hal.Semaphore()
    queue.wait(semaphore, 1)
    with pytest.raises(TimeoutError), queue.native(writes=[x], timeout=0.01):
        pytest.fail("the stream was lent while earlier work was held")
    semaphore.signal(1)
    with pytest.raises(hal.DeadlockError), queue.native(writes=[x]):
        x.numpy()
    with pytest.raises(ValueError, match="hip:1"), queue.native([hal.zeros(1, device="hip:1")]):
        pass
    add(x, x, 1, over=N)
    assert x.numpy().tolist() == [1] * N


def test_a_wrapped_stream_is_a_queue(device, peer, stopped):
    x, y = hal.zeros(N, "int32"), Tensor(peer)
    with stopped(hal.queue()):
        add(x, x, 1, over=N)
        add(x, x, 1, over=N, queue=peer.queue)
        peer.copy(y.address, x.address)
    assert peer.read(y.address) == 2
    with peer.queue.native() as stream:
        assert stream == peer.stream
    with pytest.raises(ValueError, match="per-thread"):
        device.wrap_stream(2)
    with pytest.raises(ValueError, match="belongs to hip:0"):
        hal.device("hip:1").wrap_stream(peer.stream)

"""PyTorch, CuPy, JAX and cuBLAS on a real NVIDIA GPU.

A slow kernel goes ahead of each hand-over, so that a missing wait gives a wrong value every time.
"""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import halden as hal

N = 256
#: A few tenths of a second, and next to nothing.
SLOW, QUICK = 100_000_000, 100
#: Loading code waits for the GPU, which would hide a race, so a quick run goes first.
TWICE = QUICK, SLOW
EXAMPLE = Path(__file__).parents[2] / "examples/cublas.py"


@hal.kernel
def late_add(y, x, rounds):
    """y = x + 2, which reads and writes only at the end."""
    i = hal.global_id(0)
    two = np.float32(i)
    for _ in range(rounds):
        two = two * 0.5 + 1
    y[i] = x[i + int(two) - 2] + two


@pytest.fixture(scope="module")
def cuda(require_driver):
    require_driver("cuda")
    return hal.device("cuda")


@pytest.fixture(autouse=True)
def queue(cuda):
    with hal.use(cuda.queue()) as queue:
        yield queue
    queue.synchronize(timeout=60)


@pytest.fixture(scope="module", params=["torch", "cupy", "torch default", "cupy default"])
def peer(cuda, request):
    """One interface to both libraries, with a stream of theirs current."""
    name, _, default = request.param.partition(" ")
    xp = pytest.importorskip(name)
    if name == "torch":
        if not xp.cuda.is_available():
            pytest.skip("this build of PyTorch cannot use the GPU")
        stream = xp.cuda.default_stream() if default else xp.cuda.Stream()
        handle, current = stream.cuda_stream, xp.cuda.stream(stream)
        peer = SimpleNamespace(
            zeros=lambda n: xp.zeros(n, device="cuda"),
            pointer=lambda x: x.data_ptr(),
            from_interface=lambda x: xp.as_tensor(x, device="cuda"),
            is_busy=lambda: not stream.query(),
        )
    else:
        stream = current = xp.cuda.Stream.null if default else xp.cuda.Stream(non_blocking=True)
        handle = stream.ptr
        peer = SimpleNamespace(
            zeros=lambda n: xp.zeros(n, "float32"),
            pointer=lambda x: x.data.ptr,
            from_interface=xp.asarray,
            is_busy=lambda: not stream.done,
        )
    peer.queue, peer.from_dlpack, peer.finish = (
        cuda.wrap_stream(handle),
        xp.from_dlpack,
        stream.synchronize,
    )
    scratch = hal.zeros(N, "float32", cuda)
    peer.delay = lambda rounds: late_add(scratch, scratch, rounds, over=N, queue=peer.queue)
    with current:
        yield peer
    peer.queue.synchronize(timeout=60)


@pytest.fixture(scope="module")
def jax(cuda):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX cannot use the GPU")
    return jax


def is_busy(queue):
    try:
        queue.synchronize(timeout=0)
    except TimeoutError:
        return True
    return False


def only(values):
    (value,) = set(values.tolist())
    return value


def test_round_trip_from_us(peer):
    for rounds in TWICE:
        array = hal.zeros(N, "float32")
        late_add(array, array, rounds, over=N)
        theirs = peer.from_dlpack(array)
        theirs *= 3
        peer.delay(rounds)
        theirs += 1
        back = hal.from_dlpack(theirs)
        late_add(back, back, QUICK, over=N)
        assert rounds == QUICK or peer.is_busy()
        assert peer.pointer(theirs) == back.address == array.address
        assert only(array.numpy()) == 9


def test_an_import_is_in_order_on_every_queue(cuda, peer):
    for rounds in TWICE:
        theirs, out, other = peer.zeros(N), hal.empty(N, "float32"), cuda.queue("high")
        peer.delay(rounds)
        theirs += 5
        array = hal.from_dlpack(theirs)
        late_add(out, array, QUICK, over=N, queue=other)
        assert rounds == QUICK or peer.is_busy()
        assert array.address == peer.pointer(theirs)
        assert only(out.numpy()) == 7


@pytest.mark.parametrize("how", ["call", "bind", "interface", "their stream"])
def test_an_argument_is_in_order_both_ways(peer, queue, how):
    for rounds in TWICE:
        theirs = given = peer.zeros(N)
        if how == "interface":
            interface = theirs.__cuda_array_interface__
            with peer.queue.native() as stream:
                interface = {**interface, "version": 3, "stream": stream}
            given = SimpleNamespace(__cuda_array_interface__=interface)
        bound = late_add.bind(theirs, theirs, rounds, over=N) if how == "bind" else None
        ours = peer.queue if how == "their stream" else queue
        peer.delay(2 * rounds)
        theirs += 1
        if bound:
            bound()
        else:
            late_add(given, given, rounds, over=N, queue=ours)
        theirs *= 3
        assert rounds == QUICK or is_busy(ours)
        assert only(theirs) == 9


def test_copies_take_their_arrays(peer, queue):
    for rounds in TWICE:
        theirs, second, scratch = peer.zeros(N), hal.empty(N, "float32"), hal.zeros(N, "float32")
        peer.delay(rounds)
        theirs += 1
        late_add(scratch, scratch, 2 * rounds, over=N)
        first = hal.array(theirs)
        theirs += 1
        second.copy_from(theirs)
        theirs += 1
        assert [only(first.numpy()), only(second.numpy()), only(theirs)] == [1, 2, 3]
    assert only(hal.array(theirs, device="cpu").numpy()) == 3


def test_strided_views_keep_their_values(peer):
    values = np.arange(24, dtype="float32").reshape(4, 6)
    theirs = peer.from_dlpack(hal.array(values).T[1:, ::2])
    assert theirs.tolist() == values.T[1:, ::2].tolist()
    np.testing.assert_array_equal(hal.from_dlpack(theirs[1:]).numpy(), values.T[2:, ::2])
    assert hal.from_dlpack(peer.from_dlpack(hal.empty((0, 3)))).shape == (0, 3)


def test_cupy_negative_strides(cuda):
    cupy = pytest.importorskip("cupy")
    assert hal.from_dlpack(cupy.arange(5)[::-2]).numpy().tolist() == [4, 2, 0]


def test_a_dropped_export_is_not_reused_under_their_read(peer):
    for rounds in TWICE:
        theirs, out = peer.from_dlpack(hal.full(N, 4, "float32")), peer.zeros(N)
        peer.delay(rounds)
        out += theirs
        del theirs
        others = [hal.full(N, -1, "float32") for _ in range(8)]
        assert only(out) == 4
        assert only(others[0].numpy()) == -1


def test_exported_memory_goes_back_to_the_driver(cuda, peer):
    peer.from_dlpack(hal.empty(64 << 20, "uint8"))
    assert cuda.allocator.stats().pending >= 64 << 20
    cuda.allocator.trim()
    stats = cuda.allocator.stats()
    assert stats.pending + stats.cached < 64 << 20


def test_the_cuda_array_interface_gives_finished_values(peer):
    for rounds in TWICE:
        array = hal.zeros(N, "float32")
        late_add(array, array, rounds, over=N)
        theirs = peer.from_interface(array)
        assert peer.pointer(theirs) == array.address
        assert only(theirs) == 2
    peer.finish()
    interface = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    assert hal.from_dlpack(interface).address == array.address


def test_an_array_of_another_device_is_refused_with_the_cure(peer):
    theirs = peer.zeros(N)
    with hal.use("cpu"), pytest.raises(ValueError, match=r"cuda:0 .*hal\.array\(x, device="):
        late_add(theirs, theirs, QUICK, over=N)


@pytest.mark.parametrize("stream", [None, 0, 1, 2, -1])
def test_each_default_stream_waits_for_our_work(cuda, stream):
    from cuda.bindings import driver

    array = hal.zeros(N, "float32")
    late_add(array, array, QUICK, over=N)
    _, context = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])
    driver.cuCtxPushCurrent(context)
    try:
        driver.cuCtxSynchronize()
        late_add(array, array, SLOW, over=N)
        array.__dlpack__(stream=stream)
        (status,) = driver.cuStreamQuery(2 if stream == 2 else 1)
    finally:
        driver.cuCtxPopCurrent()
    assert status.name == ("CUDA_SUCCESS" if stream == -1 else "CUDA_ERROR_NOT_READY")


def test_numpy_gets_a_copy_only_on_request():
    array = hal.full(N, 3)
    assert only(np.from_dlpack(array, device="cpu")) == 3
    with pytest.raises(BufferError, match="needs a copy"):
        np.from_dlpack(array, device="cpu", copy=False)


def test_jax_follows_our_work(jax):
    for rounds in TWICE:
        array = hal.zeros(N, "float32")
        late_add(array, array, rounds, over=N)
        theirs = jax.numpy.from_dlpack(array)
        assert only(theirs * 3) == 6
        assert theirs.unsafe_buffer_pointer() == array.address


def test_we_follow_jax_and_never_write_its_arrays(jax):
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 500, lambda _, value: value + 1, x))
    theirs, out = jax.numpy.zeros(1 << 26, "float32"), hal.empty(N, "float32")
    for total in (500, 1000, 1500):
        theirs = count(theirs)
        late_add(out, hal.from_dlpack(theirs) if total == 1000 else theirs, QUICK, over=N)
        assert only(out.numpy()) == total + 2
    array = hal.from_dlpack(theirs)
    back = jax.numpy.from_dlpack(array)
    assert array.address == theirs.unsafe_buffer_pointer() == back.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="read-only"):
        late_add(theirs, out, QUICK, over=N)


def test_cublas_runs_between_our_kernels_with_no_host_wait(queue, monkeypatch, capsys):
    example = runpy.run_path(str(EXAMPLE))
    try:
        example["library"]()
    except example["DynamicLibNotFoundError"]:
        pytest.skip("cuBLAS is not installed")
    monkeypatch.setattr(sys, "argv", ["cublas.py", "--size=301"])
    example["main"]()
    assert "agrees with NumPy" in capsys.readouterr().out

    weights, bias = hal.full((N, N), 1, "float32"), hal.full(N, 5, "float32")
    for rounds in TWICE:
        x = hal.zeros(N, "float32")
        late_add(x, x, rounds, over=N)
        y = example["layer"](x.reshape(1, N), weights, bias)
        assert rounds == QUICK or is_busy(queue)
        assert only(y[0].numpy()) == 3 * N + 5

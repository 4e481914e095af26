"""How the core runs a library's plans: their checks, order, memory, failures and lifetimes."""

import gc
import threading
from queue import SimpleQueue

import numpy as np
import pytest

import halden as hal
from halden.backend import Copy
from halden.backend.libraries import HostPlan, Library, StreamPlan
from halden.runtime.base import registry

PATIENCE = 60


@pytest.fixture
def offer(monkeypatch, new_mock):
    """`offer(sort)` gives a mock device with a library that has that routine, and its events."""

    def make(sort, options=""):
        events = SimpleQueue()

        class Offered(Library):
            def __init__(self, device, stream):
                super().__init__(device, stream)
                self.events = events
                events.put("open")

            def close(self):
                events.put("close")

        Offered.sort = lambda self, out, x, descending: sort(self, out, x)
        libraries = registry.find("mock").libraries
        monkeypatch.setitem(libraries, "offered", registry.OfferedLibrary("offered", Offered))
        return new_mock(options), events

    return make


def copying(library, out, x, workspace=0):
    """It passes the bytes through its workspace, if it has one, and sorts nothing."""
    nbytes = x.size * x.dtype.itemsize

    def launch(out, x, *workspace):
        for dst, src in zip((*workspace, out), (x, *workspace), strict=True):
            library.stream.execute(Copy(dst, src, nbytes))

    library.events.put("plan")
    return StreamPlan(launch, workspace, close=lambda: library.events.put("drop"))


def call(queue, length=4, out=None, x=None):
    x = hal.array([range(length)], "int32", device=queue.device) if x is None else x
    out = hal.empty(x.shape, x.dtype, device=queue.device) if out is None else out
    assert queue.routine("sort", out, x, descending=False)
    return out


def take(events, count):
    gc.collect()
    return [events.get(timeout=PATIENCE) for _ in range(count)]


def test_a_launch_waits_for_nothing_and_is_ordered_with_other_queues(offer):
    device, _ = offer(copying)
    writer, caller = device.queue(), device.queue()
    x = hal.zeros((1, 4), "int32", device=device)
    with device.backend.paused():
        writer.fill(x, 7)
        out = call(caller, x=x)
        writer.fill(x, 8)
        with pytest.raises(TimeoutError):
            out.numpy(timeout=0.01)
    assert out.numpy(timeout=PATIENCE).tolist() == [[7] * 4]


def test_queues_of_one_stream_share_handles_which_close_after_their_plans(offer):
    device, events = offer(copying, "?streams=1")
    first, second = device.queue(), device.queue()
    for queue in first, first, second:
        call(queue).numpy(timeout=PATIENCE)
    assert take(events, 3) == ["open", "plan", "plan"]
    del first, queue
    assert take(events, 1) == ["drop"]
    with device.backend.paused():
        out = call(second)
        del second
        gc.collect()
        assert events.empty()
    assert take(events, 2) == ["drop", "close"]
    assert out.tolist() == [[0, 1, 2, 3]]


def test_a_queue_keeps_only_so_many_plans(offer):
    device, events = offer(copying)
    queue = device.queue()
    for length in [*range(1, 41), 40, 9]:
        call(queue, length)
    assert sorted(take(events, 49)) == ["drop"] * 8 + ["open"] + ["plan"] * 40
    call(queue, 8)
    assert sorted(take(events, 2)) == ["drop", "plan"]


def test_a_workspace_comes_from_the_pool_and_goes_back(offer):
    device, _ = offer(lambda *given: copying(*given, workspace=1 << 20))
    queue = device.queue()
    for _ in range(20):
        assert call(queue).tolist() == [[0, 1, 2, 3]]
    assert (device.allocator.stats().live, device.allocator.stats().peak >> 20) == (0, 1)
    device.allocator.limit = 1 << 19
    with pytest.raises(hal.OutOfMemoryError, match="1 MiB"):
        call(queue)


def test_a_launch_that_blocks_holds_back_its_queue_but_not_its_caller(offer):
    entered, release = threading.Event(), threading.Event()

    def blocking(library, out, x):
        return StreamPlan(lambda *_: (entered.set(), release.wait(PATIENCE)), blocks=True)

    device, _ = offer(blocking)
    queue, other = device.queue(), device.queue()
    out, apart = (hal.zeros((1, 4), "int32", device=device) for _ in range(2))
    call(queue, out=out)
    assert entered.wait(PATIENCE)
    other.fill(apart, 1)
    other.synchronize(timeout=PATIENCE)
    other.fill(out, 2)
    for held in queue, other:
        with pytest.raises(TimeoutError):
            held.synchronize(timeout=0.01)
    release.set()
    assert out.numpy(timeout=PATIENCE).tolist() == [[2] * 4]


def broken(*operands):
    raise hal.HalError("the library broke")


@pytest.mark.parametrize("plan", [HostPlan(broken), StreamPlan(broken, blocks=True)])
def test_a_failure_on_a_thread_reaches_the_reader(offer, plan):
    device, _ = offer(lambda *_: plan)
    queue, gate = device.queue(), hal.Semaphore()
    queue.wait(gate, 1)
    out = call(queue)
    gate.signal(1)
    with pytest.raises(hal.HalError, match="the library broke"):
        out.numpy(timeout=PATIENCE)
    queue.fill(out, 3)
    assert out.tolist() == [[3] * 4]


def test_a_contexts_arrays_reach_a_routine_on_the_host_and_come_back(new_mock):
    context = hal.Context(["cpu", other := new_mock()])
    x, out = context.array(np.zeros((1, 3), "int32")), context.array(np.zeros((1, 3), "int32"))
    for values in [3, 1, 2], [9, 8, 7]:
        with hal.use(other):
            x[...] = [values]
        call(hal.device("cpu").queue(), out=out, x=x)
        with hal.use(other):
            assert out.to(other).tolist() == [sorted(values)]


def test_what_no_library_could_take_is_declined():
    queue, x = hal.device("cpu").queue(), hal.zeros((2, 3), "float32", device="cpu")
    assert not queue.routine("matmul", hal.empty((2, 2), "float32", "cpu"), x[:, :0], x.T[:0])
    packed = hal.zeros((1, 5), [("tag", "u1"), ("value", "f4")], device="cpu")["value"]
    assert not queue.routine("sort", hal.empty((1, 5), "float32", "cpu"), packed, descending=False)


def arrays(*shapes, dtype="float32"):
    return [hal.zeros(shape, dtype, device="cpu") for shape in shapes]


@pytest.mark.parametrize(
    ("name", "operands", "options", "error", "words"),
    [
        ("gemm", list, {}, ValueError, "no routine 'gemm'; there are matmul"),
        ("matmul", lambda: arrays((2, 2)), {}, TypeError, "missing a required argument: 'a'"),
        ("matmul", lambda: [np.eye(2)] * 3, {}, TypeError, "must be a halden Array"),
        ("matmul", lambda: arrays((2, 2), (2, 3), (4, 2)), {}, ValueError, r"b of shape \(4, 2\)"),
        ("matmul", lambda: arrays((5, 2, 2), (2, 3), (3, 2)), {}, ValueError, "does not take"),
        ("matmul", lambda: arrays(2, 2, 2), {}, ValueError, "does not take"),
        ("matmul", lambda: arrays((40, 40)) * 3, {}, ValueError, "overlaps another operand"),
        (
            "matmul",
            lambda: [x.T for x in arrays(*[(2, 2)] * 3)],
            {},
            ValueError,
            "out must be dense",
        ),
        (
            "fft",
            lambda: arrays(4, 4),
            {"axes": (0,), "inverse": True},
            TypeError,
            "takes no float32",
        ),
        ("fft", lambda: arrays(4, 4, dtype="F"), {"axes": [0], "inverse": True}, TypeError, "axes"),
        (
            "fft",
            lambda: arrays(4, 4, dtype="F"),
            {"axes": (1,), "inverse": True},
            ValueError,
            "axes",
        ),
        ("rfft", lambda: arrays(3, 4), {"axis": 0}, TypeError, "out must be complex64"),
        (
            "rfft",
            lambda: arrays(2, dtype="F") + arrays(4),
            {"axis": 0},
            ValueError,
            "does not take",
        ),
        ("qr", lambda: arrays((1, 2, 3)), {}, ValueError, "column by column"),
        (
            "qr",
            lambda: [x.mT for x in arrays((1, 2, 4), (1, 3, 4))],
            {},
            ValueError,
            "does not take",
        ),
    ],
)
def test_a_call_that_breaks_a_routines_contract_is_refused(name, operands, options, error, words):
    with pytest.raises(error, match=words):
        hal.device("cpu").queue().routine(name, *operands(), **options)


def test_exit_waits_for_a_thread_that_is_inside_a_library(run_child):
    source = """
        import threading, time
        import halden as hal
        from halden.backend.libraries import HostPlan, Library
        from halden.runtime import lifecycle
        from halden.runtime.base import registry

        entered = threading.Event()

        def run(out, x):
            entered.set()
            while not device._state.stopped:
                time.sleep(0.001)
            time.sleep(0.3)
            print("left", flush=True)

        class Slow(Library):
            def sort(self, out, x, descending):
                return HostPlan(run)

        lifecycle.EXIT_SECONDS = 0
        registry.find("cpu").libraries = {"slow": registry.OfferedLibrary("slow", Slow)}
        device = hal.device("cpu")
        out, x = (hal.zeros((1, 4), device=device) for _ in range(2))
        device.queue().routine("sort", out, x, descending=False)
        entered.wait()
    """
    done = run_child(source)
    assert (done.stdout, done.stderr) == ("left\n", "")


def test_a_fork_waits_for_a_routine_on_the_host(run_child):
    source = """
        import os, threading
        import halden as hal
        from halden.backend.libraries import HostPlan, Library
        from halden.runtime.base import registry

        entered, forking, forked, seen = threading.Event(), threading.Event(), threading.Event(), []
        os.register_at_fork(before=forking.set)

        def run(out, x):
            entered.set()
            forking.wait()
            seen.append(forked.wait(0.1))

        class Slow(Library):
            def sort(self, out, x, descending):
                return HostPlan(run)

        registry.find("cpu").libraries = {"slow": registry.OfferedLibrary("slow", Slow)}
        with hal.use("cpu"):
            hal.queue().routine("sort", hal.zeros((1, 4)), hal.zeros((1, 4)), descending=False)
            entered.wait()
            if not (child := os.fork()):
                os._exit(0)
            forked.set()
            os.waitpid(child, 0)
            hal.synchronize()
        print(seen)
    """
    assert run_child(source).stdout == "[False]\n"

"""Where the heaps of kernels that allocate come from, and how long they are held."""

import sys

import attrs
import numpy as np
import pytest

import halden as hal
from halden.compiler.signature import MAX_HEAP_THREADS
from halden.runtime.commands import heaps

MIB = 1 << 20


@hal.kernel
def borrow(out, n):
    i = hal.global_id(0)
    mine = np.empty(n, np.uint8)
    mine[0], mine[-1] = i % 100, 1
    out[i] = mine[0] + mine[-1]


def assert_ran(out):
    np.testing.assert_array_equal(np.asarray(out), np.arange(len(out)) % 100 + 1)


@pytest.mark.parametrize(("items", "nbytes"), [(1_000_000, 8 << 10), (4, 32 * MIB)])
@pytest.mark.parametrize("driver", ["cpu", "vulkan"])
def test_the_default_suits_many_small_items_and_a_few_large(require_driver, driver, items, nbytes):
    require_driver(driver)
    with hal.use(driver):
        out = hal.zeros(items, "int32")
        borrow(out, nbytes, over=items)
        assert_ran(out)


@pytest.mark.parametrize("kind", ["discrete", "cpu", "software"])
@pytest.mark.parametrize(("count", "group_items"), [(1, 1), (10**9 + 7, 1), (12345, 1024)])
def test_launches_cover_the_items_with_few_enough_threads(mock, kind, count, group_items):
    limits = attrs.evolve(mock.limits, compute_units=1000)
    info = attrs.evolve(mock.info, kind=kind, limits=limits)
    covered = 0
    pieces = list(heaps._pieces(info, count, group_items, 1 << 35))
    for threads, first, turns, _ in pieces:
        assert first == covered < count
        assert threads * group_items <= MAX_HEAP_THREADS
        covered += threads * turns
    assert covered >= count
    assert len(pieces) <= (1024 if kind == "software" else 1)


def test_a_heap_is_within_the_limit_and_is_held_only_by_work(mock):
    allocator, out = mock.allocator, hal.zeros(4, "int32")
    allocator.limit = "8MiB"
    assert allocator.heap_size == MIB
    before = allocator.stats().live
    borrow(out, 100, over=4)
    assert_ran(out)
    assert allocator.stats().live == before
    assert allocator.stats().peak > MIB
    allocator.heap_size = "9MiB"
    with pytest.raises(hal.OutOfMemoryError, match=r"lower allocator\.heap_size"):
        borrow(out, 100, over=4)
    borrow(out, 100, over=0)


def test_held_launches_share_one_heap(mock):
    queue, gate, out = mock.queue(), hal.Semaphore(), hal.zeros(4, "int32")
    queue.wait(gate, 1)
    for _ in range(20):
        borrow(out, mock.allocator.heap_size // 4, over=4, queue=queue)
    assert mock.allocator.stats().live < 2 * mock.allocator.heap_size
    gate.signal(1)
    assert_ran(out)


@pytest.mark.parametrize("streams", [1, 4])
def test_a_queue_neither_waits_for_another_nor_fails_with_it(new_mock, streams):
    with hal.use(new_mock(f"?streams={streams}")) as device:
        device.allocator.heap_size = MIB
        outs, gate = [hal.zeros(2, "int32") for _ in range(3)], hal.Semaphore()
        held, failing, sound = (device.queue() for _ in outs)
        held.wait(gate, 1)
        with device.backend.paused():
            borrow(outs[0], MIB // 2, over=2, queue=held)
            borrow(outs[1], MIB, over=2, queue=failing)
            borrow(outs[2], MIB // 2, over=2, queue=sound)
        sound.synchronize(timeout=60)
        gate.signal(1)
        assert_ran(outs[0])
        assert_ran(outs[2])
        with pytest.raises(MemoryError):
            failing.synchronize()


def test_a_bound_call_follows_the_setting_and_a_recording_keeps_it(mock):
    mock.allocator.heap_size, out = MIB, hal.zeros(1, "int32")
    bound, commands = borrow.bind(out, MIB, over=1), mock.command_buffer()
    commands.launch(borrow, out, MIB, over=1)
    commands.finish()
    bound()
    bound()
    mock.allocator.heap_size = MIB // 2
    hal.queue().submit(commands)
    assert_ran(out)
    assert mock.allocator.stats().live < MIB
    bound()
    with pytest.raises(MemoryError, match=f"heap of {MIB // 2} bytes"):
        hal.synchronize()


def test_numpy_arrays_and_those_of_a_context_can_be_passed(new_mock):
    context = hal.Context([new_mock(), new_mock()])
    for device in context.devices:
        for out in (np.zeros(600, "int32"), context.zeros(600, "int32")):
            borrow(out, 9, over=600, queue=device.queue())
            assert_ran(out)


def test_a_trace_shows_the_shape_that_was_given(mock, tmp_path):
    out = hal.zeros(3, "int32")
    with hal.trace(tmp_path / "run.json"):
        borrow(out, 9, over=(3, 2))
    assert '"(3, 2)"' in (tmp_path / "run.json").read_text()


def test_a_message_must_leave_room_for_the_work_item(mock):
    @hal.kernel
    def talkative(n):
        assert len(np.empty(n, np.uint8)), f"{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}{n}"

    talkative(1, over=1)
    with pytest.raises(hal.CompileError, match="has 17 values, and the limit is 16"):
        talkative(1, over=(1, 1))


def test_the_variable_sets_the_size(run_child):
    source = "import halden as hal\nprint(hal.device('mock').allocator.heap_size)"
    assert run_child(source, env={"HALDEN_HEAP_SIZE": " 2 MiB"}).stdout == f"{2 * MIB}\n"
    refused = run_child(source, env={"HALDEN_HEAP_SIZE": "64"}, check=False)
    assert "HALDEN_HEAP_SIZE is '64', which is 64 bytes; give a unit" in refused.stderr


def test_a_bundle_refuses_to_allocate(run_command, tmp_path):
    source = (
        "import halden, numpy\n@halden.kernel\ndef grow(x):\n"
        "    x[0] = len(numpy.empty(x[0], numpy.int8))\n"
    )
    (tmp_path / "growing.py").write_text(source)
    build = ["compile", "growing.py", "-k", "grow(int32[:])", "-t", "mock"]
    done = run_command(sys.executable, "-m", "halden", *build, cwd=tmp_path, check=False)
    assert done.returncode != 0
    assert "grow allocates an array" in done.stderr

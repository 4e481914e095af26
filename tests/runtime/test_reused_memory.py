"""Memory that changes hands carries nothing over, and nothing writes to it late."""

import asyncio
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import halden as hal
from halden.runtime.commands.residency import Residency
from halden.runtime.ordering.streams import streams_of
from halden.testing.conformance.workloads import KIB, MIB, PATIENCE, affine, assert_holds


def test_a_block_that_skipped_work_should_have_written_is_clean_for_its_next_owner(new_mock):
    device = new_mock()
    failed, gate, over = device.queue(), hal.Semaphore(), hal.Semaphore()
    x = hal.empty(64, "int32", device)
    failed.wait(gate, 1)
    failed.fill(x, 1)
    failed.signal(over, 1)
    gate.fail(OSError("gone"))
    while over.error is None:
        threading.Event().wait(0.001)
    x.free()
    assert_holds(hal.full(64, 2, "int32", device), 2)
    with pytest.raises(hal.DependencyError):
        failed.synchronize(PATIENCE)


@pytest.mark.parametrize("attempt", range(6))  # Copies are evicted in no fixed order.
def test_one_binding_of_a_submission_cannot_evict_another(new_mock, attempt):
    device, other = new_mock(), new_mock()
    context, count = hal.Context([device, other]), 16 * KIB
    src, dst = context.array(np.arange(count, dtype="int32")), context.zeros(count, "int32")
    spare = context.zeros(count, "int32")
    commands = device.command_buffer()
    slots = commands.slot(like=src), commands.slot(like=dst)
    commands.launch(affine, slots[1], slots[0], 2, 1, over=4)
    commands.finish()
    device.allocator.limit = 2 * src.nbytes
    with hal.use(device):
        assert spare[0].numpy() == 0
        hal.queue().submit(commands, [src, dst])
        assert_holds(dst[:4], [1, 3, 5, 7])
        assert_holds(src[:4], [0, 1, 2, 3])


def test_a_migration_whose_reader_gave_up_does_not_undo_a_later_write(new_mock, monkeypatch):
    device = new_mock()
    x = hal.Context([device]).array(np.ones(5 * MIB, "uint8"))
    planned, go, fetched = threading.Event(), threading.Event(), threading.Event()
    fetch, new_queue = Residency.fetch, streams_of[device._state].new_queue
    queue = device.queue()

    def pause_after_planning(*args, **named):
        if threading.current_thread() is not threading.main_thread():
            planned.set()
            go.wait(PATIENCE)
        return new_queue(*args, **named)

    monkeypatch.setattr(streams_of[device._state], "new_queue", pause_after_planning)
    monkeypatch.setattr(Residency, "fetch", lambda *args: (fetch(*args), fetched.set()))
    # On a stalled machine, a reader may give up before its migration has started.
    for _ in range(10):
        with pytest.raises(TimeoutError):
            x.numpy(timeout=0.1)
        if planned.wait(PATIENCE / 10):
            break
    assert planned.is_set()
    queue.fill(x, 7)
    try:
        with pytest.raises(TimeoutError):
            queue.synchronize(0.1)
    finally:
        go.set()
    assert fetched.wait(PATIENCE)
    assert_holds(x[:8], 7)


def test_dropping_an_array_or_a_task_runs_no_python_that_could_swallow_an_interrupt(mock):
    async def use_queue():
        return hal.queue()

    async def make_task():
        task = asyncio.create_task(use_queue())
        await task
        return task

    task, called = asyncio.run(make_task()), []
    callbacks = [reference.__callback__ for reference in weakref.getweakrefs(task)]
    assert sum(isinstance(callback, types.FunctionType) for callback in callbacks) <= 1  # asyncio's
    with mock.allocator.scope():
        arrays = [hal.empty(4), hal.Context([mock]).empty(4)]
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        arrays.clear()
        sys.setprofile(None)
    assert called == []

"""A trace is well formed, and its device times agree with the queue's timers."""

import pytest

import halden as hal
from halden.testing.conformance.workloads import PATIENCE, affine, assert_holds, ints
from halden.testing.trace_file import TraceFile


def test_a_trace_shows_work_in_the_order_that_it_ran(device, delay, tmp_path):
    x, y = ints(), ints()
    producer, consumer, ready = device.queue(), device.queue(), hal.Semaphore()
    with hal.trace(tmp_path / "run.json", timeout=PATIENCE) as trace, trace.span("all"):
        consumer.wait(ready, 1)
        consumer.launch(affine, y, y, 2, 0, over=64)
        delay(producer, x)
        producer.signal(ready, 1)
        consumer.synchronize(PATIENCE)
    assert_holds(y, range(0, 128, 2))

    file = TraceFile(tmp_path / "run.json")
    (whole,), (last,) = file.find(name="all"), file.find(name="affine")
    spins, ((signal, wait),) = file.find(name="spin"), file.arrows
    assert (signal.thread, wait.thread) == (spins[0].thread, last.thread)
    assert signal.thread != wait.thread
    assert whole.start <= spins[0].start < spins[-1].end <= signal.start < wait.start < last.start
    assert last.end <= whole.end


@pytest.mark.needs(hal.Feature.TIMERS)
def test_a_traced_kernel_lasts_no_longer_than_the_timer_around_it(device, delay, tmp_path):
    x, queue = ints(), device.queue()
    with hal.trace(tmp_path / "run.json", timeout=PATIENCE) as trace, trace.span("all"):
        with queue.timer() as timer:
            delay(queue, x)
        queue.synchronize(PATIENCE)

    file = TraceFile(tmp_path / "run.json")
    (whole,), spins = file.find(name="all"), file.find(name="spin")
    timed = timer.seconds(PATIENCE) * 1e9
    # The allowance is for the drift between clocks, and for the timers' resolution.
    assert 100 < spins[-1].end - spins[0].start <= timed * 1.001 + 2000
    assert timed <= (whole.end - whole.start) * 1.001 + 2000


@pytest.mark.needs(hal.Feature.NATIVE_STREAMS)
def test_a_native_block_is_shown_between_its_neighbours(device, tmp_path):
    x, queue = ints(), device.queue()
    with hal.trace(tmp_path / "run.json", timeout=PATIENCE):
        queue.fill(x, 1)
        with queue.native(writes=[x], timeout=PATIENCE):
            pass
        queue.fill(x, 2)
    slices = TraceFile(tmp_path / "run.json").find(process=device.uri)
    assert [each.name for each in slices] == ["fill", "native", "fill"]

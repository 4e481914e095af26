"""The rules for a backend's events, tested without the core in between."""

import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import pytest

import halden as hal
from halden.backend import Fill
from halden.testing.direct import reach

#: A race that a faulty backend can win by luck is run this many times.
TRIALS = 4
#: The longest timeout that the core passes.
LONGEST = 0.1


def queued(stream, work):
    stream.execute(*work)
    return stream.record()


@pytest.mark.parametrize("timeout", [0, 0.001])
def test_a_wait_ends_at_its_timeout(direct, busy_work, timeout):
    stream = direct.stream()
    assert any(not queued(stream, work).wait(timeout) for work in busy_work(stream))


def test_a_wait_lasts_until_its_timeout(direct, busy_work):
    """Otherwise each of the core's waits would keep a core busy."""
    stream = direct.stream()
    for _ in range(TRIALS):
        event = queued(stream, next(busy_work(stream)))
        start, timeouts = perf_counter(), 0
        while not event.wait(LONGEST):
            timeouts += 1
        # The allowance is for coarse clocks, and for waits that a signal cuts short.
        assert timeouts <= 5 + 4 * (perf_counter() - start) / LONGEST


def test_other_threads_run_and_poll_during_a_wait(direct, busy_work):
    def polled_during_a_wait(event):
        polls, ended = [], threading.Event()

        def poll():
            while not ended.wait(0.001):
                moment = perf_counter()
                if not event.wait(0):
                    polls.append((moment, perf_counter()))

        with ThreadPoolExecutor(1) as pool:
            poller = pool.submit(poll)
            try:
                start = perf_counter()
                event.wait(LONGEST)
            finally:
                ended.set()
            poller.result()
        # A wait that keeps the GIL or a lock lets polls through only before it and after it.
        return any(start + 0.001 < begin < end < start + 0.9 * LONGEST for begin, end in polls)

    stream = direct.stream()
    assert any(polled_during_a_wait(queued(stream, work)) for work in busy_work(stream))


def test_each_of_several_waiters_sees_the_writes(direct, busy_work):
    stream, block = direct.stream(), direct.allocate(256)

    def read_after(event):
        reach(event)
        return direct.read(block, 256)

    with ThreadPoolExecutor(3) as pool:
        for trial in range(1, TRIALS + 1):
            pattern = bytes([trial])
            event = queued(stream, [*next(busy_work(stream)), Fill(block.address, 256, pattern)])
            assert list(pool.map(read_after, [event] * 3)) == [pattern * 256] * 3
            assert event.wait(0)


def test_an_event_does_not_wait_for_later_work(direct, busy_work):
    stream, block = direct.stream(), direct.allocate(256)

    def is_reached_first(work):
        early = queued(stream, [Fill(block.address, 256, b"\0")])
        late = queued(stream, work)
        reach(early)
        return not late.wait(0)

    assert any(map(is_reached_first, busy_work(stream)))


@pytest.mark.needs(hal.Feature.TIMERS)
@pytest.mark.parametrize("streams", [1, 2])
def test_timed_events_agree_with_the_host_clock(direct, busy_work, streams):
    first = direct.stream()
    last = first if streams == 1 else direct.stream()
    shares = []
    for work in busy_work(first):
        start = perf_counter()
        before = first.record(timed=True)
        first.execute(*work)
        if last is not first:
            last.wait_stream(first)
        after = last.record(timed=True)
        reach(after)
        elapsed = perf_counter() - start
        reach(before)
        shares.append(after.seconds_since(before) / elapsed)
        # The host's interval holds the device's, and exceeds it by less as the work grows.
        assert shares[-1] < 1.25
        if shares[-1] > 0.4:
            return
    pytest.fail(f"the timer gave only these shares of the time that the host saw: {shares}")

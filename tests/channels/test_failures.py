"""A rank that differs, fails or never comes gives the others an error, never a hang."""

import pytest
from channel_cases import PATIENCE

import halden as hal

CPUS = ["cpu:0", "cpu:1", "cpu:2"]


@hal.kernel
def overrun(x):
    x[hal.global_id(0) + 100] = 1


def team(uris=CPUS, timeout=PATIENCE * 10):
    """By default no time limit is reached, so an error that comes at all has come promptly."""
    channels = hal.channels(uris, timeout=timeout)
    return channels, [hal.zeros(6, "float32", device=channel.device) for channel in channels]


def failure(channel):
    with pytest.raises((hal.HalError, TimeoutError)) as caught:
        channel.queue.synchronize(PATIENCE)
    assert "a queue of" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("second", "error", "text"),
    [
        (lambda c, x: c.reduce(x[:5], x[:5]), ValueError, "5 float32.*6 float32"),
        (lambda c, x: c.reduce(None, x.buffer.view("int32", 6)), TypeError, "int32.*float32"),
        (lambda c, x: c.reduce(x, x, "max"), ValueError, "by max.*by sum"),
        (lambda c, x: c.reduce(x, x, root=1), ValueError, "to rank 1.*to rank 0"),
        (lambda c, x: c.all_reduce(x, x), ValueError, "rank 1 calls all_reduce.*0 calls reduce"),
    ],
)
def test_a_mismatch_raises_at_the_call_and_fails_the_ranks_that_wait(second, error, text):
    channels, arrays = team()
    channels[0].reduce(arrays[0], arrays[0])
    with pytest.raises(error, match=text) as caught:
        second(channels[1], arrays[1])
    assert failure(channels[0]).__cause__ is caught.value


def test_a_receive_must_be_as_large_as_its_send():
    channels, arrays = team()
    channels[2].receive(arrays[2][:2], 0)
    with pytest.raises(ValueError, match=r"send of 6 float32 to rank 2.*receive of 2"):
        channels[0].send(arrays[0], 2)
    assert isinstance(failure(channels[2]), hal.DependencyError)


def test_a_missing_rank_is_named_when_time_runs_out_and_cannot_join_late():
    channels, arrays = team(timeout=0.5)
    for rank in (0, 2):
        channels[rank].all_reduce(arrays[rank], arrays[rank])
    for rank in (0, 2):
        error = failure(channels[rank])
        assert isinstance(error, TimeoutError)
        assert "rank 1 in the all_reduce" in str(error)
    channels[1].all_reduce(arrays[1], arrays[1])
    with pytest.raises(TimeoutError):
        arrays[1].numpy(timeout=PATIENCE)
    assert arrays[0].numpy(timeout=PATIENCE).tolist() == [0] * 6


def test_no_rank_gets_the_data_of_a_kernel_that_failed():
    channels, arrays = team()
    overrun(arrays[1], over=1, queue=channels[1].queue)
    for channel, x in zip(channels, arrays, strict=True):
        channel.all_reduce(x, x)
    errors = [failure(channel) for channel in channels]
    assert isinstance(errors[1], IndexError)
    assert [type(errors[0]), type(errors[2])] == [hal.DependencyError] * 2
    assert errors[0].__cause__ is errors[1]


def test_a_rank_that_is_skipped_fails_the_signals_of_the_others():
    (channels, arrays), gate, done = team(), hal.Semaphore(), hal.Semaphore()
    channels[0].queue.wait(gate, 1)
    for channel, x in zip(channels, arrays, strict=True):
        channel.broadcast(x)
    channels[2].queue.signal(done, 1)
    gate.fail(OSError("no input"))
    with pytest.raises(hal.DependencyError, match="no input"):
        done.wait(1, timeout=PATIENCE)
    for channel in channels[:2]:
        assert "no input" in str(failure(channel))


def test_a_lost_device_fails_the_other_ranks():
    (channels, arrays), gate = team(["cpu:0", "mock:41"]), hal.Semaphore()
    channels[1].queue.wait(gate, 1)
    for channel, x in zip(channels, arrays, strict=True):
        channel.all_reduce(x, x)
    channels[1].device.backend.lose()
    gate.signal(1)
    assert isinstance(failure(channels[0]).__cause__, hal.DeviceLostError)


def test_abort_frees_a_waiting_rank():
    channels, arrays = team()
    channels[0].receive(arrays[0], 1)
    channels[2].abort()
    assert "rank 2 aborted" in str(failure(channels[0]))


def test_a_ring_of_sends_is_reported_as_a_deadlock():
    channels, arrays = team()
    for channel, x in zip(channels, arrays, strict=True):
        channel.send(x[:3], (channel.rank + 1) % 3)
        channel.receive(x[3:], (channel.rank - 1) % 3)
    for channel in channels:
        error = failure(channel)
        assert isinstance(error, hal.DeadlockError)
        assert "send_receive" in str(error)


def test_two_ranks_on_one_queue_are_refused():
    channels, arrays = team(["cpu:0", "cpu:0"])
    channels[0].all_reduce(arrays[0], arrays[0], queue=hal.queue())
    with pytest.raises(hal.DeadlockError, match="queue of its own"):
        channels[1].all_reduce(arrays[1], arrays[1], queue=hal.queue())
    with pytest.raises(hal.DeadlockError):
        hal.synchronize(PATIENCE)


def test_two_ranks_that_write_one_array_are_refused():
    channels, x = hal.channels(CPUS[:2]), hal.Context(CPUS).zeros(4)
    channels[0].all_reduce(x, x)
    with pytest.raises(hal.DeadlockError, match="arrays of its own"):
        channels[1].all_reduce(x, x)
    assert isinstance(failure(channels[0]), hal.DeadlockError)


def test_exit_does_not_wait_for_a_missing_rank(run_child):
    source = """
        import halden as hal

        hal.channels(["cpu:0", "cpu:1"], timeout=1000)[0].send(hal.zeros(1, device="cpu:0"), 1)
        print("queued")
    """
    assert run_child(source, timeout=60).stdout == "queued\n"

"""Channels whose ranks are all in this process, over the portable transport."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import channel_cases as cases
import numpy as np
import pytest
from channel_cases import PATIENCE

import halden as hal

CPUS = ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]
TEAMS = [
    *(CPUS[:size] for size in range(1, 5)),
    ["cpu:0", "mock:0"],
    ["vulkan:0", "mock:1", "cpu:0"],
    ["mock:0", "vulkan:0", "cpu:1", "vulkan:0"],
    ["cpu:0?streams=1"] * 3,
]


@hal.kernel
def scale(x, factor):
    x[hal.global_id(0)] *= factor


def connect(uris, **options):
    return hal.channels(uris, **{"timeout": PATIENCE, **options})


def ranked(channels, count=4):
    return [hal.full(count, c.rank + 1, "float64", device=c.device) for c in channels]


def values(arrays):
    return [x.numpy(timeout=PATIENCE).tolist() for x in arrays]


@pytest.mark.parametrize("uris", TEAMS, ids=" ".join)
def test_every_verb_matches_numpy(uris, require_driver):
    for uri in uris:
        require_driver(uri.partition(":")[0])
    channels = connect(uris)
    assert [(c.rank, c.size, c.device, c.transport) for c in channels] == [
        (rank, len(uris), hal.device(uri), "portable") for rank, uri in enumerate(uris)
    ]
    cases.check_everything(channels)


def test_every_type_matches_numpy():
    cases.check_types(connect(CPUS))


@pytest.mark.parametrize("step", [1, 2])
def test_arrays_past_the_staging_size(step, require_driver):
    require_driver("vulkan")
    cases.check(connect(["cpu:0", "vulkan:0"]), "all_reduce", "sum", count=1_200_001, step=step)


def test_each_rank_on_a_thread_of_its_own():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda channel: cases.check_verbs([channel]), connect(CPUS)))


def test_nan_reaches_a_minimum():
    channels = connect(CPUS[:2])
    arrays = [hal.array([np.nan, 1.0]), hal.array([0.0, np.nan], device="cpu:1")]
    for channel, x in zip(channels, arrays, strict=True):
        channel.all_reduce(x, x, "min")
    assert np.isnan(values(arrays)).all()


def test_one_rank_can_queue_its_whole_program_before_the_next():
    channels = connect(["cpu:0?streams=1", "cpu:0?streams=1", "cpu:1"])
    arrays = ranked(channels)
    for channel, x in zip(channels, arrays, strict=True):
        queue = channel.device.queue()
        for _ in range(3):
            scale(x, 2, over=4, queue=queue)
            channel.all_reduce(x, x, queue=queue)
    assert values(arrays) == [[6 * 2 * 6 * 6] * 4] * 3


def test_a_call_keeps_its_place_between_a_wait_and_a_signal():
    channels, gate, done = connect(CPUS[:2]), hal.Semaphore(), hal.Semaphore()
    arrays = ranked(channels)
    channels[0].queue.wait(gate, 1)
    for channel, x in zip(channels, arrays, strict=True):
        channel.all_reduce(x, x)
    channels[1].queue.signal(done, 1)
    with pytest.raises(TimeoutError):
        done.wait(1, timeout=0.05)
    gate.signal(1)
    done.wait(1, timeout=PATIENCE)
    assert values(arrays) == [[3] * 4] * 2


def test_calls_match_in_the_order_made_whatever_their_queues():
    (first, second), gate = connect(CPUS[:2]), hal.Semaphore()
    held, sent = first.device.queue(), [hal.array([1]), hal.array([2])]
    held.wait(gate, 1)
    first.send(sent[0], 1, queue=held)
    first.send(sent[1], 1)
    received = [hal.zeros(1, "int64", device="cpu:1") for _ in sent]
    for x in received:
        second.receive(x, 0)
    gate.signal(1)
    assert values(received) == [[1], [2]]


def test_a_rank_takes_the_current_queue_unless_it_shares_its_device():
    first, second, alone = connect(["cpu:0", "cpu:0", "cpu:1"])
    assert len({first.queue, second.queue, first.queue, hal.queue()}) == 3
    with hal.use(alone.device.queue()) as queue:
        assert alone.queue is queue


def test_a_recording_runs_again_with_other_bindings():
    channels = connect(["cpu:0", "mock:0"])
    batches = [ranked(channels) for _ in range(3)]
    for channel in channels:
        commands = channel.device.command_buffer()
        x, factor = commands.slot(like=batches[0][channel.rank]), commands.slot(like=1.0)
        commands.launch(scale, x, factor, over=4)
        channel.all_reduce(x[1:], x[1:], queue=commands)
        commands.launch(scale, x, -1.0, over=4)
        commands.finish()
        with pytest.raises(ValueError, match="slot"):
            channel.queue.submit(commands, [batches[0][channel.rank][:2], 1.0])
        for number, batch in enumerate(batches, 1):
            channel.queue.submit(commands, [batch[channel.rank], float(number)])
    for n, batch in enumerate(batches, 1):
        assert values(batch) == [[-n, *[-3 * n] * 3], [-2 * n, *[-3 * n] * 3]]


def test_context_arrays_are_operands():
    context = hal.Context(["cpu:0", "mock:0", "cpu:1"])
    data = np.arange(12.0).reshape(3, 4)
    src, dst = context.array(data), context.zeros((3, 4))
    for channel in connect(context):
        channel.all_reduce(dst[channel.rank], src[-1 - channel.rank])
    np.testing.assert_array_equal(dst.numpy(timeout=PATIENCE), [data.sum(axis=0)] * 3)


def test_buffers_move_as_bytes():
    channels = connect(CPUS[:2])
    buffers = [c.device.allocator.allocate(3) for c in channels]
    channels[1].queue.update(buffers[1], b"abc")
    for channel, buffer in zip(channels, buffers, strict=True):
        channel.broadcast(buffer, root=1)
    assert buffers[0].numpy(timeout=PATIENCE).tobytes() == b"abc"


def test_operands_may_be_freed_once_the_call_is_queued_and_are_then_released():
    first, second = connect(["mock:40", "cpu:1"])
    src, dst = hal.array([7, 8], device="mock:40"), hal.zeros(2, "int64", device="cpu:1")
    first.send(src, 1)
    hold = weakref.ref(src._view.storage.keep_alive)
    src.free()
    hal.zeros(2, "int64", device="mock:40")
    second.receive(dst, 0)
    assert values([dst]) == [[7, 8]]
    first.queue.synchronize(PATIENCE)
    gc.collect()
    assert hold() is None


def test_split_groups_by_colour_and_orders_by_key():
    channels = connect([*CPUS, "mock:0"])
    parts = [c.split(None if c.rank == 2 else c.rank % 2, key=-c.rank) for c in channels]
    assert [p and (p.rank, p.size) for p in parts] == [(1, 2), (1, 2), None, (0, 2), (0, 2)]
    cases.check_verbs([parts[4], parts[0]])
    cases.check_verbs([parts[1], parts[3]])
    cases.check_verbs(channels)
    assert [part.split(0).size for part in [p.split(p.rank) for p in parts if p]] == [1] * 4


def test_a_split_that_a_rank_never_joins_times_out():
    part = connect(CPUS[:2], timeout=0.05)[0].split(0)
    with pytest.raises(TimeoutError, match="rank 1 to call split"):
        _ = part.rank


@pytest.mark.parametrize(
    ("attempt", "error", "text"),
    [
        (lambda c, x: c.all_reduce(x, np.zeros(4)), TypeError, "src must be a halden Array"),
        (lambda c, x: c.all_reduce(x, hal.zeros(4, "int64")), TypeError, "float64.*int64"),
        (lambda c, x: c.all_reduce(x, x, "mean"), ValueError, "'average'"),
        (lambda c, x: c.all_reduce(*[hal.zeros(4, "int32")] * 2, "average"), TypeError, "int32"),
        (lambda c, x: c.all_reduce(*[hal.zeros(4, "complex64")] * 2, "max"), TypeError, "order"),
        (lambda c, x: c.all_reduce(*[x.view("i4,i4")] * 2), TypeError, "each field"),
        (lambda c, x: c.all_reduce(*[x.view("m8[s]")] * 2), TypeError, "view.np.int64"),
        (lambda c, x: c.all_reduce(x[:3], x), ValueError, "needs 4, but it has 3"),
        (lambda c, x: c.all_gather(x, x), ValueError, "needs 8"),
        (lambda c, x: c.reduce_scatter(x, x), ValueError, "needs 2"),
        (lambda c, x: c.all_to_all(x[:3], x[:3]), ValueError, "2 ranks cannot share"),
        (lambda c, x: c.broadcast(x, root=2), ValueError, "from 0 to 1"),
        (lambda c, x: c.reduce(None, x), TypeError, "needs a dst"),
        (lambda c, x: c.send(x, -1), ValueError, "to is -1"),
        (lambda c, x: c.send(x, 0), ValueError, "itself"),
        (lambda c, x: c.receive(x, 1.0), TypeError, "source must be an integer"),
        (lambda c, x: c.send_receive(x[:1], x[1:], source=0, to=0), ValueError, "matching"),
        (lambda c, x: c.send(x.to("cpu:1"), 1), ValueError, r"\.to\('cpu:0'\)"),
        (lambda c, x: c.send(x, 1, queue=hal.device("cpu:1").queue()), ValueError, "cpu:1"),
        (lambda c, x: c.send(x, 1, queue="cpu:0"), TypeError, "Queue or a CommandBuffer"),
        (lambda c, x: c.send(c.device.command_buffer().slot(x), 1), TypeError, "is a slot"),
        (lambda c, x: (x.free(), c.send(x, 1)), ValueError, "freed"),
        (lambda c, x: c.split("red"), TypeError, "color"),
        (lambda c, x: pickle.dumps(c), TypeError, "pickled"),
        (lambda c, x: hal.channels([]), ValueError, "at least one"),
        (lambda c, x: hal.channels("cpu"), TypeError, "must be a list"),
        (lambda c, x: hal.channels(CPUS, timeout=float("inf")), ValueError, "finite"),
        (lambda c, x: hal.channels(CPUS, timeout=None), TypeError, "seconds"),
        (lambda c, x: hal.channels(CPUS, transport="mpi"), ValueError, "'portable'"),
        (lambda c, x: hal.channels(CPUS, transport="nccl"), hal.UnsupportedError, "cpu:0"),
    ],
)
def test_wrong_arguments_raise_and_leave_the_channel_usable(attempt, error, text):
    channels = connect(CPUS[:2])
    with pytest.raises(error, match=text):
        attempt(channels[0], hal.zeros(4, "float64"))
    cases.check(channels, "send")

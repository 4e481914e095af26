"""The engine that NCCL and RCCL share, over a fake library and mock devices."""

import contextlib
import gc
import threading

import channel_cases as cases
import pytest
from channel_cases import PATIENCE
from fake_nccl import REMOTE_ERROR, FakeNccl, FakeTransport

import halden as hal
from halden.backend import Stream
from halden.runtime.base import process, registry

MOCKS = ["mock:50", "mock:51", "mock:52", "mock:53"]


@pytest.fixture
def library(monkeypatch):
    fake = FakeNccl()
    monkeypatch.setattr(Stream, "handle", property(id))
    monkeypatch.setitem(registry.transports(), "fake", FakeTransport(fake))
    yield fake
    assert fake.faults == []


def all_reduce(channels):
    arrays = [hal.full(4, 1.0, device=channel.device) for channel in channels]
    for channel, x in zip(channels, arrays, strict=True):
        channel.all_reduce(x, x)
    return arrays


def released(library, count):
    assert all(library.released.acquire(timeout=PATIENCE) for _ in range(count))
    return [comm.state for comm in library.comms]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_verb_matches_numpy(library, size):
    channels = hal.channels(MOCKS[:size])
    assert channels[0].transport == "fake"
    assert [(c.rank, c.device) for c in library.comms] == [
        (channel.rank, channel.device.backend) for channel in channels
    ]
    cases.check_everything(channels)
    verbs = ["AllReduce", "Reduce", "ReduceScatter", "AllGather", "Broadcast", "Send", "Recv"]
    assert {f"nccl{verb}" for verb in verbs} <= set(library.calls)


def test_only_reductions_that_the_library_lacks_go_through_the_host(library):
    channels = hal.channels(MOCKS[:2])
    cases.check_types(channels)
    native = [d for d in cases.DTYPES if d not in ("int16", "uint16", "bool", "complex64")]
    assert library.calls.count("ncclAllReduce") == 2 * sum(len(cases.operations(d)) for d in native)
    assert library.calls.count("ncclSend") == 4 * len(cases.DTYPES + cases.MOVED_DTYPES)


def test_work_goes_on_the_queues_own_stream(library):
    (channel,) = hal.channels(MOCKS[:1])
    x, streams = hal.zeros(4, device=channel.device), set()
    for queue in (channel.device.queue(), channel.device.queue()):
        channel.all_reduce(x, x, queue=queue)
        queue.synchronize(PATIENCE)
        assert library.comms[0].stream == queue._state.stream.native.handle
        streams.add(library.comms[0].stream)
    assert len(streams) == 2


def test_context_arrays_migrate_to_and_from_the_streams(library):
    context = hal.Context([*MOCKS[:2], "cpu:0"])
    src, dst = context.array([[1, 2], [10, 20]]), context.zeros((2, 4), "int64")
    for channel in hal.channels(MOCKS[:2]):
        channel.all_reduce(dst[channel.rank, ::2], src[channel.rank])
    assert dst.to("cpu:0").numpy(timeout=PATIENCE).tolist() == [[11, 0, 22, 0]] * 2
    assert library.calls.count("ncclAllReduce") == 2


def test_a_lone_rank_never_reaches_its_stream(library):
    channels = hal.channels(MOCKS[:2], timeout=0.3)
    (x,) = all_reduce(channels[:1])
    with pytest.raises(TimeoutError, match="rank 1"):
        x.numpy(timeout=PATIENCE)
    assert "ncclAllReduce" not in library.calls
    assert released(library, 2) == ["aborted"] * 2


@pytest.mark.parametrize("remote", [False, True], ids=["timeout", "remote error"])
def test_work_that_sticks_on_a_stream_is_aborted_and_fails_what_follows(library, remote):
    channels = hal.channels(MOCKS[:2], timeout=1000 if remote else 0.5)
    library.async_error = REMOTE_ERROR if remote else 0
    stuck, other = channels[0], hal.zeros(1, device=MOCKS[0])
    with contextlib.ExitStack() as until_aborted:

        def stick():
            until_aborted.enter_context(stuck.device.backend.paused())
            with process.LOCK:
                stream.execute(hal.backend.Fill(other.address, 8, b"\0"))

        stream, done = stuck.queue._state.stream.native, hal.Semaphore()
        library.hooks = {"ncclGroupEnd": stick, "ncclCommAbort": until_aborted.close}
        arrays = all_reduce(channels)
        stuck.queue.signal(done, 1)
        text = "fake error 6" if remote else "timed out after 0.5 s"
        with pytest.raises(hal.DependencyError, match=text):
            done.wait(1, timeout=PATIENCE)
    assert released(library, 2) == ["aborted"] * 2
    # The other rank may have finished before the abort. If not, its error must be taken.
    with contextlib.suppress(hal.DependencyError, TimeoutError):
        arrays[1].numpy(timeout=PATIENCE)


def test_a_launch_that_blocks_is_aborted(library):
    channels, aborted = hal.channels(MOCKS[:2], timeout=0.5), threading.Event()
    library.hooks = {"ncclGroupEnd": lambda: aborted.wait(PATIENCE), "ncclCommAbort": aborted.set}
    for x in all_reduce(channels):
        with pytest.raises(TimeoutError, match="in the all_reduce"):
            x.numpy(timeout=PATIENCE)
    assert released(library, 2) == ["aborted"] * 2


def test_a_launch_that_fails_reaches_every_rank_and_closes_its_group(library):
    channels = hal.channels(MOCKS[:2])
    library.failing = {"ncclAllReduce"}
    for x in all_reduce(channels):
        with pytest.raises(hal.DependencyError, match="ncclAllReduce failed: fake error 2"):
            x.numpy(timeout=PATIENCE)
    assert released(library, 2) == ["aborted"] * 2
    assert library.calls.count("ncclGroupStart") == library.calls.count("ncclGroupEnd")


def test_dropping_the_channels_destroys_the_communicators(library):
    cases.check(hal.channels(MOCKS[:2]), "all_reduce", "sum")
    for _ in range(PATIENCE * 10):
        gc.collect()
        if library.released.acquire(timeout=0.1):
            break
    assert released(library, 1) == ["destroyed"] * 2


def test_a_split_connects_its_parts(library):
    parts = [channel.split(channel.rank % 2) for channel in hal.channels(MOCKS)]
    assert [comm.size for comm in library.comms] == [4] * 4 + [2] * 4
    cases.check(parts[1::2], "all_gather")
    assert library.calls.count("ncclAllGather") == 2


@pytest.mark.parametrize(
    ("uris", "change", "reason"),
    [
        (["mock:50", "cpu:0"], {}, "cpu:0 is not one"),
        (["mock:50", "mock:50"], {}, "several have mock:50"),
        (MOCKS, {"version": 2708}, "2.10 or newer"),
        (MOCKS, {"failing": {"ncclGetUniqueId"}}, "ncclGetUniqueId failed"),
        (MOCKS, {"failing": {"ncclCommInitRank"}}, "ncclCommInitRank failed"),
    ],
)
def test_it_gives_way_to_the_portable_transport_unless_it_is_named(library, uris, change, reason):
    vars(library).update(change)
    assert hal.channels(uris)[0].transport == "portable"
    with pytest.raises(hal.UnsupportedError, match=reason):
        hal.channels(uris, transport="fake")


def test_connecting_has_a_time_limit(library):
    gate = threading.Event()
    library.hooks = {"ncclGroupEnd": lambda: gate.wait(PATIENCE)}
    with pytest.raises(TimeoutError, match="fake to connect"):
        hal.channels(MOCKS, timeout=0.1)
    gate.set()

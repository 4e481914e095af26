"""What each process of an MPI job runs. The argument names the function."""

import sys
import threading
from pathlib import Path

import channel_cases as cases
import numpy as np
import pytest
from channel_cases import PATIENCE
from mpi4py import MPI

import halden as hal
from halden.runtime.channels import host_transports

WORLD = MPI.COMM_WORLD
RANK = WORLD.Get_rank()


def connect(comm=WORLD, device="cpu", timeout=PATIENCE):
    return hal.Channel.from_mpi(comm, device, timeout=timeout)


def collectives():
    for colors in ([0, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]):
        comm = WORLD.Split(colors[RANK])
        channel = connect(comm)
        assert (channel.rank, channel.size, channel.transport) == (comm.rank, comm.size, "mpi")
        cases.check_everything([channel])
    cases.check_types([channel])
    cases.check_verbs([channel], count=50_001)
    cases.check_verbs([connect(device="mock" if RANK % 2 else "cpu")])

    # As if each array were past what one MPI call can count.
    host_transports.CHUNK, host_transports.SMALL = 24, 0
    for count in (3, 37):
        cases.check_verbs([channel], count=count)

    noise = np.random.default_rng(0).normal(size=(4, 1001)).astype("float32")
    x = hal.array(noise[RANK], device="cpu")
    channel.all_reduce(x, x)
    assert (x.numpy() == ((noise[0] + noise[1]) + noise[2]) + noise[3]).all()

    part = channel.split(None if RANK == 1 else 10**20, key=-RANK)
    assert (part and (part.rank, part.size)) == [(2, 3), None, (1, 3), (0, 3)][RANK]
    if part:
        cases.check_verbs([part])


def failures():
    x, queue = hal.zeros(4, "float32"), hal.queue()
    with pytest.raises(TypeError, match="mpi4py communicator"):
        connect("world")
    with pytest.raises(ValueError, match="different transports"):
        hal.Channel.from_mpi(WORLD, "cpu", transport=["mpi", None][RANK])
    with pytest.raises(hal.UnsupportedError, match="cpu:0 is not one"):
        hal.Channel.from_mpi(WORLD, "cpu", transport="nccl")

    # Each rank finds a mismatch itself, unless it hears of it from the other first.
    connect().all_reduce(x[RANK:], x[RANK:])
    with pytest.raises((ValueError, hal.DependencyError), match="all_reduce of 3 float32"):
        queue.synchronize(PATIENCE)
    channel = connect()
    channel.receive(hal.zeros(4, "int32"), 0) if RANK else channel.send(x, 1)
    with pytest.raises((TypeError, hal.DependencyError), match="receive of 4 int32"):
        queue.synchronize(PATIENCE)
    connect().broadcast(x.view([(f"field of rank {RANK}" * 20, "f4")]))
    with pytest.raises((TypeError, hal.DependencyError), match=r"broadcast of 4 .*record"):
        queue.synchronize(PATIENCE)

    channel = connect(timeout=1000)
    if RANK:
        queue.call(lambda: 1 / 0)
    channel.all_reduce(x, x)
    with pytest.raises(ZeroDivisionError if RANK else hal.DependencyError, match="by zero"):
        queue.synchronize(PATIENCE)

    channel = connect()
    if RANK == 0:
        channel._group.timeout = 0.2
        channel.receive(x, 1)
        with pytest.raises(TimeoutError, match=r"0\.2 s.*from rank 1"):
            queue.synchronize(PATIENCE)

    # Rank 1 leaves after one call, and rank 0 makes two.
    channel = connect(timeout=1000)
    cases.check([channel], "all_reduce", "sum")
    if RANK == 0:
        channel.all_reduce(x, x)
        with pytest.raises(hal.DependencyError, match="rank 1 has exited"):
            queue.synchronize(PATIENCE)


def hang():
    channel, x = connect(), hal.zeros(1, device="cpu")
    if RANK:
        threading.Event().wait()
    channel._group.timeout = 0.2
    channel.all_reduce(x, x)
    with pytest.raises(TimeoutError):
        x.numpy()


def nccl():
    channel = hal.Channel.from_mpi(WORLD, "cuda", transport="nccl", timeout=PATIENCE)
    cases.check_everything([channel])
    assert channel.split(0).transport == "nccl"


def fake_nccl():
    """The identifier that rank 0 makes reaches every process."""
    from fake_nccl import FakeNccl, FakeTransport

    from halden.runtime.base import registry

    library = FakeNccl(serial=RANK + 1)
    registry.transports()["fake"] = FakeTransport(library)
    assert connect(device="mock").transport == "fake"
    assert [(c.identifier, c.rank, c.size) for c in library.comms] == [(b"\1" * 128, RANK, 2)]
    assert connect(device=["mock", "cpu"][RANK]).transport == "mpi"
    library.failing = {"ncclCommInitRank"} if RANK else set()
    channel = connect(device="mock")
    assert channel.transport == "mpi"
    cases.check([channel], "all_reduce", "sum")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with hal.use("cpu"):
            globals()[name]()
    Path(f"passed-{RANK}").touch()

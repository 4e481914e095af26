"""What a transport implements, to carry the calls of channels.

The core checks the calls, has the ranks meet on the host, and only then hands a transport calls
that are known to match. It also packs strided arrays, keeps the time limit, and falls back to
host memory. No method here is called under the scheduler lock, so all of them may block.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from halden.backend.interfaces import Device, Stream

Verb = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send",
    "receive",
]  # fmt: skip
Reduction = Literal["sum", "product", "min", "max", "average"]

_Memory = TypeVar("_Memory")


@attrs.frozen
class Call:
    """What one rank asks of a channel."""

    verb: Verb
    dtype: np.dtype[Any]
    #: In elements. Where an array holds one block for each rank, it is the size of a block.
    count: int
    op: Reduction | None = None
    #: The root of a broadcast or a reduce, or the other end of a send or a receive.
    peer: int | None = None

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def is_collective(self) -> bool:
        return self.verb not in ("send", "receive")


@attrs.frozen(eq=False)
class Part(Generic[_Memory]):
    """One rank's call, with contiguous memory. A side that the rank does not use is None."""

    rank: int
    call: Call
    dst: _Memory | None
    src: _Memory | None
    #: The stream of the queue that the call is on.
    stream: Stream


@attrs.frozen
class Team:
    """The ranks that a transport is asked to connect."""

    size: int
    #: The ranks in this process: all of them, or one.
    devices: Mapping[int, Device]
    #: Gives each process's bytes, in the order of their ranks. Every process must call it.
    gather: Callable[[bytes], Sequence[bytes]]


class Communicator(ABC):  # noqa: B024
    """A team's connection. Subclass `StreamCommunicator` or `HostCommunicator`."""

    def reduces(self, dtype: np.dtype[Any], op: Reduction) -> bool:
        """Should say which reductions it has, alike in every process. The core does the rest."""
        return True

    def abort(self) -> None:  # noqa: B027
        """Must end calls that are under way, on any thread. No more are wanted after it."""

    def close(self) -> None:  # noqa: B027
        """Should release the connection, unless `abort` did. All its calls have finished."""


class StreamCommunicator(Communicator):
    """Works on device addresses, in stream order."""

    @abstractmethod
    def launch(self, parts: Sequence[Part[int]]) -> None:
        """Must queue each part on its stream, all as one group. Calls may overlap.

        The parts are all of this process's share of the exchange. A `dst` and a `src` overlap
        only in an all-reduce, a reduce or a broadcast, and then they are the same.
        """

    def check(self) -> None:
        """Should raise if launched work can no longer finish. It is polled, so must not block."""


class HostCommunicator(Communicator):
    """Works on flat NumPy arrays, which the core downloads and uploads."""

    @abstractmethod
    def exchange(self, parts: Sequence[Part[NDArray[Any]]], check: Callable[[], None]) -> None:
        """Must fill each `dst`. While it waits it must call `check`, which raises to end it."""


class Transport(ABC):
    """A way to connect ranks. Creating one is cheap and loads no vendor library.

    Its `name` has lower-case letters, digits and underscores.
    """

    name: ClassVar[str]

    @abstractmethod
    def refusal(self, team: Team) -> str | None:
        """Must say why it cannot serve this process's ranks, or give None. It must not gather."""

    @abstractmethod
    def connect(self, team: Team) -> Communicator:
        """Must connect a team that it refused in no process. Every process calls it."""

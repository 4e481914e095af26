"""The two transports that need no plugin. They work on the host, and NumPy does the arithmetic."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend.transports import HostCommunicator, Part, Reduction
from halden.runtime.channels.calls import SCATTERING
from halden.runtime.channels.link import DATA_TAG, Link

#: The most bytes in one MPI call. Before MPI 4 a count is a C int.
CHUNK = 1 << 30
#: Up to this many bytes from all ranks, an all-reduce is one round in which each reduces it all.
SMALL = 1 << 16
#: Every rank is there by now, and MPI moves data only while it is polled.
_PAUSE_SECONDS = 20e-6
_UFUNCS: Any = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}

_Array = NDArray[Any]
_Check = Callable[[], None]
#: Arrays, each with the rank at the other end.
_Messages = Iterable[tuple[int | None, _Array]]


def _combine(op: Reduction, blocks: Sequence[_Array]) -> _Array:
    """Reduces in the order of the ranks, so that rounding is the same on every run."""
    dtype = blocks[0].dtype
    total = blocks[0].astype("float32" if dtype.name in ("float16", "bfloat16") else dtype)
    with np.errstate(all="ignore"):
        for block in blocks[1:]:
            _UFUNCS["sum" if op == "average" else op](total, block, out=total)
        if op == "average":
            total /= len(blocks)
        return total.astype(dtype, copy=False)


class PortableCommunicator(HostCommunicator):
    """For any devices of one process."""

    def exchange(self, parts: Sequence[Part[_Array]], check: _Check) -> None:
        call = parts[0].call
        sources = [part.src for part in parts if part.src is not None]
        if call.op is not None:
            sources = [_combine(call.op, sources)]
        for part in parts:
            if part.dst is not None:
                start = part.rank * call.count if call.verb in SCATTERING else 0
                np.concatenate([src[start : start + call.count] for src in sources], out=part.dst)


class MpiCommunicator(HostCommunicator):
    """Between processes. MPI only moves bytes, so the bits are those of ranks in one process.

    MPI's own reductions lack float16, leave the order of rounding and the fate of nan open, and
    differ between libraries on overflow.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    def exchange(self, parts: Sequence[Part[_Array]], check: _Check) -> None:
        call, size = parts[0].call, self._link.size
        if not call.is_collective:
            receives = [(part.call.peer, part.dst) for part in parts if part.dst is not None]
            sends = [(part.call.peer, part.src) for part in parts if part.src is not None]
            self._swap(receives, sends, check)
            return
        dst: Any = parts[0].dst
        src: Any = parts[0].src
        if call.verb == "broadcast":
            if src is not None:
                dst[...] = src
            data = self._link.data
            self._complete(lambda: [data.Ibcast(c, call.peer) for c in _chunks(dst)], check)
        elif call.verb == "all_gather":
            self._all_gather(dst, src, check)
        elif call.verb == "all_to_all":
            self._swap(enumerate(dst.reshape(size, -1)), enumerate(src.reshape(size, -1)), check)
        else:
            self._reduce(parts[0], dst, src, check)

    def _reduce(self, part: Part[_Array], dst: _Array, src: _Array, check: _Check) -> None:
        call, size = part.call, self._link.size
        assert call.op is not None
        if call.verb == "all_reduce" and size * src.nbytes <= SMALL:
            blocks = np.empty((size, src.size), src.dtype)
            self._all_gather(blocks, src, check)
            dst[...] = _combine(call.op, list(blocks))
            return
        # Each rank reduces one share, so none moves much more than twice its own array.
        edges = [src.size * rank // size for rank in range(size + 1)]
        shares = [slice(*pair) for pair in itertools.pairwise(edges)]
        blocks = np.empty((size, src[shares[part.rank]].size), src.dtype)
        self._swap(enumerate(blocks), enumerate(src[share] for share in shares), check)
        mine = _combine(call.op, list(blocks))
        if call.verb == "reduce_scatter":
            dst[...] = mine
            return
        takers = range(size) if call.peer is None else [call.peer]
        wanted = [dst[share] for share in shares] if part.rank in takers else []
        self._swap(enumerate(wanted), [(rank, mine) for rank in takers], check)

    def _all_gather(self, dst: _Array, src: _Array, check: _Check) -> None:
        data, size = self._link.data, self._link.size
        if dst.nbytes <= CHUNK:
            self._complete(lambda: [data.Iallgather(_raw(src), _raw(dst))], check)
        else:
            self._swap(enumerate(dst.reshape(size, -1)), enumerate([src] * size), check)

    def _swap(self, receives: _Messages, sends: _Messages, check: _Check) -> None:
        data = self._link.data

        def start() -> list[Any]:
            # Messages between two ranks keep their order, so one tag serves all the chunks.
            return [
                post(chunk, peer, DATA_TAG)
                for post, messages in ((data.Irecv, receives), (data.Isend, sends))
                for peer, array in messages
                for chunk in _chunks(array)
            ]

        self._complete(start, check)

    def _complete(self, start: Callable[[], list[Any]], check: _Check) -> None:
        self._link.complete(start, check, _PAUSE_SECONDS)


def _raw(array: _Array) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _chunks(array: _Array) -> Iterator[NDArray[np.uint8]]:
    raw = _raw(array)
    return (raw[start : start + CHUNK] for start in range(0, raw.size, CHUNK))

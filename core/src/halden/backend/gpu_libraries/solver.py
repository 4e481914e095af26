"""Factorisations. The library takes one matrix at a time, and may wait for the device meanwhile."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from halden.backend.gpu_libraries.binding import MAX_INT, PREFIXES, BoundLibrary
from halden.backend.gpu_libraries.workspace import (
    INT_BYTES,
    POINTER_BYTES,
    item_bytes,
    parts,
)
from halden.backend.interfaces import Device, Stream
from halden.backend.libraries import Operand, StreamPlan
from halden.locks import guard_lock

#: The host's LAPACK is quicker for so many matrices, up to this size, than a call for each.
_MANY, _SMALL = 8, 64
#: The largest orders at which a whole stack goes to one call.
_BATCHED_CHOLESKY, _BATCHED_JACOBI = 256, 32
#: Sizes of workspaces are ints too, and some are several times that of the matrix.
_MAX_ELEMENTS = MAX_INT // 8
_HERMITIAN = {"syevd": "heevd", "syevjBatched": "heevjBatched", "ormqr": "unmqr"}


def _name(function: str, a: Operand) -> str:
    spelt = _HERMITIAN.get(function, function) if a.dtype.kind == "c" else function
    return PREFIXES[a.dtype.char] + spelt


def _suits_single_calls(a: Operand, *others: Operand | None) -> bool:
    fits = all(x.size // x.shape[0] <= _MAX_ELEMENTS for x in (a, *others) if x)
    return fits and (a.shape[0] < _MANY or max(a.shape[1:]) > _SMALL)


class Solver(BoundLibrary):
    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        self._handle = self.create_handle()
        #: Of launches with `_handle`, which the threads of several queues may want. A leaf lock.
        self._lock = guard_lock(threading.Lock())
        #: Serialised launches must never wait for that lock, so they get handles of their own.
        self._others: list[Any] = []
        self._lower = self.binding.constant("FILL_MODE_LOWER")

    def close(self) -> None:
        for handle in self._handle, *self._others:
            self.call("Destroy", handle)

    def _function(self, name: str, a: Operand) -> Callable[..., Any]:
        return functools.partial(self.binding.function(_name(name, a)), self._handle)

    def _work(self, name: str, a: Operand, *arguments: Any) -> int:
        """The elements of workspace that a function needs. Null stands for each array."""
        return max(int(self.call(f"{_name(name, a)}_bufferSize", self._handle, *arguments)), 1)

    def _each(
        self, factorise: Callable[..., object], operands: Sequence[Operand | None], *sizes: int
    ) -> StreamPlan:
        """`factorise` gets the addresses for one matrix, or null, then those of the workspaces."""
        given = [operand for operand in operands if operand]
        steps, absent = list(map(item_bytes, given)), [0] * (len(operands) - len(given))
        *offsets, size = parts(*sizes)

        def launch(*addresses: int) -> None:
            work = [addresses[-1] + offset for offset in offsets]
            with self._lock:
                for number in range(given[0].shape[0]):
                    own = [at + number * step for at, step in zip(addresses, steps, strict=False)]
                    factorise(*own, *absent, *work)

        return self.plan(launch, size, blocks=True)

    def lu(self, pivots: Operand, a: Operand) -> StreamPlan | None:
        if not _suits_single_calls(a):
            return None
        n, getrf = a.shape[1], self._function("getrf", a)
        size = self._work("getrf", a, n, n, 0, n) * a.dtype.itemsize

        def factorise(pivots: int, a: int, work: int, info: int) -> None:
            getrf(n, n, a, n, work, pivots, info)

        return self._each(factorise, [pivots, a], size, INT_BYTES)

    def solve(self, status: Operand, a: Operand, b: Operand) -> StreamPlan | None:
        if not _suits_single_calls(a, b):
            return None
        _, n, columns = b.shape
        getrf, getrs = self._function("getrf", a), self._function("getrs", a)
        size, plain = self._work("getrf", a, n, n, 0, n), self.binding.constant("OP_N")

        def factorise(status: int, a: int, b: int, work: int, pivots: int, info: int) -> None:
            getrf(n, n, a, n, work, pivots, status)
            getrs(plain, n, columns, a, n, pivots, b, n, info)

        sizes = size * a.dtype.itemsize, n * INT_BYTES, INT_BYTES
        return self._each(factorise, [status, a, b], *sizes)

    def cholesky(self, status: Operand, a: Operand) -> StreamPlan | None:
        count, n, _ = a.shape
        if count > 1 and n <= _BATCHED_CHOLESKY and a.size <= MAX_INT:
            if not self._others:
                self._others.append(self.create_handle())
            batched = self.binding.function(_name("potrfBatched", a))

            def launch(status: int, address: int, table: int) -> None:
                self.write_pointers(table, a, address)
                batched(self._others[0], self._lower, n, table, n, status, count)

            return self.plan(launch, count * POINTER_BYTES)
        if not _suits_single_calls(a):
            return None
        potrf, size = self._function("potrf", a), self._work("potrf", a, self._lower, n, 0, n)

        def factorise(status: int, a: int, work: int) -> None:
            potrf(self._lower, n, a, n, work, size, status)

        return self._each(factorise, [status, a], size * a.dtype.itemsize)

    def qr(self, a: Operand, q: Operand | None = None) -> StreamPlan | None:
        if not _suits_single_calls(a, q):
            return None
        _, m, n = a.shape
        geqrf, ormqr = self._function("geqrf", a), self._function("ormqr", a)
        constant = self.binding.constant
        head = constant("SIDE_LEFT"), constant("OP_N"), m, q.shape[2] if q else 0, min(m, n)
        size = self._work("geqrf", a, m, n, 0, m)
        if q:
            size = max(size, self._work("ormqr", a, *head, 0, m, 0, 0, m))

        def factorise(a: int, q: int, work: int, tau: int, info: int) -> None:
            geqrf(m, n, a, m, tau, work, size, info)
            if q:
                ormqr(*head, a, m, tau, q, m, work, size, info)

        itemsize = a.dtype.itemsize
        return self._each(factorise, [a, q], size * itemsize, min(m, n) * itemsize, INT_BYTES)

    def eigh(self, status: Operand, w: Operand, a: Operand, *, vectors: bool) -> StreamPlan | None:
        count, n, _ = a.shape
        job = self.binding.constant("EIG_MODE_VECTOR" if vectors else "EIG_MODE_NOVECTOR")
        head = job, self._lower, n
        if count >= _MANY and n <= _BATCHED_JACOBI and a.size <= _MAX_ELEMENTS:
            return self._jacobi(a, head)
        if not _suits_single_calls(a):
            return None
        syevd, size = self._function("syevd", a), self._work("syevd", a, *head, 0, n, 0)

        def factorise(status: int, w: int, a: int, work: int) -> None:
            syevd(*head, a, n, w, work, size, status)

        return self._each(factorise, [status, w, a], size * a.dtype.itemsize)

    def _jacobi(self, a: Operand, head: tuple[Any, ...]) -> StreamPlan:
        count, n, _ = a.shape
        syevj, settings = self._function("syevjBatched", a), self.call("CreateSyevjInfo")
        size = self._work("syevjBatched", a, *head, 0, n, 0, settings, count)

        def launch(status: int, w: int, a: int, work: int) -> None:
            with self._lock:
                syevj(*head, a, n, w, work, size, status, settings, count)

        close = functools.partial(self.call, "DestroySyevjInfo", settings)
        return self.plan(launch, size * a.dtype.itemsize, blocks=True, close=close)

    def svd(
        self,
        status: Operand,
        s: Operand,
        a: Operand,
        u: Operand | None = None,
        vh: Operand | None = None,
    ) -> StreamPlan | None:
        if not _suits_single_calls(a, u):
            return None
        _, m, n = a.shape
        gesvd, size = self._function("gesvd", a), self._work("gesvd", a, m, n)
        job = ord("N" if u is None else "A" if u.shape[2] == m else "S")

        def factorise(status: int, s: int, a: int, u: int, vh: int, work: int, rest: int) -> None:
            gesvd(job, job, m, n, a, m, s, u, m, vh, n, work, size, rest, status)

        sizes = size * a.dtype.itemsize, n * s.dtype.itemsize
        return self._each(factorise, [status, s, a, u, vh], *sizes)

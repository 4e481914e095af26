"""Products, and the LU factorisations of small matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from halden.backend.gpu_libraries.binding import MAX_INT, PREFIXES, BoundLibrary
from halden.backend.gpu_libraries.workspace import INT_BYTES, POINTER_BYTES, parts
from halden.backend.interfaces import Device, Stream
from halden.backend.libraries import Operand, StreamPlan, is_small_product

#: Zero and one, in each dtype that sums are kept in.
_SCALARS = {letter: np.array([0, 1], letter) for letter in PREFIXES}
_HALVES = {"float16": "R_16F", "bfloat16": "R_16BF"}
#: With less than the first, cuBLAS may fail. The second is what it asks for on its largest GPUs.
_LEAST_WORKSPACE, _MOST_WORKSPACE = 1 << 20, 32 << 20
#: No memory at all, and that which the handle got when it was made.
_NO_WORKSPACE, _OWN_WORKSPACE = (0, 0), (0, -1)
#: Up to these, a product gets no workspace. Splitting its sums would only cost a second launch.
_SMALL_WORK, _SHORT_SUM = 1 << 24, 512
#: Up to this, halden's own kernel has finished before a library has chosen one.
_LEAST_WORK = 1 << 18
#: Past these orders, for one matrix and for a few, a solver's blocked algorithm is quicker.
_SINGLE_ORDER, _BATCHED_ORDER = 32, 128


class Blas(BoundLibrary):
    def __init__(self, device: Device, stream: Stream) -> None:
        super().__init__(device, stream)
        self.handle = self.create_handle()
        # Atomics would add in no set order.
        self.call("SetAtomicsMode", self.handle, self.binding.constant("ATOMICS_NOT_ALLOWED"))
        self._takes_workspace = self.binding.has("SetWorkspace")
        #: The address and size of what is lent to the handle, or None if that is not known.
        self._workspace: tuple[int, int] | None = _OWN_WORKSPACE

    def close(self) -> None:
        self.call("Destroy", self.handle)

    def _lend(self, address: int, size: int) -> None:
        """Each launch calls it, since the last one's workspace is somebody else's by now."""
        if self._workspace != (address, size) and self._takes_workspace:
            self._workspace = None
            self.binding.function("SetWorkspace")(self.handle, address, max(size, 0))
            if (address, size) == _OWN_WORKSPACE:  # This is cuBLAS's way to go back to it.
                self.binding.function("SetStream")(self.handle, self.stream.handle)
            self._workspace = address, size

    def matmul(self, out: Operand, a: Operand, b: Operand) -> StreamPlan | None:
        # BLAS writes columns, so it is asked for `out.T = b.T @ a.T`.
        first, second = b.leading_dimension(), a.leading_dimension()
        batch = [axis for axis, extent in enumerate(out.shape[:-2]) if extent > 1]
        if first is None or second is None or len(batch) > 1:
            return None
        (rows, k), columns = a.shape[-2:], b.shape[-1]
        count, work = out.size // (rows * columns), rows * k * columns
        if is_small_product(out, a, _LEAST_WORK):
            return None
        steps = [each.strides[batch[0]] if batch else 0 for each in (b, a, out)]
        if min(steps) < 0 or max(rows, k, columns, count, first[1], second[1]) > MAX_INT:
            return None
        operations = [self.binding.constant("OP_N" if x[0] else "OP_T") for x in (first, second)]
        head = self.handle, *operations, columns, rows, k
        gemm = self._gemm(out.dtype, head, (first[1], second[1], columns), steps, count)
        if gemm is None:
            return None
        size = 1 << ((a.size + b.size + out.size) * 4).bit_length()
        size = min(max(size, _LEAST_WORKSPACE), _MOST_WORKSPACE)
        small = count * work <= _SMALL_WORK and k <= _SHORT_SUM and min(rows, columns) > 1
        size = size if self._takes_workspace and not small else 0

        def launch(out: int, a: int, b: int, workspace: int = 0) -> None:
            if workspace or self._workspace != _NO_WORKSPACE:
                self._lend(workspace, size)
            gemm(b, a, out)

        return self.plan(launch, size)

    def _gemm(
        self,
        dtype: np.dtype[Any],
        head: tuple[Any, ...],
        leading: tuple[int, int, int],
        steps: list[int],
        count: int,
    ) -> Callable[[int, int, int], object] | None:
        """A function of the three addresses. `head` has the arguments that come before alpha."""
        function, constant = self.binding.function, self.binding.constant
        scalars = _SCALARS.get(dtype.char, _SCALARS["f"])
        zero, one = scalars.ctypes.data, scalars[1:].ctypes.data
        (lda, ldb, ldc), (step_a, step_b, step_c) = leading, steps
        if dtype.char in PREFIXES and count == 1:
            single = function(f"{PREFIXES[dtype.char]}gemm")
            return lambda a, b, c: single(*head, one, a, lda, b, ldb, zero, c, ldc)
        if dtype.char in PREFIXES:
            many = function(f"{PREFIXES[dtype.char]}gemmStridedBatched")
            return lambda a, b, c: many(
                *head, one, a, lda, step_a, b, ldb, step_b, zero, c, ldc, step_c, count
            )
        if dtype.name not in _HALVES or not self.binding.has("GemmStridedBatchedEx"):
            return None
        mixed, kind = function("GemmStridedBatchedEx"), constant(_HALVES[dtype.name])
        tail = count, constant("COMPUTE_32F"), constant("GEMM_DEFAULT")
        return lambda a, b, c: mixed(
            *head,
            one,
            a,
            kind,
            lda,
            step_a,
            b,
            kind,
            ldb,
            step_b,
            zero,
            c,
            kind,
            ldc,
            step_c,
            *tail,
        )

    def lu(self, pivots: Operand, a: Operand) -> StreamPlan | None:
        if not _suits_a_batch(a):
            return None
        factorise = self._factoriser(a)
        table, status, size = parts(a.shape[0] * POINTER_BYTES, a.shape[0] * INT_BYTES)

        def launch(pivots: int, a: int, workspace: int) -> None:
            factorise(a, workspace + table, pivots, workspace + status)

        return self.plan(launch, size)

    def solve(self, status: Operand, a: Operand, b: Operand) -> StreamPlan | None:
        count, n, columns = b.shape
        if not _suits_a_batch(a) or b.size > MAX_INT:
            return None
        factorise = self._factoriser(a)
        substitute = self.binding.function(f"{PREFIXES[a.dtype.char]}getrsBatched")
        plain, refusal = self.binding.constant("OP_N"), np.zeros(1, np.intc)
        *offsets, size = parts(count * POINTER_BYTES, count * POINTER_BYTES, count * n * INT_BYTES)

        def launch(status: int, a: int, rhs: int, workspace: int) -> None:
            lefts, rights, pivots = (workspace + offset for offset in offsets)
            factorise(a, lefts, pivots, status)
            self.write_pointers(rights, b, rhs)
            info = refusal.ctypes.data  # This one is on the host, and repeats the returned status.
            substitute(self.handle, plain, n, columns, lefts, n, pivots, rights, n, info, count)

        return self.plan(launch, size)

    def _factoriser(self, a: Operand) -> Callable[[int, int, int, int], None]:
        count, n, _ = a.shape
        function = self.binding.function(f"{PREFIXES[a.dtype.char]}getrfBatched")

        def factorise(address: int, table: int, pivots: int, status: int) -> None:
            self._lend(*_OWN_WORKSPACE)  # With none, cuBLAS's `getrsBatched` never returns.
            self.write_pointers(table, a, address)
            function(self.handle, n, table, n, pivots, status, count)

        return factorise


def _suits_a_batch(a: Operand) -> bool:
    count, n, _ = a.shape
    most = _SINGLE_ORDER if count == 1 else max(_BATCHED_ORDER, min(count, 512))
    return n <= most and a.size <= MAX_INT

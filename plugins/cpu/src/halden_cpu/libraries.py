"""NumPy's BLAS, LAPACK, FFT and sort, on the device's own memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.backend.lapack import HostLapack
from halden.backend.libraries import HostPlan, Operand, is_small_product
from halden_cpu import blas_threads

_Array = NDArray[Any]
#: On one core: for each byte of a multiplication, and each byte and level of a transform or sort.
_PRODUCT_SECONDS, _TRANSFORM_SECONDS, _SORT_SECONDS = 6e-12, 6e-11, 5e-11
#: NumPy's cost for each matrix or line of a stack.
_ITEM_SECONDS = 5e-8
#: A shorter factorisation gains less from BLAS's threads than their spinning costs afterwards.
_THREADED_SECONDS = 0.03
#: halden's own kernel is quicker for one product up to this size.
_LEAST_WORK = 1 << 15


def _cut(extent: int, count: int) -> list[slice]:
    edges = [extent * number // count for number in range(count + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _sort(out: _Array, x: _Array, descending: bool) -> None:
    ascending = out[:, ::-1] if descending else out
    ascending[...] = x
    ascending.sort()
    if x.dtype.kind != "f":
        return
    # NumPy's quickest sort is not stable, and writes a nan of its own for each.
    if np.isnan(ascending[:, -1]).any():
        out[np.isnan(out)] = x[np.isnan(x)]
    zero = x.dtype.type(0)
    if len(x) == 1 and not descending:
        start, stop = out[0].searchsorted(zero), out[0].searchsorted(zero, "right")
        if stop - start > 1:
            out[0, start:stop] = x[x == zero]
    elif (zeros := x == zero).any():
        out[out == zero] = x[zeros]


class NumPyLibrary(HostLapack):
    @classmethod
    def describe(cls) -> str:
        found = [f"{np.__version__} at {np.__path__[0]}"]
        for library in blas_threads.controller().lib_controllers:
            found.append(f"{library.internal_api} {library.version} at {library.filepath}")
        return ", ".join(found)

    def _parts(self, seconds: float) -> int:
        """How many threads a job can use."""
        worth = int(seconds / blas_threads.PART_SECONDS)
        return max(min(self.device.info.limits.compute_units, worth), 1)

    def _spread(
        self, run: Callable[..., object], axis: int, extent: int, seconds: float, blas: bool
    ) -> HostPlan:
        """Cuts all the arrays along an axis. What cannot be cut may have BLAS's own threads."""
        cores = self._parts(seconds)
        if seconds < blas_threads.PART_SECONDS:
            return HostPlan(run, seconds)
        keys = [(*[slice(None)] * axis, part) for part in _cut(extent, min(cores, extent))]
        threads = (cores if extent == 1 and seconds > _THREADED_SECONDS else 1) if blas else 0

        def run_parts(*arrays: _Array) -> None:
            parts = [functools.partial(run, *[x[key] for x in arrays]) for key in keys]
            blas_threads.run(parts, threads)

        return HostPlan(run_parts, seconds)

    def schedule(self, run: Callable[..., None], count: int, seconds: float) -> HostPlan:
        return self._spread(run, 0, count, seconds, blas=True)

    def matmul(self, out: Operand, a: Operand, b: Operand) -> HostPlan | None:
        *batch, rows, columns = out.shape
        count, k = math.prod(batch), a.shape[-1]
        if out.dtype.char not in "fdFD" or not (a.leading_dimension() and b.leading_dimension()):
            return None
        if is_small_product(out, a, _LEAST_WORK):
            return None
        # A product with a vector is bound by memory, and costs as much as one with 16 of them.
        work = max(rows, 16) * k * max(columns, 16) * (2 if out.dtype.kind == "c" else 1)
        seconds = count * (_ITEM_SECONDS + work * out.dtype.itemsize * _PRODUCT_SECONDS)
        cores = self._parts(seconds)

        def multiply(out: _Array, a: _Array, b: _Array) -> None:
            np.matmul(a, b, out=out)

        if seconds < blas_threads.PART_SECONDS:
            return HostPlan(multiply, seconds)
        if batch and max(batch) >= cores:
            return self._spread(multiply, batch.index(max(batch)), max(batch), seconds, blas=True)
        # Each block packs its own operands, so blocks that are nearly square cost least.
        down = min(
            (n for n in range(1, cores + 1) if not cores % n),
            key=lambda n: rows / n + columns * n / cores,
        )
        blocks = list(
            itertools.product(
                _cut(rows, min(down, rows)), _cut(columns, min(cores // down, columns))
            )
        )

        def multiply_blocks(out: _Array, a: _Array, b: _Array) -> None:
            operands = [(out[..., i, j], a[..., i, :], b[..., j]) for i, j in blocks]
            blas_threads.run([functools.partial(multiply, *each) for each in operands], 1)

        return HostPlan(multiply_blocks, seconds)

    def _lines(self, run: Callable[..., object], x: Operand, axis: int, cost: float) -> HostPlan:
        """For a function of the lines along an axis. `cost` is that of a byte and level."""
        levels = math.log2(x.shape[axis]) + 1
        seconds = x.size * (x.dtype.itemsize * levels * cost + _ITEM_SECONDS / x.shape[axis])
        others = [(extent, other) for other, extent in enumerate(x.shape) if other != axis]
        if max(others, default=(1, 0))[0] == 1:
            return HostPlan(run, seconds)
        # The outermost axis that has enough lines keeps each part together in memory.
        extent, other = max(others, key=lambda each: min(each[0], 4 * self._parts(seconds)))
        return self._spread(run, other, extent, seconds, blas=False)

    def fft(self, out: Operand, x: Operand, *, axes: Sequence[int], inverse: bool) -> HostPlan:
        def along(axis: int) -> HostPlan:
            def transform(out: _Array, x: _Array) -> None:
                if inverse:
                    np.fft.ifft(x, axis=axis, norm="forward", out=out)
                else:
                    np.fft.fft(x, axis=axis, out=out)

            return self._lines(transform, out, axis, _TRANSFORM_SECONDS)

        plans = [along(axis) for axis in reversed(axes)]

        def run(out: _Array, x: _Array) -> None:
            for number, plan in enumerate(plans):
                plan.run(out, out if number else x)

        return HostPlan(run, sum(plan.seconds for plan in plans))

    def rfft(self, out: Operand, x: Operand, *, axis: int) -> HostPlan:
        def transform(out: _Array, x: _Array) -> None:
            np.fft.rfft(x, axis=axis, out=out)

        return self._lines(transform, x, axis, _TRANSFORM_SECONDS)

    def irfft(self, out: Operand, x: Operand, *, axis: int) -> HostPlan:
        def transform(out: _Array, x: _Array) -> None:
            np.fft.irfft(x, out.shape[axis], axis, "forward", out=out)

        return self._lines(transform, out, axis, _TRANSFORM_SECONDS)

    def sort(self, out: Operand, x: Operand, *, descending: bool) -> HostPlan | None:
        # NumPy has no quick sort for the narrower types, for which halden's takes few passes.
        if x.dtype.kind not in "iuf" or x.dtype.itemsize < 4:
            return None
        return self._lines(functools.partial(_sort, descending=descending), x, 1, _SORT_SECONDS)

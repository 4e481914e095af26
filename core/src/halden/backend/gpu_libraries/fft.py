"""Fourier transforms."""

from __future__ import annotations

import functools
import itertools
from typing import ClassVar

import numpy as np

from halden.backend.gpu_libraries.binding import BoundLibrary
from halden.backend.gpu_libraries.workspace import parts
from halden.backend.interfaces import Copy
from halden.backend.libraries import Operand, StreamPlan
from halden.errors import UnsupportedError

#: By NumPy's letters for the dtypes of the input and the output.
_KINDS = {"FF": "C2C", "DD": "Z2Z", "fF": "R2C", "dD": "D2Z", "Ff": "C2R", "Dd": "Z2D"}
_FORWARD, _INVERSE = -1, 1
_MAX_RANK = 3


def _embedding(x: Operand, axes: tuple[int, ...]) -> tuple[list[int], int] | None:
    """The extents of a dense array that has the transformed axes at its start, and its step."""
    extents = [x.shape[axes[0]]]
    for outer, inner in itertools.pairwise(axes):
        if x.strides[inner] <= 0:
            return None
        extent, rest = divmod(x.strides[outer], x.strides[inner])
        if rest or extent < x.shape[inner]:
            return None
        extents.append(extent)
    return (extents, x.strides[axes[-1]]) if x.strides[axes[-1]] > 0 else None


def _batch(x: Operand, axes: tuple[int, ...]) -> tuple[int, int] | None:
    """How many transforms there are, and the step between them, if they have one."""
    count, step = 1, 1
    for axis in reversed(range(len(x.shape))):
        if axis in axes or x.shape[axis] == 1:
            continue
        if count == 1:
            step = x.strides[axis]
        if step <= 0 or x.strides[axis] != count * step:
            return None
        count *= x.shape[axis]
    return (count, step) if count > 1 else (1, x.size * max(x.strides[axes[-1]], 1))


class Fft(BoundLibrary):
    #: Whether only the inverse real transform may overwrite its input. If not, each gets a copy.
    keeps_input: ClassVar[bool] = False

    def fft(
        self, out: Operand, x: Operand, *, axes: tuple[int, ...], inverse: bool
    ) -> StreamPlan | None:
        return self._transform(out, x, axes, _INVERSE if inverse else _FORWARD)

    def rfft(self, out: Operand, x: Operand, *, axis: int) -> StreamPlan | None:
        return self._transform(out, x, (axis,))

    def irfft(self, out: Operand, x: Operand, *, axis: int) -> StreamPlan | None:
        return self._transform(out, x, (axis,))

    def _transform(
        self, out: Operand, x: Operand, axes: tuple[int, ...], *direction: int
    ) -> StreamPlan | None:
        source, target = _embedding(x, axes), _embedding(out, axes)
        sources, targets = _batch(x, axes), _batch(out, axes)
        # Real numbers are read and written in pairs.
        aligned = min(x.alignment, out.alignment) >= max(x.dtype.itemsize, out.dtype.itemsize)
        if not (source and target and sources and targets and aligned) or len(axes) > _MAX_RANK:
            return None
        span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.strides, strict=True))
        copied = 0 if self.keeps_input or out.dtype.kind != "c" else span * x.dtype.itemsize
        if copied and span > 2 * x.size:
            return None
        lengths = [max(x.shape[axis], out.shape[axis]) for axis in axes]
        tables = np.array([lengths, source[0], target[0]], np.longlong)
        n, inembed, onembed = (row.ctypes.data for row in tables)
        kind = _KINDS[x.dtype.char + out.dtype.char]
        layout = inembed, source[1], sources[1], onembed, target[1], targets[1]
        handle = self.create_handle()
        close = functools.partial(self.call, "Destroy", handle)
        try:
            self.call("SetAutoAllocation", handle, 0)
            constant = self.binding.constant(kind)
            size = self.call("MakePlanMany64", handle, len(axes), n, *layout, constant, sources[0])
        except BaseException as error:
            close()
            if isinstance(error, UnsupportedError):
                return None
            raise
        lend, execute = self.binding.function("SetWorkArea"), self.binding.function(f"Exec{kind}")

        _, copy, size = parts(size, copied)

        lent = 0

        def launch(out: int, x: int, workspace: int = 0) -> None:
            nonlocal lent
            if workspace != lent:
                lent = 0  # An interrupt must not leave it wrong.
                lend(handle, workspace)
                lent = workspace
            if copied:
                self.stream.execute(Copy(workspace + copy, x, copied))
            execute(handle, workspace + copy if copied else x, out, *direction)

        return self.plan(launch, size, close=close)

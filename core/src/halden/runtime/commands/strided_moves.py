"""Fills and copies of strided views, which run as kernels."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from halden.compiler import intrinsics
from halden.compiler.signature import MAX_RANK
from halden.compiler.translation import Options
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.layout import strided
from halden.runtime.commands.variant import LaunchStep, Variants, variants_of
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.storage import View


def strided_copy(dst: Any, src: Any) -> None:
    index = intrinsics.global_id()
    dst[index] = src[index]


def strided_fill(dst: Any, value: Any) -> None:
    dst[intrinsics.global_id()] = value


@functools.cache
def _built_in(function: Any) -> Variants:
    return variants_of(function, function.__code__.co_varnames[:2], Options(checked=False))


def is_copy(step: Step) -> bool:
    return isinstance(step, LaunchStep) and step.variant in _built_in(strided_copy)


def fill(device: DeviceState, dst: View, pattern: bytes) -> list[Step]:
    itemsize = dst.layout.dtype.itemsize
    unit, element = min(itemsize, 8), pattern * (itemsize // len(pattern))
    steps = []
    for start in range(0, itemsize, unit):
        bits = np.frombuffer(element, f"u{unit}", 1, start)[0]
        for (piece,) in _pieces([dst], unit, start):
            steps += _built_in(strided_fill).steps(device, [piece, bits], piece.layout.shape)
    return steps


def copy(device: DeviceState, dst: View, src: View) -> list[Step]:
    itemsize, steps = dst.layout.dtype.itemsize, []
    for start in range(0, itemsize, 8):
        for pair in _pieces([dst, src], min(itemsize, 8), start):
            steps += _built_in(strided_copy).steps(device, pair, pair[0].layout.shape)
    return steps


def _pieces(views: list[View], unit: int, start: int) -> Iterator[list[View]]:
    """One `unit`-byte part of each element, as views of unsigned integers with few axes."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    shape = views[0].layout.shape
    # In the order of the destination's strides, so that the writes are the contiguous side.
    for axis in sorted(range(len(shape)), key=lambda n: -abs(views[0].layout.strides[n])):
        extent, steps = shape[axis], tuple(view.layout.strides[axis] for view in views)
        if axes and axes[-1][1] == tuple(step * extent for step in steps):
            axes[-1] = axes[-1][0] * extent, steps
        elif extent > 1:
            axes.append((extent, steps))
    outer, inner = axes[:-MAX_RANK], axes[-MAX_RANK:] or [(1, (unit,) * len(views))]
    extents, dtype = tuple(extent for extent, _ in inner), np.dtype(f"u{unit}")
    for index in np.ndindex(*(extent for extent, _ in outer)):
        pieces = []
        for n, view in enumerate(views):
            skipped = sum(i * steps[n] for i, (_, steps) in zip(index, outer, strict=True))
            layout = strided(extents, tuple(steps[n] for _, steps in inner), dtype)
            pieces.append(View(view.storage, view.offset + start + skipped, layout))
        yield pieces

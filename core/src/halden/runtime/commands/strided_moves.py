"""Fills and copies of strided views, which run as kernels."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from halden.compiler import intrinsics
from halden.compiler.signature import MAX_RANK
from halden.compiler.translation import Options
from halden.runtime.base.device_state import DeviceState
from halden.runtime.base.element_types import field_runs
from halden.runtime.base.layout import MAX_UNIT, Layout, strided
from halden.runtime.commands.slots import SlotStorage
from halden.runtime.commands.variant import LaunchStep, Variants, variants_of
from halden.runtime.ordering.issue import Step
from halden.runtime.ordering.storage import View

#: An element of no more units moves in a pass for each, since short rows leave vectors empty.
_FEW_UNITS = 4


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


def unit_of(view: View) -> int:
    """The most bytes that one access can take, anywhere in its elements."""
    layout, edges = view.layout, [edge for run in _runs(view.layout) for edge in run]
    # The address of a slot is not that of its bindings.
    known = layout.unit if isinstance(view.storage, SlotStorage) else MAX_UNIT
    return math.gcd(known, view.storage.block.address + view.offset, *layout.strides, *edges)


def fill(device: DeviceState, dst: View, pattern: bytes) -> list[Step]:
    """The pattern's length must divide `unit_of`."""
    unit, steps = unit_of(dst), []
    bits = np.frombuffer(pattern * (unit // len(pattern)), f"u{unit}")[0]
    for run in _runs(dst.layout):
        for (piece,) in _pieces([dst], unit, run):
            steps += _built_in(strided_fill).steps(device, [piece, bits], piece.layout.shape)
    return steps


def copy(device: DeviceState, dst: View, src: View) -> list[Step]:
    unit, steps = min(unit_of(dst), unit_of(src)), []
    for run in _runs(dst.layout):
        for pair in _pieces([dst, src], unit, run):
            steps += _built_in(strided_copy).steps(device, pair, pair[0].layout.shape)
    return steps


def _runs(layout: Layout) -> tuple[tuple[int, int], ...]:
    """The parts of each element that a move writes."""
    return field_runs(layout.dtype) if layout.fields_only else ((0, layout.dtype.itemsize),)


def _pieces(views: list[View], unit: int, run: tuple[int, int]) -> Iterator[list[View]]:
    """One run of each element, as views of `unit`-byte unsigned integers with few axes."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    start, end = run
    shape = *views[0].layout.shape, (end - start) // unit
    strides = [(*view.layout.strides, unit) for view in views]
    # In the order of the destination's strides, so that the writes are the contiguous side.
    for axis in sorted(range(len(shape)), key=lambda n: -abs(strides[0][n])):
        extent, steps = shape[axis], tuple(each[axis] for each in strides)
        if axes and axes[-1][1] == tuple(step * extent for step in steps):
            axes[-1] = axes[-1][0] * extent, steps
        elif extent > 1:
            axes.append((extent, steps))
    if axes and axes[-1][0] == shape[-1] <= _FEW_UNITS:
        axes.insert(0, axes.pop())
    outer, inner = axes[:-MAX_RANK], axes[-MAX_RANK:] or [(1, (unit,) * len(views))]
    extents, dtype = tuple(extent for extent, _ in inner), np.dtype(f"u{unit}")
    for index in np.ndindex(*(extent for extent, _ in outer)):
        pieces = []
        for n, view in enumerate(views):
            skipped = sum(i * steps[n] for i, (_, steps) in zip(index, outer, strict=True))
            layout = strided(extents, tuple(steps[n] for _, steps in inner), dtype)
            pieces.append(View(view.storage, view.offset + start + skipped, layout))
        yield pieces

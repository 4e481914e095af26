"""The scan engine.

An axis is cut into parts. One launch totals each part, those totals are scanned, and another launch
scans each part from the total before it. So no work item waits for another group, the elements
combine in order, and the result has the same bits on every run.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import halden as hal
from halden.numpy import _axes
from halden.numpy._axes import Axis, Shape, load_all, pattern, unravel, viewed
from halden.numpy._dtypes import DType, convert

#: The part that one work item takes. As a power of two, it would crowd a few cache sets.
_RUN = 1040


@dataclasses.dataclass(frozen=True, eq=False)
class Scanner:
    """How to scan, in the kernel language. The functions also take the `extra` of the call."""

    name: str
    #: That of the running totals.
    dtype: DType
    #: The total of two neighbouring runs of elements, in order.
    combine: Callable[[Any, Any, Any], Any]
    #: Takes the total up to and with an element, and an element of each operand. What it gives goes
    #: to the output, if there is one. None stands for the total itself.
    finish: Callable[..., Any] | None = None


@functools.lru_cache(maxsize=1024)
def _kernel(scanner: Scanner, each: int, finished: bool) -> hal.Kernel:
    """In a group, each item takes so many elements in a row. With none, there are no groups.

    One kernel serves both launches, which halves the time to compile.
    """
    combine, dtype = scanner.combine, scanner.dtype
    finish = scanner.finish if finished else None

    def read(operands: Any, index: Any) -> Any:
        return convert(_axes.load(operands[0], index), dtype)

    def elements(operands: Any, index: Any) -> Any:
        """Those that `finish` takes."""
        values = () if finish is None else load_all(operands, index)
        return tuple(np.int64(each) if isinstance(each, int) else each for each in values)

    def write(outs: Any, index: Any, total: Any, values: Any, extra: Any) -> None:
        value = total if finish is None else finish(total, extra, *values)
        for out in outs:
            out[index[: out.ndim]] = convert(value, out.dtype)

    def by_items(
        outs: Any, operands: Any, totals: Any, length: int, totals_only: bool, extra: Any
    ) -> None:
        place = hal.global_id()
        part = place[0]
        first = part * _RUN
        total = before = read(operands, (first, *place[1:]))
        if not totals_only and part > 0:
            before = totals[(part - 1, *place[1:])]
        for k in range(first, min(first + _RUN, length)):
            index = (k, *place[1:])
            if k > first:
                total = combine(total, read(operands, index), extra)
            if not totals_only:
                so_far = combine(before, total, extra) if part else total
                write(outs, index, so_far, elements(operands, index), extra)
        if totals_only:
            totals[place] = total

    def by_groups(
        outs: Any, operands: Any, totals: Any, length: int, totals_only: bool, extra: Any
    ) -> None:
        me, size = np.uint32(hal.local_id(0)), hal.group_size(0)
        number = hal.group_id(0)
        if totals_only:  # Backwards, so that the next launch finds its first parts in the cache.
            number = hal.group_count(0) - 1 - number
        place = unravel(number, totals.shape)
        row, part = place[:-1], place[-1]
        first = part * size * each
        last = convert(min(length - first, size * each) - 1, np.dtype("uint32"))
        # Items read memory side by side, and then each takes a run from here. Since `each` is odd,
        # the runs start in different banks. What lies past the end changes only what is after it.
        tile, runs = hal.shared(size * each, dtype), hal.shared((2, size), dtype)
        for j in range(each):
            tile[j * size + me] = read(
                operands, (*row, first + int(np.minimum(j * size + me, last)))
            )
        hal.barrier()
        total = tile[me * each]
        for j in range(1, each):
            if me * each + j <= last:
                total = combine(total, tile[me * each + j], extra)
        side, distance = np.uint32(0), np.uint32(1)
        runs[0, me] = total
        hal.barrier()
        while distance < size:
            if me >= distance:
                total = combine(runs[side, me - distance], total, extra)
            side, distance = 1 - side, 2 * distance
            runs[side, me] = total
            hal.barrier()
        if totals_only:
            if me == last // each:
                totals[place] = total
            return
        # They are all read here, since no compiler may move a read above a write.
        held = tuple(hal.local(each, value.dtype) for value in elements(operands, (*row, first)))
        for j in range(each):
            index = (*row, first + int(np.minimum(j * size + me, last)))
            for array, value in zip(held, elements(operands, index), strict=True):
                array[j] = value
        before = runs[side, np.maximum(me, 1) - 1]
        if part > 0:
            carry = totals[(*row, part - 1)]
            before = combine(carry, before, extra) if me else carry
        total = tile[me * each]
        for j in range(each):
            if j:
                total = combine(total, tile[me * each + j], extra)
            tile[me * each + j] = combine(before, total, extra) if me or part else total
        hal.barrier()
        for j in range(each):
            if j * size + me <= last:
                index, values = (*row, first + int(me) + j * size), tuple(x[j] for x in held)
                write(outs, index, tile[j * size + me], values, extra)

    chosen = by_groups if each else by_items
    chosen.__name__ = scanner.name
    return hal.kernel(chosen, checked=False)


def _tile(along: Axis, kept: list[Axis], dtype: DType) -> tuple[int, int]:
    """The size of a group and the elements of each item, or zeros if items read better alone."""
    rows = _axes.is_read_along(along, kept, 0)
    size = _axes.group_size(256 if along.extent > 1024 else 32)
    # On a CPU, the detour through shared memory takes twice as long as reading apart does.
    if not (size and rows and along.extent >= 64) or hal.device().info.kind == "cpu":
        return 0, 0
    room = hal.device().limits.shared_memory // (size * dtype.itemsize) - 2
    return size, min(60 // dtype.itemsize, 15, room) - 1 | 1


def scan_into(
    outs: Sequence[hal.Array],
    scanner: Scanner,
    operands: Sequence[Any],
    axis: int,
    extra: Any = 0,
    with_total: Callable[[hal.Array], Any] | None = None,
) -> None:
    """Scans the first operand, which is an array that is not empty and has the outputs' shape.

    `with_total` gets the total of all, before anything is finished, and gives another `extra`.
    """
    everything = *operands, *outs
    patterns = tuple(map(pattern, everything))
    axes = _axes.axes_of(operands[0].shape, patterns)
    along = axes.pop(axis)
    kept = _axes.merged(_axes.in_memory_order(axes, 0))
    size, each = _tile(along, kept, scanner.dtype)
    for rest, offsets in _axes.pieces(kept, 1, len(patterns)):
        order = [*rest, along] if size else [along, *rest]
        windows = [_axes.window(p, order, n, offsets[n]) for n, p in enumerate(patterns)]
        arguments = viewed(everything, windows)
        given = arguments[len(operands) :], arguments[: len(operands)]
        shape = along.extent, *(axis.extent for axis in rest)
        _scan(scanner, scanner.finish is not None, size, each, given, shape, extra, with_total)


def _scan(
    scanner: Scanner,
    finished: bool,
    size: int,
    each: int,
    given: tuple[Any, Any],
    shape: Shape,
    extra: Any,
    with_total: Any = None,
) -> None:
    """`shape` has the scanned axis first. The outputs and operands have it last, for groups."""
    kernel, length = _kernel(scanner, each, finished), shape[0]
    parts = -(-length // (size * each or _RUN))
    totals = hal.empty((*shape[1:], parts) if size else (parts, *shape[1:]), scanner.dtype)
    over = {"groups": totals.size, "group_size": size} if size else {"over": totals.shape}
    if parts > 1 or with_total:
        kernel(*given, totals, length, True, extra, **over)
    if parts > 1:
        sums, totals = totals, hal.empty(totals.shape, scanner.dtype)
        _scan(scanner, False, size, each, ((totals,), (sums,)), (parts, *shape[1:]), extra)
    kernel(*given, totals, length, False, with_total(totals[-1]) if with_total else extra, **over)

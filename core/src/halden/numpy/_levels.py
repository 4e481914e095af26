"""Plans the launches of a reduction.

A level cuts one reduced axis into parts, and reduces each to a state. The next level reduces those.
No work item takes more than `_ROUNDS` batches in a row, so the error of a sum grows with the
logarithm of its length, as that of NumPy's does.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import halden as hal
from halden.numpy import _axes
from halden.numpy._axes import Axis, Pattern, Shape, Window

#: A work item has so many reads in flight, and combines them before it adds them to its state.
BATCH = 8
_ROUNDS = 16
#: The group that takes a short row.
_SMALL_GROUP = 32


class Terms(NamedTuple):
    """The operands, the shape that they broadcast to, and the axes of it that are reduced."""

    patterns: tuple[Pattern, ...]
    shape: Shape
    axes: Shape


class Level(NamedTuple):
    """The launches that reduce one axis to its parts."""

    #: The size of their groups, or 0 if each work item takes a part by itself.
    group: int
    length: int
    run: int
    #: The number of states that they give, or 0 if they give the result.
    states: int
    #: The groups or items of each, and the windows of the outputs and then of the operands.
    launches: list[tuple[int | Shape, list[Window]]]


def _cut(along: Axis, kept: list[Axis], lead: int, group: int, units: int) -> tuple[int, int]:
    """The size of a group, if groups read better than items do, and the length of a part."""
    rows = _axes.is_read_along(along, kept, lead)
    if not (group and rows and along.extent >= _SMALL_GROUP):
        # A core reads many rows at once only as far as its prefetcher follows them.
        return 0, BATCH * (_ROUNDS if group > _SMALL_GROUP else 2)
    if along.extent < group * BATCH:
        group = min(group, _SMALL_GROUP)
    batch = group * BATCH
    if along.extent <= batch * _ROUNDS:
        return group, along.extent
    batches = along.extent * math.prod(axis.extent for axis in kept) // batch
    return group, batch * min(max(batches // (8 * units), 1), _ROUNDS)


def _launches(
    patterns: tuple[Pattern, ...], along: Axis, kept: list[Axis], outs: int, grouped: bool
) -> Iterator[tuple[Shape, list[Window], list[Window]]]:
    """The kept extents of each, and the windows of one part's outputs and of the operands.

    The kept axes have the steps of so many outputs before those of the operands.
    """
    reading = Axis(along.extent, (0,) * outs + along.steps)
    for rest, offsets in _axes.pieces(kept, 1, outs + len(patterns)):
        extents = tuple(each.extent for each in rest)
        order = [*rest, reading] if grouped else [reading, *rest]
        yield (
            extents,
            [(extents, tuple(each.steps[n] for each in rest), offsets[n]) for n in range(outs)],
            [_axes.window(p, order, n, offsets[n]) for n, p in enumerate(patterns, outs)],
        )


def _with_parts(window: Window, parts: int, step: int) -> Window:
    assert window is not None
    return (parts, *window[0]), (step, *window[1]), window[2]


@functools.lru_cache(maxsize=4096)
def plan(
    terms: Terms,
    result: tuple[Shape, int],
    sizes: Shape,
    merges: bool,
    commutes: bool,
    device: hal.Device,
) -> list[Level]:
    """`result` is the shape and item size of an array in C order, and `sizes` are those of a state.

    A group may share a part if states `merge`. Axes may go in any order if they also commute.
    """
    patterns, shape, reduced = terms
    kept_shape = tuple(1 if axis in reduced else n for axis, n in enumerate(shape))
    # Each axis has the steps of the operands, and then that of the result.
    axes = _axes.axes_of(
        shape, (*patterns, (kept_shape, _axes.dense_strides(kept_shape, result[1]), True))
    )
    along = [axis for number, axis in enumerate(axes) if number in reduced]
    across = [axis for number, axis in enumerate(axes) if number not in reduced]
    lead, group = _axes.largest(patterns), _axes.group_size() if merges else 0
    whole = result[0], _axes.dense_strides(*result), 0
    levels: list[Level] = []
    while True:
        along = _axes.merged(_axes.in_memory_order(along, lead) if commutes else along)
        *outer, axis = along or [Axis(1, (0,) * (len(patterns) + 1))]
        across = _axes.merged(_axes.in_memory_order(across, lead))
        kept = _axes.in_memory_order(outer + across, lead)
        items, run = _cut(axis, kept, lead, group, device.limits.compute_units)
        parts = -(-axis.extent // run)
        last = parts == 1 and not outer
        # The states lie in the order of the launch, part by part.
        per_part, *places = _axes.dense_strides((parts, *(each.extent for each in kept)), 1)
        steps = {
            id(k): tuple(n * size for size in sizes) for k, n in zip(kept, places, strict=True)
        }
        part_steps = (0,) if last else tuple(per_part * size for size in sizes)
        both = [
            Axis(k.extent, (k.steps[-1:] if last else steps[id(k)]) + k.steps[:-1]) for k in kept
        ]
        launches: list[tuple[int | Shape, list[Window]]] = []
        for extents, outs, reads in _launches(patterns, axis, both, len(part_steps), items > 0):
            # The last of several levels has an axis for its one part too, to share their kernel.
            if levels or not last:
                outs = [_with_parts(out, parts, n) for out, n in zip(outs, part_steps, strict=True)]
            count = parts * math.prod(extents) if items else (parts, *extents)
            launches.append(
                (count, [None if last and out == whole else out for out in outs] + reads)
            )
        levels.append(Level(items, axis.extent, run, 0 if last else parts * per_part, launches))
        if last:
            return levels
        along = [Axis(k.extent, (*steps[id(k)], 0)) for k in outer] + [
            Axis(parts, (*part_steps, 0))
        ]
        across = [Axis(k.extent, (*steps[id(k)], k.steps[-1])) for k in across]
        patterns, lead = tuple(((parts * per_part,), (size,), True) for size in sizes), 0

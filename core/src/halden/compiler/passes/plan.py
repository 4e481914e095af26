"""From a launch shape to launches of a hardware grid.

A kernel from `to_grid` takes extra words that place its groups in the launch:

- With explicit groups, or `over=` one axis: for each axis, the first group or item.
- With `over=` more axes, a group is a flat run of threads, folded into a tile that suits the
  shape. Each axis has three words: its first item; the tile's threads and their reciprocal; and
  the tile's items and the step between the items of one thread. The second and third are pairs
  of 32-bit halves. Axes before the last two share the z axis of the grid, so each of them but the
  first then has a word with its number of groups and the reciprocal of that.

With `Plan.max_groups`, a grid may have fewer groups than tiles, and each group then runs every so
many tiles. Over one axis, there is one grid, and the step is `max_groups`. Over more, a last word
for each of x, y and perhaps z holds the number of tiles along it, and that of groups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from halden.compiler.passes.hoisting import ID_LIMIT
from halden.errors import UnsupportedError
from halden.records import Triple

#: `n * reciprocal(d) >> shift` is `n // d` while `n * d < 2**shift`.
THREAD_SHIFT, GROUP_SHIFT = 20, 30
_MAX_SHARED_AXIS = 1 << GROUP_SHIFT // 2
_MAX_LAUNCHES = 1 << 20
_WARP = 32


class GridLaunch(NamedTuple):
    """One launch of the hardware, with groups of `Plan.group_size`.

    - `grid`: how many groups, in x, y, z order.
    - `words`: the extra words, each an int64, to pass after the words of the whole launch.
    """

    grid: Triple
    words: tuple[int, ...]


class _Tile(NamedTuple):
    threads: tuple[int, ...]
    #: The items that a group covers along each axis.
    items: tuple[int, ...]
    #: The axis along which a thread has several items.
    axis: int


def _triple(values: Any) -> Triple:
    x, y, z = values
    return x, y, z


@attrs.frozen(kw_only=True)
class Plan:
    """How to launch a kernel from `to_grid`. Triples are in x, y, z order.

    A backend needs only `group_size`, `extra_words` and `launches`. It stores the plan in
    `Binary.notes` with `to_json`.

    - `rank`: how many axes the launch shape has.
    - `group_size`: the threads of every group. The code is right for no other size.
    - `max_grid`: the most groups along each axis of one hardware launch.
    - `items`: how many work items each thread of an `over=` kernel runs. It is None for a kernel
      with explicit groups, whose launch shape counts those.
    - `columns`: whether a thread's items are always in adjacent rows, because they share loads.
    - `max_groups`: the most groups in all of one hardware launch, if groups combine their atomics.
    """

    rank: int
    group_size: Triple = attrs.field(converter=_triple)
    max_grid: Triple = attrs.field(converter=_triple)
    items: int | None
    columns: bool = False
    max_groups: int | None = None

    @property
    def extra_words(self) -> int:
        """How many `GridLaunch.words` there are."""
        if self.items is None or self.rank == 1:
            return self.rank
        return 3 * self.rank + max(self.rank - 3, 0) + (min(self.rank, 3) if self.max_groups else 0)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON values, which `from_json` takes."""
        fields = attrs.asdict(self, filter=lambda field, value: value or field.name != "max_groups")
        return fields | {name: list(fields[name]) for name in ("group_size", "max_grid")}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Plan:
        return cls(**fields)

    def launches(self, shape: tuple[int, ...]) -> tuple[GridLaunch, ...]:
        """Independent launches that run each item once. They depend on `shape` alone.

        `shape` is the launch shape as the words hold it, in C order. One that is too large raises
        `UnsupportedError`.
        """
        if min(shape) <= 0:
            return ()
        tile = self._tile(shape)
        groups = [-(-extent // items) for extent, items in zip(shape, tile.items, strict=True)]
        box = groups if self.max_groups and self.rank == 1 else self._box(groups)
        starts = [range(0, count, most) for count, most in zip(groups, box, strict=True)]
        needed = math.prod(-(-count // most) for count, most in zip(groups, box, strict=True))
        longest = max(shape) * (math.prod(self.group_size) if self.items is None else 1)
        if longest > ID_LIMIT or needed > _MAX_LAUNCHES:
            raise UnsupportedError(
                f"a launch of shape {shape} is too large: an axis may have 2**56 items, and the "
                f"whole may take {_MAX_LAUNCHES:,} grids of {self.max_grid} groups; split it up"
            )
        launches = []
        for first in itertools.product(*starts):
            counts = [min(most, n - at) for most, n, at in zip(box, groups, first, strict=True)]
            y = counts[-2] if self.rank > 1 else 1
            grid = counts[-1], y, math.prod(counts[:-2])
            launches.append(self._limited(GridLaunch(grid, self._words(tile, first, counts))))
        return tuple(launches)

    def _limited(self, launch: GridLaunch) -> GridLaunch:
        if not self.max_groups:
            return launch
        room, grid = self.max_groups, []
        for tiles in launch.grid:
            grid.append(min(tiles, room))
            room //= grid[-1]
        counts = [tiles | groups << 32 for tiles, groups in zip(launch.grid, grid, strict=True)]
        return GridLaunch(_triple(grid), (*launch.words, *counts)[: self.extra_words])

    def _box(self, groups: list[int]) -> list[int]:
        """The most groups along each axis that one launch takes."""
        x, y, room = self.max_grid
        if self.rank > 3:
            room = min(room, _MAX_SHARED_AXIS)
        box = [x, y]
        for count in reversed(groups[:-2]):
            box.append(min(count, room))
            room //= box[-1]
        return box[: self.rank][::-1]

    def _words(self, tile: _Tile, first: tuple[int, ...], counts: list[int]) -> tuple[int, ...]:
        if self.items is None or self.rank == 1:
            return tuple(at * items for at, items in zip(first, tile.items, strict=True))
        words = []
        for axis, (at, threads, items) in enumerate(zip(first, *tile[:2], strict=True)):
            step = threads if axis == tile.axis else 0
            words += [at * items, _with_reciprocal(threads, THREAD_SHIFT), items | step << 32]
        return *words, *(_with_reciprocal(count, GROUP_SHIFT) for count in counts[1:-2])

    def _tile(self, shape: tuple[int, ...]) -> _Tile:
        threads = self.group_size[0]
        if self.items is None:
            return _Tile((1,) * self.rank, (1,) * self.rank, 0)
        if self.rank == 1:
            return _Tile((threads,), (threads * self.items,), 0)
        # In order of preference. Tall tiles let neighbouring rows meet in the first-level cache.
        axes = [self.rank - 2]
        if not self.columns and self.items > 1:
            axes += [self.rank - 1, *reversed(range(self.rank - 2))]
        tiles = [self._fold(shape, axis, width) for axis in axes for width in (128, threads, _WARP)]
        costs = [self._cost(shape, tile) for tile in tiles]
        return next(
            tile for tile, cost in zip(tiles, costs, strict=True) if cost <= 1.2 * min(costs)
        )

    def _fold(self, shape: tuple[int, ...], coarse: int, width: int) -> _Tile:
        """Hands out the threads of a group from the last axis back, `width` at most to the last."""
        room, each = self.group_size[0], self.items or 1
        threads = []
        for axis in reversed(range(self.rank)):
            wanted = max(shape[axis] // each, 1) if axis == coarse else shape[axis]
            threads.append(min(wanted, room, width if axis == self.rank - 1 else room))
            room //= threads[-1]
        threads.reverse()
        items = (count * each if axis == coarse else count for axis, count in enumerate(threads))
        return _Tile(tuple(threads), tuple(items), coarse)

    def _cost(self, shape: tuple[int, ...], tile: _Tile) -> int:
        """The groups of a launch, counting twice those whose threads lack some of their items."""
        groups = [-(-extent // items) for extent, items in zip(shape, tile.items, strict=True)]
        if self.items != 1 and shape[tile.axis] % tile.items[tile.axis]:
            groups[tile.axis] += 1
        return math.prod(groups)


def _with_reciprocal(divisor: int, shift: int) -> int:
    return divisor | -(-(1 << shift) // divisor) << 32

"""How a product's sums are shared among threads, and how a thread adds a chunk of terms to them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from halden.compiler import ir
from halden.compiler.tiles.layouts import MOST_SLOTS, Group, Placement, Split
from halden.compiler.tiles.nests import Product
from halden.compiler.tiles.operands import Slice
from halden.compiler.tiles.writer import Writer, quotient, times, total
from halden.records import MatrixUnit

#: The rows and columns of sums that a thread keeps in registers: on a GPU, and by a CPU's lanes.
_GPU_BLOCK = 8, 8
_VECTOR_BLOCKS = {8: (6, 2), 16: (4, 4)}
#: So many adjacent elements come in one load from shared memory.
_RUN = 4
#: So many steps of the loop over k are written out on a GPU. More gain little, and compile slowly.
_COPIES = 4


def _placement(rows: Split, columns: Split) -> Placement:
    m, n = rows.extent or 0, columns.extent or 0
    return Placement(((1, n), (n, m)), (columns, rows))


@attrs.frozen
class ByThreads:
    """Each thread multiplies and adds, a *block* of its sums at a time."""

    rows: Split
    columns: Split
    #: How many values of each axis's outer digit a block has.
    block: tuple[int, int]
    unit = None

    @classmethod
    def of(
        cls, product: Product, along_k: Sequence[bool], group: Group, keep_rows: bool
    ) -> ByThreads:
        """To `keep_rows` is to give each row to threads that are close together."""
        shape = product.shape
        counts = [0, group.bits] if group.is_vector else [0, 0]
        while sum(counts) < group.bits:
            counts[shape[1] >> counts[1] >= shape[0] >> counts[0]] += 1
        # A subgroup covers 4 rows of threads by 8 columns, which keeps its loads few.
        near = counts[1] if keep_rows else min(counts[1], 3)
        owners = [1] * near + [0] * min(counts[0], 2) + [1] * (counts[1] - near)
        owners += [0] * (group.bits - len(owners))
        limits = _GPU_BLOCK
        if group.is_vector:  # A vector of 8-byte numbers takes two registers.
            rows, columns = _VECTOR_BLOCKS.get(group.threads, (4, 2))
            limits = rows, columns // max(product.sums.type.size // 4, 1)
        splits, block = [], []
        for axis, extent in enumerate(shape[:2]):
            bits = [bit for bit, owner in enumerate(owners) if owner == axis]
            has_runs = not group.is_vector and not along_k[axis] and extent >> len(bits) >= _RUN
            run = _RUN if has_runs else 1
            weight = run << len(bits)
            digit = -(-extent // weight)
            blocks = -(-digit // (limits[axis] // run))
            block.append(-(-digit // blocks))
            weights = tuple((bit, run << n) for n, bit in enumerate(bits))
            splits.append(Split(extent, weights, ((weight, blocks * block[-1]), (1, run))))
        return cls(splits[0], splits[1], (block[0], block[1]))

    @property
    def placement(self) -> Placement:
        return _placement(self.rows, self.columns)

    def multiply(
        self, w: Writer, sums: ir.Scratch, slices: Sequence[Slice], depth: ir.Expr, run: int
    ) -> None:
        """The `depth` is a multiple of `run`."""
        run = 1 if w.group.is_vector else math.gcd(run, _RUN)
        splits = self.rows, self.columns
        origins = [w.origin(split.bits) for split in splits]
        blocks = [(x.slots[0][1] or 1) // n for x, n in zip(splits, self.block, strict=True)]
        with w.loop(blocks[1]) as column_block, w.loop(blocks[0]) as row_block:
            # For each axis, each slot of the block: its number, and its index.
            slots: list[list[tuple[ir.Expr, ir.Expr]]] = [[], []]
            for axis, number in enumerate((row_block, column_block)):
                (weight, _), (_, length) = splits[axis].slots
                for outer, inner in itertools.product(range(self.block[axis]), range(length or 1)):
                    digit = total(times(number, self.block[axis]), outer)
                    index = total(origins[axis], total(times(digit, weight), inner))
                    slots[axis].append((total(times(digit, length or 1), inner), index))
            offsets = [
                total(times(r, self.columns.count), c) for r, _ in slots[0] for c, _ in slots[1]
            ]
            totals = [w.mutable(w.load(sums, offset), "sum") for offset in offsets]
            with w.loop(w.let(quotient(depth, run)), 1 if w.group.is_vector else _COPIES) as step:
                first = w.let(times(step, run))
                left, right = (
                    part.block(w, [index for _, index in own], first, run)
                    for part, own in zip(slices, slots, strict=True)
                )
                for k in range(run):
                    for (x, y), each in zip(
                        itertools.product(left[k], right[k]), totals, strict=True
                    ):
                        w.emit(ir.Assign(each, ir.Binary("add", each, ir.Binary("mul", x, y))))
            w.emit(*map(ir.Store, itertools.repeat(sums), offsets, totals))


@attrs.frozen
class ByUnits:
    """Each team has a rectangle of the sums, of the given `shape`."""

    unit: MatrixUnit
    shape: tuple[int, int]
    #: For the rows and for the columns, the bits of a thread's number that choose its team.
    teams: tuple[tuple[tuple[int, int], ...], ...]
    placement: Placement

    @classmethod
    def of(
        cls, unit: MatrixUnit, shape: Sequence[int], group: Group, keep_rows: bool
    ) -> ByUnits | None:
        """None if the unit does not suit the product."""
        least = granules(unit)
        is_regular = (
            all(0 in entry for entry in unit.items + unit.elements) and min(unit.shape) >= 8
        )
        if not is_regular or shape[2] % least[2] or len(unit.items) > group.bits:
            return None
        owners: list[int] = []
        for _ in range(group.bits - len(unit.items)):
            rows, columns = (shape[axis] >> owners.count(axis) for axis in (0, 1))
            can_split = rows >= 2 * least[0], columns >= 2 * least[1]
            likes_rows = keep_rows or unit.swizzled or rows >= columns
            owners.append(int(can_split[1] and not (can_split[0] and likes_rows)))
        m, n = (-(-shape[a] // (least[a] << owners.count(a))) * least[a] for a in (0, 1))
        if unit.swizzled and (m * n << len(owners)) > 2 * shape[0] * shape[1]:
            return None
        if m * n >> len(unit.items) > 2 * MOST_SLOTS:
            return None
        splits, teams, strides = [], [], []
        fragment = 1 << len(unit.elements)
        for axis, (own, stride) in enumerate(((m, n // unit.shape[1] * fragment), (n, fragment))):
            bits = [len(unit.items) + at for at, owner in enumerate(owners) if owner == axis]
            teams.append(tuple((bit, own << at) for at, bit in enumerate(bits)))
            items = tuple((bit, x[axis]) for bit, x in enumerate(unit.items) if x[axis])
            elements = [(1 << bit, x[axis]) for bit, x in enumerate(unit.elements) if x[axis]][::-1]
            slots = (unit.shape[axis], own // unit.shape[axis]), *((x, 2) for _, x in elements)
            splits.append(Split(shape[axis], items + teams[-1], slots))
            strides.append((stride, *(step for step, _ in elements)))
        place = attrs.evolve(_placement(*splits), strides=tuple(strides[::-1]))
        return cls(unit, (m, n), tuple(teams), place)

    def multiply(
        self, w: Writer, sums: ir.Scratch, slices: Sequence[Slice], depth: ir.Expr, run: int
    ) -> None:
        assert isinstance(depth, ir.Const)
        left, right = (
            part.matrix(w.origin(bits), is_left=axis == 0)
            for axis, (part, bits) in enumerate(zip(slices, self.teams, strict=True))
        )
        w.emit(ir.MatrixMultiply(self.unit, (*self.shape, int(depth.value)), sums, left, right))


def granules(unit: MatrixUnit) -> list[int]:
    """What m, n and k must be multiples of, whichever way the operands lie."""
    return [math.lcm(extent, 64) if unit.swizzled else extent for extent in unit.shape]

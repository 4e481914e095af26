"""Arrays whose size is known only at run time, which come from a heap on the device.

Relaxed atomics cannot hand memory from one thread to another, so nothing is ever freed. Instead a
launch has a bounded number of threads, which run the work items in turn (see `turns`). Each thread
has a *chunk* of the heap, in which each of its items starts afresh. When that is too small, it
takes another from the launch's *cursor*, which only grows.

All sizes and positions here count granules. `signature` describes the parameters.
"""

from __future__ import annotations

import attrs

from halden.compiler import dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import elements, turns
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.values import Array, Scalar, weak
from halden.compiler.signature import (
    HEAP_GRANULE,
    MAX_HEAP_BYTES,
    MAX_HEAP_THREADS,
    ArrayType,
    Parameter,
    ScalarType,
    Type,
)

_SHIFT = HEAP_GRANULE.bit_length() - 1
#: A thread adds to the cursor at most once beyond the heap's end. If each adds less than this, the
#: uint32 cannot wrap round. Larger chunks are few, so they can afford a compare-and-swap.
_SMALL = ((1 << 32) - MAX_HEAP_BYTES // HEAP_GRANULE) // MAX_HEAP_THREADS
_MAX_BYTES = 1 << 62
_ZERO = fold.index(0)


@attrs.frozen
class _Heap:
    """The words that name it, and a thread's variables."""

    cursor: ir.Var
    address: ir.Var
    nbytes: ir.Var
    #: The thread's chunk, and the first granule in it that is free.
    start: ir.Var
    end: ir.Var
    free: ir.Var
    #: What the item has allocated, and the most that any earlier item of the thread did.
    total: ir.Var
    peak: ir.Var


class Allocator:
    """Between `close` and `wrap` the kernel reads unassigned variables, so no pass may run."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._heap: _Heap | None = None
        self._schedule: turns.Schedule | None = None

    @property
    def used(self) -> bool:
        return self._heap is not None

    def allocate(self, shape: tuple[ir.Expr, ...], dtype: DType) -> Array:
        """Uninitialised, and in C order. No extent is negative."""
        b = self._b
        if self._heap is None:
            words = b.variable(Type.U64, "cursor"), b.variable(Type.U64, "heap")
            hints = "heapsize", "start", "end", "free", "total", "peak"
            self._heap = _Heap(*words, *(b.variable(Type.I64, hint) for hint in hints))
        heap = self._heap
        b.reads += 1
        shape = tuple(b.bind(extent, "extent") for extent in shape)
        asked = "cannot allocate an array of shape ", *_shape_text(shape), f" and dtype {dtype}"
        cure = (
            weak(heap.nbytes),
            " bytes; raise allocator.heap_size, or set HALDEN_HEAP_SIZE",
        )
        nbytes, modest = _product(b, (*shape, fold.index(dtype.itemsize)))
        b.check(modest, MemoryError, *asked, ": it is far larger than the heap of ", *cure)
        rounded = fold.binary("add", nbytes, HEAP_GRANULE - 1)
        place = _take(b, heap, b.bind(fold.binary("shr", rounded, _SHIFT), "request"))
        b.check(
            fold.compare("ge", place, 0),
            MemoryError,
            *asked,
            ": there is no room for its ",
            weak(nbytes),
            " bytes, since the work items that run together share a heap of ",
            *cure,
        )
        unit = dtypes.unit_type(dtype, dtypes.natural_unit(dtype))
        offset = b.copy(fold.binary("mul", place, HEAP_GRANULE // unit.size), "offset")
        strides = elements.dense_strides(b, shape, dtype.itemsize // unit.size)
        return Array("<heap>", ir.Global(heap.address, unit), offset, shape, strides, dtype)

    def close(self) -> None:
        """Adds the parameters that the runtime supplies, after all those of the user."""
        b, heap = self._b, self._heap
        if heap is None:
            return
        self._schedule = schedule = turns.Schedule.of(b)
        number = ScalarType(Type.I64, weak=True)
        b.parameters += [Parameter(f"<{word.name}>", number) for word in schedule.words]
        b.parameters += [
            Parameter("<cursor>", ArrayType(Type.U32, 0)),
            Parameter("<heap>", ArrayType(Type.U8, 1)),
        ]
        b.words += [*schedule.words, heap.cursor, heap.address, heap.nbytes]

    def wrap(self, kernel: ir.Kernel) -> ir.Kernel:
        heap = self._heap
        if heap is None:
            return kernel
        assert self._schedule is not None
        afresh = (
            ir.Assign(heap.peak, fold.binary("max", heap.peak, heap.total)),
            ir.Assign(heap.total, _ZERO),
            ir.Assign(heap.free, heap.start),
        )
        kernel = attrs.evolve(kernel, body=(*afresh, *kernel.body))
        kernel = turns.take_turns(self._b, kernel, self._schedule)
        empty = [ir.Assign(each, _ZERO) for each in (heap.start, heap.end, heap.total, heap.peak)]
        info = attrs.evolve(kernel.info, allocates=True)
        return attrs.evolve(kernel, info=info, body=(*empty, *kernel.body))


def _shape_text(shape: tuple[ir.Expr, ...]) -> list[str | Scalar]:
    parts: list[str | Scalar] = []
    for extent in shape:
        parts += [", ", str(extent.value) if isinstance(extent, ir.Const) else weak(extent)]
    return ["(", *parts[1:], ",)" if len(shape) == 1 else ")"]


def _product(b: Builder, factors: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ir.Expr]:
    """Their product, and a condition that fails only for a huge one, and without which it wraps."""
    product: ir.Expr = factors[0]
    modest: ir.Expr = fold.TRUE
    for factor in factors[1:]:
        if isinstance(factor, ir.Const):
            fits = fold.compare("le", product, _MAX_BYTES // max(int(factor.value), 1))
        else:
            spare = fold.binary("add", fold.unary("clz", product), fold.unary("clz", factor))
            fits = fold.compare("gt", spare, 65)
        modest = fold.binary("and", modest, fits)
        product = b.bind(fold.binary("mul", product, factor), "size")
    return product, modest


def _take(b: Builder, heap: _Heap, request: ir.Expr) -> ir.Var:
    """Where the item has `request` granules, or -1. Expressions of `heap` must not be bound."""
    place = b.copy(heap.free, "place")
    b.emit(ir.Assign(heap.total, fold.binary("add", heap.total, request)))
    short = fold.compare("gt", request, fold.binary("sub", heap.end, heap.free))
    b.emit(ir.If(short, _new_chunk(b, heap, request, place)))
    b.emit(ir.Assign(heap.free, fold.binary("add", place, request)))
    return place


def _new_chunk(b: Builder, heap: _Heap, request: ir.Expr, place: ir.Var) -> ir.Block:
    wish, room, size = (b.variable(Type.I64, hint) for hint in ("wish", "room", "size"))
    seen, old = (b.variable(Type.U32, hint) for hint in ("seen", "old"))
    cursor, capacity = ir.Global(heap.cursor, Type.U32), fold.binary("shr", heap.nbytes, _SHIFT)
    amount, found = fold.cast(size, Type.U32), fold.cast(old, Type.I64)

    # A thread's first item takes just what it asks for, so a few items can fill the whole heap.
    # Later chunks grow by half, which bounds what the abandoned ones waste.
    length = fold.binary("sub", heap.end, heap.start)
    grown = fold.binary("add", length, fold.binary("shr", length, 1))
    ample = fold.binary("max", grown, fold.binary("max", heap.total, heap.peak))
    fits = fold.compare("le", request, fold.binary("sub", capacity, found))
    add = (
        ir.Atomic(old, "add", cursor, _ZERO, amount),
        ir.If(fits, (ir.Assign(place, found),)),
        ir.Break(),
    )
    attempt = (
        ir.Assign(room, fold.binary("sub", capacity, fold.cast(seen, Type.I64))),
        ir.If(fold.compare("gt", request, room), (ir.Break(),)),
        ir.Assign(size, fold.select(fold.compare("le", wish, room), wish, request)),
        ir.If(fold.compare("lt", size, _SMALL), add),
        ir.Atomic(old, "cas", cursor, _ZERO, fold.binary("add", seen, amount), seen),
        ir.If(fold.compare("eq", old, seen), (ir.Assign(place, found), ir.Break())),
        ir.Assign(seen, old),
    )
    adjacent = fold.compare("eq", place, heap.end)
    return (
        ir.Assign(wish, fold.select(fold.compare("eq", heap.peak, 0), request, ample)),
        ir.Assign(place, fold.index(-1)),
        ir.Assign(size, _ZERO),
        ir.Atomic(seen, "load", cursor, _ZERO, fold.const(0, Type.U32)),
        ir.Loop(attempt),
        ir.Assign(heap.start, fold.select(adjacent, heap.start, place)),
        ir.Assign(heap.end, fold.binary("min", fold.binary("add", place, size), capacity)),
    )

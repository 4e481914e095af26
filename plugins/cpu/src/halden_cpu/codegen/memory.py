"""Emits loads, stores and atomics. A lane that is not running touches nothing outside the frame."""

from collections.abc import Callable
from typing import NamedTuple

from halden.backend import Type, ir
from halden_cpu.codegen.vectors import Mask, Value, Vectors
from halden_cpu.targets import Target

_ATOMIC_NAMES = {"exchange": "xchg"}
#: How many accesses of one body may be written out lane by lane, which is slow to compile.
_UNROLLED_ACCESSES = 12


class Place(NamedTuple):
    """An element for each lane. `base` is a pointer, or a vector of them if `scattered`."""

    base: str
    offset: Value
    #: Never bool, which is stored as uint8.
    type: Type
    scattered: bool = False
    #: The lanes' own local arrays, interleaved, which any lane may read and write back.
    private: bool = False

    @property
    def stride(self) -> int | None:
        return None if self.scattered else self.offset.stride


class Accesses:
    def __init__(self, vectors: Vectors, target: Target) -> None:
        self._vectors = vectors
        self._out = vectors.out
        self._target = target
        self._pointers_type = f"<{vectors.lanes} x ptr>"
        self._unrolled = 0

    def _pointer(self, place: Place, offset: str) -> str:
        element = self._vectors.type(place.type, 0)
        return self._out.value(f"getelementptr {element}, ptr {place.base}, i64 {offset}")

    def _pointers(self, place: Place, offsets: str | None = None) -> str:
        vectors = self._vectors
        base = f"{self._pointers_type if place.scattered else 'ptr'} {place.base}"
        index = f"{vectors.type(Type.I64)} {offsets or vectors.spread(place.offset)}"
        return self._out.value(f"getelementptr {vectors.type(place.type, 0)}, {base}, {index}")

    def _lane_pointer(self, place: Place, lane: str) -> str:
        if place.scattered:
            pointers = self._pointers(place)
            return self._out.value(f"extractelement {self._pointers_type} {pointers}, i64 {lane}")
        return self._pointer(place, self._vectors.lane(place.offset, lane))

    def _spaced_pointers(self, place: Place, mask: Mask) -> list[str] | None:
        """Each lane's pointer, where scalar accesses beat the processor's gather or scatter."""
        spacing = place.offset.spacing
        if mask is not None or place.scattered or spacing is None:
            return None
        if self._unrolled == _UNROLLED_ACCESSES:
            return None
        self._unrolled += 1
        pointers = [self._pointer(place, spacing[0])]
        while len(pointers) < self._vectors.lanes:
            pointers.append(self._pointer(place._replace(base=pointers[-1]), spacing[1]))
        return pointers

    def _has_masked_access(self, kind: Type) -> bool:
        return self._target.masked_bytes is not None and kind.size >= self._target.masked_bytes

    def _access(
        self,
        place: Place,
        mask: Mask,
        adjacent: Callable[[str, Mask], str],
        apart: Callable[[], str],
        result: Type | None,
    ) -> str:
        """Uses `adjacent`, given lane 0's pointer, wherever the lanes' elements are in a row."""
        out, vectors = self._out, self._vectors
        if place.scattered or place.stride not in (1, None):
            return apart()
        conditions = []
        first = place.offset.text
        if place.offset.ramp:
            first, step = place.offset.ramp
            conditions.append(out.value(f"icmp eq i64 {step}, 1"))
        elif place.stride is None:
            # Indices that wrap around or are clamped are still adjacent nearly everywhere, and
            # finding that out costs a fraction of a gather.
            spelt = vectors.type(Type.I64)
            origins = Value(out.value(f"sub {spelt} {first}, {vectors.steps(1)}"), Type.I64, None)
            first = vectors.lane(origins, vectors.first_lane(mask))
            same = vectors.spread(Value(first, Type.I64))
            astray = vectors.both(mask, out.value(f"icmp ne {spelt} {origins.text}, {same}"))
            conditions.append(out.value(f"xor i1 {vectors.any(astray)}, true"))
        if mask is not None and not self._has_masked_access(place.type):
            conditions.append(vectors.all(mask))
            mask = None
        if not conditions:
            return adjacent(self._pointer(place, first), mask)
        condition = out.value(f"and i1 {conditions[0]}, {conditions[-1]}")
        return vectors.choose(
            condition, lambda: adjacent(self._pointer(place, first), mask), apart, result
        )

    def _masked(self, name: str, place: Place, pointer: str, mask: Mask, value: str = "") -> str:
        """Calls llvm.masked.load, store, gather or scatter."""
        vectors = self._vectors
        spelt, single = vectors.type(place.type), name in ("load", "store")
        arguments = [
            ("ptr" if single else self._pointers_type, pointer),
            ("i32", str(place.type.size)),
            (vectors.mask_type, vectors.mask(mask)),
        ]
        pointer_suffix = "p0" if single else f"v{vectors.lanes}p0"
        function = f"llvm.masked.{name}.{vectors.suffix(place.type)}.{pointer_suffix}"
        if value:
            return self._out.call("void", function, (spelt, value), *arguments)
        return self._out.call(spelt, function, *arguments, (spelt, "zeroinitializer"))

    def _read(self, spelt: str, pointer: str, place: Place) -> str:
        return self._out.value(f"load {spelt}, ptr {pointer}, align {place.type.size}")

    def _write(self, spelt: str, value: str, pointer: str, place: Place) -> str:
        self._out.emit(f"store {spelt} {value}, ptr {pointer}, align {place.type.size}")
        return ""

    def load(self, place: Place, mask: Mask) -> Value:
        vectors = self._vectors
        if place.stride == 0:
            pointer = self._pointer(place, place.offset.text)
            return Value(self._read(vectors.type(place.type, 0), pointer, place), place.type)

        def adjacent(pointer: str, mask: Mask) -> str:
            if mask is None:
                return self._read(vectors.type(place.type), pointer, place)
            return self._masked("load", place, pointer, mask)

        def apart() -> str:
            if pointers := self._spaced_pointers(place, mask):
                scalar, text = vectors.type(place.type, 0), "poison"
                for lane, pointer in enumerate(pointers):
                    element = f"{scalar} {self._read(scalar, pointer, place)}"
                    text = self._out.value(
                        f"insertelement {vectors.type(place.type)} {text}, {element}, i64 {lane}"
                    )
                return text
            native = self._target.mask_registers and place.type.size >= 4
            if mask is None or native or place.scattered:
                return self._masked("gather", place, self._pointers(place), mask)
            # Idle lanes read what a running one does, which spares a branch for each.
            valid = Value(vectors.lane(place.offset, vectors.first_lane(mask)), Type.I64)
            offsets = vectors.spread(place.offset)
            offsets = vectors.select(mask, offsets, vectors.spread(valid), Type.I64)
            return self._masked("gather", place, self._pointers(place, offsets), None)

        if place.private and place.stride == 1:
            return Value(adjacent(self._pointer(place, place.offset.text), None), place.type, None)
        return Value(self._access(place, mask, adjacent, apart, place.type), place.type, None)

    def store(self, place: Place, value: Value, mask: Mask) -> None:
        vectors = self._vectors
        scalar, spelt = vectors.type(place.type, 0), vectors.type(place.type)
        if place.stride == 0:
            # Of items that write one element, any may win.
            text = vectors.lane(value, "0" if value.stride == 0 else vectors.first_lane(mask))
            self._write(scalar, text, self._pointer(place, place.offset.text), place)
            return
        text = vectors.spread(value)
        if place.private and place.stride == 1:
            pointer = self._pointer(place, place.offset.text)
            text = vectors.select(mask, text, self._read(spelt, pointer, place), place.type)
            self._write(spelt, text, pointer, place)
            return

        def adjacent(pointer: str, mask: Mask) -> str:
            if mask is None:
                return self._write(spelt, text, pointer, place)
            if self._target.mask_registers:
                return self._masked("store", place, pointer, mask, text)
            # AVX2's masked store takes tens of cycles on AMD's processors.
            return vectors.choose(
                vectors.all(mask),
                lambda: adjacent(pointer, None),
                lambda: self._masked("store", place, pointer, mask, text),
                None,
            )

        def apart() -> str:
            if pointers := self._spaced_pointers(place, mask):
                for number, pointer in enumerate(pointers):
                    self._write(scalar, vectors.lane(value, str(number)), pointer, place)
                return ""
            if mask is None or (self._target.mask_registers and place.type.size >= 4):
                return self._masked("scatter", place, self._pointers(place), mask, text)
            with vectors.each_lane(mask) as lane:
                element = vectors.lane(value, lane)
                self._write(scalar, element, self._lane_pointer(place, lane), place)
            return ""

        self._access(place, mask, adjacent, apart, None)

    def atomic(
        self, atomic: ir.Atomic, place: Place, operands: list[Value], mask: Mask, used: bool
    ) -> Value:
        """`operands` is the value, and then any that is expected. `used` is about the result."""
        out, vectors, kind = self._out, self._vectors, place.type
        if vectors.lanes == 1:
            pointer = self._pointer(place, place.offset.text)
            return Value(self._update(atomic, pointer, [each.text for each in operands]), kind)
        if atomic.op == "add" and place.stride == 0 and not used:
            total = self.sum(operands[0], mask)
            self._update(atomic, self._pointer(place, place.offset.text), [total])
            return Value("zeroinitializer", kind, None)
        scalar, spelt = vectors.type(kind, 0), vectors.type(kind)
        results = out.alloca(spelt, vectors.lanes * kind.size, zeroed=True)
        with vectors.each_lane(mask) as lane:
            texts = [vectors.lane(each, lane) for each in operands]
            old = self._update(atomic, self._lane_pointer(place, lane), texts)
            cell = out.value(f"getelementptr {scalar}, ptr {results}, i64 {lane}")
            self._write(scalar, old, cell, place)
        return Value(self._read(spelt, results, place), kind, None)

    def sum(self, value: Value, mask: Mask) -> str:
        """Atomics come in any order, so the lanes' terms can be added in any order first."""
        vectors, kind = self._vectors, value.type
        spelt = vectors.type(kind)
        terms = vectors.select(mask, vectors.spread(value), vectors.constant(-0.0, kind), kind)
        width = vectors.lanes
        while width > 1:
            width //= 2
            order = ", ".join(f"i32 {lane ^ width}" for lane in range(vectors.lanes))
            swapped = self._out.value(
                f"shufflevector {spelt} {terms}, {spelt} poison, <{vectors.lanes} x i32> <{order}>"
            )
            terms = self._out.value(
                f"{'fadd' if kind.is_float else 'add'} {spelt} {terms}, {swapped}"
            )
        return self._out.value(f"extractelement {spelt} {terms}, i64 0")

    def _update(self, atomic: ir.Atomic, pointer: str, operands: list[str]) -> str:
        """One lane's atomic, giving the old value."""
        out, memory, kind = self._out, atomic.memory, atomic.memory.type
        spelt, bits = self._vectors.type(kind, 0), f"i{kind.bits}"
        if isinstance(memory, ir.Scratch):
            return self._update_unshared(atomic, pointer, operands)
        order = "seq_cst" if memory.system else "monotonic"
        if atomic.op == "load":
            return out.value(f"load atomic {spelt}, ptr {pointer} {order}, align {kind.size}")
        if atomic.op == "cas":
            new, expected = (out.value(f"bitcast {spelt} {each} to {bits}") for each in operands)
            pair = out.value(
                f"cmpxchg ptr {pointer}, {bits} {expected}, {bits} {new} {order} {order}"
            )
            old = out.value(f"extractvalue {{{bits}, i1}} {pair}, 0")
            return out.value(f"bitcast {bits} {old} to {spelt}")
        name = _ATOMIC_NAMES.get(atomic.op, atomic.op)
        if atomic.op == "add" and kind.is_float:
            name = "fadd"
        elif atomic.op in ("min", "max") and not kind.is_signed:
            name = f"u{name}"
        return out.value(f"atomicrmw {name} ptr {pointer}, {spelt} {operands[0]} {order}")

    def _update_unshared(self, atomic: ir.Atomic, pointer: str, operands: list[str]) -> str:
        """A group runs on one thread, so its shared memory needs no atomic instruction."""
        out, kind, op = self._out, atomic.memory.type, atomic.op
        spelt, bits, new = self._vectors.type(kind, 0), f"i{kind.bits}", operands[0]
        old = out.value(f"load {spelt}, ptr {pointer}")
        if op == "load":
            return old
        if op == "cas":
            sides = (out.value(f"bitcast {spelt} {each} to {bits}") for each in (old, operands[1]))
            same = out.value(f"icmp eq {bits} {', '.join(sides)}")
            new = out.value(f"select i1 {same}, {spelt} {new}, {spelt} {old}")
        elif op in ("min", "max"):
            name = f"llvm.{'s' if kind.is_signed else 'u'}{op}.{bits}"
            new = out.call(spelt, name, (spelt, old), (spelt, new))
        elif op != "exchange":
            new = out.value(f"{'f' if kind.is_float else ''}{op} {spelt} {old}, {new}")
        out.emit(f"store {spelt} {new}, ptr {pointer}")
        return old

"""A tiled matrix product in hand-written IR, for any `MatrixUnit`."""

import attrs
import numpy as np

from halden.compiler import ir, status
from halden.compiler.passes.shorthand import add, binary, cast, compare, i64, mul
from halden.compiler.signature import ArrayType, KernelInfo, Parameter, Type
from halden.records import Feature, Frame, MatrixUnit

LOCAL = ir.Id("local")
TEAMS, STEPS = 2, 3


def kernel_over(kinds, items, build, **facts):
    """A kernel of vectors. `build` takes their addresses, and gives a body and its scratch."""
    parameters = tuple(
        Parameter(f"p{n}", ArrayType(kind, 1), True, True) for n, kind in enumerate(kinds)
    )
    location, features = Frame("k.py", 1, "k", "def k():"), frozenset({Feature.GROUPS})
    info = KernelInfo("k", parameters, 1, (items,), location, features=features, **facts)
    words = tuple(ir.Var(f"w{n}", kind) for n, kind in enumerate(info.word_types))
    body, scratch = build(*(words[first] for first in info.first_words))
    return ir.Kernel(info, words, tuple(body), tuple(scratch))


def aligned(array):
    """A flat copy whose address is a multiple of 16."""
    raw = np.zeros(array.nbytes + 16, np.uint8)
    copy = raw[-raw.ctypes.data % 16 :][: array.nbytes].view(array.dtype)
    copy[:] = array.ravel()
    return copy


def launch(prepared, *arrays):
    """Runs one group in the evaluator."""
    block = np.zeros(status.STATUS_WORDS, np.uint64)
    words = [word for array in arrays for word in (array.ctypes.data, array.size)]
    prepared([block.ctypes.data, 1, *words])


def address(target, base, nbytes):
    return ir.Assign(target, add(base, cast(nbytes, Type.U64)))


@attrs.frozen
class Product:
    """One group of two teams, each with `shape[0]` rows, goes through three tiles along k.

    The tiles take turns in two buffers, and the last one ends 8 early, so zeros must fill it.
    """

    unit: MatrixUnit
    shape: tuple[int, int, int]
    transposed: tuple[bool, bool] = (False, False)
    storage: Type = Type.U32

    @property
    def items(self):
        return TEAMS << len(self.unit.items)

    @property
    def extents(self):
        m, n, k = self.shape
        return TEAMS * m, n, STEPS * k - 8

    def data(self):
        """The arrays of a launch, and what the first must become. Small integers add exactly."""
        m, n, k = self.extents
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((m, k), (k, n)))
        arrays = [np.zeros(m * n, np.float32)]
        for values, transposed in zip((a, b), self.transposed, strict=True):
            lines = np.ascontiguousarray(values.T if transposed else values)
            if self.unit.dtype == "float16":
                arrays.append(lines.astype(np.float16).view(np.uint16))
            else:
                arrays.append((lines.view(np.uint32) >> 16).astype(np.uint16))
        return [*map(aligned, arrays)], (a @ b + 1).ravel()

    def kernel(self, **facts):
        return kernel_over((Type.F32, Type.U16, Type.U16), self.items, self._build, **facts)

    def _build(self, out, a, b):
        (m, n, _), unit = self.shape, self.unit
        left = _Operand(self, "left0", a, TEAMS * m, not self.transposed[0])
        right = _Operand(self, "right0", b, n, self.transposed[1])
        sums = ir.Scratch("sums0", Type.F32, m * n >> len(unit.items), "local")
        step, team = ir.Var("step0", Type.I64), binary("shr", LOCAL, len(unit.items))
        matrices = (
            left.matrix(step, mul(team, m), self.transposed[0]),
            right.matrix(step, i64(0), self.transposed[1]),
        )
        following = add(step, 1)
        loop = (
            ir.If(compare("lt", following, STEPS), (left.fetch(following), right.fetch(following))),
            ir.AwaitCopies(1),
            ir.Barrier(),
            ir.MatrixMultiply(unit, self.shape, sums, *matrices),
            ir.Barrier(),
        )
        body = [ir.Store(sums, i64(at), ir.Const(1.0, Type.F32)) for at in range(sums.size)]
        body += [left.fetch(i64(0)), right.fetch(i64(0)), ir.AwaitCopies(1)]
        body += [ir.For(step, i64(STEPS), loop), *self._store(out, sums, mul(team, m * n))]
        # The operands must be aligned although this array comes first.
        odd = ir.Scratch("odd0", Type.U8, 5, "shared")
        return body, [odd, left.memory, right.memory, sums]

    def _store(self, out, sums, start):
        (m, n, _), unit = self.shape, self.unit
        for bit, (row, column) in enumerate(unit.items):
            start = add(start, mul(binary("and", binary("shr", LOCAL, bit), 1), row * n + column))
        offsets = [0]
        for row, column in unit.elements:
            offsets += [offset + row * n + column for offset in offsets]
        corners = [
            i * n + j for i in range(0, m, unit.shape[0]) for j in range(0, n, unit.shape[1])
        ]
        own, value = ir.Var("own0", Type.U64), ir.Var("value0", Type.F32)
        yield address(own, out, mul(start, 4))
        for at, offset in enumerate(corner + offset for corner in corners for offset in offsets):
            yield ir.Load(value, sums, i64(at))
            yield ir.Store(ir.Global(own, Type.F32, alignment=8), i64(offset), value)


class _Operand:
    """Two buffers for tiles of `width` by k. If `along_k`, their lines run that way."""

    def __init__(self, product, name, source, width, along_k):
        self._product, self._source, self._along_k = product, source, along_k
        self._swizzled, k = product.unit.swizzled, product.shape[2]
        self._lines, self._length = (width, k) if along_k else (k, width)
        self._stride = self._lines * 64 if self._swizzled else self._length + 8
        self._size = self._lines * (self._length if self._swizzled else self._stride)
        self.memory = ir.Scratch(
            name, product.storage, 4 * self._size // product.storage.size, "shared"
        )

    def _place(self, step, line, position):
        start = mul(binary("and", step, 1), self._size)
        if not self._swizzled:
            return add(start, add(mul(line, self._stride), position))
        within = binary("xor", binary("and", position, 63), mul(binary("and", line, 7), 8))
        panel = mul(binary("shr", position, 6), self._stride)
        return add(add(start, panel), add(mul(line, 64), within))

    def matrix(self, step, first, transposed):
        place = (first, i64(0)) if self._along_k else (i64(0), first)
        return ir.Matrix(self.memory, self._place(step, *place), self._stride, transposed)

    def fetch(self, step):
        product, across = self._product, self._length // 8
        turn, source = ir.Var("turn0", Type.I64), ir.Var("source0", Type.U64)
        chunk, chunks = add(mul(turn, product.items), LOCAL), self._lines * across
        line, position = binary("div", chunk, across), mul(binary("rem", chunk, across), 8)
        depth, extent = (
            add(mul(step, product.shape[2]), position if self._along_k else line),
            product.extents[2],
        )
        element = (
            add(mul(line, extent), depth)
            if self._along_k
            else add(mul(depth, self._length), position)
        )
        offset = binary("div", self._place(step, line, position), product.storage.size // 2)
        copy = ir.AsyncCopy(
            self.memory, offset, ir.Global(source, Type.U16), compare("lt", depth, extent)
        )
        body = (address(source, self._source, mul(element, 2)), copy)
        return ir.For(
            turn, i64(-(-chunks // product.items)), (ir.If(compare("lt", chunk, chunks), body),)
        )

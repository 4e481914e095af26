"""Declares a kernel's local and shared arrays."""

from __future__ import annotations

from collections.abc import Iterator

from halden.compiler import ir, walk
from halden.compiler.cpp.dialect import Dialect
from halden.compiler.cpp.expressions import name, stored_as

#: Lets the compiler fetch several elements at once.
_WIDE = 16
#: Hardware swizzles by the bits of an address, in a pattern that repeats after so many bytes.
_SWIZZLED = 1024


def _nbytes(array: ir.Scratch, multiple: int = 1) -> int:
    return -(-max(array.size, 1) * array.type.size // multiple) * multiple


def _aligned(nbytes: int) -> str:
    return f" __attribute__((aligned({nbytes})))"


def _alignments(kernel: ir.Kernel) -> dict[ir.Scratch, int]:
    """What the arrays that copies write and products read must be aligned to."""
    needs: dict[ir.Scratch, int] = {}
    for statement in walk.statements(kernel.body):
        if isinstance(statement, ir.AsyncCopy):
            needs.setdefault(statement.memory, _WIDE)
        elif isinstance(statement, ir.MatrixMultiply):
            least = _SWIZZLED if statement.unit.swizzled else _WIDE
            for matrix in (statement.left, statement.right):
                needs[matrix.memory] = max(least, needs.get(matrix.memory, 0))
    return needs


def dynamic_layout(kernel: ir.Kernel, dialect: Dialect) -> tuple[dict[ir.Scratch, int], int]:
    """Each shared array's offset in dynamic shared memory, and the bytes of that.

    There are none if the arrays are sure to fit in static shared memory.
    """
    shared = [array for array in kernel.scratch if array.space == "shared"]
    most, needs = dialect.max_static_shared, _alignments(kernel)
    padding = sum(alignment - _WIDE for alignment in needs.values())
    if most is None or padding + sum(_nbytes(array, _WIDE) for array in shared) <= most:
        return {}, 0

    def order(array: ir.Scratch) -> tuple[int, int]:
        """In this order, all that can be aligned without padding are."""
        alignment = needs.get(array, 0)
        return -alignment, _nbytes(array, 8) % (alignment or _WIDE)

    offsets, end = {}, 0
    for array in sorted(shared, key=order):
        fetched_wide = _nbytes(array, 8) % _WIDE == 0
        offsets[array] = end = end + -end % needs.get(array, _WIDE if fetched_wide else 8)
        end += _nbytes(array, 8) if array.size else 0
    return offsets, end


def declarations(kernel: ir.Kernel, dialect: Dialect) -> Iterator[str]:
    (offsets, _), needs = dynamic_layout(kernel, dialect), _alignments(kernel)
    if offsets:
        yield f"extern {dialect.shared} u8 hal_shared[]{_aligned(max([_WIDE, *needs.values()]))};"
    # With two such arrays, alignment could add 16 bytes or more, which limits leave no room for.
    # Where there is dynamic memory, arrays are static only if their padding fits too.
    ragged = sum(a.size * a.type.size % _WIDE != 0 for a in kernel.scratch if a.space == "shared")
    has_room = ragged <= 1 or dialect.max_static_shared is not None
    for array in kernel.scratch:
        element = stored_as(array.type)
        declaration = f"{element} {name(array)}[{max(array.size, 1)}]"
        if array in offsets:
            yield f"{element}* const {name(array)} = ({element}*)(hal_shared + {offsets[array]});"
        elif array.space == "shared":
            aligned = _aligned(needs.get(array, _WIDE)) if has_room or array in needs else ""
            yield f"{dialect.shared} {declaration}{aligned};"
        else:
            yield f"{declaration};"

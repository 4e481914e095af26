"""Declares a kernel's local and shared arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from halden.compiler import ir
from halden.compiler.cpp.dialect import Dialect
from halden.compiler.cpp.expressions import name, stored_as

#: Lets the compiler fetch several elements at once.
_ALIGNED = " __attribute__((aligned(16)))"


def _nbytes(array: ir.Scratch, multiple: int = 1) -> int:
    return -(-max(array.size, 1) * array.type.size // multiple) * multiple


def dynamic_layout(
    scratch: Sequence[ir.Scratch], dialect: Dialect
) -> tuple[dict[ir.Scratch, int], int]:
    """Each shared array's offset in dynamic shared memory, and the bytes of that.

    There are none if the arrays are sure to fit in static shared memory.
    """
    shared = [array for array in scratch if array.space == "shared"]
    most = dialect.max_static_shared
    if most is None or sum(_nbytes(array, 16) for array in shared) <= most:
        return {}, 0
    offsets, end = {}, 0
    # In this order, all that can be aligned to 16 bytes without padding are.
    for array in sorted(shared, key=lambda array: _nbytes(array, 8) % 16):
        offsets[array] = end
        end += _nbytes(array, 8) if array.size else 0
    return offsets, end


def declarations(scratch: Sequence[ir.Scratch], dialect: Dialect) -> Iterator[str]:
    offsets, _ = dynamic_layout(scratch, dialect)
    if offsets:
        yield f"extern {dialect.shared} u8 hal_shared[]{_ALIGNED};"
    # With two such arrays, alignment could add 16 bytes or more, which limits leave no room for.
    ragged = sum(a.size * a.type.size % 16 != 0 for a in scratch if a.space == "shared")
    for array in scratch:
        element = stored_as(array.type)
        declaration = f"{element} {name(array)}[{max(array.size, 1)}]"
        if array in offsets:
            yield f"{element}* const {name(array)} = ({element}*)(hal_shared + {offsets[array]});"
        elif array.space == "shared":
            yield f"{dialect.shared} {declaration}{_ALIGNED if ragged <= 1 else ''};"
        else:
            yield f"{declaration};"

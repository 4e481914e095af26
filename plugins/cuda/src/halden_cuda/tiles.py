"""Tensor cores and asynchronous copies: what each GPU offers, and the PTX for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from halden.backend import MatrixUnit, TileSupport, UnsupportedError, codegen, ir
from halden_cuda.target import Target

_AMPERE, _HOPPER = 80, 90
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
#: Four lanes share a row of sums. Each has two neighbours there, and two more eight rows down.
_LANES = ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))
_ELEMENTS = ((0, 1), (8, 0))
#: `mma.sync`, for a warp.
WARP_UNITS = tuple(
    MatrixUnit(dtype=dtype, shape=(16, 8, 16), items=_LANES, elements=_ELEMENTS)
    for dtype in _PTX_TYPES
)
#: `wgmma`, for four warps.
WARPGROUP_UNITS = tuple(
    attrs.evolve(unit, shape=(64, 8, 16), items=(*_LANES, (16, 0), (32, 0)), swizzled=True)
    for unit in WARP_UNITS
)
_WIDEST_WGMMA = 256
#: The upper word of a descriptor: the 128-byte swizzle, and 1,024 bytes from 8 lines to the next.
_DESCRIPTOR_FORM = 1 << 30 | 1024 >> 4

# A predicate makes the zeros at no cost. A source size would take arithmetic on the address.
_PRELUDE = """
static __device__ __forceinline__ u32 shared_address(const void* pointer) {
    return (u32)__cvta_generic_to_shared(pointer);
}
static __device__ __forceinline__ void copy_async(void* to, u64 from, bool present) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
        " cp.async.cg.shared.global [%0], [%1], 16, absent; }"
        :: "r"(shared_address(to)), "l"(from), "r"((u32)present) : "memory");
}
"""
#: `wgmma` reads shared memory by a path of its own, which a barrier alone does not order.
_PROXY_FENCE = 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory")'


def support(target: Target) -> TileSupport:
    """What code for `target` may use. Only Hopper's own machine code has `wgmma`."""
    if target.architecture < _AMPERE:
        return TileSupport()
    first = WARPGROUP_UNITS if target == Target(_HOPPER) else ()
    return TileSupport(matrix_units=first + WARP_UNITS, async_copies=True)


def extend(dialect: codegen.Dialect, kernel: ir.Kernel) -> codegen.Dialect:
    """The dialect, with what the kernel's products and copies need."""
    if not codegen.walk.contains(kernel.body, ir.MatrixMultiply, ir.AsyncCopy, ir.AwaitCopies):
        return dialect
    return attrs.evolve(
        dialect,
        prelude=dialect.prelude + _PRELUDE,
        barrier=f"{_PROXY_FENCE}; {dialect.barrier}" if _has_wgmma(kernel) else dialect.barrier,
        async_copy="copy_async({pointer}, {address}, {present})",
        await_copies=(
            'asm volatile("cp.async.commit_group; cp.async.wait_group {pending};" ::: "memory")'
        ),
        matrix_multiply=_multiply,
    )


def options(kernel: ir.Kernel, target: Target) -> list[str]:
    """NVRTC's options for the kernel's products."""
    if not _has_wgmma(kernel):
        return []
    if target != Target(_HOPPER):
        raise UnsupportedError(f"{kernel.info.name} uses wgmma, which needs sm_90, not {target}")
    return [f"--gpu-architecture={target}a"]


def _has_wgmma(kernel: ir.Kernel) -> bool:
    statements = codegen.walk.statements(kernel.body)
    return any(isinstance(each, ir.MatrixMultiply) and each.unit.swizzled for each in statements)


def _multiply(
    product: ir.MatrixMultiply, sums: str, left: str, right: str, thread: str
) -> Iterator[str]:
    if product.unit in WARPGROUP_UNITS:
        yield from _wgmma(product, sums, left, right)
    elif product.unit in WARP_UNITS:
        yield from _mma(product, sums, left, right, thread)
    else:
        raise UnsupportedError(f"CUDA has no {product.unit}")
    # NVRTC 12.4 to 13.0 may never finish if one of several results of an `asm` goes round a loop
    # and is then stored in global memory. Each of these has just one result, and costs nothing.
    yield from (f'asm volatile("" : "+f"({sums}[{n}]));' for n in range(product.memory.size))


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{number}' for number in range(first, first + count))}}}"


def _operands(constraint: str, array: str, indices: Sequence[int]) -> str:
    return ", ".join(f'"{constraint}"({array}[{index}])' for index in indices)


def _wgmma(product: ir.MatrixMultiply, sums: str, left: str, right: str) -> Iterator[str]:
    """One `asm` holds it all, so the compiler cannot touch the sums while they are in flight."""
    (m, n, k), kind = product.shape, _PTX_TYPES[product.unit.dtype]
    count = product.memory.size
    a_along_k, b_along_k = not product.left.transposed, product.right.transposed

    def describe(name: str, matrix: ir.Matrix, along_k: bool, first: int, depth: int) -> str:
        line, place = (first, depth) if along_k else (depth, first)
        start = place // 64 * matrix.stride + line * 64 + place % 64
        # An instruction crosses panels only where lines run across k. Both fields count 16 bytes.
        panel = 1 if along_k else matrix.stride // 8
        origin = f"%{count + 'ab'.index(name)}"
        low = (panel << 16) + start // 8
        return f"add.u32 low, {origin}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_FORM}}};"

    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for depth in range(0, k, 16):
        for row in range(0, m, 64):
            for column in range(0, n, _WIDEST_WGMMA):
                width = min(n - column, _WIDEST_WGMMA)
                own = _registers((row // 64 * n + column) // 2, width // 2)
                shape = f"m64n{width}k16.f32.{kind}.{kind}"
                turned = f"{int(not a_along_k)}, {int(not b_along_k)}"
                lines += [
                    describe("a", product.left, a_along_k, row, depth),
                    describe("b", product.right, b_along_k, column, depth),
                    f"wgmma.mma_async.sync.aligned.{shape} {own}, a, b, 1, 1, 1, {turned};",
                ]
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; }"]
    starts = (f'"r"((shared_address({pointer}) & 0x3ffff) >> 4)' for pointer in (left, right))
    yield "asm volatile("
    yield from (f'  "{line}\\n"' for line in lines)
    yield f"  : {_operands('+f', sums, range(count))}"
    yield f'  : {", ".join(starts)} : "memory");'


def _mma(
    product: ir.MatrixMultiply, sums: str, left: str, right: str, thread: str
) -> Iterator[str]:
    (m, n, k), kind = product.shape, _PTX_TYPES[product.unit.dtype]
    yield f"const u32 lane = {thread} % 32u;"
    yield f"u32 a[4], b[{n // 4}];"
    # Each lane points at 8 elements of a line. Of a block of 16 by 16, the first 16 lanes cover
    # the left half and the rest the right half, in the order in which `mma` takes its registers.
    for name, matrix, pointer in (("a", product.left, left), ("b", product.right, right)):
        line, place = "lane % 16", "lane / 16 * 8"
        if matrix.transposed:
            line, place = "lane % 8 + lane / 16 * 8", "(lane & 8)"
        own = f"2 * (({line}) * {matrix.stride} + {place})"
        yield f"const u32 {name}_start = shared_address({pointer}) + {own};"

    def load(name: str, matrix: ir.Matrix, row: int, column: int, registers: range) -> str:
        line, place = (column, row) if matrix.transposed else (row, column)
        # Registers hold neighbours along k, so lines that run across k are turned as they load.
        turn = ".trans" if matrix.transposed == (name == "a") else ""
        count, offset = len(registers), 2 * (line * matrix.stride + place)
        return (
            f'asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{turn}.shared.b16 '
            f'{_registers(0, count)}, [%{count} + {offset}];" '
            f': {_operands("=r", name, registers)} : "r"({name}_start) : "memory");'
        )

    own = _registers(0, 4)
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        f"{own}, {_registers(4, 4)}, {_registers(8, 2)}, {own};"
    )
    for depth in range(0, k, 16):
        for column in range(0, n, 16):
            yield load("b", product.right, depth, column, range(n // 4)[column // 4 :][:4])
        for row in range(0, m, 16):
            yield load("a", product.left, row, depth, range(4))
            for column in range(0, n, 8):
                first, pair = (row // 16 * n + column) // 2, (column // 4, column // 4 + 1)
                yield (
                    f'asm volatile("{instruction}" '
                    f": {_operands('+f', sums, range(first, first + 4))} "
                    f": {_operands('r', 'a', range(4))}, {_operands('r', 'b', pair)});"
                )

"""The peers' kernels in Triton. Importing this module needs Triton."""

import triton
import triton.language as tl


@triton.jit
def saxpy(y, x, a, n, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    inside = i < n
    tl.store(y + i, tl.load(y + i, mask=inside) + a * tl.load(x + i, mask=inside), mask=inside)


@triton.jit
def softmax(out, x, n, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + places, mask=inside, other=-float("inf"))
    e = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + places, e / tl.sum(e, axis=0), mask=inside)


@triton.jit
def layer_norm(out, x, weight, bias, n, epsilon: tl.constexpr, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + places, mask=inside, other=0.0)
    d = tl.where(inside, row - tl.sum(row, axis=0) / n, 0.0)
    normal = d * (1 / tl.sqrt(tl.sum(d * d, axis=0) / n + epsilon))
    result = normal * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(out + places, result, mask=inside)


@triton.jit
def product(c, a, b, n, side: tl.constexpr, depth: tl.constexpr):
    """For square matrices. "ieee" keeps float32 from being rounded to TF32."""
    rows = (tl.program_id(1) * side + tl.arange(0, side))[:, None]
    columns = (tl.program_id(0) * side + tl.arange(0, side))[None, :]
    across, down = tl.arange(0, depth)[None, :], tl.arange(0, depth)[:, None]
    lefts, rights = a + rows * n + across, b + down * n + columns
    total = tl.zeros((side, side), tl.float32)
    for k in range(0, n, depth):
        left = tl.load(lefts, mask=(rows < n) & (across < n - k), other=0.0)
        right = tl.load(rights, mask=(down < n - k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        lefts += depth
        rights += depth * n
    inside = (rows < n) & (columns < n)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), mask=inside)

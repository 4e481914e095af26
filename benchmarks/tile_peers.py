"""The peers of `tiles.py` on an NVIDIA GPU. Importing this module needs PyTorch and Triton."""

import dataclasses
import functools

import numpy as np
import torch
import triton
import triton_kernels
from measure import Entry
from tile_kernels import EPSILON

DEVICE = "cuda"

torch.set_float32_matmul_precision("highest")
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def _tensor(array):
    """It passes through integers, because `from_numpy` does not know bfloat16."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.to(DEVICE).view(getattr(torch, array.dtype.name))


def _tensors(work):
    """The output, and then the inputs."""
    inputs = list(map(_tensor, work.inputs))
    return inputs[0].new_empty(work.shape), *inputs


def _entry(name, work, out, operation):
    """`operation()` writes to `out`, unless that is None and it returns its result."""

    def run(count):
        for _ in range(count):
            operation()
        torch.cuda.synchronize()

    def check():
        if out is None:
            result = operation()
        else:
            result = out.fill_(float("nan"))
            operation()
        work.check(result.reshape(-1, result.shape[-1])[work.sample].float().cpu().numpy())

    return Entry(name, run, check)


def _fastest(entries):
    for entry in entries:
        entry.run(1)
    return min(entries, key=lambda entry: min(entry.seconds(10) for _ in range(2)))


def _by_rows(kernel, work, *constants):
    tensors, (rows, width) = _tensors(work), work.shape
    block = triton.next_power_of_2(width)
    launch = functools.partial(kernel[(rows,)], *tensors, width, *constants, block)
    entries = [
        _entry(f"Triton, num_warps={n}", work, tensors[0], functools.partial(launch, num_warps=n))
        for n in ((1, 2) if block <= 1024 else (8, 16, 32))
    ]
    return _fastest(entries)


def softmax(work):
    return _by_rows(triton_kernels.softmax, work)


def layer_norm(work):
    return _by_rows(triton_kernels.layer_norm, work, EPSILON)


def memcpy(work):
    """Between contiguous tensors of one dtype, `copy_` is one call of cudaMemcpyAsync."""
    out, x = _tensors(work)
    copying = dataclasses.replace(work, expected=work.inputs[0][work.sample].astype(np.float64))
    return _entry("device memcpy", copying, out, functools.partial(out.copy_, x))


def cublas(work):
    c, a, b = _tensors(work)
    return _entry("cuBLAS", work, c, functools.partial(torch.mm, a, b, out=c))


def triton_product(work):
    (c, a, b), n = _tensors(work), work.shape[0]
    depth = 32 if a.dtype == torch.float32 else 64
    kernel = triton_kernels.product[(triton.cdiv(n, 128),) * 2]
    launch = functools.partial(kernel, c, a, b, n, 128, depth, num_warps=8, num_stages=3)
    return _entry("Triton", work, c, launch)


def attention(work):
    """PyTorch's fused kernels need four axes."""
    q, k, v = (_tensor(each)[None] for each in work.inputs)
    operation = functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    return _entry("PyTorch", work, None, operation)

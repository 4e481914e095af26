"""Computes softmax(q @ k.T / sqrt(d)) @ v in one kernel, which never stores the matrix of scores.

If PyTorch is installed, its `scaled_dot_product_attention` is timed too.
"""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import halden as hal

Floats = NDArray[np.floating[Any]]

TILE = 64
HEAD_SIZE = 64


@hal.kernel
def attend(out: Floats, q: Floats, k: Floats, v: Floats) -> None:
    """A work item takes a tile of one head's queries past all of its keys and values."""
    head, i = hal.global_id()
    length = k.shape[1]
    queries = hal.load(q[head], (TILE * i, 0), (TILE, HEAD_SIZE))
    # For each query: its highest score so far, the sum of its weights, and its weighted values.
    top = np.full((TILE, 1), -np.inf, np.float32)
    weight = np.zeros((TILE, 1), np.float32)
    total = np.zeros((TILE, HEAD_SIZE), np.float32)
    for j in range(0, length, TILE):
        keys = hal.load(k[head], (j, 0), (TILE, HEAD_SIZE))
        values = hal.load(v[head], (j, 0), (TILE, HEAD_SIZE))
        scores = np.matmul(queries, keys.T, dtype=np.float32) * HEAD_SIZE**-0.5
        scores = np.where(j + np.arange(TILE) < length, scores, -np.inf)
        # Weights are relative to the highest score, so a new one scales down the sums so far.
        new_top = np.maximum(top, scores.max(axis=1, keepdims=True))
        weights, fade = np.exp(scores - new_top), np.exp(top - new_top)
        weight = weight * fade + weights.sum(axis=1, keepdims=True)
        total = total * fade + np.matmul(weights.astype(v.dtype), values, dtype=np.float32)
        top = new_top
    hal.store(out[head], (TILE * i, 0), total / weight)


def attend_with_numpy(q: Floats, k: Floats, v: Floats) -> Floats:
    """For one head, in float64."""
    scores = q.astype(np.float64) @ k.astype(np.float64).T * HEAD_SIZE**-0.5
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    result: Floats = weights @ v.astype(np.float64) / weights.sum(axis=1, keepdims=True)
    return result


def milliseconds(operation: Callable[[], object], wait: Callable[[], object]) -> float:
    """The shortest of a few runs, since the first includes compiling."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        operation()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def time_pytorch(inputs: Floats, on_gpu: bool) -> str:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return "PyTorch is not installed"
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    # Its fused kernels need an axis for the batch.
    q, k, v = torch.from_numpy(inputs[:, None]).to(device)
    attention = torch.nn.functional.scaled_dot_product_attention
    taken = milliseconds(lambda: attention(q, k, v), getattr(torch, device).synchronize)
    return f"PyTorch on {device}: {taken:.3f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: the best)")
    parser.add_argument(
        "--size", type=int, default=1024, help="the sequence's length (default: %(default)s)"
    )
    parser.add_argument("--heads", type=int, default=4, help="how many (default: %(default)s)")
    options = parser.parse_args()
    if min(options.size, options.heads) < 1:
        parser.error("--size and --heads must be 1 or more")

    shape = options.heads, options.size, HEAD_SIZE
    inputs = np.random.default_rng(0).standard_normal((3, *shape), "float32").astype("float16")
    device = hal.device(options.device)
    with hal.use(device):
        out, over = hal.empty(shape, "float16"), (options.heads, -(-options.size // TILE))
        taken = milliseconds(attend.bind(out, *map(hal.array, inputs), over=over), hal.synchronize)
    for found, q, k, v in zip(out.numpy(), *inputs, strict=True):
        np.testing.assert_allclose(found, attend_with_numpy(q, k, v), rtol=2e-3, atol=1e-3)
    print(f"attention for {options.heads} heads of {options.size:,} tokens agrees with NumPy")
    print(f"halden on {device.info.uri}: {taken:.3f} ms")
    print(time_pytorch(inputs, on_gpu=device.info.kind not in ("cpu", "software")))


if __name__ == "__main__":
    main()

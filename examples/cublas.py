"""Runs our kernel, a cuBLAS matrix product and our next kernel, with no host wait between them.

It needs an NVIDIA GPU and cuBLAS, from the CUDA toolkit or from `pip install nvidia-cublas`.
"""

import argparse
import ctypes
import functools
import sys
import time
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
from numpy.typing import NDArray

import halden as hal

NOT_TRANSPOSED = 0


@hal.kernel
def centre(out: NDArray[Any], x: NDArray[Any]) -> None:
    i, j = hal.global_id(0), hal.global_id(1)
    out[i, j] = 2 * x[i, j] - 1


@hal.kernel
def activate(y: NDArray[Any], bias: NDArray[Any]) -> None:
    i, j = hal.global_id(0), hal.global_id(1)
    y[i, j] = max(y[i, j] + bias[j], 0)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def cublas(name: str, *arguments: Any) -> None:
    if status := library()[name](*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def make_current(device: hal.Device) -> None:
    """cuBLAS works on the thread's current GPU, which halden never changes."""
    _, gpu = driver.cuDeviceGet(device.info.ordinal)
    status, context = driver.cuDevicePrimaryCtxRetain(gpu)
    if status or driver.cuCtxSetCurrent(context)[0]:
        raise RuntimeError(f"cannot make {device.uri} current")


def create_handle(stream: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    cublas("cublasCreate_v2", ctypes.byref(handle))
    cublas("cublasSetStream_v2", handle, ctypes.c_void_p(stream))
    return handle


def matmul(c: hal.Array, a: hal.Array, b: hal.Array) -> None:
    """Queues c = a @ b, for contiguous float32 matrices."""
    queue = hal.queue()
    (rows, depth), columns = a.shape, b.shape[1]
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    with queue.native(reads=[a, b], writes=[c]) as stream:
        handle = queue.cached("cublas", lambda: create_handle(stream))
        a_data, b_data, c_data = (ctypes.c_void_p(matrix.address) for matrix in (a, b, c))
        # cuBLAS reads columns where we keep rows, so it is asked for c.T = b.T @ a.T.
        cublas(
            "cublasSgemm_v2", handle, NOT_TRANSPOSED, NOT_TRANSPOSED, columns, rows, depth,
            one, b_data, columns, a_data, depth, zero, c_data, columns,
        )  # fmt: skip


def layer(x: hal.Array, weights: hal.Array, bias: hal.Array) -> hal.Array:
    centred, y = hal.empty(x.shape, x.dtype), hal.empty((len(x), len(bias)), x.dtype)
    centre(centred, x, over=x.shape)
    matmul(y, centred, weights)
    activate(y, bias, over=y.shape)
    return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="its number (default: %(default)s)")
    parser.add_argument("--size", type=int, default=4096, help="the rows (default: %(default)s)")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")
    try:
        device = hal.device(f"cuda:{options.gpu}")
        library()
    except (hal.DriverUnavailableError, ValueError) as error:
        sys.exit(str(error))
    except DynamicLibNotFoundError:
        sys.exit("cuBLAS was not found; install it with `pip install nvidia-cublas`")

    rows, depth, columns = options.size, options.size + 1, options.size + 2
    random = np.random.default_rng(0).random
    x, weights = random((rows, depth), "float32"), random((depth, columns), "float32")
    bias = random(columns, "float32")
    wanted = np.maximum((2 * x - 1) @ weights + bias, 0)

    make_current(device)
    with hal.use(device):
        arrays = hal.array(x), hal.array(weights), hal.array(bias)
        # This call also compiles the kernels and creates the handle, so a second is timed.
        np.testing.assert_allclose(layer(*arrays).numpy(), wanted, atol=1e-5 * depth)
        start = time.perf_counter()
        layer(*arrays)
        queued = time.perf_counter() - start
        hal.synchronize()
        finished = time.perf_counter() - start
    print(
        f"the layer agrees with NumPy: queued in {1e3 * queued:.2f} ms, "
        f"finished in {1e3 * finished:.2f} ms"
    )


if __name__ == "__main__":
    main()

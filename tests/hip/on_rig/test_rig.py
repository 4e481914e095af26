"""The rig notices the faults that it is there to catch."""

import signal
import struct

import numpy as np
import pytest

import halden as hal

FAULTY = """
    import sys
    import halden as hal
    from halden.backend import Fill

    first, second = hal.device("hip:0").backend, hal.device("hip:1").backend
    address, nbytes = (second if sys.argv[1] == "foreign" else first).allocate(4096), 4096
    if sys.argv[1] == "freed":
        first.free(address)
        first.trim()
    if sys.argv[1] == "overrun":
        nbytes += 1
    stream = first.create_stream("normal")
    stream.execute(Fill(address, nbytes, b"x"))
    event = stream.record()
    while not event.wait(0.1):
        pass
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [("freed", "after it was freed"), ("overrun", "past its end"), ("foreign", "not mapped")],
)
def test_bad_access_ends_the_process(run_child, fault, message):
    result = run_child(FAULTY, fault, check=False)
    assert -result.returncode in (signal.SIGSEGV, signal.SIGABRT)
    assert message in result.stderr


def test_launch_for_another_device_is_refused_and_the_error_stays(hip):
    backend = hal.device("hip:1").backend
    stream, errors = backend.create_stream("normal"), hip.hipError_t
    (code,) = hip.hipModuleLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, stream.handle, None, None)
    assert hip.hipGetDevice() == (errors.hipSuccess, 0)
    assert code == hip.hipGetLastError()[0] == errors.hipErrorInvalidHandle
    assert hip.hipGetLastError() == (errors.hipSuccess,)
    stream.close()


def test_new_memory_is_not_zero(device):
    device.allocator.trim()
    assert hal.empty(3 << 20, "uint8").numpy().all()


def test_missing_barrier_gives_a_wrong_answer(device):
    source = """
        extern "C" __global__ void __launch_bounds__(128) rotate(int* out, int wait) {
            __shared__ int tile[128];
            tile[threadIdx.x] = threadIdx.x + 1000 * wait;
            if (wait) __syncthreads();
            out[threadIdx.x] = tile[(threadIdx.x + 1) % 128] - 1000 * wait;
        }
    """
    rotate, out = device.compile(source)["rotate"], hal.zeros(128, "int32")
    for wait in (1, 0):
        hal.queue().dispatch(rotate, [out], constants=struct.pack("i", wait), grid=(1, 1, 1))
        assert np.array_equal(out.numpy(), np.roll(np.arange(128), -1)) == wait

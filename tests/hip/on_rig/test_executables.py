"""Loading and running other people's code."""

import struct

import numpy as np
import pytest

import halden as hal

SOURCE = """
extern "C" __global__ void __launch_bounds__(64) scale(float* y, const float* x, float a, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = FACTOR * a * x[i];
}

extern "C" __global__ void __launch_bounds__(32) padded(double* out, char a, double b, short c) {
    if (threadIdx.x == 0) out[0] = a, out[1] = b, out[2] = c;
}

extern "C" __global__ void __launch_bounds__(32) idle() {}

extern "C" __global__ void __launch_bounds__(128) reverse(int* data) {
    extern __shared__ int tile[];
    tile[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}
"""

#: What IREE's kernel does with its arguments.
MULTIPLY = """
extern "C" __global__ void mul_dispatch_0_elementwise_D_f32(
    const float* a, const float* b, float* out, unsigned n, unsigned n_high, unsigned, unsigned) {
    const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < (size_t(n_high) << 32 | n)) out[i] = a[i] * b[i];
}
"""


@pytest.fixture(scope="module")
def executable():
    return hal.device("hip:0").compile(SOURCE, options=["-DFACTOR=2"])


@pytest.fixture(scope="module")
def code():
    return hal.device("hip:0").backend.compile(SOURCE, ["-DFACTOR=2"])


def test_compiled_source_runs(device, executable):
    x, y = hal.array(np.arange(100, dtype="float32")), hal.zeros(101, "float32")
    constants = struct.pack("fi", 1.5, 100)
    hal.queue().dispatch(executable["scale"], bindings=[y, x], constants=constants, grid=(2, 1, 1))
    np.testing.assert_array_equal(y.numpy(), [*range(0, 300, 3), 0])


@pytest.mark.parametrize("recorded", [False, True])
def test_kernel_with_no_parameters_is_given_no_bytes(rig, device, executable, recorded):
    refused = rig.refused_launches()
    target = device.command_buffer() if recorded else hal.queue()
    target.dispatch(executable["idle"], bindings=[], grid=(1, 1, 1))
    if recorded:
        target.finish()
        hal.queue().submit(target)
    hal.queue().synchronize(timeout=60)
    assert rig.refused_launches() == refused


def test_constants_keep_their_natural_alignment(device, executable):
    out = hal.zeros(3, "float64")
    constants = struct.pack("bdhxx", 7, 0.5, -300)
    hal.queue().dispatch(executable["padded"], bindings=[out], constants=constants, grid=(1, 1, 1))
    assert out.numpy().tolist() == [7, 0.5, -300]


def test_dynamic_shared_memory(device, code):
    exports = [hal.Export("reverse", bindings=1, group_size=(100, 1, 1), shared_memory=400)]
    data = hal.array(np.arange(100, dtype="int32"))
    function = device.load(code, exports=exports)["reverse"]
    hal.queue().dispatch(function, bindings=[data], constants=b"", grid=(1, 1, 1))
    np.testing.assert_array_equal(data.numpy(), np.arange(100)[::-1])


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (hal.Export("scale", bindings=2, constants=1), "2 bindings and 2 constants"),
        (hal.Export("scale", bindings=1, constants=4), "2 bindings and 2 constants"),
        (hal.Export("shift", bindings=2, constants=2), "no kernel 'shift'"),
        (hal.Export("scale", 2, 2, group_size=(128, 1, 1)), "64 items"),
        (hal.Export("scale", 2, 2, group_size=(2048, 1, 1)), "cannot run in groups"),
        (hal.Export("reverse", 1, shared_memory=65537), "65536"),
    ],
)
def test_exports_are_checked_against_the_metadata(device, code, export, message):
    with pytest.raises(hal.InvalidExecutableError, match=message):
        device.load(code, exports=[export])


def test_short_constants_never_reach_hip(device, executable):
    x = hal.zeros(64, "float32")
    with pytest.raises(ValueError, match="constants"):
        hal.queue().dispatch(
            executable["scale"], bindings=[x, x], constants=b"1234", grid=(1, 1, 1)
        )


def test_grids_are_checked_before_hip_sees_them(device, executable):
    x = hal.array(np.ones(64, "float32"))

    def dispatch(*grid):
        constants = struct.pack("fi", 0, 64)
        hal.queue().dispatch(executable["scale"], bindings=[x, x], constants=constants, grid=grid)

    dispatch(0, 1, 1)
    with pytest.raises(ValueError, match="4194303"):
        dispatch(2**32 // 64, 1, 1)
    assert x.numpy().all()


@pytest.mark.parametrize("uri", ["hip:0", "hip:1"])
def test_irees_code_object_loads_and_gets_its_arguments(rig, iree_hsaco, uri):
    device = hal.device(uri)
    executable = device.load(rig.with_source(iree_hsaco(device.info.target), MULTIPLY))
    a, b = np.random.default_rng(0).random((2, 1000), "float32")
    with hal.use(device):
        arrays = [hal.array(a), hal.array(b), hal.zeros(1000, "float32")]
        hal.queue().dispatch(
            executable["mul_dispatch_0_elementwise_D_f32"],
            bindings=arrays,
            constants=struct.pack("2Q", 1000, 1000),
            grid=(-(-1000 // device.limits.subgroup_size), 1, 1),
        )
    np.testing.assert_array_equal(arrays[2].numpy(), a * b)


def test_wrong_architecture_and_garbage_are_refused(code):
    with pytest.raises(hal.InvalidExecutableError, match="gfx90a, but the device is gfx1100"):
        hal.device("hip:1").load(code)
    for data in (bytes(256), code[:-1]):
        with pytest.raises(hal.InvalidExecutableError):
            hal.device("hip:0").load(data)


def test_architecture_that_only_the_header_gives_away_is_refused(device, code):
    gfx908 = b"\x30"
    with pytest.raises(hal.InvalidExecutableError, match="NoBinaryForGpu"):
        device.load(code[:48] + gfx908 + code[49:])


def test_no_mutant_that_passes_our_checks_crashes_hip(rig, device, code, iree_hsaco, mutants):
    before, loaded = rig.code_objects(), 0
    for original in (code, iree_hsaco("gfx90a")):
        for data in mutants(original, 1000, seed=2):
            try:
                device.backend.load(data, None).close()
                loaded += 1
            except hal.InvalidExecutableError:
                pass
    assert loaded > 500
    assert rig.code_objects() <= before

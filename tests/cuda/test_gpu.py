"""What only a real NVIDIA GPU can show, beyond the conformance suite."""

import ctypes
import struct
import threading

import numpy as np
import pytest

import halden as hal
from halden_cuda.target import Target

AXPY = """
extern "C" __global__ void __launch_bounds__(128) axpy(float* y, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
MODES = ["graph", "stream"]


@hal.kernel
def add(y, x, a):
    i = hal.global_id(0)
    y[i] = x[i] + a


def run_axpy(executable):
    x, y = hal.array(np.arange(200, dtype="f")), hal.full(200, 1, "float32")
    constants = struct.pack("fi", 2, 200)
    hal.queue().dispatch(executable["axpy"], bindings=[y, x], constants=constants, grid=(2, 1, 1))
    np.testing.assert_array_equal(y.numpy(), 2 * np.arange(200) + 1)


@pytest.mark.parametrize("kind", ["cubin", "ptx", "fatbin", "compressed fatbin"])
def test_each_format_describes_itself_and_runs(gpu, compiler, make_fatbin, kind):
    target = Target.parse(gpu.info.target)
    cubin, ptx = compiler.compile(AXPY, target), compiler.compile(AXPY, Target(75, ptx=True))
    images = (target.architecture, cubin), (75, ptx)
    if kind == "compressed fatbin":
        data = make_fatbin(*images, options=["-compress=true", "-compress-all"])
        run_axpy(gpu.load(data, exports=[hal.Export("axpy", 2, 2, group_size=(128, 1, 1))]))
    else:
        run_axpy(gpu.load({"cubin": cubin, "ptx": ptx, "fatbin": make_fatbin(*images)}[kind]))


def test_source_compiles_and_errors_carry_the_log(gpu):
    run_axpy(gpu.compile(AXPY))
    with pytest.raises(hal.CompileError, match="nonsense") as raised:
        gpu.compile(AXPY.replace("x[i]", "nonsense"))
    assert "source.cu(4)" in raised.value.log


@pytest.mark.parametrize("n", [16384, "?"])
def test_iree_kernels_match_numpy(gpu, iree_ptx, n):
    size, groups = (1001, 32) if n == "?" else (n, 128)
    name = f"mul_dispatch_0_elementwise_{'D' if n == '?' else n}_f32"
    constants = struct.pack("2Q", size, size) if n == "?" else b""
    a, b = np.random.default_rng(0).random((2, size + 1), "f")
    arrays = [hal.array(a[:size]), hal.array(b[:size]), hal.zeros(size, "float32")]
    function, queue = gpu.load(iree_ptx(n))[name], hal.queue()
    queue.dispatch(function, bindings=arrays, constants=constants, grid=(groups, 1, 1))
    np.testing.assert_array_equal(arrays[2].numpy(), (a * b)[:size])
    with pytest.raises(ValueError, match="16"):
        bindings = [hal.array(a)[1:], *arrays[1:]]
        queue.dispatch(function, bindings=bindings, constants=constants, grid=(groups, 1, 1))


def test_bad_binaries_and_exports_are_refused_and_the_device_survives(gpu, compiler):
    cubin = compiler.compile(AXPY, Target.parse(gpu.info.target))
    ptx = compiler.compile(AXPY, Target(75, ptx=True))
    other = next(n for n in compiler.architectures if not gpu.backend.runs(f"sm_{n}"))
    cases = [
        (cubin[:-100], None, "truncated"),
        (compiler.compile(AXPY, Target(other)), None, f"sm_{other}"),
        (ptx.replace(b"ret;", b"garbage;"), None, "garbage"),
        (cubin, [hal.Export("saxpy", 2, 2)], "no kernel 'saxpy'"),
        (cubin, [hal.Export("axpy", 3, 0)], "3 bindings"),
        (cubin, [hal.Export("axpy", 2, 2, group_size=(256, 1, 1))], "128 items"),
    ]
    for data, exports, message in cases:
        with pytest.raises(hal.InvalidExecutableError, match=message):
            gpu.load(data, exports=exports)
    run_axpy(gpu.load(cubin))


def test_narrow_constants_no_parameters_and_much_dynamic_shared_memory(gpu):
    source = """
    extern "C" __global__ void nothing() {}
    extern "C" __global__ void through(int* out, short value) {
        extern __shared__ int tile[];
        tile[15000 + threadIdx.x] = value + threadIdx.x;
        __syncthreads();
        out[threadIdx.x] = tile[15003 - threadIdx.x];
    }
    """
    exports = [
        hal.Export("nothing", 0, group_size=(1, 1, 1)),
        hal.Export("through", 1, 1, group_size=(4, 1, 1), shared_memory=64000),
    ]
    executable, out = gpu.compile(source, exports=exports), hal.zeros(4, "int32")
    hal.queue().dispatch(executable["nothing"], bindings=[], grid=(1, 1, 1))
    constants = struct.pack("h2x", 10)
    hal.queue().dispatch(executable["through"], bindings=[out], constants=constants, grid=(1, 1, 1))
    assert out.numpy().tolist() == [13, 12, 11, 10]


@pytest.mark.parametrize("mode", MODES)
def test_every_command_is_rebound_while_earlier_submissions_run(gpu, mode):
    device = hal.device(f"cuda?command_buffer={mode}")
    with hal.use(device):
        axpy, n = device.compile(AXPY)["axpy"], 1 << 20
        fixed = hal.empty(n, "float32")
        pinned = device.allocator.allocate(4 * n, memory="pinned").view("float32", (n,))
        commands = device.command_buffer()
        y, a = commands.slot(like=fixed), commands.slot(like=1.0)
        commands.fill(y, 1)
        commands.update(y[:1000], np.arange(1000, dtype="f"))
        for _ in range(100):
            commands.launch(add, fixed, y, a, over=n)
            commands.copy(y, fixed)
        commands.copy(pinned, fixed)
        constants = struct.pack("fi", 2, n)
        commands.dispatch(axpy, bindings=[y, pinned], constants=constants, grid=(n // 128, 1, 1))
        commands.finish()
        results = [hal.empty(n, "float32") for _ in range(6)]
        results[3] = device.allocator.allocate(4 * n, memory="mapped").view("float32", (n,))
        for number, result in enumerate(results):
            hal.queue().submit(commands, bindings=[result, float(number)])
        start = np.ones(n, "f")
        start[:1000] = np.arange(1000)
        for number, result in enumerate(results):
            np.testing.assert_array_equal(result.numpy(), 3 * (start + 100 * number))


@pytest.mark.parametrize("foreign", [False, True])
def test_the_callers_context_is_left_as_it_was(gpu, foreign):
    from cuda.bindings import driver as cu

    seen = []

    def work():
        options = (None,) if cu.CUDA_VERSION >= 13000 else ()
        own = int(cu.cuCtxCreate(*options, 0, gpu.info.ordinal)[1]) if foreign else 0
        with hal.use(gpu):
            run_axpy(gpu.compile(AXPY))
            x, commands = hal.zeros(10, "int16"), gpu.command_buffer()
            commands.launch(add, x, x, 1, over=10)
            commands.finish()
            with hal.queue().timer() as timer:
                hal.queue().submit(commands)
                add(x, x, 1, over=10)
            gpu.allocator.allocate(1 << 22, memory="pinned").free()
            gpu.allocator.trim()
            seen.extend([x.numpy().tolist(), timer.seconds() > 0])
        seen.append(int(cu.cuCtxGetCurrent()[1]) == own)
        if foreign:
            cu.cuCtxDestroy(own)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [[2] * 10, True, True]


def test_no_command_waits_for_a_kernel_that_is_waiting_for_the_host(gpu, compiler):
    """Each would, if the driver loaded code, grew stacks or copied on the host at first use."""
    from halden.backend import Copy, Dispatch, Fill, Update

    source = """
    extern "C" __global__ void __launch_bounds__(1) hold(volatile int* flag) {
        for (long long start = clock64(); !flag[0] && clock64() - start < 20000000000;) {}
        flag[1] = flag[0];
    }
    extern "C" __global__ void __launch_bounds__(1) deep(volatile int* out) {
        int stack[1500];
        for (int i = 0; i < 1500; ++i) stack[i] = out[0] + i;
        out[2] = stack[out[3] + 7];
    }
    """
    backend = gpu.backend
    functions = backend.load(backend.compile(source, ()), None).functions
    stream, flag = backend.create_stream("normal"), backend.vendor.allocate_host(4096)
    cells = (ctypes.c_int * 1024).from_address(flag)
    cells[:] = [0] * 1024
    for name in ("hold", "deep"):
        stream.execute(Dispatch(functions[name], (flag,), (4096,), b"", (1, 1, 1)))
    memory = backend.allocate(1 << 26)
    stream.execute(Fill(memory, 4096, b"\1\0\0\0\2\0\0\0"))
    stream.execute(Update(memory + 4, b"\3" + bytes(3)))
    stream.execute(Copy(memory + 64, memory, 12))
    stream.execute(Copy(flag + 64, memory + 64, 12))
    stream.execute(Copy(flag + 16, flag + 64, 12))
    backend.free(backend.allocate(1 << 27))
    done = stream.record()
    cells[0] = 1
    while not done.wait(0.1):
        pass
    assert cells[:7] == [1, 1, 8, 0, 1, 3, 1]
    backend.free(memory)
    backend.vendor.free_host(flag)
    stream.close()


def test_host_calls_are_answered_while_the_driver_holds_up_launches(gpu, run_child):
    """Loading a module stops other threads' launches until running kernels have finished."""
    run_child(
        f"""
        import threading
        import halden as hal

        def echo(value):
            return value

        @hal.kernel
        def ask(count):
            count[0] += hal.hostcall(echo, 1, returns="int32")

        device, stop = hal.device("cuda"), threading.Event()
        image = device.backend.compile({AXPY!r}, ())

        def load():
            while not stop.wait(0.001):
                device.load(image)

        thread = threading.Thread(target=load)
        thread.start()
        with hal.use(device):
            count = hal.zeros(1, "int32")
            for _ in range(100):
                ask(count, over=1)
            assert count.numpy() == 100
        stop.set()
        thread.join()
    """,
        timeout=20,
    )


def test_trim_gives_memory_back_to_the_driver(gpu):
    from cuda.bindings import driver as cu

    pool, call = gpu.backend.vendor._pool._handle, gpu.backend.vendor.context.call
    reserved = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    block = gpu.allocator.allocate(1 << 29)
    held = int(call(cu.cuMemPoolGetAttribute, pool, reserved))
    block.free()
    hal.synchronize()
    gpu.allocator.trim()
    assert int(call(cu.cuMemPoolGetAttribute, pool, reserved)) <= held - (1 << 28)


def test_a_fault_loses_the_device_with_one_lasting_error(gpu, run_child):
    child = run_child("""
        import halden as hal

        source = 'extern "C" __global__ void __launch_bounds__(1) wild() { *(volatile int*)8 = 1; }'
        with hal.use("cuda"):
            hal.queue().dispatch(hal.device().compile(source)["wild"], bindings=[], grid=(1, 1, 1))
            for attempt in (hal.synchronize, lambda: hal.zeros(4, "int32").numpy()):
                try:
                    attempt()
                except hal.DeviceLostError as error:
                    print("ILLEGAL_ADDRESS" in f"{error} {error.__cause__}")
    """)
    assert (child.stdout.split(), child.stderr) == (["True", "True"], "")

"""Shared libraries with IREE's interface: those that its compiler makes, and damaged ones."""

import platform
import random
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import halden as hal

SIZE = 16384
MULTIPLY = """
func.func @mul(%a: tensor<{n}xf32>, %b: tensor<{n}xf32>) -> tensor<{n}xf32> {{
  %0 = arith.mulf %a, %b : tensor<{n}xf32>
  return %0 : tensor<{n}xf32>
}}
"""
MATMUL = """
func.func @matmul(%a: tensor<128x64xf32>, %b: tensor<64x256xf32>) -> tensor<128x256xf32> {
  %zero = arith.constant dense<0.0> : tensor<128x256xf32>
  %0 = linalg.matmul ins(%a, %b : tensor<128x64xf32>, tensor<64x256xf32>)
                     outs(%zero : tensor<128x256xf32>) -> tensor<128x256xf32>
  return %0 : tensor<128x256xf32>
}
"""
# Written by hand against the interface: it has an initialiser, calls libc, and fails on request.
PROBE = """
#include <stdint.h>
#include <string.h>
typedef struct { uint32_t size[2]; uint16_t size_z, constant_count; uint32_t x, y; uint16_t z;
  uint8_t threads, binding_count; uint32_t *constants; void **bindings; size_t *sizes; } dispatch;
typedef struct { uint32_t x, y; uint16_t z, reserved; uint32_t processor; char *local;
  uint32_t local_size; } group;
static int offset;
__attribute__((constructor)) static void start(void) { offset = 1000; }
static int probe(void *environment, dispatch *d, group *g) {
  int32_t *row = (int32_t *)d->bindings[0] + 4 * ((g->z * d->y + g->y) * d->x + g->x);
  memset(g->local, 1, g->local_size);
  row[0] = g->x; row[1] = g->y; row[2] = g->z;
  row[3] = offset + d->sizes[0] + d->z + g->local_size;
  return d->constants[0];
}
static const struct { uint32_t version; const char *name; uint32_t features, sanitizer; }
  header = {6, "probe"};
static const struct { uint64_t flags; uint16_t pages; uint8_t constants, bindings; uint32_t x, y;
  uint16_t z, parameters; char reserved[40]; } attributes[] = {{0, 2, 1, 1, 4, 2, 1}};
static void *const functions[] = {probe};
static const char *const names[] = {"probe"};
static const void *const library[16] = {
  &header, 0, 0, (void *)1, functions, attributes, 0, 0, names};
const void *iree_hal_executable_library_query(uint32_t version, void *environment) {
  return version == 6 ? library : 0;
}
"""


@pytest.fixture(scope="module")
def iree(require_program, run_command, tmp_path_factory):
    """Compiles MLIR, and gives the library with the text of the host's program."""
    compiler = require_program("iree-compile")

    def compile_library(source, *flags):
        folder = tmp_path_factory.mktemp("iree")
        (folder / "in.mlir").write_text(source)
        host = run_command(
            compiler,
            "in.mlir",
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=generic",
            "--iree-hal-dump-executable-binaries-to=out",
            "--compile-to=hal",
            *flags,
            cwd=folder,
        ).stdout
        (library,) = (folder / "out").glob("*.so")
        return library.read_bytes(), host

    return compile_library


def static_grid(host):
    counts = host.partition("workgroups([")[2].partition("])")[0]
    return tuple(int(each.removeprefix("%c")) for each in counts.split(", "))


@pytest.fixture(scope="module")
def multiply(iree):
    library, host = iree(MULTIPLY.format(n=SIZE))
    return library, static_grid(host)


@pytest.fixture(scope="module")
def probe(require_program, run_command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "probe.c").write_text(PROBE)
    run_command(require_program("gcc"), "-shared", "-fPIC", "probe.c", "-o", "probe.so", cwd=folder)
    return folder / "probe.so"


def load(device, tmp_path, data, exports=None):
    path = tmp_path / "library.so"
    path.write_bytes(data)
    return device.load(path, exports=exports)


def only_function(device, tmp_path, data):
    (name,) = device.backend.load(data, None).functions
    return load(device, tmp_path, data)[name]


def operands(size=SIZE):
    a, b = np.random.default_rng(1).random((2, size), dtype="float32")
    return [hal.array(a), hal.array(b), hal.zeros(size, "float32")], a * b


@pytest.mark.parametrize("flags", [(), ("--iree-llvmcpu-link-embedded=false",)])
def test_embedded_and_system_libraries_multiply(device, tmp_path, iree, require_program, flags):
    require_program("ld")
    library, host = iree(MULTIPLY.format(n=SIZE), *flags)
    bindings, expected = operands()
    function = only_function(device, tmp_path, library)
    hal.queue().dispatch(function, bindings=bindings, grid=static_grid(host))
    assert_array_equal(bindings[2].numpy(), expected)


def test_constants_give_a_dynamic_length(device, tmp_path, iree):
    library, _ = iree(MULTIPLY.format(n="?"))
    bindings, expected = operands(10_001)
    constants = struct.pack("<2Q", 10_001, 10_001)
    function = only_function(device, tmp_path, library)
    hal.queue().dispatch(function, bindings=bindings, constants=constants, grid=(3, 1, 1))
    assert_array_equal(bindings[2].numpy(), expected)


def test_matrix_product(device, tmp_path, iree):
    library, host = iree(MATMUL)
    rng = np.random.default_rng(2)
    a, b = rng.random((128, 64), dtype="float32"), rng.random((64, 256), dtype="float32")
    bindings = [hal.array(a), hal.array(b), hal.empty((128, 256), "float32")]
    function = only_function(device, tmp_path, library)
    hal.queue().dispatch(function, bindings=bindings, grid=static_grid(host))
    assert_allclose(bindings[2].numpy(), a @ b, rtol=1e-5)


@pytest.mark.parametrize("kind", ["native", "stream"])
def test_a_recorded_indirect_dispatch_reads_its_grid_each_time(tmp_path, multiply, kind):
    device = hal.device(f"cpu?command_buffer={kind}")
    with hal.use(device):
        function = only_function(device, tmp_path, multiply[0])
        (a, b, out), expected = operands()
        grid, commands = hal.zeros(3, "uint32"), device.command_buffer()
        commands.dispatch(function, bindings=[a, b, commands.slot(like=out)], grid=grid)
        commands.finish()
        hal.queue().submit(commands, bindings=[out])
        assert not out.numpy().any()
        grid.copy_from(np.array(multiply[1], "uint32"))
        other = hal.zeros(SIZE, "float32")
        hal.queue().submit(commands, bindings=[other])
        assert_array_equal(other.numpy(), expected)
        assert not out.numpy().any()


def test_a_misaligned_binding_is_refused(device, tmp_path, multiply):
    (a, b, _), _ = operands()
    function = only_function(device, tmp_path, multiply[0])
    shifted = hal.zeros(SIZE + 1, "float32")[1:]
    with pytest.raises(ValueError, match="64"):
        hal.queue().dispatch(function, bindings=[a, b, shifted], grid=multiply[1])


def test_every_group_gets_its_place_and_local_memory(device, probe):
    out = hal.zeros((2, 3, 5, 4), "int32")
    function = device.load(probe)["probe"]
    hal.queue().dispatch(function, bindings=[out], constants=bytes(4), grid=(5, 3, 2))
    z, y, x = np.indices((2, 3, 5))
    assert_array_equal(out.numpy(), np.stack([x, y, z, 0 * x + 1000 + 480 + 2 + 8192], axis=-1))


@pytest.mark.parametrize(
    ("status", "grid", "message"), [(13, 1, "status 13"), (0, 2**16, "past the limit")]
)
def test_a_dispatch_that_fails_is_reported(run_child, probe, status, grid, message):
    child = run_child(
        f"""
        import sys, numpy as np, halden as hal
        with hal.use("cpu"):
            function = hal.device().load(sys.argv[1])["probe"]
            grid = hal.array(np.array([1, 1, {grid}], "uint32"))
            constants = ({status}).to_bytes(4, "little")
            bindings = [hal.zeros(4, "int32")]
            hal.queue().dispatch(function, bindings=bindings, constants=constants, grid=grid)
            try:
                hal.synchronize()
            except hal.DeviceLostError as error:
                print(error)
        """,
        probe,
    )
    assert message in child.stdout


def test_exports_are_read_from_the_binary(device, probe):
    function = device.backend.load(probe.read_bytes(), None).functions["probe"]
    assert function.export == hal.Export("probe", bindings=1, constants=1, group_size=(4, 2, 1))


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (hal.Export("absent", 1, 1), "no export 'absent'; it has 'probe'"),
        (hal.Export("probe", 2, 1), "bindings=1, not 2"),
        (hal.Export("probe", 1, 0), "constants=1, not 0"),
        (hal.Export("probe", 1, 1, (1, 1, 1)), "group_size"),
    ],
)
def test_exports_that_disagree_with_the_binary_are_refused(device, probe, export, message):
    with pytest.raises(hal.InvalidExecutableError, match=message):
        device.load(probe, exports=[export])


def test_another_architecture_is_refused(device, iree):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    library, _ = iree(MULTIPLY.format(n=4), f"--iree-llvmcpu-target-triple={other}-linux-gnu")
    with pytest.raises(hal.InvalidExecutableError, match=f"built for {other}"):
        device.backend.load(library, None)


def test_a_library_of_another_kind_is_refused(device, require_program, run_command, tmp_path):
    (tmp_path / "plain.c").write_text("int answer(void) { return 42; }")
    run_command(require_program("gcc"), "-shared", "plain.c", "-o", "plain.so", cwd=tmp_path)
    with pytest.raises(hal.InvalidExecutableError, match="iree_hal_executable_library_query"):
        device.load(tmp_path / "plain.so")


def test_every_truncation_is_refused(device, multiply):
    for length in range(len(multiply[0])):
        with pytest.raises(hal.InvalidExecutableError):
            device.backend.load(multiply[0][:length], None)


def test_damage_is_refused_or_harmless_to_load(device, multiply):
    rng, refused = random.Random(3), 0
    for _ in range(4000):
        data = bytearray(multiply[0])
        for _ in range(rng.randint(1, 8)):
            start = rng.randrange(len(data))
            width = rng.choice([1, 2, 4, 8])
            data[start : start + width] = rng.choice([rng.randbytes, bytes, b"\xff".__mul__])(width)
        try:
            device.backend.load(bytes(data), None).close()
        except hal.InvalidExecutableError:
            refused += 1
    assert 400 < refused < 4000

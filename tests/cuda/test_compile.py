"""The real NVRTC compiles what halden generates. No GPU is needed."""

import re
from pathlib import Path

import attrs
import numpy as np
import pytest

import halden as hal
from halden.backend import ArrayType, Type, codegen, elf
from halden.backend.streams import sample, transfers
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options
from halden_cuda import binaries, dialect, tiles
from halden_cuda.driver import CudaDriver
from halden_cuda.target import Target

EXAMPLE_TESTS = Path(__file__).parents[1] / "test_examples.py"
ENTRIES = {codegen.VALUE_ENTRY, codegen.TABLE_ENTRY}
#: Runs pytest, and has NVRTC compile each kernel that the CPU backend is given.
SHADOW = """
import sys

import pytest

from halden.backend import codegen
from halden.runtime.commands import compiling
from halden_cuda import dialect, nvrtc
from halden_cuda.target import Target

compile_for_cpu, sources = compiling.compile_cached, set()

def compile_for_both(driver, kernel, *rest):
    if kernel.info.shared_bytes <= 227 << 10:
        grid = codegen.to_grid(kernel, dialect.GRID, codegen.ir.LIBRARY_MATH)
        source = codegen.emit_cpp(grid, dialect.DIALECT, [codegen.VALUE_ENTRY])
        if source not in sources:
            quick = ["--Ofast-compile=max"] if nvrtc.load().version >= (12, 9) else []
            nvrtc.load().compile(source, Target(90), quick, kernel.info)
            sources.add(source)
    return compile_for_cpu(driver, kernel, *rest)

compiling.compile_cached = compile_for_both
code = pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]])
print(len(sources))
sys.exit(code)
"""


def multiply_tiles(c, a, b):
    row, column = hal.global_id()
    i, j = hal.local_id(0), hal.local_id(1)
    left, right = hal.shared((16, 16), np.float32), hal.shared((16, 16), np.float32)
    total = np.float32(0)
    for start in range(0, a.shape[1], 16):
        left[i, j], right[i, j] = a[row, start + j], b[start + i, column]
        hal.barrier()
        for k in range(16):
            total += left[i, k] * right[k, j]
        hal.barrier()
    c[row, column] = total


@pytest.fixture(scope="module")
def kernel():
    frontend.capture(multiply_tiles)
    signature = Signature((ArrayType(Type.F32, 2),) * 3, 2, (16, 16))
    return frontend.translate(multiply_tiles, signature).kernel


@pytest.fixture
def shadow(compiler, require_driver, run_child):
    require_driver("cpu")

    def shadow(*arguments):
        child = run_child(SHADOW, *arguments, timeout=280)
        return int(child.stdout.split()[-1])

    return shadow


@pytest.mark.timeout(300)
@pytest.mark.parametrize("part", ["arithmetic", "indexing", "groups", "errors", "messages", "math"])
def test_the_conformance_kernels_compile(shadow, part):
    suite = Path(hal.__file__).parent / "testing" / "conformance"
    (path,) = suite.glob(f"test_*{part}.py")
    assert shadow(path, "-c", suite / "pytest.ini", "--device=cpu") >= 4


def test_the_sample_for_dispatch_compiles(compiler):
    code = compiler.compile(sample.SOURCE, Target(90), ())
    assert set(binaries.inspect(code, Target(90))) == {sample.EXPORT.name}


def test_the_examples_compile(shadow):
    assert shadow(EXAMPLE_TESTS, "-k", "cpu") >= 7


def test_the_oldest_and_newest_gpus_get_machine_code(compiler, kernel):
    for architecture in (min(compiler.architectures), max(compiler.architectures)):
        code = CudaDriver().compile(kernel, f"sm_{architecture}").code
        assert code.startswith(b"\x7fELF")
        assert set(binaries.inspect(code, Target(architecture))) == ENTRIES


def test_a_gpu_newer_than_the_compiler_gets_ptx(compiler, kernel):
    code = CudaDriver().compile(kernel, "sm_990").code
    assert f".target sm_{max(compiler.architectures)}\n".encode() in code
    assert set(binaries.inspect(code, Target(990))) == ENTRIES


def test_fast_math_is_the_gpus_own_instructions(compiler):
    def approximated(x, y):
        i = hal.global_id(0)
        v = x[i]
        y[i] = v**-1.5 + np.sqrt(v) / y[i] + np.exp(v) * np.log(v) + np.sin(v) * np.cos(v)

    signature = Signature((ArrayType(Type.F32, 1),) * 2, 1)
    fast = frontend.translate(approximated, signature, Options(False, fast_math=True)).kernel
    ptx = CudaDriver().compile(fast, "sm_990").code.decode()
    found = set(re.findall(r"\b(?:div|rcp|r?sqrt|ex2|lg2|sin|cos)\.\S+", ptx))
    names = "rcp", "rsqrt", "sqrt", "ex2", "lg2", "sin", "cos"
    assert found == {f"{name}.approx.ftz.f32" for name in names}


def test_a_gpu_older_than_the_compiler_is_refused(compiler, kernel):
    with pytest.raises(hal.UnsupportedError, match="oldest target is sm_"):
        CudaDriver().compile(kernel, "sm_35")


def test_checks_cost_no_registers(compiler, kernel):
    unlimited = compiler.compile(dialect.generate_cuda(kernel)[0], Target(90), kernel=kernel.info)
    limited = CudaDriver().compile(kernel, "sm_90").code
    assert binaries.registers(limited) <= 32 < binaries.registers(unlimited)


@pytest.mark.parametrize(("floats", "dynamic"), [(12_000, 0), (12_288, 49_160), (50_001, 200_016)])
def test_shared_arrays_past_48_kib_are_dynamic(compiler, floats, dynamic):
    """Each array is padded to a multiple of 8 bytes."""

    def large(out):
        flags, values = hal.shared(3, np.uint8), hal.shared(floats, np.float32)
        i = hal.local_id(0)
        flags[i], values[i] = 1, 2
        hal.barrier()
        out[i] = flags[2 - i] + values[2 - i]

    signature = Signature((ArrayType(Type.F32, 1),), 1, (3,))
    frontend.capture(large)
    binary = CudaDriver().compile(frontend.translate(large, signature).kernel, "sm_90")
    assert binary.notes.get("dynamic_shared", 0) == dynamic


def ask(out):
    out[hal.global_id(0)] = hal.hostcall(abs, -1, returns="int32")


def test_lanes_that_wait_for_the_host_sleep_and_use_no_system_atomics(compiler):
    frontend.capture(ask)
    kernel = frontend.translate(ask, Signature((ArrayType(Type.I32, 1),), 1)).kernel
    ptx = CudaDriver().compile(kernel, "compute_90").code.decode()
    assert "nanosleep" in ptx
    atomics = re.findall(r"\batom\.\S+", ptx)
    assert atomics
    assert not [name for name in atomics if ".sys" in name]


def test_other_kernels_never_sleep(kernel):
    assert "nanosleep" not in CudaDriver().source(kernel, "sm_90")


def low_byte(out, x):
    out[0] = np.uint8(np.float16(x[0]).view(np.uint16))


def whole_part(out, x):
    out[0] = np.uint8(np.float16(x[0]))


def test_a_byte_of_a_float16_is_stored_without_a_conversion(compiler):
    """NVRTC 12.4 and 13.0 have turned such a store into the instruction F2I."""

    def converts(function):
        signature = Signature((ArrayType(Type.U8, 1), ArrayType(Type.F32, 1)), 1)
        kernel = frontend.translate(function, signature, Options(checked=False)).kernel
        cubin = elf.File(CudaDriver().compile(kernel, "sm_90").code)
        texts = [cubin.content(s) for s in cubin.sections if cubin.name(s).startswith(".text.")]
        # An instruction has 128 bits, and its opcode is in the lowest 9.
        return any(0x105 in np.frombuffer(text, "<u2")[::8] % 512 for text in texts)

    assert (converts(low_byte), converts(whole_part)) == (False, True)


def test_updates_read_their_bytes_in_place(compiler):
    options = ["-DIN_PLACE=__grid_constant__"]
    assert b".local" not in compiler.compile(transfers.SOURCE, Target(75, ptx=True), options)


def test_an_error_carries_the_log(compiler):
    with pytest.raises(hal.CompileError, match='"nonsense" is undefined') as raised:
        compiler.compile("\n__global__ void k() { nonsense; }", Target(90))
    assert "source.cu(2)" in raised.value.log


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [("", ["--nonsense"], "nonsense"), ("int a;\0", [], "NUL"), ("", ["-dlto"], "neither")],
)
def test_bad_source_and_options_are_refused(compiler, source, options, message):
    with pytest.raises(hal.CompileError, match=message):
        compiler.compile(source, Target(90), options)


def test_options_can_choose_the_architecture(compiler):
    assert b".target sm_80" in compiler.compile("", Target(90), ["-arch=compute_80"])


def for_hopper(function, arrays, shapes=()):
    """The kernel of one axis that an H100 would get."""
    limits = attrs.evolve(hal.device("mock").limits, shared_memory=227 << 10, subgroup_size=32)
    support = tiles.support(Target(90))
    options = Options(True, False, frozenset(hal.Feature), 32, limits, lambda: support)
    return frontend.translate(function, Signature(arrays, 1), options, shapes).kernel


def test_sums_that_go_round_a_loop_and_are_stored_do_not_hang_the_compiler(compiler):
    def product(c, a):
        total = np.zeros((48, 80), np.float32)
        for k in range(0, a.shape[1], 32):
            left, right = hal.load(a, (0, k), (48, 32)), hal.load(a, (k, 0), (32, 80))
            total += np.matmul(left, right, dtype=np.float32)
        hal.store(c, (0, 0), total)

    kernel = for_hopper(product, (ArrayType(Type.F16, 2),) * 2)
    source, _ = dialect.generate_cuda(kernel)
    assert "mma.sync" in source
    assert binaries.registers(dialect.compile_kernel(kernel, source, Target(90)))


def probe_with_atomics(slots, keys):
    i = hal.global_id(0)
    slot = keys[i] & len(slots) - 1
    while holder := hal.atomic_compare_exchange(slots, slot, 0, i + 1):
        if keys[holder - 1] == keys[i]:
            hal.atomic_max(slots, slot, i + 1)
            break
        slot = slot + 1 & len(slots) - 1


def probe_plainly(slots, keys):
    slot = np.uint64(0)
    while slots[slot]:
        slots[slot] = keys[0]
        slot = slot + np.uint64(1) & np.uint64(keys[1])


@pytest.mark.parametrize("function", [probe_with_atomics, probe_plainly])
def test_probing_a_table_does_not_hang_the_compiler(compiler, function):
    """It did so up to NVRTC 13.0, so test_cuda12.py is where this can fail."""
    arrays = ArrayType(Type.I32, 1), ArrayType(Type.I64, 1)
    kernel = frontend.translate(function, Signature(arrays, 1), Options(checked=False)).kernel
    source, _ = dialect.generate_cuda(kernel)
    assert binaries.registers(dialect.compile_kernel(kernel, source, Target(90)))


@pytest.mark.parametrize(("count", "is_paired"), [(2, True), (12, False)])
def test_two_spread_groups_stay_resident_unless_they_would_spill(compiler, count, is_paired):
    def keep_rows(x):
        rows = tuple(x[n].copy() for n in range(count))
        for n, row in zip(range(count), rows, strict=True):
            x[count - n] = row

    kernel = for_hopper(keep_rows, (ArrayType(Type.F32, 2),), [(13, 4096)])
    assert kernel.info.group_size == (256,)
    assert (binaries.registers(CudaDriver().compile(kernel, "sm_90").code) <= 128) == is_paired

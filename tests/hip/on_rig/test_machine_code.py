"""What only the machine code can show, read with AMD's disassembler since it never runs."""

import ctypes
import functools
import re

import numpy as np
import pytest

from halden.backend import ArrayType, Type
from halden.compiler import frontend, intrinsics
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options
from halden_hip import hiprtc
from halden_hip.container import Container
from halden_hip.driver import HipDriver

TARGETS = ["gfx90a", "gfx1201"]
ALL_TARGETS = ["gfx90a", "gfx942", "gfx1100", "gfx1201"]
WORD = ctypes.c_uint64
READ = ctypes.CFUNCTYPE(WORD, WORD, ctypes.c_void_p, WORD, ctypes.c_void_p)
PRINT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
ANNOTATE = ctypes.CFUNCTYPE(None, WORD, ctypes.c_void_p)


def translate(function, types):
    signature = Signature(tuple(ArrayType(kind, 1) for kind in types), rank=1)
    return frontend.translate(function, signature).kernel


@functools.cache
def versions(function, types, target):
    """The code object for any memory, and the one for halden's device memory, which may be it."""
    binary = HipDriver().compile(translate(function, types), target)
    start = binary.notes.get("own_memory", {}).get("start", 0)
    return binary.code[: start or None], binary.code[start:]


def instructions(function, types, target):
    return disassemble(versions(function, tuple(types), target)[0], target)


def disassemble(image, target):
    """The text of each instruction of a kernel, by address."""
    file = Container(image)
    symbol = file.symbols["halden_kernel"]
    code = file.mapped(symbol.value, symbol.size)
    found, address = {}, 0

    def read(start, out, size, _):
        piece = code[start : start + size]
        ctypes.memmove(out, piece, len(piece))
        return len(piece)

    def keep(text, _):
        found[address] = text.decode().strip()

    comgr, info, size = ctypes.CDLL("libamd_comgr.so.2"), WORD(), WORD()
    callbacks = READ(read), PRINT(keep), ANNOTATE(lambda *_: None)
    isa = f"amdgcn-amd-amdhsa--{target}".encode()
    assert comgr.amd_comgr_create_disassembly_info(isa, *callbacks, ctypes.byref(info)) == 0
    while address < len(code):
        arguments = info, WORD(address), None, ctypes.byref(size)
        assert comgr.amd_comgr_disassemble_instruction(*arguments) == 0
        address += size.value
    return found


def reachable(code, start):
    """The addresses that can run after `start`."""
    following = dict(zip(code, list(code)[1:], strict=False))
    seen, pending = set(), [following[start]]
    while pending:
        address = pending.pop()
        if address in seen:
            continue
        seen.add(address)
        if branch := re.match(r"s_c?branch\w* (\d+)", code[address]):
            pending.append(address + 4 + 4 * ctypes.c_int16(int(branch[1])).value)
        if not code[address].startswith(("s_branch", "s_endpgm")):
            pending.append(following[address])
    return seen


def every_atomic(ints, longs, floats, doubles):
    i = intrinsics.global_id(0)
    for array in (ints, longs):
        intrinsics.atomic_add(array, i, 1)
        intrinsics.atomic_min(array, i, 2)
        intrinsics.atomic_max(array, i, 3)
        intrinsics.atomic_and(array, i, 4)
        intrinsics.atomic_or(array, i, 5)
        intrinsics.atomic_xor(array, i, 6)
    intrinsics.atomic_add(floats, i, floats[0])
    intrinsics.atomic_add(doubles, i, 8)


ATOMIC_TYPES = Type.I32, Type.U64, Type.F32, Type.F64
INTEGER_ATOMICS = {
    f"{op}{bits}" for op in ("add", "min", "max", "and", "or", "xor") for bits in (32, 64)
}


def atomics_in(image, target):
    """Such as "min64" and "fadd32", however the architecture spells them."""
    found = set()
    for name in re.findall(r"_atomic_(\w+)", "\n".join(disassemble(image, target).values())):
        op = re.sub("^[su](?=m)", "", name.partition("_")[0])
        found.add(f"{'f' * ('_f' in name)}{op}{64 if name.endswith(('64', 'x2')) else 32}")
    return found


def shared_atomics(out):
    i = intrinsics.local_id(0)
    ints, floats = intrinsics.shared(64, "int32"), intrinsics.shared(64, "float32")
    out[0] = intrinsics.atomic_min(ints, i, 2) + intrinsics.atomic_max(ints, i, 3)
    out[1] = intrinsics.atomic_and(ints, i, 4) + intrinsics.atomic_or(ints, i, 5)
    out[2] = intrinsics.atomic_xor(ints, i, 6) + intrinsics.atomic_add(floats, i, out[3])


def across_conversions(halves, singles, doubles):
    x, y, i = halves, singles, 16 * intrinsics.global_id(0)
    x[i] = x[i + 1] * x[i + 2] + x[i + 3]
    x[i + 4] = y[i] * y[i + 1]
    x[i + 5] = doubles[i] * doubles[i + 1]
    y[i + 2] = np.float32(x[i + 6] * x[i + 7]) + y[i + 3]
    y[i + 4] = np.float32(x[i + 8]) * np.float32(x[i + 9])


def multiply_add(x):
    i = intrinsics.global_id(0)
    x[i] = x[i] * x[0] + x[1]


def call_host(x):
    intrinsics.hostcall(int, intrinsics.global_id(0))


def double(x):
    x[intrinsics.global_id(0)] *= 2


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
def test_only_atomics_that_pcie_carries_reach_unknown_memory_on_older_gpus(target):
    general, _ = versions(every_atomic, ATOMIC_TYPES, target)
    assert atomics_in(general, target) == {"add32", "add64", "cmpswap32", "cmpswap64"}


@pytest.mark.parametrize(
    ("target", "float_atomics", "in_any_memory"),
    [
        ("gfx90a", {"fadd32", "fadd64"}, False),
        ("gfx942", {"fadd32", "fadd64"}, True),
        ("gfx1100", {"fadd32", "cmpswap64"}, False),
        ("gfx1201", {"fadd32", "cmpswap64"}, True),
    ],
)
def test_atomics_are_the_gpus_own_instructions(target, float_atomics, in_any_memory):
    general, native = versions(every_atomic, ATOMIC_TYPES, target)
    # A report of an index out of range is claimed with a 32-bit compare-exchange.
    assert atomics_in(native, target) == INTEGER_ATOMICS | float_atomics | {"cmpswap32"}
    assert (general == native) == in_any_memory


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_shared_atomics_are_never_loops(target):
    signature = Signature((ArrayType(Type.F32, 1),), rank=1, group_size=(64,))
    binary = HipDriver().compile(frontend.translate(shared_atomics, signature).kernel, target)
    text = "\n".join(disassemble(binary.code, target).values())
    assert set(re.findall(r"\bds_([a-z]+)_rtn", text)) == {"add", "min", "max", "and", "or", "xor"}
    assert "own_memory" not in binary.notes


@pytest.mark.parametrize(
    "change",
    [
        "#undef __MEMORY_SCOPE_DEVICE",
        "".join(f"#define __hip_atomic_{name} removed\n" for name in ("load", "fetch_add")),
    ],
    ids=["only the old names", "only the new names"],
)
def test_either_family_of_atomic_built_ins_gives_the_same_atomics(change):
    kernel, target = translate(every_atomic, ATOMIC_TYPES), "gfx942"
    source = f"{change}\n{HipDriver().source(kernel, target)}"
    image = hiprtc.load().compile_kernel(source, target, kernel.info)
    usual, _ = versions(every_atomic, ATOMIC_TYPES, target)
    assert atomics_in(image, target) == atomics_in(usual, target)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_no_arithmetic_is_merged_with_a_float16_conversion(target):
    code = instructions(across_conversions, [Type.F16, Type.F32, Type.F64], target)
    names = {re.sub("_(e32|e64|sdwa)$", "", text.split()[0]) for text in code.values()}
    assert {name for name in names if re.search("f16|mix", name)} <= {
        f"{unit}_cvt_{types}" for unit in "sv" for types in ("f16_f32", "f32_f16")
    }
    assert not [name for name in names if re.search(r"_(fma|mad|mac)\w*_f(32|64)", name)]


@pytest.mark.parametrize("target", TARGETS)
def test_float32_alone_is_still_fused(target):
    assert re.search(
        r"fmac?_f32", " ".join(instructions(multiply_add, [Type.F32], target).values())
    )


@pytest.mark.parametrize("target", TARGETS)
def test_host_call_stays_inside_its_locks_loop(target):
    """From each exchange, the last of which frees the lock, a wave can try the lock again."""
    code = instructions(call_host, [Type.I32], target)
    locks = {address for address, text in code.items() if "_atomic_cmpswap" in text}
    exchanges = [address for address, text in code.items() if "_atomic_swap" in text]
    assert exchanges
    for address in exchanges:
        assert any(address in reachable(code, lock) for lock in locks & reachable(code, address))


@pytest.mark.parametrize("target", TARGETS)
def test_checked_kernel_addresses_global_memory_and_never_traps(target):
    text = "\n".join(instructions(double, [Type.F32], target).values())
    assert {"global_load", "global_store"} <= set(re.findall(r"global_[a-z]+", text))
    assert not re.search(r"scratch_|s_trap", text)


def approximated(x, y):
    i = intrinsics.global_id(0)
    v = x[i]
    y[i] = v**-1.5 + np.sqrt(v) / y[i] + np.exp(v) * np.log(v) + np.sin(v) * np.cos(v)


@pytest.mark.parametrize("target", TARGETS)
def test_fast_math_is_the_gpus_own_instructions(target):
    signature = Signature((ArrayType(Type.F32, 1),) * 2, rank=1)
    kernel = frontend.translate(approximated, signature, Options(False, fast_math=True)).kernel
    text = " ".join(disassemble(HipDriver().compile(kernel, target).code, target).values())
    names = set(re.findall(r"\bv_(?:s_)?(\w+?)_f32", text))
    assert {"rcp", "rsq", "sqrt", "exp", "log", "sin", "cos"} <= names
    # These correct a quotient, or scale a subnormal argument.
    assert not [name for name in names if name.startswith(("div_", "ldexp", "frexp"))]

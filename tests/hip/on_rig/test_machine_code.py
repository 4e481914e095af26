"""What only the machine code can show, read with AMD's disassembler since it never runs."""

import ctypes
import re

import pytest

from halden.backend import ArrayType, Type
from halden.compiler import frontend, intrinsics
from halden.compiler.signature import Signature
from halden_hip.container import Container
from halden_hip.driver import HipDriver

TARGETS = ["gfx90a", "gfx1201"]
WORD = ctypes.c_uint64
READ = ctypes.CFUNCTYPE(WORD, WORD, ctypes.c_void_p, WORD, ctypes.c_void_p)
PRINT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
ANNOTATE = ctypes.CFUNCTYPE(None, WORD, ctypes.c_void_p)


def instructions(function, types, target):
    """The text of each instruction of a kernel, by address."""
    signature = Signature(tuple(ArrayType(kind, 1) for kind in types), rank=1)
    kernel = frontend.translate(function, signature).kernel
    file = Container(HipDriver().compile(kernel, target).code)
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


def every_atomic(ints, floats):
    i = intrinsics.global_id(0)
    intrinsics.atomic_add(ints, i, 1)
    intrinsics.atomic_min(ints, i, 2)
    intrinsics.atomic_max(ints, i, 3)
    intrinsics.atomic_and(ints, i, 4)
    intrinsics.atomic_or(ints, i, 5)
    intrinsics.atomic_xor(ints, i, 6)
    intrinsics.atomic_add(floats, i, 7)
    intrinsics.atomic_max(floats, i, 8)


def call_host(x):
    intrinsics.hostcall(int, intrinsics.global_id(0))


def double(x):
    x[intrinsics.global_id(0)] *= 2


@pytest.mark.parametrize("target", TARGETS)
def test_only_atomics_that_pcie_carries_reach_global_memory(target):
    text = "\n".join(instructions(every_atomic, [Type.I32, Type.F32], target).values())
    used = set(re.findall(r"_atomic_(\w+?)(?:_[bu]32|_[bu]64|_x2)? ", text))
    assert {"add", "cmpswap"} <= used <= {"add", "cmpswap", "swap"}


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

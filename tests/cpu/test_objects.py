"""Object code: for every target, self-contained, repeatable, and safe to link when damaged."""

import math
import random

import numpy as np
import pytest

import halden as hal
from halden.backend import ArrayType, Binary, Type
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden_cpu import CpuDriver, libc
from halden_cpu.elf.objects import link
from halden_cpu.native.pool import compile_workers
from halden_cpu.targets import TARGETS


def mixture(half, single, double, wide):
    shared = hal.shared(8, np.float64)
    i = hal.global_id(0)
    shared[hal.local_id(0)] = np.float64(half[i] * half[i] + half[0]) + math.floor(single[i])
    hal.barrier()
    half[i] = np.float16(shared[7 - hal.local_id(0)]) / np.float16(wide[i]) + np.sqrt(half[i])
    hal.atomic_add(double, wide[i] // wide[0], np.exp(double[i]))
    wide[i] = np.uint64(half[i])


def translated(function, *types, group_size=None):
    frontend.capture(function)
    signature = Signature(tuple(ArrayType(each, 1) for each in types), 1, group_size)
    return frontend.translate(function, signature).kernel


@pytest.fixture(scope="module")
def kernel():
    return translated(mixture, Type.F16, Type.F32, Type.F64, Type.U64, group_size=(8,))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_target_links_with_only_the_c_library(kernel, target, monkeypatch):
    asked = []
    monkeypatch.setattr(libc, "address_of", lambda name: asked.append(name) or 1)
    _, exports = link(CpuDriver().compile(kernel, target.name).code, target.architecture)
    assert list(exports) == ["halden_kernel"]
    assert set(asked) <= {"floor", "floorf", "rint", "fma", "memset", "memcpy"}


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[-1]], ids=lambda target: target.name)
def test_the_workers_compile_for_both_architectures(target):
    _, exports = link(compile_workers(target), target.architecture)
    assert {"submit", "wait", "lead_stream", "help_streams"} <= exports.keys()


def test_an_unknown_target_lists_the_known_ones(kernel):
    with pytest.raises(hal.UnsupportedError, match=r"'sm_90'.*x86-64-v3.*aarch64"):
        CpuDriver().compile(kernel, "sm_90")


def test_a_device_ranks_the_targets_that_it_runs(device):
    ranks = {target.name: device.backend.runs(target.name) for target in TARGETS}
    assert max(ranks, key=ranks.get) == device.info.target
    assert bool(ranks["x86-64"]) != bool(ranks["aarch64"])


def test_damaged_objects_are_refused_or_harmless_to_load(device, kernel):
    binary = CpuDriver().compile(kernel, device.info.target)
    rng, refused = random.Random(6), 0
    for _ in range(2000):
        code = bytearray(binary.code)
        for _ in range(rng.randint(1, 12)):
            code[rng.randrange(len(code))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            device.backend.load_kernel(Binary(bytes(code), binary.notes), kernel.info).close()
        except hal.InvalidExecutableError:
            refused += 1
    assert 100 < refused < 2000


@pytest.mark.parametrize("note", [{"multiple": 0}, {"cost": "cheap"}, {"frame_bytes": 1 << 40}])
def test_damaged_notes_are_refused(device, kernel, note):
    binary = CpuDriver().compile(kernel, device.info.target)
    with pytest.raises(hal.InvalidExecutableError, match=next(iter(note))):
        device.backend.load_kernel(Binary(binary.code, {**binary.notes, **note}), kernel.info)


@hal.kernel
def double(y):
    y[hal.global_id(0)] *= 2


def test_the_source_shows_vector_code():
    source = double.source(hal.zeros(4, "float32"), over=4)
    assert " x float>" in source
    assert "halden_kernel:" in source


def merge_bits(a, b):
    i = hal.global_id(0)
    x, y, high = a[i], b[i], np.uint32(0xFFF0_0000)
    a[i] = (x & high) | (y & ~high) if x > y else y


def test_no_masked_ternary_logic_is_left_for_llvm_to_get_wrong():
    kernel = translated(merge_bits, Type.U32, Type.U32)
    lines = CpuDriver().source(kernel, "x86-64-v4").splitlines()
    ternary = [line for line in lines if "vpternlog" in line and "$255" not in line]
    assert ternary
    assert [line for line in ternary if line.endswith("}") and "{z}" not in line] == []

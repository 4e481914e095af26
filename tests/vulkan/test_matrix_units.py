"""Finding matrix units, and the kernels that use them, on current Mesa."""

import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import halden as hal
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.signature import ArrayType, Type
from halden_vulkan import VulkanDriver
from halden_vulkan.matrix_units import layout
from halden_vulkan.spirv import linkage
from halden_vulkan.spirv.module import ENUMS
from halden_vulkan.spirv.parser import disassemble, parse

TILES = Path(__file__).with_name("on_device") / "test_tiles.py"
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
ON_DEVICE = "-p", "halden.testing.plugin", "--device=vulkan"
SHOW_UNITS = "import halden; print(halden.device('vulkan').backend.tile_support().matrix_units)"


def test_tiles_under_the_current_layer(validated, lavapipe_with_matrices, current_validator):
    env = {**lavapipe_with_matrices, "GALLIVM_PERF": "nopt"}
    done, modules = validated(*PYTEST, *ON_DEVICE, TILES, env=env, validator=current_validator)
    assert "skipped" not in done.stdout
    assert modules >= 20


@pytest.mark.parametrize(
    "setting",
    [
        {"HALDEN_VULKAN_TARGET": "-matrices"},
        {"HALDEN_VULKAN_TARGET": "-extras"},
        # It still reports 8 by 8 matrices, but its subgroups of four hold only a quarter of one.
        {"LP_NATIVE_VECTOR_WIDTH": 128},
    ],
    ids=["hidden", "no_memory_model", "wrong_layout"],
)
def test_unusable_matrices_are_not_offered(lavapipe_with_matrices, run_command, setting):
    done = run_command(sys.executable, "-c", SHOW_UNITS, env={**lavapipe_with_matrices, **setting})
    assert done.stdout == "()\n"


def test_a_layout_is_read_from_the_indices_that_items_hold():
    lane, element = np.divmod(np.arange(128), 4)
    held = (lane // 4 + element // 2 * 8) * 8 + lane % 4 * 2 + element % 2
    items = (0, 2), (0, 4), (1, 0), (2, 0), (4, 0)
    assert layout(held.tolist(), 8, 32) == (items, ((0, 1), (8, 0)))


@pytest.mark.parametrize(
    "held",
    [[0, 1, 2, 3, 0, 1, 2, 3], [0, 1, 2, 3, 5, 4, 7, 6], [1, 0, 3, 2, 5, 4, 7, 6], [-1] * 8],
    ids=["repeated", "swizzled", "shifted", "missing"],
)
def test_a_layout_that_bits_cannot_describe_is_refused(held):
    assert layout(held, 4, 2) is None


def compiled(function, spread, target):
    frontend.capture(function)
    kernel = frontend.translate(function, Signature((ArrayType(Type.F32, 1),), 1, (8,))).kernel
    info = attrs.evolve(kernel.info, spread=spread)
    return VulkanDriver().compile(attrs.evolve(kernel, info=info), target)


def multiply_add(x):
    x[0] = x[1] * x[2] + x[3]


@pytest.mark.parametrize("spread", [False, True])
def test_only_spread_kernels_let_the_driver_fuse(spread, current_validator, run_command, tmp_path):
    binary = compiled(multiply_add, spread, "portable+fma+contract")
    code = linkage.add_float_controls(binary, [(name, 32) for name in linkage.FLOAT_CONTROLS])
    (tmp_path / "kernel.spv").write_bytes(code)
    run_command(current_validator, "--target-env", "vulkan1.2", tmp_path / "kernel.spv")
    text = disassemble(code)
    assert ("AllowContract" in text, "RoundingModeRTE" not in text) == (spread, spread)
    assert "DenormPreserve 32" in text


def only_reads(x):
    total = np.float32(0)
    for n in range(len(x)):
        hal.barrier()
        total += x[n]
    x[0] = total


def also_writes(x):
    for n in range(len(x)):
        hal.barrier()
        x[n] += 1


@pytest.mark.parametrize(
    ("function", "spread", "in_loop"),
    [(only_reads, True, False), (only_reads, False, True), (also_writes, True, True)],
)
def test_where_barriers_order_global_memory(function, spread, in_loop):
    parsed = parse(compiled(function, spread, "portable").code)
    ordered, merges = set(), []
    for each in parsed.instructions:
        if each.name == "LoopMerge":
            merges.append(each.ids[0])
        elif each.name == "Label" and merges[-1:] == [each.result]:
            merges.pop()
        elif each.name == "ControlBarrier":
            (semantics,) = parsed.definitions[each.ids[2]].operands
            ordered.add((bool(merges), bool(semantics & ENUMS["MemorySemantics"]["UniformMemory"])))
    assert {is_ordered for inside, is_ordered in ordered if inside} == {in_loop}
    assert in_loop or (False, True) in ordered

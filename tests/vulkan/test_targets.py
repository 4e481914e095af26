"""Compiling for devices that are not here, which needs no device at all."""

import importlib.util
from pathlib import Path

import attrs
import numpy as np
import pytest

import halden as hal
import halden_vulkan
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.signature import ArrayType, ScalarType, Type
from halden.compiler.softfloat import emulate_float64
from halden_vulkan import VulkanDriver
from halden_vulkan.spirv import linkage
from halden_vulkan.spirv.module import ENUMS
from halden_vulkan.spirv.reflection import Reflection
from halden_vulkan.target import Target

EVERYTHING = "+".join(["portable", *attrs.fields_dict(Target)]).removesuffix("+software")


def scale(singles, halves, factor):
    i = hal.global_id(0)
    singles[i] = singles[i] * factor
    halves[i] = halves[i] * factor


def assorted(singles, doubles, halves, flags, shorts):
    i = hal.local_id(0)
    tile = hal.shared(8, "int8")
    tile[i] = np.int8(shorts[i] // 3)
    hal.barrier()
    flags[i] = tile[7 - i] > 0
    halves[i] = halves[i] / np.float16(doubles[i])
    hal.atomic_add(singles, 0, np.sqrt(singles[i]) / singles[1] + singles[2] * singles[3])
    hal.atomic_add(doubles, 0, hal.subgroup_max(np.sqrt(doubles[i]) / doubles[1]))


def kernel_ir(function, *dtypes, scalars=(), group_size=None):
    arrays = [ArrayType(Type(np.dtype(dtype).name), 1) for dtype in dtypes]
    frontend.capture(function)
    return frontend.translate(function, Signature((*arrays, *scalars), 1, group_size)).kernel


def scale_ir():
    return kernel_ir(scale, "f4", "f2", scalars=[ScalarType(Type.F64, weak=True)])


@pytest.mark.parametrize("target", ["portable", EVERYTHING, "portable+float64+ieee+software"])
def test_every_target_gives_a_valid_module(target, require_program, run_command, tmp_path):
    kernel = kernel_ir(assorted, "f4", "f8", "f2", "bool", "i2", group_size=(8,))
    binary = VulkanDriver().compile(kernel, target)
    controls = [(name, width) for name in linkage.FLOAT_CONTROLS for width in (16, 32, 64)]
    code = linkage.add_float_controls(binary, controls)
    (tmp_path / "kernel.spv").write_bytes(code)
    run_command(require_program("spirv-val"), "--target-env", "vulkan1.2", tmp_path / "kernel.spv")
    assert Reflection(code).capabilities == {*binary.notes["capabilities"], *linkage.FLOAT_CONTROLS}


def test_a_python_float_needs_no_optional_feature_on_the_portable_target():
    assert [VulkanDriver().assumes_float64(name) for name in ("portable", EVERYTHING)] == [
        False,
        True,
    ]
    kernel = emulate_float64(scale_ir())
    needed = VulkanDriver().compile(kernel, "portable").notes["capabilities"]
    assert needed == ["Int64", "PhysicalStorageBufferAddresses", "Shader"]


def test_the_source_is_text_that_khronos_assembler_takes(require_program, run_command, tmp_path):
    kernel, text, built = (
        scale_ir(),
        tmp_path / "a",
        tmp_path / "b",
    )
    text.write_text(VulkanDriver().source(kernel, EVERYTHING))
    options = "--target-env", "spv1.5", "--preserve-numeric-ids"
    run_command(require_program("spirv-as"), *options, text, "-o", built)
    assert built.read_bytes()[20:] == VulkanDriver().compile(kernel, EVERYTHING).code[20:]


def test_a_device_runs_any_target_within_its_abilities_and_prefers_the_fullest():
    own = Target(float64=True, int8=True)
    ranks = [own.rank(name) for name in ("portable", "portable+int8", own.name)]
    assert 0 < ranks[0] < ranks[1] < ranks[2]
    assert own.rank("portable+software") > 0
    assert [own.rank(name) for name in ("portable+fma", "portable+magic", "sm_90", "")] == [0] * 4


def test_an_unknown_target_is_refused_with_the_choices():
    with pytest.raises(hal.UnsupportedError, match=r"'sm_90' is not a Vulkan target.*\+float64"):
        VulkanDriver().compile(scale_ir(), "sm_90")


def test_the_numbers_of_float_controls_are_the_grammars():
    for name, numbers in linkage.FLOAT_CONTROLS.items():
        assert numbers == (ENUMS["Capability"][name], ENUMS["ExecutionMode"][name])


def test_the_declarations_are_what_their_generator_writes():
    path = Path(__file__).parents[2] / "plugins/vulkan/tools/generate_declarations.py"
    spec = importlib.util.spec_from_file_location("generator", path)
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    committed = Path(halden_vulkan.__file__).with_name("declarations.py").read_text()
    # The first line names the registry's version.
    assert generator.generate().partition("\n")[2] == committed.partition("\n")[2]

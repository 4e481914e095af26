"""Modules that call the math library, or that have `fast_math`. No device is needed."""

import numpy as np
import pytest

import halden as hal
from halden.backend import ArrayType, Type
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.compiler.translation import Options
from halden_vulkan import VulkanDriver


def sines(sites, fast_math=False):
    steps = tuple(range(sites))

    def kernel(x):
        i = hal.global_id(0)
        x[i] = sum(np.sin(x[i] + step) for step in steps) / np.sqrt(x[i]) + x[i] ** x[0]

    signature = Signature((ArrayType(Type.F32, 1),), 1)
    return frontend.translate(kernel, signature, Options(True, fast_math)).kernel


def test_thirty_sines_are_little_more_code_than_three():
    many, few = (VulkanDriver().compile(sines(sites), "portable+fma").code for sites in (30, 3))
    assert len(many) < 1.25 * len(few)


@pytest.mark.parametrize(("target", "own_sine"), [("portable", False), ("portable+fma", True)])
def test_fast_math_uses_the_instructions_that_are_accurate_enough(
    target, own_sine, require_program, run_command, tmp_path
):
    kernel = sines(1, fast_math=True)
    words = VulkanDriver().source(kernel, target).split()
    assert {"InverseSqrt", "Exp2", "Log2"} <= set(words)
    assert ("Sin" in words) == own_sine
    (tmp_path / "kernel.spv").write_bytes(VulkanDriver().compile(kernel, target).code)
    run_command(require_program("spirv-val"), "--target-env", "vulkan1.2", tmp_path / "kernel.spv")

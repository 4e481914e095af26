"""A function of the math library is compiled once, however many sites call it."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import halden as hal
from halden.backend import ArrayType, Type
from halden.compiler import frontend
from halden.compiler.arguments import Signature
from halden.testing import accuracy
from halden_cpu.codegen import module
from halden_cpu.targets import find_target


def lines(function, sites, kind, group_size=None):
    steps = tuple(range(sites))

    def kernel(x):
        i = hal.global_id(0)
        x[i] = sum(function(x[i] + step) for step in steps)

    signature = Signature((ArrayType(kind, 1),), 1, group_size)
    translated = frontend.translate(kernel, signature).kernel
    return module.generate(translated, find_target("x86-64-v3"))[0].count("\n")


@pytest.mark.parametrize(
    ("function", "kind", "group_size"),
    [
        (np.sin, Type.F32, None),
        (np.cos, Type.F64, (64,)),
        (np.exp, Type.F32, None),
        (lambda x: x**x, Type.F32, None),
        (math.erf, Type.F64, None),
        (math.lgamma, Type.F64, None),
    ],
)
def test_thirty_sites_are_little_more_code_than_three(function, kind, group_size):
    """Each further site adds its own arithmetic and a call, to the fast and the checked body."""
    many, few = (lines(function, sites, kind, group_size) for sites in (30, 3))
    assert many - few < 27 * 16


@hal.kernel
def waves(out, x):
    i = hal.global_id(0)
    out[0, i], out[1, i], out[2, i] = np.sin(x[i]), np.tan(x[i]), np.log(x[i])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_copy_and_a_call_give_the_same_bits(dtype):
    """Whole vectors run the copies. A launch of 7 items runs the checked body, which calls."""
    (values,) = accuracy.arguments("sin", dtype, 320)
    x = hal.array(values[:336])
    copied, called = hal.empty((3, 336), dtype), hal.empty((48, 3, 7), dtype)
    waves(copied, x, over=336)
    for part in range(48):
        waves(called[part], x[7 * part : 7 * part + 7], over=7)
    assert_array_equal(copied.numpy(), np.hstack(called.numpy()))

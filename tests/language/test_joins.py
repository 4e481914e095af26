"""Ranges at the ends of int64, and Python numbers that meet NumPy's where paths join."""

import itertools
import random
import sys

import numpy as np
import pytest

import halden as hal

TOP = sys.maxsize
ENDS = [-TOP - 1, -TOP, -(2**62) - 1, -(2**62), -5, -1, 0, 1, 7, 2**62, 2**62 + 1, TOP - 1, TOP]
STEPS = [1, -1, 2, -3, 2**61, -(2**61), 2**62 + 1, TOP, -TOP, -TOP - 1]
ROUNDS = """
    def f(start, stop, step):
        rounds, last, back = 0, 0, 0
        for last in range({0}):
            rounds += 1
            if rounds == 100:
                break
        for back in reversed(range({0})):
            break
        return rounds, last, back, bool(range({0}))
"""


@pytest.mark.parametrize(
    "form",
    ["start, stop, step", "start, stop", "-1, stop", "start, -5", "2**63 - 1, stop, -2", "stop"],
)
def test_a_range_has_pythons_rounds_whatever_its_ends(define, as_kernel, as_python, form):
    cases = random.Random(form).sample(list(itertools.product(ENDS, ENDS, STEPS)), 400)
    for function in (
        define(ROUNDS.format(form)),
        define(f"def f(start, stop, step): return len(range({form}))"),
    ):
        kernel = as_kernel(function, 0, 0, 0)
        for case in cases:
            assert kernel(*case) == as_python(function, *case), case


def test_a_range_refuses_a_uint64_that_a_python_int_cannot_hold(define, as_kernel):
    kernel = as_kernel(define("def f(n): return len(range(n, n + 3))"), np.uint64(0))
    assert (kernel(np.uint64(5)), kernel(np.uint64(2**63))) == ("3", OverflowError)


@pytest.mark.parametrize("step", STEPS)
def test_a_slice_has_numpys_elements_whatever_its_ends(define, as_kernel, as_python, step):
    function = define(f"def f(a, start, stop): v = a[start:stop:{step}]; return len(v), sum(v)")
    array = 2 ** np.arange(9)
    kernel = as_kernel(function, array, 0, 0)
    for case in itertools.product(ENDS, ENDS):
        assert kernel(array, *case) == as_python(function, array, *case), case


JOINS = [
    "t = a\n  if v > 0: t = v",
    "t = 1700000060.5\n  if v > 0: t = v",
    "t = max(v, a) if v < 9 else 0.1",
    "t = a\n  for k in range(int(v)): t += v",
    "t = 1e-50\n  while t < v: t = v",
    "t = (0.1, v, a, 16777217)[int(v) % 4]",
    "t = (lambda: v if v > 1 else -a)()",
]
USES = "t, t + v, v / t, t * 0.1, t + 1, t < v, t == a, np.float64(t),"
USES += " np.float_power(t, v * 0 + 1), np.float16(t), np.sqrt(abs(t))"


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_python_float_is_never_rounded_by_a_join(define, as_kernel, as_python, join, kind):
    function = define(f"def f(v, a):\n  {join}\n  return {USES}")
    kernel = as_kernel(function, kind(0), 0.0)
    for case in itertools.product(map(kind, [-1, 0.5, 1, 2, 3, 10]), [1700000060.5, 0.1]):
        assert kernel(*case) == as_python(function, *case), case


def test_such_a_join_runs_on_a_device_without_float64(define, translate):
    function = define("def f(x, a): x[0] /= np.sqrt(max(x[1], a)) + np.log(max(x[2], 1e-6))")
    translation = translate(function, np.zeros(3, "float32"), 1.0)
    assert hal.Feature.FLOAT64 in translation.kernel.info.features
    assert translation.float64_use is None


def test_a_constant_that_a_loop_may_leave_alone_needs_no_float64(define, translate):
    function = define("""
        def f(x):
            best = 1e30
            for v in x:
                if v < best:
                    best = v
            x[0] = np.sqrt(best)
    """)
    assert not translate(function, np.zeros(3, "float32")).kernel.info.features


def test_a_range_up_to_a_huge_uint64_has_no_length(define, as_kernel):
    kernel = as_kernel(define("def f(n): return len(range(n))"), np.uint64(0))
    assert (kernel(np.uint64(5)), kernel(np.uint64(2**63 + 5))) == ("5", OverflowError)

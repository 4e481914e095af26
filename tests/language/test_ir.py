"""What the IR and its description promise to the passes and the runtime."""

import collections

import numpy as np
import pytest

from halden.compiler import ir, walk
from halden.records import Feature

F32, I32 = np.zeros(4, "float32"), np.zeros(4, "int32")


def statements(translation, kind):
    return [s for s in walk.statements(translation.kernel.body) if isinstance(s, kind)]


@pytest.mark.parametrize(
    "line",
    [
        "y[0] += -a * x[0] / n + 0.1",
        "y[0] = math.exp(x[0]) * x[1] + math.sqrt(2 * math.pi)",
        "y[math.floor(x[0])] = max(x[0], a) if math.isnan(x[1]) else 0",
        "y[0] = min(max(x[0], 0.1), x[1]) * x[2]",
        "y[0] = sum(x, a) / x[0]",
        "y[0] = np.sqrt(sum(v * v for v in x) / n)",
        "y[0] = np.float32(n) ** 0.5 + float(n)",
        "y[0] = float(x[0]) < math.fabs(x[1])",
    ],
)
def test_everyday_float32_code_needs_no_float64(define, translate, line):
    function = define(f"def f(y, x, a, n): {line}")
    assert translate(function, F32, F32, 1.0, 1).kernel.info.features == set()


@pytest.mark.parametrize(
    ("line", "features"),
    [
        ("y[0] = a * a", {Feature.FLOAT64}),
        ("y[0] = np.exp(np.float64(y[1]))", {Feature.FLOAT64}),
        ("y[0] = np.float16(a)", {Feature.FLOAT16}),
        ("unused = np.float16(a * a)", set()),
        ("hal.atomic_add(y, 0, 1)", set()),
        ("hal.atomic_add(wide, 0, 1)", {Feature.ATOMICS64}),
        ("hal.hostcall(print)", {Feature.HOSTCALL}),
    ],
)
def test_features_are_those_used(define, translate, line, features):
    function = define(f"def f(y, wide, a): {line}")
    assert translate(function, F32, np.zeros(1, "int64"), 1.0).kernel.info.features == features


def test_a_sum_of_int32_is_one_int32_variable(define, translate):
    function = define("""
        def f(y, x):
            total = 0
            for v in x:
                if v > 0:
                    total += v
            y[0] = total
    """)
    translation = translate(function, I32, I32)
    counts = collections.Counter(s.target for s in statements(translation, ir.Assign))
    assert {variable.type.value for variable, count in counts.items() if count > 1} == {"int32"}
    assert [site.exception for site in translation.kernel.info.sites] == ["IndexError"]


def test_parameters_say_what_is_read_written_and_narrowed(define, translate):
    function = define("""
        def f(written, read, both, measured, always, sometimes):
            written[0] = read[0] + always + len(measured)
            if read[1]:
                hal.atomic_add(both[1:], 0, sometimes)
            read[2] + np.uint8(always)
    """)
    info = translate(function, I32, I32, I32, I32, 1, 1).kernel.info
    accesses = [(p.reads, p.writes) for p in info.parameters[:4]]
    assert accesses == [(False, True), (True, False), (True, True), (False, False)]
    assert [p.bounds for p in info.parameters[4:]] == [(0, 255), None]


def test_an_argument_is_not_bounded_after_a_possible_return(define, translate):
    function = define("""
        def f(y, n):
            if n > 100:
                return
            y[0] = n
    """)
    assert translate(function, I32, 1).kernel.info.parameters[1].bounds is None


def test_unchecked_kernels_lose_only_their_index_checks(define, translate):
    function = define("def f(y, n): y[n] = y[n] // y[0]")
    for checked, wanted in [(True, ["IndexError"] * 2), (False, [])]:
        sites = translate(function, I32, 1, checked=checked).kernel.info.sites
        assert [site.exception for site in sites] == [*wanted, "ZeroDivisionError"]


def test_a_branch_that_only_raises_is_a_check(define, translate):
    translation = translate(define("def f(n):\n if n < 0: raise ValueError(n + 1)"), 1)
    assert (len(statements(translation, ir.Check)), statements(translation, ir.If)) == (1, [])


def test_each_call_of_shared_makes_its_own_array(define, translate):
    function = define("""
        def f():
            make = lambda: hal.shared((hal.group_size(0), 2), "float32")
            for _ in range(3):
                make()[0, 0] = make()[1, 1]
            unused = make()
    """)
    kernel = translate(function, group_size=(8,)).kernel
    assert (len(kernel.scratch), kernel.info.shared_bytes) == (2, 128)


def test_a_users_names_and_text_stay_out_of_the_code(define, translate):
    function = define("def f(变量, _9):\n ß = 变量[_9]\n print('*/ \"', ß)")
    kernel = translate(function, I32, 1).kernel
    assert all(v.name.isascii() for v in (*kernel.words, *walk.assigned(kernel.body)))
    assert kernel.info.prints
    assert kernel.info.sites[1].parts[0] == '*/ " '

"""What a kernel cannot mean is refused at the user's line."""

import numpy as np
import pytest

from halden.compiler import ir, walk
from halden.errors import CompileError

X = np.zeros(4, "float32")
MUTABLE = {"LIST": [1], "DICT": {}, "ARRAY": X, "NESTED": (1, [2])}


def test_an_error_shows_each_line_with_a_caret_and_a_hint(define, translate):
    function = define("""
        def helper(x, é):
            return "é", x[é / 2]
        def f(x):
            x[0] = helper(x, 1)
    """)
    with pytest.raises(CompileError) as caught:
        translate(function, X)
    file = function.__code__.co_filename
    assert str(caught.value).splitlines()[:-1] == [
        "f: an index must be an integer, but this is a Python float",
        f'  File "{file}", line 5, in f',
        "    x[0] = helper(x, 1)",
        "           ^^^^^^^^^^^^",
        f'  File "{file}", line 3, in helper',
        '    return "é", x[é / 2]',
        "                ^^^^^^^^",
    ]
    assert str(caught.value).splitlines()[-1].startswith("hint: use //")


@pytest.mark.parametrize(
    ("line", "marked", "reason"),
    [
        ("x[0] = LIST[0]", "LIST[0]", "'LIST'.* is mutable"),
        ("x[0] = DICT['a']", "DICT['a']", "'DICT'.* is mutable"),
        ("ARRAY[0] = 1", "ARRAY[0]", "'ARRAY'.* is mutable"),
        ("x[0] = ARRAY.size", "ARRAY.size", "'ARRAY'.* is mutable"),
        ("x[0] = len(NESTED[1])", "len(NESTED[1])", r"'NESTED\[1\]'.* is mutable"),
        ("x[0] = sqrt(2)", "sqrt", "not defined(?s:.*)math.sqrt"),
        ("v = [1, 2]", "[1, 2]", "no lists"),
        ("v = x[:n] + 1", "x[:n] + 1", "must be known when the kernel is compiled"),
        ("x[n:] = x[:-n]", "x[n:]", "must be known when the kernel is compiled"),
        ("v = x[:2] = [1, 2]", "[1, 2]", "no lists"),
        ("v = x.shape[[0]]", "[0]", "no lists"),
        ("v = x.sort()", "x.sort", "no 'sort'"),
        ("v = np.sort(x)", "np.sort(x)", "cannot call np.sort"),
        ("v = x[0, 0]", "x[0, 0]", "too many indices"),
        ("v = x[n > 0]", "x[n > 0]", "mask"),
        ("v = x[0] & 1", "x[0] & 1", "NumPy has no bitwise_and"),
        ("v = (x[0] > 0) - (x[1] > 0)", "(x[0] > 0) - (x[1] > 0)", "NumPy has no subtract"),
        ("v = n + 2**64", "n + 2**64", "past 64 bits"),
        ("v = 9**9**9", "9**9**9", "more than 4096 bits"),
        ("x[0] = 1j * n", "x[0]", "real number"),
        ("v = (1,) * 10**9", "(1,) * 10**9", "too long"),
        ("v = v + 1", "v", "before it is assigned"),
        ("a, b = 1, 2, 3", "a, b", "expected 2 values"),
        ("v = zip(x, x)", "v", "iterator"),
        ("v = (x if n else 1)[0]", "(x if n else 1)[0]", "on one path"),
        ("v = round(x[0], 2)", "round(x[0], 2)", "no digits"),
        ("v = min(1, 2, key=abs)", "min(1, 2, key=abs)", "does not take these arguments"),
        ("v = (lambda a: a)()", "(lambda a: a)()", "missing its argument 'a'"),
        ("v = n is 1.0 * n", "n is 1.0 * n", "`is` compares only"),
        ("return n", "return n", "returns nothing"),
        ("import os", "import os", "no `import`"),
        ("print(f'{x[0]:d}')", None, "cannot be formatted"),
        ("print('%d' % n)", "'%d' % n", "f-string"),
        ("print(range(n))", "print(range(n))", "to format"),
        ("hal.global_id(1)", "hal.global_id(1)", "out of range"),
        ("hal.global_id(n)", "hal.global_id(n)", "known when the kernel is compiled"),
        ("hal.barrier()", "hal.barrier()", "needs fixed groups"),
        ("hal.local(n, 'int32')", "hal.local(n, 'int32')", "known when the kernel is compiled"),
        ("hal.local(10**6, int)", "hal.local(10**6, int)", "limit is 32,768"),
        ("hal.local(2, object)", "hal.local(2, object)", "no type"),
        ("hal.atomic_add(x[0], 1)", "hal.atomic_add(x[0], 1)", "array and the index apart"),
        ("hal.atomic_or(x, 0, 1)", "hal.atomic_or(x, 0, 1)", "takes integers"),
        ("hal.hostcall(lambda: 1)", "hal.hostcall(lambda: 1)", "does not exist on the host"),
    ],
)
def test_a_refusal_marks_the_cause(define, translate, line, marked, reason):
    with pytest.raises(CompileError, match=reason) as caught:
        translate(define(f"def f(x, n):\n    {line}", **MUTABLE), X, 1)
    frame = caught.value.frames[-1]
    assert frame.line == 2
    assert marked in (None, frame.text[frame.column : frame.end_column])


def test_code_behind_a_false_constant_is_not_translated(define, translate):
    function = define("def f(x):\n if x.ndim == 2: x[0, 0] = [1]\n else: x[0] = 1")
    assert walk.contains(translate(function, X).kernel.body, ir.Store)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def g(n): return n and g(n - 1)\ndef f(n): g(n)", r"g\(\) calls itself"),
        ("def g(n): h(n)\ndef h(n): g(n)\ndef f(n): g(n)", r"g\(\) calls itself"),
        ("def f(n): print(hal.local(4000, int)[n], hal.local(99, int)[n])", "32,792 bytes in all"),
        ("def f(n): yield n", "generator"),
        ("def f(n): print(" + " + ".join(["n"] * 900) + ")", "nested too deeply"),
        ("def f(n):\n if n == 0: pass\n" + " elif n == 1: print()\n" * 200, "nested"),
        ("def f(n):\n t = (n, n)\n" + " t = (t, t)\n" * 60, "too large"),
        ("def f(n):\n s = f'{n}'\n" + " s = s + s\n" * 60, "too long"),
        (
            "def g0(n): return n + 1\n"
            + "".join(f"def g{k + 1}(n): return g{k}(n) + g{k}(n)\n" for k in range(30))
            + "def f(n): print(g30(n))",
            "too large",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_recursion_and_oversized_programs_are_refused(define, translate, source, reason):
    with pytest.raises(CompileError, match=reason):
        translate(define(source), 1)


def test_deep_loops_whose_types_change_stay_small(define, translate):
    lines = ["def f(x):"]
    for depth in range(1, 9):
        lines += [" " * depth + f"s{depth} = 0", " " * depth + f"for k{depth} in range(len(x)):"]
    lines.append(" " * 9 + "s8 += x[k8]")
    lines += [" " * depth + f"s{depth - 1} += s{depth}" for depth in range(8, 1, -1)]
    kernel = translate(define("\n".join([*lines, " x[0] = s1"])), X).kernel
    assert sum(isinstance(s, ir.For) for s in walk.statements(kernel.body)) == 8

"""Each hint's advice compiles: every refusal that has one is here, beside its cure."""

import ast
import dataclasses
import functools
import random
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import halden as hal
import halden.numpy as xp
from halden.compiler import frontend


class Pair(NamedTuple):
    a: float
    b: float

    def __rmul__(self, k):
        return Pair(self.a * k, self.b * k)

    __mul__ = __rmul__


class Deferring(Pair):
    __array_ufunc__ = None


@dataclasses.dataclass
class Box:
    v: float = 0
    label = "box"


@dataclasses.dataclass(frozen=True)
class Frozen:
    v: float

    def __add__(self, other):
        return self

    def __bool__(self):
        return self.v

    @property
    def first(self):
        return self.v[0]

    @functools.cached_property
    def cached(self):
        return self.v[0]


@dataclasses.dataclass(frozen=True)
class Sometimes:
    v: int

    def __post_init__(self):
        if self.v:
            object.__setattr__(self, "w", 1)


class Clock:
    def __getattr__(self, name):
        return float(len(name))


def plain(v):
    return v


def adder():
    return lambda v: v + 1


def lengths(n):
    yield n


PACKED, ALIGNED = (np.zeros(4, np.dtype("u1, i4", align=align)) for align in (False, True))
ARGUMENTS = {
    "x": np.zeros(4, "float32"), "m": np.zeros((4, 3), "float32"), "n": 1, "k": hal.constant(2),
    "z": np.zeros(4, "complex64"), "packed": PACKED, "aligned": ALIGNED,
    "dates": np.zeros(4, [("t", "M8[s]")]), "ticks": np.zeros(4, "M8[s]").view(np.int64),
    "g": adder(), "h": adder(),
}  # fmt: skip
NAMES = {
    "xp": xp,
    **{cls.__name__: cls for cls in (Pair, Deferring, Box, Frozen, Sometimes)},
    "hal": hal, "random": random, "bfloat16": ml_dtypes.bfloat16, "clock": Clock(), "now": 1.5,
    "plain": plain, "cached": functools.cache(plain), "lengths": lengths,
    "LIST": [1], "TUPLE": (1,),
}  # fmt: skip
NESTED = "if n == 0: pass" + "|elif n == 1: print()" * 90
DOUBLING = "def g0(): pass" + "".join(f"|def g{k + 1}(): g{k}(); g{k}()" for k in range(20))
#: A bar starts a new line. With "groups" in front, the launch has them.
CASES = [
    ("x[0] = xp.sqrt(x[0])", "x[0] = np.sqrt(x[0])"),
    ("x[0] = xp.sum(x)", "x[0] = np.sum(x)"),
    ("v = list(x)", "v = (0, 0, 0), np.array(x), np.zeros(3)"),
    ("v = np.arange(n)", "v = n + np.arange(3), n + np.arange(k)"),
    ("v = np.arange(3, dtype=complex)", "v = np.arange(3).astype(complex)"),
    ("v = x[:n] + 1", "v = hal.load(x, n, 3) + 1, x[:k] + 1|for p in x[:n]: p + 1"),
    ("v = x.reshape(n, -1)", "v = x.reshape(2, TUPLE[0], -1), x.reshape(len(m)), x.reshape(k, 2)"),
    ("v = x * (1 if n else 1j)", "v = x * np.complex64(1 if n else 1j)"),
    ("v = 0|for p in m: v += p", "v = np.zeros(3, m.dtype)|for p in m: v += p"),
    ("v = x[x > 0]", "v = np.where(x > 0, x, 0); x[x > 0] = 1"),
    ("v = z.max()", "v = z.real.max(), abs(z).max()"),
    ("v = not x", "v = not x.any(), not x.all(), not x[0]"),
    ("v = hal.load(m, 0, 3)", "v = hal.load(m, (0, 0), (1, 3)), hal.load(m[0], 0, 3)"),
    ("print(np.zeros(99))", "print(np.zeros(99)[:9])"),
    (
        "v = np.empty(n)|assert n, f'" + "{n}" * 18 + "'",
        "v = np.empty(n)|assert n, f'{n}'",
    ),
    ("v = np.sinc(x[0])", "v = hal.hostcall(np.sinc, x[0], returns=x.dtype)"),
    ("v = cached(n)", "v = plain(n)"),
    ("v = random.random()", "v = hal.Random(n, hal.global_id(0)).random()"),
    ("v = sqrt(2)", "v = math.sqrt(2), np.sqrt(2)"),
    ("v = missing", "v = now"),
    ("v = clock.now", "v = now"),
    ("v = LIST[0]", "v = TUPLE[0], x[0]"),
    ("v = [1, 2]", "v = (1, 2), hal.local(2, int)"),
    ("v = [p for p in x]", "v = sum(p for p in x), tuple(p for p in range(3))"),
    ("v = (p for p in x)", "v = any(p for p in x), tuple(p for p in (1, 2))"),
    ("v = sum(w := p for p in x)", "for p in x: w = p"),
    ("v = Pair(*x)", "for v in x: pass|p, q, r = m[0]"),
    ("v = n in range(3)", "v = any(n == item for item in x), 0 <= n < 3"),
    ("v = None|for p in x: v = p|v + 1", "v = -1|for i in range(len(x)): v = i|x[v]"),
    ("v = Frozen(n) is Frozen(n)", "v = Frozen(n).v == Frozen(n).v"),
    ("v = Frozen(x).cached", "v = Frozen(x).first"),
    ("v = not Frozen(x[0] > 0)", "v = not Frozen(bool(x[0] > 0))"),
    ("v = zip(x, x)", "for v in zip(x, x): pass"),
    ("a, *b = 1, 2, 3", "t = 1, 2, 3; a, b = t[0], t[1:]"),
    ("v = (1,) * 9999", "v = hal.local(9999, 'int8')"),
    ("v = (1, 2) / 2", "a, b = 1, 2; v = a / 2, b / 2"),
    ("v = '%d' % n", "v = f'{n}'"),
    ("v = n is 1.0 * n", "v = n == 1.0 * n"),
    ("v = g is h", "v = 'g' == 'h', plain is plain"),
    ("v = x @ 2", "v = x * 2"),
    ("v = x.sort()", "v = x.shape, x.size, x.ndim, x.dtype, x.itemsize, x.T, m.mT, z.real, z.imag"),
    ("v = math.sqrt(m[0])", "v = math.sqrt(m[0, 0]), np.sqrt(m[0])"),
    ("hal.atomic_add(m, 0, 1)", "for j in range(3): hal.atomic_add(m, (0, j), 1)"),
    ("hal.local(3, int)[:] = m", "hal.local(3, int)[:] = m[0]"),
    ("x[:] = (1, 2), (3, 4)", "x[:2] = ((1, 2), (3, 4))[0]"),
    ("v = x[0, 0]", "v = m[0, 0]"),
    ("v = x[n > 0]", "v = x[int(n > 0)]"),
    ("v = x[n / 2]", "v = x[n // 2], x[int(n / 2)]"),
    ("v = (x if n else m[:, 0])[0]", "v = m[int(n > 0)][0], (x if n else m[:, 0].copy())[0]"),
    ("v = x[0] & 1", "v = np.int32(x[0]) & 1"),
    (
        "v = (x[0] > 0) - (x[1] > 0)",
        "p, q = x[0] > 0, x[1] > 0; v = int(p) - int(q), p ^ ~q, not p",
    ),
    ("v = np.floor(z[0])", "v = np.floor(z[0].real), np.floor(z[0].imag), np.floor(abs(z[0]))"),
    ("x[0] = z[0]", "x[:3] = z[0].real, z[0].imag, abs(z[0])"),
    ("v = n + 2**63", "v = np.uint64(n) + 2**63, float(n) + 2**63"),
    ("v = np.reciprocal(n)", "v = 1 / n"),
    ("v = round(x[0], 2)", "v = round(x[0] * 100) / 100"),
    ("v = x[0].view(np.int8)", "v = x[0].view(np.int32)"),
    ("v = hal.local(1, object)", "v = hal.local(1, bool), hal.local(1, 'complex128')"),
    ("v = hal.local(n, int)", "groups v = hal.local((2, k, hal.group_size(0), TUPLE[0]), int)"),
    ("v = hal.local(10**6, int)", "x[0] = 1"),
    ("print(hal.local(4000, int)[n], hal.local(99, int)[n])", "print(hal.local(4000, int)[n])"),
    ("v = packed[0] + 1", "v = packed[0]['f0'] + 1"),
    ("v = dates[0]['t']", "v = ticks[0]"),
    ("v = x[0] * Pair(1, 2)", "v = Pair(1, 2) * x[0], x[0] * Deferring(1, 2)"),
    ("v = Frozen(1) - Frozen(2)", "v = Frozen(1) + Frozen(2)"),
    ("Frozen(1).v = 2", "Box().v = x[0] = 2"),
    (
        "v = Box(1) if n else Box(2); v.v",
        "v = Box(); v.v = 1 if n else 2; (Frozen(1) if n else Frozen(2)).v",
    ),
    ("v = Box()|if n: v.label = 1|v.label", "v = Box()|if n: v.v = 1|v.v"),
    ("v = Sometimes(n)", "v = Frozen(n)"),
    ("if n: v = Box()|v.v", "v = Box()|if n: v.v = 1|v.v"),
    ("v = v + 1", "v = 0; v = v + 1"),
    ("return n", "x[0] = n"),
    ("lengths(n)", "plain(n)"),
    ("plain(**n)", "plain(v=n)"),
    ("raise", "raise KeyError('no')"),
    ("raise KeyError(v=1)", "raise KeyError('v is 1')"),
    ("try: pass|finally: pass", "if n: pass"),
    ("match n:| case 1: pass", "if n == 1: pass|elif n == 2: pass"),
    ("global now", "x[0] = now"),
    ("def g():| nonlocal n|g()", "def g(): return n + 1|n = g()"),
    ("import math", "math.sqrt(n)"),
    ("class A: pass", "Box()"),
    (
        "def g(v): return v and g(v - 1)|g(n)",
        "s, d = hal.local(9, int), 0|while n: s[d] = n; n -= 1",
    ),
    (
        "def o():| v = 1| def w(): return v| if n: return w| return w|o()()",
        "def o():| v = 1| def w(): return v| return w|o()()",
    ),
    (NESTED, "for v in range(90):| if n == v: print()"),
    (DOUBLING + "|g20()", DOUBLING + "|for _ in range(2**20): g0()"),
    ("hal.global_id(1)", "hal.global_id(0)"),
    ("hal.barrier()", "groups hal.barrier()"),
    (
        "groups if hal.local_id(0): hal.barrier()",
        "groups if hal.local_id(0): x[0] = 1|hal.barrier()",
    ),
    (
        "groups x[0] = 1|if x[1]: hal.barrier()",
        "groups s = hal.shared(1, int); s[0] = 1; hal.barrier()|if s[0]: hal.barrier()",
    ),
    ("groups hal.group_add(n > 0)", "groups hal.group_add(int(n > 0))"),
    ("groups hal.group_min(z[0])", "groups hal.group_min(z[0].real), hal.group_min(abs(z[0]))"),
    ("hal.atomic_add(x[0], 1)", "hal.atomic_add(x, 0, 1)"),
    ("hal.atomic_add(aligned['f0'], 0, 1)", "hal.atomic_add(x, 0, 1)"),
    ("hal.atomic_max(z, 0, 1)", "hal.atomic_max(x, 0, 1), hal.atomic_max(m, (0, 0), 1)"),
    ("hal.atomic_add(hal.local(1, int), 0, 1)", "hal.local(1, int)[0] += 1"),
    ("hal.atomic_add(packed['f1'], 0, 1)", "hal.atomic_add(aligned['f1'], 0, 1)"),
    (
        "groups hal.atomic_add(hal.shared(1, aligned.dtype)['f1'], 0, 1)",
        "groups hal.atomic_add(hal.shared(1, np.int32), 0, 1)",
    ),
    ("hal.hostcall(lambda: n)", "hal.hostcall(plain, n)"),
    ("hal.hostcall(plain, bfloat16(1))", "hal.hostcall(plain, np.float32(bfloat16(1)))"),
]
#: These ask for no change to a kernel's code. test_source.py follows them.
ABOUT_SOURCE = "source.py"


def compile_text(define, text):
    launch = {"groups": 1, "group_size": 2} if text.startswith("groups ") else {"over": 1}
    body = text.removeprefix("groups ").replace("|", "\n ")
    function = define(f"def f({', '.join(ARGUMENTS)}):\n {body}", **NAMES)
    with hal.use("mock"):
        hal.kernel(function).ir(**ARGUMENTS, **launch)


def hints_in(tree):
    """The expressions that become hints: by their place in a `Refusal`, or by their names."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("Refusal"), [_, hint]) | ast.Assign([ast.Name("hint")], hint):
                yield hint
            case ast.FunctionDef("_cure"):
                yield from (part.value for part in ast.walk(node) if isinstance(part, ast.Return))
            case ast.AnnAssign(ast.Name("_UNSUPPORTED"), _, table):
                yield from (
                    pair.elts[-1] for pair in ast.walk(table) if isinstance(pair, ast.Tuple)
                )


def test_the_advice_of_every_hint_compiles(define):
    shown = []
    for refused, cured in CASES:
        with pytest.raises(hal.CompileError, match="hint: ") as caught:
            compile_text(define, refused)
        shown.append(str(caught.value).rpartition("hint: ")[2])
        compile_text(define, cured)
    files = [
        path for path in Path(frontend.__file__).parent.glob("*.py") if path.name != ABOUT_SOURCE
    ]
    written = {
        part.value
        for path in files
        for hint in hints_in(ast.parse(path.read_text(encoding="utf-8")))
        for part in ast.walk(hint)
        if isinstance(part, ast.Constant) and isinstance(part.value, str) and " " in part.value
    }
    assert len(written) > 70
    assert [text for text in written if not any(text in hint for hint in shown)] == []


def test_a_numpy_function_is_not_taken_for_a_decorated_helper(define):
    with pytest.raises(hal.CompileError, match=r"cannot call np\.sinc(?s:.*)hal\.hostcall"):
        compile_text(define, "np.sinc(x[0])")


@pytest.mark.parametrize("spec", [">9999999999", ".9999999999f", "٩٩٩٩٩٩٩٩٩٩"])
@pytest.mark.parametrize("value", ["x[0]", "1.5", "z[0]"])
def test_a_huge_width_or_precision_is_refused(define, value, spec):
    with pytest.raises(hal.CompileError, match="may be at most 4096"):
        compile_text(define, f"print(f'{{{value}:{spec}}}')")

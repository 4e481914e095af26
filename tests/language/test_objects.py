"""Records and objects in kernels follow Python's object model."""

import dataclasses
import enum
import functools
import math
import operator
from collections import namedtuple
from typing import NamedTuple

import attrs
import numpy as np
import pytest

import halden as hal

X = np.array([1.5, -2, 0.25, 7], "float32")


class Vec(NamedTuple):
    x: float
    y: float = 1.0

    __array_ufunc__ = None

    def __add__(self, other):
        if not isinstance(other, Vec):
            return NotImplemented
        return Vec(self.x + other.x, self.y + other.y)

    def __mul__(self, k):
        return Vec(self.x * k, self.y * k)

    __rmul__ = __mul__

    def __neg__(self):
        return self * -1

    def __matmul__(self, other):
        return self.x * other.x + self.y * other.y

    def __abs__(self):
        return np.sqrt(self @ self)

    @property
    def flipped(self):
        return self._replace(x=self.y, y=self.x)

    @classmethod
    def diagonal(cls, v):
        return cls(v, y=v)

    @staticmethod
    def twice(v):
        return 2 * v


@dataclasses.dataclass(frozen=True, order=True)
class Interval:
    low: float
    high: float = 10.0
    label: str = dataclasses.field(default="i", compare=False, repr=False)
    width: float = dataclasses.field(init=False)
    pad: dataclasses.InitVar[int] = 0

    def __post_init__(self, pad):
        object.__setattr__(self, "width", self.high - self.low + pad)

    def __contains__(self, v):
        return self.low <= v < self.high

    def __radd__(self, v):
        return Interval(self.low + v, self.high + v)

    def __bool__(self):
        return bool(self.width > 0)

    def __iter__(self):
        return iter((self.low, self.high))

    def __call__(self, t, *, clamp=False):
        return self.low + (min(t, 1) if clamp else t) * self.width


@attrs.frozen(order=True)
class Pair:
    _first: int = attrs.field(converter=int)
    second: int = attrs.Factory(lambda self: self._first + 1, takes_self=True)


class Counter:
    step = 1

    def __init__(self, start=0):
        self.total = start
        self._calls = 0

    def add(self, v):
        self._calls += self.step
        if v < 0:
            return False
        self.total += v
        return True

    @property
    def calls(self):
        return self._calls

    @calls.setter
    def calls(self, n):
        self._calls = 100 * n

    def __iadd__(self, v):
        self.add(v)
        return self


class Doubling(Counter):
    step = 2

    def __init__(self):
        super().__init__(start=0.0)

    def add(self, v):
        return super().add(2 * v)


class Stack:
    __slots__ = ("depth", "items")

    def __init__(self, size):
        self.items, self.depth = hal.local(size, np.float32), 0

    def push(self, v):
        self[self.depth] = v
        self.depth += 1

    def pop(self):
        self.depth -= 1
        return self[self.depth]

    def __len__(self):
        return self.depth

    def __getitem__(self, n):
        return self.items[n]

    def __setitem__(self, n, v):
        self.items[n] = v


class Backwards(tuple):
    def __getitem__(self, n):
        return super().__getitem__(-1 - n)

    def __len__(self):
        return 0

    def __eq__(self, other):
        return True

    def __repr__(self):
        return f"<{self[0]}>"

    __hash__ = None


class Unit(namedtuple("Unit", "x y")):
    def __new__(cls, x, y):
        size = abs(x) + abs(y)
        return super().__new__(cls, x / size, y / size)

    @property
    def y(self):
        return "hidden"


@functools.total_ordering
@dataclasses.dataclass(frozen=True, eq=False)
class Magnitude:
    v: float

    def __eq__(self, other):
        return abs(self.v) == abs(other.v)

    def __lt__(self, other):
        return abs(self.v) < abs(other.v)

    def __index__(self):
        return int(abs(self.v))

    def __float__(self):
        return float(self.v)

    def __format__(self, spec):
        return spec + f"|{self.v}|"

    __hash__ = None


class Mode(enum.Enum):
    ON = 1
    OFF = 2


class Modular(int):
    def __add__(self, other):
        return (int(self) + other) % 7


class Shouting(str):
    def __eq__(self, other):
        return True

    __hash__ = None


class Private(Counter):
    def __init__(self, __start):
        self.__total = __start
        super().__init__(2)

    def both(self):
        return self.__total, self.total


class Heir(Private):
    def __init__(self):
        super().__init__(1)
        self.__total = 5


@dataclasses.dataclass(frozen=True)
class Ratio:
    top: int
    bottom: int
    scale = 1

    def __post_init__(self):
        object.__setattr__(self, "scale", 2 * self.top)

    def __eq__(self, other):
        return self.top // self.bottom == other.top // other.bottom

    def __lt__(self, other):
        return self.top // self.bottom < other.top // other.bottom

    @functools.cached_property
    def twice(self):
        return 2 * self.top

    def rows(self, x):
        return zip(x, x[1:])  # noqa: B905, RUF007

    __hash__ = None


RATIOS = Ratio(3, 1), Ratio(4, 1)
Plain = namedtuple("Plain", "a b")
G, W, ORIGIN, SPAN = Vec(1, 2), Vec(10, 20), Vec(0.0, 0.0), Interval(0.0)
BACK, SIX, LOUD = Backwards((1, 2, 3)), Modular(6), Shouting("a")
HALF = functools.partial(operator.mul, 0.5)


def options(*args, scale=1, **more):
    return len(args), len(more), more.get("a", scale), "b" in more, tuple(more.values())


def forward(*args, **keywords):
    return options(*args, a=5, **keywords)


PROGRAMS = """
print((G + W)[0], G + W, G * 2, 2 * G, -G, G @ W, G == (1, 2), G < W, len(G), (3,) + G)

p = Vec(x[0], x[1])
print(p + p, x[2] * p, abs(p), p.flipped, Vec(x[0]), Vec.diagonal(n), p.twice(n))

p = Vec(y=n, x=x[0])
a, b = p
print(a, b, p[-1], p[:1], p._fields, Vec._make(x[:2]), type(p)(1, 2))

print(sum((Vec(x[0], x[1]), Vec(x[2], x[3])), ORIGIN), options(**Plain(1, n)._asdict()))

p = Plain(1, 2) if n > 0 else Vec(3, 4).flipped[:]
print(p[0] + p[1])

p = ORIGIN
for v in x:
  if v > 0: p += Vec(v, v)
print(p)

s = Interval(x[0], pad=n)
print(s, s.width, s.label, x[2] in s, x[3] not in s, bool(s), s(2, clamp=True))

s = Interval(x[0], x[1])
print(n + s, x[2] + s, not s, *s, s == s, s != SPAN, s < SPAN, s == 1)

s = SPAN
for v in x:
  s = max(s, Interval(float(v)))
print(s, SPAN is SPAN, s is None)

print(dataclasses.replace(SPAN, high=n), f"{SPAN!r} {SPAN}", isinstance(SPAN, Interval | int))

p = Pair(x[3])
print(p, p < Pair(n, 0), p != p, attrs.evolve(p, first=n))

c = Counter()
d = c
for v in x:
  if not d.add(v): continue
  c.total += 1
print(c.total, d.calls, c is d)

c = Doubling()
while c.calls < 6:
  c += x[c.calls // 2]
c.calls = n
print(c.total, c.calls, c == Counter())

c = Counter(n)
for k in range(9):
  for v in x: c.add(v)
  if c.total > 20: break
else: c.total = -1
print(c.total)

c = Counter()
if n > 0: c.extra = x[0]
else: c.extra = 0.1
print(c.extra)

for v in x:
  c = Counter(v)
  c.add(1)
  print(c.total)

s = Stack(4)
for v in x: s.push(v)
s[0] += 1
while s: print(len(s), s.pop())

t = Backwards((n, x[0]))
print(t[0], BACK[0], len(t), bool(t), t == 1, (1,) == t, t != BACK, *t, t, (t,))

u = Unit(x[0], x[1])
print(u.x, u.y, u[1])

m = Magnitude(x[1])
print(m >= Magnitude(2), m > Magnitude(n), m != Magnitude(2), x[m], float(m), f"{m:ab}")

print(min((x[0], 0), (x[1], 1), (x[1], -1)), max(Plain(n, 1), Plain(2, 2)))

print(Mode.ON == Mode.OFF, Mode.ON != Mode.OFF, Mode.ON is Mode.ON)
print(Mode.OFF, Mode.OFF.value, LOUD == "b")

print(options(1, 2), options(scale=n, b=x[0]), forward(n, c=1), HALF(x[0]))

print(isinstance(n, int), isinstance(x[0], (float, np.floating)), isinstance(x if n else x, tuple))

print(Heir().both(), RATIOS[int(n > 0)].scale, Ratio(n, 1).twice, functools.partial(Vec, y=n)(2))
for p, q in Ratio(1, 1).rows(x):
  print(p, q)

one, broken = Ratio(n, n), Ratio(n, n - n)
print(broken in (broken,), (broken, 1) < (broken, 2))
print(one in (one, broken), (n, one) == (0, broken), (n, one) < (0, broken), any((n, Counter())))

print(sum((Vec(v, n) for v in x), ORIGIN), sum((v for v in x), start=0.1), math.prod(v for v in x))
print(max((v for v in x[:n] if v > 5), default=-0.1), sum([v * v for v in x]))
print(sum(reversed(x)), max(zip(x, range(9))), all(x), math.prod(x))
print(Vec(*(p + q for p, q in zip(G, W))), Vec(*[n * p for p in G]))

values = tuple(max(x[k % 4], 0.1 * n) for k in range(14))
print(values, values[0].view(np.int32) if n > 0 else 0)
""".strip().split("\n\n")


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
@pytest.mark.parametrize("n", [3, -1])
def test_a_program_prints_what_python_does(define, agree, program, n):
    body = "".join(f"\n  {line}" for line in program.splitlines())
    names = {name: value for name, value in globals().items() if name[0] != "_"}
    assert agree(define(f"def f(x, n):{body}", **names), X, n)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x[0] = SIX + 1", "'SIX' is a Modular, which changes"),
        ("G.x = 1", "cannot set 'x'"),
        ("Interval(1).low = 2", "cannot set 'low'"),
        ("Stack(1).other = 2", "'other' of a mutable Stack cannot be set"),
        ("Vec(1, 2, 3)", "too many positional"),
        ("Vec(1).z", "a Vec has no attribute 'z'"),
        ("G + (3,)", "does not take a Vec and a tuple"),
        ("Interval(1) * 2", "does not take a Interval|__mul__"),
        ("x[0] * Plain(1, 2)", "NumPy would turn a Plain into an array"),
        ("c = Counter() if n else Counter(); c.add(1)", "cannot depend on the path(?s:.*)frozen"),
        ("print((G if n else Plain(1, 2)) + G)", "on one path"),
        ("print(Plain(1, 2) if n else (1, 2))", "to format"),
        ("reversed(BACK)", "expected an array"),
        ("p = Magnitude(n)" + "; p = Magnitude((p, p))" * 60, "too large"),
        ("Mode(1)", "cannot call Mode"),
    ],
)
def test_what_cannot_be_followed_is_refused(define, translate, line, reason):
    names = {name: value for name, value in globals().items() if name[0] != "_"}
    with pytest.raises(hal.CompileError, match=reason):
        translate(define(f"def f(x, n): {line}", **names), X, 1)


def test_an_attribute_that_one_path_left_unset_raises(define):
    source = "def f(n):\n c = Counter()\n if n: c.extra = 1\n print(c.extra)"
    with hal.use("mock"):
        hal.kernel(define(source, Counter=Counter))(0, over=1)
        with pytest.raises(AttributeError, match="'Counter' object has no attribute 'extra'"):
            hal.synchronize()


def test_a_change_to_a_class_is_followed(define):
    class Scaled(NamedTuple):
        v: float

        def value(self):
            return self.v

    source = "def f(out): out[0] = Scaled(2).value() + len(Scaled(2))"
    kernel, results = hal.kernel(define(source, Scaled=Scaled)), []
    with hal.use("mock"):
        out = hal.zeros(1, "float64")
        for name, text in [("other", "0"), ("value", "math.pi"), ("__len__", "10")]:
            setattr(Scaled, name, define(f"def f(self): return {text}"))
            kernel(out, over=1)
            results.append(out.numpy()[0])
    assert results == [3, math.pi + 1, math.pi + 10]


def test_a_captured_record_may_be_called_on_the_host(define):
    function = define("def f(x): x[0] = hal.hostcall(SPAN, x[2], returns=x.dtype)", SPAN=SPAN)
    with hal.use("cpu"):
        x = hal.array(X)
        hal.kernel(function)(x, over=1)
        assert x.numpy()[0] == 2.5


def test_an_argument_is_not_taken_for_another_object_than_a_captured_one(define):
    water = Counter()
    kernel = hal.kernel(define("def f(m): print(m == WATER)", WATER=water))
    with hal.use("mock"), pytest.raises(hal.CompileError, match="whether two records"):
        kernel(water, over=1)


def test_a_bound_call_reads_a_numpy_record_anew(define):
    record = np.zeros(1, "f4, i2")[0]
    with hal.use("mock"):
        out = hal.zeros(1, "float32")
        call = hal.kernel(define("def f(out, r): out[0] = r[0]")).bind(out, record, over=1)
        record["f0"] = 5
        call()
        assert out.numpy()[0] == 5

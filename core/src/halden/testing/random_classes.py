"""Topics of random kernels: instances of the user's classes, and arguments that are not flat."""

from halden.testing.random_expressions import Expression, kinds_of, scalar
from halden.testing.random_statements import Writer

_FROZEN = "class {}(typing.NamedTuple):", "@dataclasses.dataclass(frozen=True)\nclass {}:"
_POINT = """
    x: object
    y: object
    def __add__(self, other): return Point(self.x + other.x, self.y + other.y)
    def __sub__(self, other): return type(self)(y=self.y - other.y, x=self.x - other.x)
    def __neg__(self): return Point(-self.x, -self.y)
    def __abs__(self): return abs(self.x)
    @property
    def twice(self): return self.y + self.y
    def upper(self, other): return self if self.x > other.x else other
    @classmethod
    def like(cls, other): return cls(other.x, other.y)
"""
_TALLY = """\
class Tally:
    def __init__(self, total):
        self.total, self.count = total, 0
    def add(self, value):
        if value > self.total:
            self.count += 1
            return self.total
        self.total += value
        return value
    def __call__(self):
        self.count = (self.count + 3) % 7
        return self.count
    def __iadd__(self, value):
        self.total -= value
        return self
    @property
    def mirrored(self): return -self.total
def drain(tally, value):
    for _ in range(tally.count % 3):
        tally.add(value)
"""
_PLAIN_PAIR = """\
class Pair(tuple):
    def __new__(cls, a, b): return super().__new__(cls, (a, b))
    @property
    def a(self): return super().__getitem__(0)
    @property
    def b(self): return tuple.__getitem__(self, 1)"""
_OVERRIDES = (
    "def __add__(self, other): return type(self)(self.a + other.a, self.b + other.b)",
    "def __radd__(self, other): return self.b, 5",
    "def __mul__(self, times): return self.a * times, self.b - times",
    "def __getitem__(self, k): return self.b - k",
    "def __len__(self): return 0",
    "def __iter__(self): return iter((self.b, 4, self.a))",
    "def __iadd__(self, other): return type(self)(other.b, self.a)",
    "def __bool__(self): return self.a > self.b",
    "def __contains__(self, value): return value > self.a",
    "def __eq__(self, other): return self.a % 2 == other[0] % 2",
    "def __lt__(self, other): return self.b > other.b",
)
#: Each is a small Python int, whichever of the methods are overridden.
_TUPLE_USES = (
    *("(S + T)[0]", "((1, 2) + S)[1]", "(S * 2)[1]", "S[0]", "S[-1]", "len(S)", "sum(S)", "S.b"),
    *("(1 if S else 2)", "int(not S)", "int(3 in S)", "int(S == T)", "int(S != T)", "int(S < T)"),
    *("int(S > T)", "max(S)", "(*S, 0)[1]", "tuple(S)[1]", "int(S == (1, 3))", "int((2, 3) < S)"),
    *("(S or T).a", "int(S in (T, (1, 3)))", "sum(k * v for k, v in enumerate(S))"),
)


def records(w: Writer) -> None:
    """Named tuples and frozen dataclasses."""
    rng, x, y = w.rng, w.some_number(), w.some_number()
    head = rng.choice(_FROZEN)
    w.definitions.append(head.format("Point") + _POINT)
    constant = f"Point({w.constant(x)}, {w.constant(y)})"
    if rng.random() < 0.5:
        w.parameters["origin"] = constant
    else:
        w.definitions.append(f"origin = {constant}\n")
    replace = "p._replace(" if "Named" in head else "dataclasses.replace(p, "
    w.line(f"p = Point({w.of(kinds_of(x), 0)}, y={w.of(kinds_of(y), 0)})")
    w.add_leaves(x, "p.x", "abs(p)", "(p + origin).x", "(origin if TEST else p).x")
    w.add_leaves(y, "p.y", "p.twice", "p.upper(origin).y", "(-p).twice")
    w.add_moves(x, "p += origin", "p = origin - p", "p = p.upper(Point(VALUE, origin.y))")
    w.add_moves(y, f"p = {replace}y=VALUE)", "p = Point.like(-p) if TEST else p + p")
    w.results += [Expression("p.x", kinds_of(x)), Expression("p.y", kinds_of(y))]


def instances(w: Writer) -> None:
    """An instance whose methods change it, under two names."""
    kind = w.some_number()
    w.definitions.append(_TALLY)
    w.line(f"tally = same = Tally({w.of(kinds_of(kind), 0)})")
    w.add_leaves(kind, "tally.total", "same.mirrored", "tally.add(VALUE)")
    w.add_leaves(int, "same()", "tally.count")
    w.add_moves(kind, "same.add(VALUE)", "tally += VALUE", "drain(same, VALUE)")
    w.add_moves(kind, "same.total = VALUE", "tally.total -= VALUE", "tally.count += same()")
    w.results += [
        Expression("tally.total", kinds_of(kind)),
        Expression("same.count", kinds_of(int)),
    ]


def tuple_subclasses(w: Writer) -> None:
    """Tuples that override operators, indexing, length or truth: captured, passed and made."""
    rng = w.rng
    head = rng.choice(
        [
            "class Pair(typing.NamedTuple):\n    a: int\n    b: int",
            "class Pair(collections.namedtuple('Base', 'a b')):",
            _PLAIN_PAIR,
        ]
    )
    methods = "".join(f"\n    {method}" for method in rng.sample(_OVERRIDES, rng.randint(2, 7)))
    w.definitions.append(f"{head}{methods}\nfixed = Pair({rng.randint(0, 5)}, 3)\n")
    w.parameters["passed"] = f"Pair({rng.randint(0, 5)}, {rng.randint(0, 5)})"
    w.line("made = Pair(i % 5, n % 4)")

    def use() -> Expression:
        first, second = rng.choices(["fixed", "passed", "made"], k=2)
        text = rng.choice(_TUPLE_USES).replace("S", first).replace("T", second)
        return Expression(text, kinds_of(int))

    w.leaves.append(use)
    w.moves += [lambda: w.record(use())] * 2
    w.add_moves(int, "made = Pair(VALUE, made.a)", "made = passed if TEST else fixed")
    if "__iadd__" in methods:
        w.add_moves(int, "made += passed")
    w.results += [use(), use()]


def arguments(w: Writer) -> None:
    """Two of the kinds of argument that are neither an array nor a number."""
    for add in w.rng.sample([_record, _optional, _function, _rest, _named, _constant], 2):
        known = len(w.leaves)
        add(w, w.some_number())
        w.results.append(w.rng.choice(w.leaves[known:])())
        w.moves.append(lambda leaf=w.leaves[-1]: w.record(leaf()))  # type: ignore[misc]


def _record(w: Writer, kind: type) -> None:
    head = w.rng.choice([*_FROZEN, "@dataclasses.dataclass\nclass {}:"]).format("Inputs")
    fields = "".join(f"\n    {name}: object" for name in ("gain", "nested", "unused"))
    w.definitions.append(f"{head}{fields}\n    def at(self, k): return self.nested[1][0][k]\n")
    w.parameters["given"] = f"Inputs({w.constant(kind)}, (True, (x2[::-1], 7)), 'text')"
    w.add_leaves(kind, "given.gain", "(given.gain if given.nested[0] else VALUE)")
    w.add_leaves(scalar(w.inputs[2]), "given.at(INDEX)", "given.nested[-1][0][given.nested[1][1]]")


def _optional(w: Writer, kind: type) -> None:
    w.parameters["maybe"] = w.rng.choice(["None", "x3"])
    w.add_leaves(scalar(w.inputs[3]), "(VALUE if maybe is None else maybe[INDEX])")


def _function(w: Writer, kind: type) -> None:
    number = w.constant(kind)
    w.definitions.append("def moved(by, v, back=False): return v - by if back else v + by\n")
    w.parameters["then"] = w.rng.choice(
        [
            "abs",
            "lambda v: -v",
            f"(lambda by: lambda v: v - by)({number})",
            f"functools.partial(moved, {number})",
            f"functools.partial(moved, {number}, back=True)",
        ]
    )
    w.add_leaves(kind, "then(VALUE)")


def _rest(w: Writer, kind: type) -> None:
    numbers = [w.constant(kind) for _ in range(w.rng.randint(1, 2))]
    w.parameters["*rest"] = f"(x1, {', '.join(numbers)})"
    w.add_leaves(scalar(w.inputs[1]), "rest[0][INDEX]", "rest[0][len(rest)]")
    w.add_leaves(kind, "rest[-1]", "max(VALUE, *rest[1:])")


def _named(w: Writer, kind: type) -> None:
    w.definitions.append("def picked(*, low, high=None, **others): return low\n")
    w.parameters["**named"] = f"dict(low={w.constant(kind)}, spare=x0)"
    w.add_leaves(scalar(w.inputs[0]), "named['spare'][INDEX, INDEX]")
    w.add_leaves(kind, "named['low']", "picked(**named)", "named.get('absent', VALUE)")


def _constant(w: Writer, kind: type) -> None:
    w.parameters["place"] = f"hal.constant({w.rng.randrange(2)})"
    w.parameters["mode"] = repr(w.rng.choice(["up", "down"]))
    w.add_leaves(kind, "(VALUE, VALUE)[place]", "(VALUE if mode == 'up' else VALUE)")

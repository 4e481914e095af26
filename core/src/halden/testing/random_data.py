"""Topics of random kernels: complex numbers, bfloat16, structured arrays and random numbers."""

from typing import Any

import numpy as np

from halden.testing.random_expressions import (
    BFLOAT16,
    DTYPES,
    Expression,
    kinds_of,
    scalar,
    spelled,
)
from halden.testing.random_statements import INEXACT, Writer

_EXACT = (
    *("({0} + {1})", "({0} - {1})", "(-{0})", "{0}.conjugate()", "np.conj({0})", "(+{0})"),
    *("complex({0})", "np.complex64({0})", "({0} * 2)", "({0} * 1j)"),
)
#: Of numbers whose parts are below 4, so that none is ill-conditioned.
_INEXACT = (
    *("A * B", "A * B + A", "A / (B + 9)", "1 / (A - 9j)", "A**2", "abs(A)", "np.sqrt(A)"),
    *("np.exp(A / 2)", "np.log(A + 9)", "np.angle(A + 9)"),
)
_CMATH = "cmath.sqrt(A)", "cmath.exp(A / 2)", "cmath.phase(A + 9)", "complex(A) * B"


def complex_numbers(w: Writer) -> None:
    """Products may fuse, so only those of small integers are among the exact operations."""
    rng = w.rng
    arrays = [np.complex64, np.complex128][: 1 + w.float64]
    stored, kind = rng.choice(arrays), rng.choice([complex, *arrays])
    parts = {complex: float, np.complex64: np.float32, np.complex128: np.float64}
    name = spelled(kind)
    w.table = np.dtype(stored)
    w.parameters["table"] = "table"
    w.parameters["shift"] = f"{name}({rng.uniform(-3, 3)} + 0.3j)"
    # They are read before any statement can write the table.
    w.line("za, zb = table[i, 0], table[i, -1 - i % 7]")
    w.line(f"z = {name}(za)")

    def leaf() -> Expression:
        text, cls = rng.choice(
            [
                *[("z", kind), ("z", kind), ("shift", kind), (f"table[i, {w.index(0)}]", stored)],
                ("(complex(i % 5, n) * (2 - 3j))", complex),
                (f"complex(w, x1[{w.index(0)}])", complex),
            ]
        )
        return Expression(text, kinds_of(cls))

    def value() -> Expression:
        if rng.random() < 0.25:
            z, real = leaf(), w.some_number()
            both = iter(rng.sample([z, Expression(w.of(kinds_of(real), 0), kinds_of(real))], 2) * 9)
            mixed = w.combine(_EXACT[:2], lambda: next(both))
            return mixed if mixed.kinds <= set(parts) else z
        return w.combine(_EXACT, leaf)

    def part() -> Expression:
        found = value()
        text = rng.choice(["{}.real", "{}.imag"]).format(found.text)
        return Expression(text, frozenset(parts[each] for each in found.kinds))

    def inexact() -> None:
        template = rng.choice(_INEXACT + _CMATH * w.float64)
        text = template.replace("A", "za").replace("B", "zb")
        w.line(f"floats[i, {INEXACT}] = ({text}).{rng.choice(['real', 'real', 'imag'])}")

    w.leaves += [part, part, lambda: w.combine(("({0} == {1})", "({0} != {1})", "bool({0})"), leaf)]
    w.moves += [
        lambda: w.line(f"z = {name}({value().text})"),
        lambda: w.line(f"table[i, {w.index(0)}] {rng.choice(['=', '+='])} {name}({value().text})"),
        inexact,
    ]
    w.results += [Expression(f"z.{each}", kinds_of(parts[kind])) for each in ("real", "imag")]


def bfloat16(w: Writer) -> None:
    """An input has this type too, so every expression may meet it."""
    assert BFLOAT16 is not None
    w.parameters["half"] = w.constant(BFLOAT16)
    w.line(f"brain = {w.of(kinds_of(BFLOAT16), 1)}")
    w.add_leaves(BFLOAT16, "brain", "brain", "half", "(brain * half)", "VALUE")
    w.add_moves(BFLOAT16, "brain = VALUE", "brain += VALUE", "brain = brain * half - VALUE")
    w.results.append(Expression("brain", kinds_of(BFLOAT16)))


def structured(w: Writer) -> None:
    """Records and fields of a structured array, through views that alias each other."""
    rng, align = w.rng, w.rng.random() < 0.5
    a, b, c, d = rng.choices([each for each in (*DTYPES, *w.inputs) if _fits(w, each)], k=4)
    inner = np.dtype([("d", d), ("e", "u1")], align=align)
    fields: list[Any] = [("a", a), ("b", b), ("c", c, (2,)), ("inner", inner), ("z", "c8")]
    w.table = np.dtype(rng.sample(fields, len(fields)), align=align)
    w.parameters |= {"table": "table", "column": "table['b']"}
    w.line(f"row, cell = table[i], table[i, {w.index(0)}]")
    places = {
        "a": (a, ["cell['a']", "table[i, INDEX]['a']", "table['a'][i, INDEX]", "row['a'][INDEX]"]),
        "b": (b, ["cell['b']", "column[i, INDEX]", "row[::-1][INDEX]['b']"]),
        "c": (c, ["cell['c'][i % 2]", "row['c'][INDEX, -1]", "table['c'][i, INDEX][0]"]),
        "d": (d, ["cell['inner']['d']", "table['inner']['d'][i, INDEX]"]),
    }
    for dtype, texts in places.values():
        w.add_leaves(scalar(dtype), *texts)
        w.add_moves(scalar(dtype), *[f"{text} {op} VALUE" for text in texts for op in ("=", "+=")])
    w.add_moves(
        scalar(d),
        *("cell = row[INDEX]", "row[INDEX] = cell", "row[INDEX]['inner'] = VALUE, 7"),
        *("row[0], row[INDEX] = row[INDEX], row[0]", "cell['inner'] = row[INDEX]['inner']"),
        *("row[0], row[INDEX] = row[INDEX].copy(), row[0].copy()", "cell['c'] = cell['c'][::-1]"),
        *("row['inner']['d'][INDEX, ...] += VALUE", "cell['inner']['d'], _ = row[INDEX]['inner']"),
    )
    w.add_leaves(np.float32, "cell['z'].real", "row['z'][INDEX].imag")
    w.add_moves(np.float32, "cell['z'] -= VALUE", "row['z'][INDEX] = complex(1, VALUE)")
    w.add_moves(np.float32, "row['z'].imag[INDEX] = VALUE")
    w.results.append(Expression("cell['a']", kinds_of(scalar(a))))


def _fits(w: Writer, dtype: str) -> bool:
    return w.float64 or dtype != "float64"


def random_numbers(w: Writer) -> None:
    """Uniform floats and integers. Each call is long to compile, so a kernel has at most three."""
    rng = w.rng
    seed = rng.choice(["n", "2**64 - 1", "np.uint8(n)", str(rng.getrandbits(64))])
    w.line(f"rng = hal.Random({seed}, {rng.choice(['i', 'i', 'np.uint64(i) << 40', 'i % 3'])})")
    floats = [name for name in ("float16", "float32", "float64") if _fits(w, name)]
    draws = [Expression(f"rng.random(np.{name})", kinds_of(scalar(name))) for name in floats]
    for bounds in ("6", "-n, i + 1", "m, np.uint8(99)"):
        draws.append(Expression(f"rng.integers({bounds})", kinds_of(int)))
    for bounds in ("-2**63, 2**63", "-2**62 - i, 2**62 + 1", "2**32 + i"):
        draws.append(Expression(f"np.int64(rng.integers({bounds}))", kinds_of(np.int64)))
    unwritten = rng.sample(draws, 2)

    def draw() -> Expression:
        return unwritten.pop() if unwritten else Expression("n", kinds_of(int))

    def repeat() -> None:
        w.line("for _ in range(1 + i % 3):")
        w.indent += 1
        w.record(draw())
        w.indent -= 1

    w.moves += [repeat, lambda: w.record(draw())]
    w.leaves.append(draw)
    w.results.append(rng.choice(draws[: len(floats)]))

"""Topics of random kernels where a compiler is easily wrong without a sign: the ends of int64,
views of one element, and joins of Python's numbers with NumPy's.
"""

import numpy as np

from halden.testing.random_expressions import Expression, is_float, kinds_of, scalar
from halden.testing.random_statements import Writer

_CONSTANT_ENDS = "2**63 - 1", "-2**63", "2**62 + 1", "-2**62", "-1", "0", "5", "-5"
_ENDS = "2**63 - 1 - i % 4", "-2**63 + i % 4", "2**62 + i", "-2**62 - i", "i - 9", "-n"
_CONSTANT_STEPS = "1", "-1", "3", "-2", "2**61", "-2**61", "2**62 + 1", "2**63 - 1", "-2**63"
_STEPS = "2**63 - 1 - i % 2", "-2**63 + i % 2", "n * 2**59", "-n", "(i % 2 * 2 - 1) * 2**62"


def ranges(w: Writer) -> None:
    """Ranges, slices and indices near the ends of int64. Nothing adds to what they give."""
    rng = w.rng
    w.line("rounds, last = 0, 0")

    def span() -> str:
        ends = rng.sample([rng.choice(_ENDS), rng.choice(_ENDS + _CONSTANT_ENDS)], 2)
        step = rng.choice(["", ", " + rng.choice(_CONSTANT_STEPS), ", " + rng.choice(_STEPS)])
        return f"range({', '.join(ends)}{step})"

    def part() -> str:
        start, stop = rng.choices(_ENDS + _CONSTANT_ENDS + ("",) * 4, k=2)
        return f"x1[{start}:{stop}:{rng.choice(_CONSTANT_STEPS)}]"

    def loop() -> None:
        constant = (
            f"range({', '.join(rng.sample(_CONSTANT_ENDS, 2))}, {rng.choice(_CONSTANT_STEPS)})"
        )
        values = rng.choice(["{}", "{}", "reversed({})"]).format(
            rng.choice([span(), span(), constant])
        )
        head = rng.choice(
            [
                f"for last in {values}:",
                f"for _, last in enumerate({values}):",
                f"for last, _ in enumerate({values}, 2**63 - 9):",
                f"for last, _ in zip({values}, {rng.choice([span(), part()])}):",
            ]
        )
        w.line(f"{head}\n    rounds += 1\n    if rounds % 6 == 0: break")

    def elements() -> None:
        w.line(f"for element in {rng.choice(['{}', 'reversed({})']).format(part())}:")
        w.indent += 1
        w.line("rounds += 1")
        w.record(Expression("element", kinds_of(scalar(w.inputs[1]))))
        w.indent -= 1

    w.leaves.append(lambda: Expression(f"len({part()})", kinds_of(int)))
    w.add_leaves(int, "rounds", "(last % 89)")
    w.moves += [loop, loop, loop, elements]
    # These may raise, so only some items run them.
    w.moves.append(lambda: w.line(f"if i % 3 == 1: last = len({span()})"))
    w.moves.append(lambda: w.line(f"if i == 5: last = int(x1[{rng.choice(_ENDS)}] > 0)"))
    w.results += [Expression(name, kinds_of(int)) for name in ("rounds", "last")]


def views(w: Writer) -> None:
    """Arrays of no axes, which stand for an element where a number would be a copy of it."""
    kind = scalar(w.cells)
    w.line(f"one, other = cells[i, {w.index(0)}, ...], cells[i][..., {w.index(0)}]\nalias = one")
    steps = ["+= VALUE", "+= other"]
    if kind is not np.bool_:
        steps += ["-= VALUE", "*= 2", "+= 1"]
    if not is_float(kind):
        steps += ["^= VALUE", "|= other"]
    w.add_leaves(kind, "one[()]", "alias[()]", "(alias + other)", "cells[i, INDEX]")
    w.add_moves(kind, *[f"{name} {step}" for name in ("one", "alias") for step in steps])
    w.add_moves(kind, *[f"cells[i, INDEX, ...] {step}" for step in steps])
    w.add_moves(
        kind,
        *("other[...] = VALUE", "alias[()] = VALUE", "cells[i, INDEX] = alias", "one[...] = other"),
        *("one = cells[i, INDEX, ...]", "one, other = other, one"),
    )
    w.results += [Expression(f"{name}[()]", kinds_of(kind)) for name in ("alias", "other")]


def joins(w: Writer) -> None:
    """A variable that holds a NumPy float on some paths, and a Python number on the others."""
    rng = w.rng
    kind = rng.choice([np.float16, np.float32, np.float32, *[np.float64] * w.float64])
    w.parameters["default"] = repr(rng.choice([1700000060.5, 0.1, 1e-50, 0.5, 1e300]))
    numbers = ["default", "default", "w", "(i / 7)", "(n + 2**24)"]
    if kind is not np.float64:  # No narrower type holds these.
        numbers += ["0.1", "1700000060.5", "16777217", "1e-50"]
    w.line(f"joined = {rng.choice(numbers)}")
    for number in rng.sample(numbers, 2):
        w.add_moves(
            kind,
            *("if TEST: joined = VALUE", f"joined = VALUE if TEST else {number}"),
            *(f"joined = max(VALUE, {number})", f"joined = VALUE or {number}"),
            *("joined = min(joined, VALUE)", "for _ in range(i % 3): joined += VALUE"),
        )
    w.add_leaves(float, "float(joined)", "float(joined + 0.1)", "float(joined / 3)")
    w.add_leaves(bool, "bool(joined > 0.1)", "bool(joined == default)")
    w.results += [
        Expression(f"float({each})", kinds_of(float)) for each in ("joined", "joined / 3")
    ]

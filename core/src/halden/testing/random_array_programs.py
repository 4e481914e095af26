"""Random kernels that compute with whole arrays, and their comparison with `kernel.interpret`."""

from __future__ import annotations

import contextlib
import linecache
import random
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

import halden as hal
from halden.testing.random_arrays import (
    HALVES,
    HELPERS,
    MAX_ELEMENTS,
    SMALL,
    Shape,
    Term,
    Terms,
    Unfit,
)
from halden.testing.random_expressions import NAMESPACE

ITEMS = 4
#: A kernel's shapes are made of three lengths, one from each of these, by the seed.
_SIZES: tuple[tuple[tuple[int, ...], ...], ...] = (
    ((2, 3), (3, 4), (1, 3, 5, 7)),
    ((2, 3, 5), (7, 16), (65, 100, 128, 257, 333, 1000, 1031)),
    ((8, 16, 32), (16, 32, 48), (8, 16, 64)),
    ((3, 9, 17), (13, 24, 33), (31, 40, 70)),
)
#: The refusals that a valid program may meet: a copy that stands in for a view, and a limit.
_EXCUSES = ("so a kernel copies the array here", "its array values need")


@attrs.frozen(eq=False)
class Case:
    source: str
    function: Callable[..., None]
    args: dict[str, Any]
    launch: dict[str, Any]


class _Writer:
    """Each work item has its own part of the arguments that the kernel writes."""

    def __init__(self, rng: random.Random, lengths: list[int], float64: bool) -> None:
        self.rng, self.terms = rng, Terms(rng, lengths, float64)
        self.lines: list[str] = []
        self.args: dict[str, Any] = {}
        self._level, self._names, self._in_loop = 1, 0, False
        self._numbers = np.random.default_rng(rng.getrandbits(32))
        #: The variables that may be given another array.
        self._owners: list[str] = []
        dtype = rng.choice([*HALVES, "float32"])
        for name in ("left", "right"):
            shape = tuple(rng.choice([2 * n, 3 * n, 2 * n + 1]) for n in self.terms.shape(2))
            self._argument(name, shape, dtype)
            self.terms.arrays[name] = Term(name, shape, dtype, SMALL, is_view=True)
        for name in ("x", "y", "z"):
            shape, dtype = self.terms.shape(), rng.choice(self.terms.dtypes)
            self._argument(f"{name}s", (ITEMS, *shape), dtype)
            self._line(f"{name} = {name}s[i]")
            self.terms.arrays[name] = Term(name, shape, dtype, SMALL, True, True)

    def _argument(self, name: str, shape: Shape, dtype: str) -> None:
        low = 0 if dtype.startswith("u") else -SMALL
        self.args[name] = self._numbers.integers(low, SMALL, shape).astype(dtype)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._level + text)

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    @contextlib.contextmanager
    def _under(self, head: str, counter: str = "") -> Iterator[None]:
        terms = self.terms
        saved = dict(terms.arrays), list(terms.integers), list(self._owners), self._in_loop
        self._line(head)
        self._level += 1
        if counter:
            terms.integers.append(counter)
            self._in_loop = True
        yield
        self._level -= 1
        terms.arrays, terms.integers, self._owners, self._in_loop = saved

    def statement(self, nesting: int) -> None:
        moves: list[Callable[[], None]] = [self.define, self._record, self._store, self._mask]
        moves += [self._update, self._rebind] * (2 if self._level == 1 else 4)
        if nesting:
            moves += [lambda: self._branch(nesting - 1), lambda: self._loop(nesting - 1)] * 2
            moves.append(self._accumulate)
        while True:
            with contextlib.suppress(Unfit):
                return self.rng.choice(moves)()

    def _declare(self, x: Term, writable: bool) -> str:
        name = self._name("v")
        self._line(f"{name} = {x.text}")
        bound = SMALL if writable else x.bound
        self.terms.arrays[name] = Term(name, x.shape, x.dtype, bound, True, writable)
        return name

    def define(self) -> None:
        x = self.terms.of(self.terms.shape(), self.rng.randint(0, 2))
        if self.rng.random() < 0.5:
            x = self.terms.converted(x, x.dtype)
        is_own = not x.is_view and x.bound <= SMALL
        name = self._declare(x, x.writable or is_own)
        self._owners += [name] * is_own

    def show(self, x: Term) -> None:
        name = self._name("out")
        self.args[name] = np.zeros((ITEMS, *x.shape), x.dtype)
        self._line(f"{name}[i] = {x.text}")

    def _record(self) -> None:
        self.show(self.terms.of(self.rng.choice([(), *[self.terms.shape()] * 4]), 2))

    def _target(self) -> Term:
        x = self.rng.choice([each for each in self.terms.arrays.values() if each.writable])
        return self.terms.view(x, self.rng.choice([x.shape, x.shape[::-1], self.terms.shape()]))

    def _update(self) -> None:
        x, rng = self._target(), self.rng
        if rng.random() < 0.25:
            place, value = self.terms.view(x, ()), self.terms.small((), x.dtype, 1)
            self._line(f"{place.text} = {value.text}")
            return
        y = self.terms.small(self.terms.narrower(x.shape), x.dtype, rng.randint(0, 1))
        if rng.random() < 0.3:
            y = self.terms.view(x, x.shape)
        halve = "{0} >>= 1" if "int" in x.dtype else "{0}[...] = np.trunc({0} / 2)"
        # NumPy misses some overlaps unless the target has two axes.
        forms = [
            "{0}[...] = {1}" if x.shape[1:] else "{0}[None] = {1}",
            "np.maximum({0}, {1}, out={0})",
        ]
        forms += ["{0} += {1}; " + halve] * 2 * (x.dtype != "bool")
        name = self._name("part")
        self._line(f"{name} = {x.text}")
        self._line(rng.choice(forms).format(name, y.text))

    def _mask(self) -> None:
        x = self._target()
        if self.rng.random() < 0.5:
            key, y = f"{self.terms.of(x.shape, 0).text} > 1", self.terms.small((), x.dtype, 0)
        else:
            key = f"[{', '.join(self.terms.index(x.shape[0]) for _ in range(2))}]"
            y = self.terms.small(self.terms.narrower((2, *x.shape[1:])), x.dtype, 0)
        self._line(f"{x.text}[{key}] = {y.text}")

    def _store(self) -> None:
        x = self._target()
        y = self.terms.small(self.terms.shape(len(x.shape)), x.dtype, 1)
        self._line(f"hal.store({x.text}, {self.terms.start(x.shape, y.shape)}, {y.text})")

    def _rebind(self) -> None:
        if not self._owners:
            raise Unfit
        x = self.terms.arrays[self.rng.choice(self._owners)]
        y = self.terms.small(x.shape, x.dtype, 1)
        mixed = self.terms.converted(self.terms.term(f"({x.text} + {y.text})", 2 * SMALL), x.dtype)
        flipped = f"{x.text}[::-1]"
        other = f"{y.text}.copy() if {self._condition()} else {x.text}"
        self._line(f"{x.text} = {self.rng.choice([*[mixed.text] * 3, flipped, other])}")

    def _condition(self) -> str:
        counted = f"({' + '.join(self.terms.integers)}) % 2 == {self.rng.randrange(2)}"
        return self.rng.choice([counted, f"{self.terms.of((), self.rng.randrange(2)).text} > 0"])

    def _body(self, nesting: int) -> None:
        for _ in range(self.rng.randint(1, 2)):
            self.statement(nesting)

    def _branch(self, nesting: int) -> None:
        with self._under(f"if {self._condition()}:"):
            self._body(nesting)
            if self.rng.random() < (0.5 if self._in_loop else 0.1):
                self._line(self.rng.choice(["break", "continue"]) if self._in_loop else "return")
        if self.rng.random() < 0.4:
            with self._under("else:"):
                self._body(nesting)

    def _loop(self, nesting: int) -> None:
        counter, count = self._name("k"), self.rng.choice(["2", "3", "i", "i % 2 + 1"])
        if self.rng.random() < 0.7:
            with self._under(f"for {counter} in range({count}):", counter):
                self._body(nesting)
            return
        self._line(f"{counter} = 0")
        with self._under(f"while {counter} < {count}:", counter):
            self._line(f"{counter} += 1")
            self._body(nesting)

    def _accumulate(self) -> None:
        """The loop of a tiled product."""
        rng, terms = self.rng, self.terms
        (m, n), k, counter = terms.shape(2), rng.choice(terms.lengths), self._name("k")
        if max(m, n) * k > MAX_ELEMENTS:
            raise Unfit
        start = terms.small((m, n), "float32", 0).text
        start = rng.choice([f"np.zeros({m, n}, np.float32)", f"{start}.copy()"])
        total = self._name("v")
        row, column = (rng.choice(["0", f"{each} * (i % 2)", "i - 1"]) for each in (m, n))
        first = rng.choice([0, 0, 0, -k, 3])
        factors = [
            rng.choice(
                [f"hal.load({x}, ({at[0]}, {at[1]}), {shape})"] * 2
                + [f"hal.load({x}, ({at[1]}, {at[0]}), {shape[::-1]}).T"]
                + [f"hal.load({x}.T, ({at[0]}, {at[1]}), {shape}, 1)"]
            )
            for x, at, shape in [
                ("left", (row, counter), (m, k)),
                ("right", (counter, column), (k, n)),
            ]
        ]
        self._line(f"{total} = {start}")
        stop = rng.choice([f"min(left.shape[1], {4 * k})", f"{k} * i"])
        with self._under(f"for {counter} in range({first}, {stop}, {k}):"):
            add = rng.choice(["+=", "+=", f"= {total} +"])
            self._line(f"{total} {add} np.matmul({', '.join(factors)}, dtype=np.float32)")
        bound = SMALL + 5 * k * SMALL**2
        terms.arrays[total] = Term(total, (m, n), "float32", bound, is_view=True)
        if self._level > 1:
            self.show(terms.arrays[total])


def make_case(seed: int, float64: bool = True, groups: bool = True) -> Case:
    rng, size = random.Random(seed), seed % len(_SIZES)
    writer = _Writer(rng, [rng.choice(each) for each in _SIZES[size]], float64)
    while not any(name.startswith("v") for name in writer.terms.arrays):
        with contextlib.suppress(Unfit):
            writer.define()
    for _ in range(rng.randint(2, 4)):
        writer.statement(2)
    for name, x in writer.terms.arrays.items():
        if name.startswith("v"):
            writer.show(x)
    launch: dict[str, Any] = rng.choice([{"over": ITEMS}] * 2 + [{"over": (2, ITEMS // 2)}])
    item = "hal.global_id(0)" + " + 2 * hal.global_id(1)" * (launch["over"] != ITEMS)
    if groups and not size and launch["over"] == ITEMS and rng.random() < 0.3:
        launch = {"groups": 2, "group_size": ITEMS // 2}
    head = f"def kernel({', '.join(writer.args)}):\n    i = {item}\n"
    source, name = HELPERS + head + "\n".join(writer.lines) + "\n", f"<random arrays {seed}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    namespace: dict[str, Any] = {**NAMESPACE, "__name__": name, "hal": hal}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return Case(source, namespace["kernel"], writer.args, launch)


def check(seed: int) -> bool:
    """Raises AssertionError, with the source, unless the current device agrees with NumPy.

    False means that the kernel was refused for one of the reasons that the manual gives.
    """
    features = hal.device().features
    case = make_case(seed, hal.Feature.FLOAT64 in features, hal.Feature.GROUPS in features)
    wanted = {name: array.copy() for name, array in case.args.items()}
    kernel = hal.kernel(case.function)
    kernel.interpret(**wanted, **case.launch)
    found = {name: hal.array(array) for name, array in case.args.items()}
    if seed % 3 == 0:
        found["right"] = hal.array(case.args["right"].T.copy()).T
    try:
        kernel(**found, **case.launch)
        hal.synchronize()
    except (hal.CompileError, hal.UnsupportedError, hal.KernelError) as error:
        if not isinstance(error, hal.KernelError) and any(x in str(error) for x in _EXCUSES):
            return False
        fault = f"it raised: {error}"
    else:
        if not (fault := next(_differences(found, wanted), "")):
            return True
    shapes = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in case.args.items())
    raise AssertionError(
        f"random kernel {seed}: {fault}\n\n# {case.launch} {shapes}\n{case.source}"
    )


def _differences(found: dict[str, hal.Array], wanted: dict[str, Any]) -> Iterator[str]:
    for name, expected in wanted.items():
        array = found[name].numpy()
        for place in map(tuple, np.argwhere(array != expected).tolist()):
            yield f"{name}{list(place)} is {array[place]!r}, but NumPy gives {expected[place]!r}"

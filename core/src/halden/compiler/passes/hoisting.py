"""Trades the tests inside a region of code for one guard in front of it.

A region is a loop, or a whole kernel run for a tile of work items. While the simplifier copies it,
`Region` is asked about each check, index and boundary test that the facts leave open. It rewrites
the wanted inequality into one over values that do not change in the region, adds that to the
guard, and records the inequality as a fact, so that the test folds away.

Guesses about which way a test usually goes affect speed alone. A requirement is computed ahead of
the place that asked for it, where it may overflow; it is only relied on if that place is reached,
and the facts that rule out overflow hold whenever it is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs

from halden.compiler import ir
from halden.compiler.passes.builder import Builder
from halden.compiler.passes.facts import CONDITION_DEPTH, Facts, Scope
from halden.compiler.passes.values import INT64_MAX, INT64_MIN, Linear, Span, Value, node
from halden.compiler.signature import Type

#: The fast path takes ids and sizes below this, which leaves room to add and scale them.
ID_LIMIT = 1 << 56
_TERM_LIMIT = 1 << 59
_FACTOR_LIMIT = 1 << 31
#: A test of an id against a constant up to this is taken for the near edge, not the far one.
_EDGE = 32
_MAX_DEPTH = 24
_MAX_STEPS = 200
_PLACES = ("launch_id", "local_id", "counter", "extent")
_QUOTIENTS = ("floordiv", "div", "shr")

#: Branches, the same throughout the region, without which a requirement does not apply.
Path = tuple[tuple[Value, bool], ...]
Terms = tuple[tuple[Value, int], ...]


@attrs.frozen
class Guard:
    """What the fast copy of a region needs. The expressions can be computed ahead of it."""

    conditions: tuple[ir.Expr, ...] = ()
    #: The id that was solved for is at least each of `starts`, and below each of `stops`.
    starts: tuple[ir.Expr, ...] = ()
    stops: tuple[ir.Expr, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.conditions or self.starts or self.stops)


@attrs.frozen
class _Test:
    """`left <= right`. If `solved`, the id starts or stops at `right // abs(left)` instead."""

    left: Linear
    right: Linear
    solved: bool = False

    @property
    def is_strict(self) -> bool:
        """`last < n` is likelier than `last + 1 <= n` to share its sum with other tests."""
        return bool(self.left.terms) and self.left.constant > 0


class Region:
    """Collects a guard. Values made from now on belong to the region.

    `ranges` gives the first and last value of each id that changes within it. With `solve`, the
    guard says which values of that id are safe, where it can, rather than demand them all.
    """

    def __init__(
        self,
        builder: Builder,
        ranges: Mapping[Value, tuple[Linear, Linear]] | None = None,
        solve: Value | None = None,
    ) -> None:
        self._builder = builder
        self._facts = builder.facts
        self._whole_kernel = ranges is not None
        self._ranges = ranges or {}
        self._solve = solve
        self._first_serial = builder.next_serial()
        self._fixed: dict[Value, bool] = {}
        self._inequalities: dict[tuple[Path, Terms, int | None], tuple[int, _Test]] = {}
        self._truths: dict[tuple[Path, Value, bool], None] = {}
        self._trees: dict[Value, ir.Expr] = {}
        self._steps = 0
        self.path: Path = ()

    def is_fixed(self, value: Value) -> bool:
        """Whether the value is the same throughout the region, and can be computed before it."""
        fixed = self._fixed.get(value)
        if fixed is None:
            fixed = self._fixed[value] = self._find_fixed(value)
        return fixed

    def _find_fixed(self, value: Value) -> bool:
        if value in self._ranges or (self._whole_kernel and value.op == "local_id"):
            return False
        if value.serial < self._first_serial:
            return True
        if value.op in ("shl", "shr") and value.args[1].constant is None:
            return False  # The count may be out of range outside its branch.
        if not value.args or value.op in ir.LIBRARY_MATH or value.depth > _MAX_DEPTH:
            return False
        return all(map(self.is_fixed, value.args))

    # What the simplifier asks.

    def prepare(self, op: str, args: tuple[Value, ...]) -> Value | None:
        """Arranges for an operator to simplify. It may return the result itself."""
        a, b = args[0], args[-1]
        self._steps = _MAX_STEPS
        if a.type is not Type.I64:
            return None
        if op == "wrap" and not self.is_fixed(a):
            index = Linear.of(a)
            if self._assume(-index - 1 if self._counts_back(index) else index):
                self._assume_exact(a)
        elif op in ("min", "max"):
            for moving, limit in (args, args[::-1]):
                if self._is_boundary(moving, limit):
                    below = self._usually_below(moving, limit, op == "min")
                    low, high = (moving, limit) if below else (limit, moving)
                    self._assume_order(low, high, 0)
        elif op in ("floordiv", "mod", "rem") and self.is_fixed(b):
            if op != "floordiv" and (inside := self._periodic(a, b)):
                return inside
            if not self.is_fixed(a) and self._assume_exact(b):
                self._assume(Linear.of(b) - 1)
        return None

    def keep_exact(self, value: Value) -> None:
        """Tries to keep the sum behind an int64 from wrapping."""
        self._steps = _MAX_STEPS
        self._assume_exact(value)

    def require(self, condition: Value, holds: bool = True, depth: int = CONDITION_DEPTH) -> None:
        """Tries to make the condition of a check hold throughout."""
        op, args = condition.op, condition.args
        self._steps = _MAX_STEPS
        if self._facts.truth(condition) is not None or depth == 0:
            return
        if op == "not":
            self.require(args[0], not holds, depth - 1)
        elif op == ("and" if holds else "or"):
            for arg in args:
                self.require(arg, holds, depth - 1)
        elif op == "in_bounds" and holds and not self.is_fixed(condition):
            index, extent = Linear.of(args[0]), self._facts.exact(args[1])
            if self._counts_back(index):
                index = -index - 1
            # Together these keep the index from wrapping.
            if self._assume(index) and self._assume(extent - index - 1):
                self._facts.learn(condition, True)
        elif op in ("lt", "le") and args[0].type is Type.I64 and self._order(condition, holds):
            pass
        elif self.is_fixed(condition):
            self._truths[self.path, condition, holds] = None
            self._facts.learn(condition, holds)

    def settle(self, condition: Value, wish: bool | None, depth: int = CONDITION_DEPTH) -> None:
        """Decides the boundary tests in a condition as they go for the interior of the launch.

        `wish` is the outcome that leads to more work, for tests whose form gives no clue.
        """
        op, args = condition.op, condition.args
        self._steps = _MAX_STEPS
        if not self._whole_kernel or depth == 0 or self._facts.truth(condition) is not None:
            return
        if op == "not":
            self.settle(args[0], None if wish is None else not wish, depth - 1)
        elif op in ("and", "or"):
            for arg in args:
                self.settle(arg, wish, depth - 1)
        elif op in ("lt", "le") and args[0].type is Type.I64 and any(map(_is_remote, args)):
            self._order(condition, (args[0].constant or 0) < (args[1].constant or 0))
        elif op in ("lt", "le", "eq", "ne") and args[0].type is Type.I64:
            for moving, limit in (args, args[::-1]):
                if self._is_boundary(moving, limit):
                    self._settle_test(condition, moving, limit, wish)

    def _settle_test(self, test: Value, moving: Value, limit: Value, wish: bool | None) -> None:
        if test.op in ("eq", "ne"):
            below = self._usually_below(moving, limit, None)
            low, high = (moving, limit) if below else (limit, moving)
            if self._assume_order(low, high, 1):
                self._facts.learn(test, test.op == "ne")
        else:
            true_below = moving is test.args[0]
            below = self._usually_below(moving, limit, None if wish is None else wish == true_below)
            self._order(test, below == true_below)

    def _order(self, test: Value, holds: bool) -> bool:
        a, b = test.args
        strict = int(test.op == "lt")
        done = self._assume_order(a, b, strict) if holds else self._assume_order(b, a, 1 - strict)
        if done:
            self._facts.learn(test, holds)
        return done

    # Guesses.

    def _is_boundary(self, moving: Value, limit: Value) -> bool:
        """Whether these are an id, give or take an offset, and an edge that holds no id."""
        if not self._whole_kernel:
            return False
        offsets, edge = Linear.of(moving).terms, Linear.of(limit).terms
        ids = [atom for atom in offsets if atom.op == "launch_id"]
        return (
            len(ids) == 1
            and offsets[ids[0]] > 0
            and all(atom.op == "extent" or self._is_scalar(atom) for atom in edge)
            and all(atom.op in _PLACES or self._is_scalar(atom) for atom in offsets)
        )

    def _is_scalar(self, atom: Value) -> bool:
        """Whether this is an argument, perhaps one that was narrower than int64."""
        return atom.op == "word" or (atom.op == "cast" and self.is_fixed(atom))

    def _usually_below(self, moving: Value, limit: Value, wish: bool | None) -> bool:
        gap = Linear.of(limit) - Linear.of(moving)
        if extents := sum(factor for atom, factor in gap.terms.items() if atom.op == "extent"):
            return extents > 0
        scalars = [f for atom, f in Linear.of(limit).terms.items() if self._is_scalar(atom)]
        if not scalars:
            return gap.constant > _EDGE
        if wish is not None:
            return wish
        # A scalar on its own is more often a size than the width of a margin.
        return max(scalars) > 0

    def _counts_back(self, index: Linear) -> bool:
        """Whether an index looks negative by design, as in `a[-1 - i]` and `a[i - len(a)]`."""
        extents = sum(factor for atom, factor in index.terms.items() if atom.op == "extent")
        return extents < 0 or (index.constant <= 0 and all(f < 0 for f in index.terms.values()))

    def _periodic(self, position: Value, period: Value) -> Value | None:
        """`(i + offset) % n` for the items that do not wrap round."""
        form, size = Linear.of(position), Linear.of(period)
        if not self._is_boundary(position, period) or (not size.terms and size.constant <= _EDGE):
            return None
        if (len(form.terms), form.constant) == (1, 0) or not self._assume_exact(position, period):
            return None  # A bare `i % n` takes a flat index apart.
        if len((form - size).terms) < len(form.terms) or (
            not size.terms and 2 * form.constant > size.constant
        ):
            form -= size
        if self._assume(form) and self._assume(size - form - 1):
            return self._builder.sum(form)
        return None

    # From an inequality to the guard.

    def _assume_order(self, low: Value, high: Value, gap: int) -> bool:
        return self._assume_exact(low, high) and self._assume(
            Linear.of(high) - Linear.of(low) - gap
        )

    def _assume_exact(self, *values: Value) -> bool:
        """Keeps the sums behind these values from wrapping."""
        forms = map(Linear.of, values)
        return all(self._assume(f - INT64_MIN) and self._assume(-f + INT64_MAX) for f in forms)

    def _assume(self, form: Linear) -> bool:
        """Makes `form >= 0` hold here whenever the guard does, if it can."""
        if self._facts.proves(form):
            return True
        needs = self._eliminate(form, tight=False)
        if needs is None or not all(map(self._make_computable, needs)):
            return False
        if any(self._facts.form_span(need)[1] < 0 for need in needs):
            return False
        for need in needs:
            self._demand(need)
        self._facts.add(form)
        return True

    def _demand(self, need: Linear) -> None:
        if self._facts.proves(need):
            return
        test = self._test(need, self._facts.form_span)
        assert test is not None
        # A stricter test stands in for a weaker one only if it is right wherever it is computed.
        universal = not any(atom.args for atom in need.terms) and self._test(need, _static_span)
        key = self.path, need.ordered(), None if universal else len(self._inequalities)
        if key not in self._inequalities or need.constant < self._inequalities[key][0]:
            self._inequalities[key] = need.constant, universal or test
        self._facts.add(need)

    def _make_computable(self, need: Linear) -> bool:
        """Limits the size of the atoms, if need be, until `need` can be tested in int64."""

        def is_computable() -> bool:
            span = self._facts.form_span
            return span(need)[0] >= 0 or self._test(need, span) is not None

        if not is_computable() and all(abs(f) <= _FACTOR_LIMIT for f in need.terms.values()):
            for atom, factor in need.terms.items():
                limit = _TERM_LIMIT // abs(factor)
                self._demand(-Linear.atom(atom) + limit)
                self._demand(Linear.atom(atom) + limit)
        return is_computable()

    def _test(self, need: Linear, span: Callable[[Linear], Span]) -> _Test | None:
        """A way to test `need >= 0` in which nothing overflows."""
        if self._solve is not None and self._solve in need.terms:
            factor = need.terms[self._solve]
            rest = need.replace(self._solve, Linear({}))
            edge = -rest + (factor - 1) if factor > 0 else rest - factor
            tests = [_Test(Linear({}, factor), edge, solved=True)]
        else:
            small = Linear({atom: -factor for atom, factor in need.terms.items() if factor < 0})
            large = Linear({atom: factor for atom, factor in need.terms.items() if factor > 0})
            tests = [_Test(small - need.constant, large), _Test(small, large + need.constant)]
            if not large.terms:
                tests.reverse()
        for test in tests:
            ends = (*span(test.left), *span(test.right), span(test.left)[0] - test.is_strict)
            if all(INT64_MIN <= end <= INT64_MAX for end in ends):
                return test
        return None

    def _eliminate(self, form: Linear, tight: bool) -> list[Linear] | None:
        """Forms over fixed values that, if none is negative, keep `form` from being negative.

        A `tight` form already holds a loop's count. Bounding its parts one by one would ask for
        more than real launches give, so that is left to a guard at the loop itself.
        """
        moving = [atom for atom in form.terms if not self.is_fixed(atom)]
        if not moving:
            return [form]
        atom = max(moving, key=lambda each: each.serial)
        self._steps -= 1
        if self._steps < 0:
            return None
        for source in ("reach", "limit"):
            for rest in self._facts.without(form, atom, source):
                if not all(each.serial < atom.serial or self.is_fixed(each) for each in rest.terms):
                    continue
                needs = self._eliminate(rest, tight or atom.op == "counter")
                # A range's last step often falls short of its stop, and `a[k + 1]` may count on it.
                if needs and (source == "limit" or all(need.constant >= 0 for need in needs)):
                    return needs
        if atom is self._solve and len(moving) == 1:
            return [form]
        rising = form.terms[atom] > 0
        bounds = self._bounds(atom, rising, tight)
        if bounds is None:
            return None
        needs = []
        for bound in bounds:
            if (more := self._eliminate(form.replace(atom, bound), tight)) is None:
                return None
            needs += more
        return needs

    def _bounds(self, atom: Value, lower: bool, tight: bool) -> list[Linear] | None:
        """Forms of which at least one is a lower, or an upper, bound of the atom."""
        facts, op = self._facts, atom.op
        low, high = facts.span(atom)
        if atom in self._ranges:
            return [self._ranges[atom][0 if lower else 1]]
        if atom.type is not Type.I64:
            return None
        if op in ("min", "max"):
            if lower == (op == "min"):
                return [facts.exact(arg) for arg in atom.args]
            fixed = [arg for arg in atom.args if self.is_fixed(arg)]
            return [facts.exact(fixed[0])] if fixed else None
        if op in ("mod", "rem") and low >= 0 and not lower and facts.at_least(atom.args[1], 1):
            return [facts.exact(atom.args[1]) - 1]
        if lower and low >= 0 and op not in ("mul", *_QUOTIENTS):
            return [Linear({}, low)]
        if op in ("local_id", "and"):
            return [Linear({}, low if lower else high)] if high - low < _FACTOR_LIMIT else None
        extreme = None if tight else self._extreme_result(atom, lower)
        return None if extreme is None else [Linear.atom(extreme)]

    def _extreme_result(self, atom: Value, lower: bool) -> Value | None:
        """The least or greatest value of a product or quotient that rises with its operands."""
        if atom.op == "mul":
            ends = [self._small_extreme(arg, lower) for arg in atom.args]
        elif atom.op in _QUOTIENTS and self.is_fixed(divisor := atom.args[1]):
            if not self._facts.at_least(divisor, 1) or (atom.op == "shr" and divisor.op != "const"):
                return None
            ends = [self._extreme(atom.args[0], lower), divisor]
        else:
            return None
        if ends[0] is None or ends[1] is None:
            return None
        # A true quotient of natural numbers is also the floor, and that has no precondition.
        op = "floordiv" if atom.op == "div" else atom.op
        if atom.op == "div" and not self._facts.at_least(atom.args[0], 0):
            return None
        return self._builder.apply(op, Type.I64, ends[0], ends[1])

    def _small_extreme(self, factor: Value, lower: bool) -> Value | None:
        """An extreme of a factor, which from here on is natural and too small to overflow."""
        least, most = self._extreme(factor, True), self._extreme(factor, False)
        if least is None or most is None:
            return None
        if self._assume(Linear.atom(least)) and self._assume(-Linear.atom(most) + _FACTOR_LIMIT):
            return least if lower else most
        return None

    def _extreme(self, value: Value, lower: bool) -> Value | None:
        """A fixed value that is at most, or at least, `value` throughout the region."""
        if self.is_fixed(value):
            return value
        if not self._assume_exact(value):
            return None
        sign = 1 if lower else -1
        solve, self._solve = self._solve, None
        bounds = self._eliminate(Linear.of(value) * sign, tight=False)
        self._solve = solve
        if bounds is None or len(bounds) != 1:
            return None
        bound = bounds[0] * sign
        if not (self._assume(bound - INT64_MIN) and self._assume(-bound + INT64_MAX)):
            return None
        return self._builder.sum(bound)

    # The result.

    def guard(self) -> Guard:
        conditions = [
            self._on(path, self._truth(value, holds), ir.Const(True, Type.BOOL))
            for path, value, holds in self._truths
        ]
        starts, stops = [], []
        for (path, _, _), (_, test) in self._inequalities.items():
            if not test.solved:
                left, right = self._sum(test.left - int(test.is_strict)), self._sum(test.right)
                holds = ir.Compare("lt" if test.is_strict else "le", left, right)
                conditions.append(self._on(path, holds, ir.Const(True, Type.BOOL)))
                continue
            factor = test.left.constant
            bound = ir.Binary("floordiv", self._sum(test.right), ir.Const(abs(factor), Type.I64))
            if factor > 0:
                starts.append(self._on(path, bound, ir.Const(0, Type.I64)))
            else:
                stops.append(self._on(path, bound, ir.Const(INT64_MAX, Type.I64)))
        return Guard(tuple(conditions), tuple(starts), tuple(stops))

    def _on(self, path: Path, needed: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        for value, holds in path:
            needed = ir.Select(self._truth(value, holds), needed, otherwise)
        return needed

    def _truth(self, value: Value, holds: bool) -> ir.Expr:
        return self._tree(value) if holds else ir.Unary("not", self._tree(value))

    def _sum(self, form: Linear) -> ir.Expr:
        form = form.wrapped()
        total: ir.Expr = ir.Const(form.constant, Type.I64)
        for atom, factor in form.ordered():
            term = ir.Binary("mul", self._tree(atom), ir.Const(factor, Type.I64))
            total = ir.Binary("add", total, term)
        return total

    def _tree(self, value: Value) -> ir.Expr:
        """A fixed value in terms of what is in scope before the region."""
        if not value.args or (value.serial < self._first_serial and not self._whole_kernel):
            return value.expr
        if value not in self._trees:
            op = value.op
            args = [self._tree(arg) for arg in value.args]
            if op in ("div", "rem") and value.type.is_integer:
                # Only the branch that it came from made the divisor safe.
                zero, one = ir.Const(0, value.type), ir.Const(1, value.type)
                unsafe: ir.Expr = ir.Compare("eq", args[1], zero)
                if value.type.is_signed:
                    minus_one = ir.Compare("eq", args[1], ir.Const(-1, value.type))
                    unsafe = ir.Binary("or", unsafe, minus_one)
                args[1] = ir.Select(unsafe, one, args[1])
            self._trees[value] = node(op, value.type, args)
        return self._trees[value]


def _static_span(form: Linear) -> Span:
    return Facts(Scope()).form_span(form)


def _is_remote(value: Value) -> bool:
    """Whether it is a constant so far from zero that a test against it is one for overflow."""
    return abs(value.constant or 0) > 4 * _TERM_LIMIT

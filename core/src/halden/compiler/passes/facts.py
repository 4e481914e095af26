"""What is known at one point of a kernel, and the inequalities that follow from it.

Kernel arithmetic wraps, but facts are about true integers. A value enters a fact as its linear
form only once that form is known to fit in int64, and otherwise as an atom of its own.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal

from halden.compiler.passes.values import INT64_MAX, INT64_MIN, Linear, Span, Value
from halden.compiler.signature import Type

#: A proof combines up to this many facts, chosen among the newest few that mention each atom.
_PROOF_DEPTH = 2
_FACTS_PER_ATOM = 6
_PROOF_STEPS = 48
#: How far a condition is taken apart. This bounds the cost of long chains of `and` and `or`.
CONDITION_DEPTH = 12

#: Facts that the kernel's own control flow imposes are also kept apart, as the likeliest to be
#: tight: the "limit" of a branch or a loop count, and the "reach" of a range with a step.
Source = Literal["any", "limit", "reach"]


class Scope:
    """A table whose entries are forgotten on leaving the block that made them."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._trail: list[tuple[Hashable, Any]] = []
        self.get = self._entries.get

    def set(self, key: Hashable, value: Any) -> None:
        self._trail.append((key, self._entries.get(key)))
        self._entries[key] = value

    def enter(self) -> int:
        return len(self._trail)

    def leave(self, mark: int) -> dict[Hashable, Any]:
        """Undoes all since `enter`, and returns it."""
        changes: dict[Hashable, Any] = {}
        while len(self._trail) > mark:
            key, old = self._trail.pop()
            changes.setdefault(key, self._entries[key])
            self._entries[key] = old
        return changes


class Facts:
    """Spans of values, truths of bools, and linear forms that are known not to be negative."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._steps = 0

    def span(self, value: Value) -> Span:
        low, high = self._scope.get((value, "span")) or value.span
        if value.form is not None:
            form_low, form_high = self.form_span(value.form)
            if form_low >= INT64_MIN and form_high <= INT64_MAX:
                return max(low, form_low), min(high, form_high)
        return low, high

    def form_span(self, form: Linear) -> Span:
        low = high = form.constant
        for atom, factor in form.terms.items():
            least, most = self._scope.get((atom, "span")) or atom.span
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    def exact(self, value: Value) -> Linear:
        """A form that equals an integer value, with no wrapping."""
        form = value.form
        if form is None:
            return Linear.atom(value)
        low, high = self.form_span(form)
        if (low >= INT64_MIN or self.proves(form - INT64_MIN)) and (
            high <= INT64_MAX or self.proves(-form + INT64_MAX)
        ):
            return form
        return Linear.atom(value)

    def proves(self, form: Linear) -> bool:
        """Whether `form >= 0` is known."""
        self._steps = _PROOF_STEPS
        return self._proves(form, _PROOF_DEPTH)

    def _proves(self, form: Linear, depth: int) -> bool:
        low, high = self.form_span(form)
        if low >= 0 or high < 0 or depth == 0:
            return low >= 0
        remainders = [rest for atom in form.terms for rest in self.without(form, atom, "any")]
        if any(self.form_span(rest)[0] >= 0 for rest in remainders):
            return True
        self._steps -= len(remainders)
        return depth > 1 and any(
            self._steps > 0 and self._proves(rest, depth - 1) for rest in remainders
        )

    def without(self, form: Linear, atom: Value, source: Source) -> list[Linear]:
        """Forms free of `atom` that are at most `form`, each by one fact from `source`."""
        factor = form.terms[atom]
        return [
            form.plus(fact, -(factor // fact.terms[atom]))
            for fact in self._scope.get((atom, source)) or ()
            if fact.terms[atom] * factor > 0 and factor % fact.terms[atom] == 0
        ]

    def at_most(self, a: Value, b: Value, gap: int = 0) -> bool:
        """Whether `a + gap <= b` is known."""
        if self.span(a)[1] + gap <= self.span(b)[0]:
            return True
        return self.proves(self.exact(b) - self.exact(a) - gap)

    def at_least(self, value: Value, number: int) -> bool:
        return self.span(value)[0] >= number or self.proves(self.exact(value) - number)

    def add(self, form: Linear, source: Source | None = None) -> None:
        """Records `form >= 0`."""
        for atom, factor in form.terms.items():
            low, high = self._scope.get((atom, "span")) or atom.span
            others = self.form_span(form)[1] - factor * (high if factor > 0 else low)
            if factor > 0:
                low = max(low, -(others // factor))
            else:
                high = min(high, others // -factor)
            if low <= high:
                self._scope.set((atom, "span"), (low, high))
            if len(form.terms) > 1:
                self._index(form, atom, "any")
            if source is not None:
                self._index(form, atom, source)

    def _index(self, form: Linear, atom: Value, source: Source) -> None:
        older = self._scope.get((atom, source)) or ()
        self._scope.set((atom, source), (form, *older[: _FACTS_PER_ATOM - 1]))

    def truth(self, condition: Value) -> bool | None:
        """The value of a bool, if it is a constant or has been learnt."""
        if (constant := condition.constant) is not None:
            return bool(constant)
        known: bool | None = self._scope.get((condition, "truth"))
        return known

    def learn(
        self,
        condition: Value,
        holds: bool,
        source: Source | None = None,
        depth: int = CONDITION_DEPTH,
    ) -> None:
        """Records the value of a bool, with all that follows from it."""
        if self.truth(condition) is not None or depth == 0:
            return
        self._scope.set((condition, "truth"), holds)
        op, args = condition.op, condition.args
        if op == "not":
            self.learn(args[0], not holds, source, depth - 1)
        elif op == ("and" if holds else "or"):
            for arg in args:
                self.learn(arg, holds, source, depth - 1)
        elif op == "in_bounds" and holds:
            index, extent = self.exact(args[0]), self.exact(args[1])
            self.add(extent - index - 1)
            self.add(extent + index)
        elif op in ("lt", "le", "eq", "ne") and args[0].type.is_integer:
            self._learn_comparison(op, args[0], args[1], holds, source)

    def _learn_comparison(
        self, op: str, a: Value, b: Value, holds: bool, source: Source | None
    ) -> None:
        difference = self.exact(b) - self.exact(a)
        if op in ("lt", "le"):
            form = difference - int(op == "lt")
            self.add(form if holds else -form - 1, source)
        elif (op == "eq") == holds:
            self.add(difference, source)
            self.add(-difference, source)
        elif self.proves(difference):
            self.add(difference - 1, source)
        elif self.proves(-difference):
            self.add(-difference - 1, source)

    def compare(self, op: str, a: Value, b: Value) -> bool | None:
        """The result of "lt", "le", "eq" or "ne" on integers, if it is known."""
        if op in ("lt", "le"):
            strict = int(op == "lt")
            if self.at_most(a, b, strict):
                return True
            return False if self.at_most(b, a, 1 - strict) else None
        if a.type is Type.I64:
            difference = (Linear.of(a) - Linear.of(b)).wrapped()
            if not difference.terms:
                return (difference.constant == 0) == (op == "eq")
        if self.at_most(a, b, 1) or self.at_most(b, a, 1):
            return op == "ne"
        return None

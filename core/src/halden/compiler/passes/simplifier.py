"""Copies a block, folding what the facts decide and dropping the checks that cannot fail.

The copy has one operator a statement, and its variables are assigned once. A variable that merges
at a branch or around a loop keeps its name as a *home*: each assignment also copies to the home,
and each merge reads the home into a new value. So a value, and any fact about it, never goes stale.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from halden.compiler import ir, walk
from halden.compiler.passes import control, folding
from halden.compiler.passes.builder import Builder
from halden.compiler.passes.dead_code import global_memory
from halden.compiler.passes.hoisting import Region
from halden.compiler.passes.inputs import Input
from halden.compiler.passes.shorthand import all_of, zero
from halden.compiler.passes.values import Linear, Span, Value, operator, type_span
from halden.compiler.signature import Type

#: The state of a variable that may have been assigned, to a value that only its home has.
_AT_HOME = object()
#: A branch of up to this many cheap operators becomes selects.
_MAX_SELECTED = 16
_MAX_TRIALS = 4


class Simplifier:
    """Simplifies one block. `outputs` are variables that something after the block reads.

    In a `spread` kernel all threads of a group make each write to global memory at the same point
    of the program, so no barrier shows them one that the block has not had.
    """

    def __init__(
        self,
        block: ir.Block,
        inputs: Mapping[ir.Var | ir.Id, Input],
        names: walk.Names,
        outputs: Collection[ir.Var] = (),
        spread: bool = False,
    ) -> None:
        self._spread = spread
        self.builder = Builder(names)
        self._block = block
        self._scope, self._facts = self.builder.scope, self.builder.facts
        self._homed = control.merged_variables(block) | set(outputs)
        #: Homes that some path may not have assigned. A select reads them even on that path.
        self._unsure: dict[ir.Var, None] = {}
        self._region: Region | None = None
        self._split_loops = False
        #: During a trial run of a loop, the spans of all that is assigned to each variable.
        self._written: dict[ir.Var, Span] | None = None
        #: Loads are shared only while these counts of writes stand still.
        self._writes = {ir.Global: 0, ir.Scratch: 0}
        for leaf, known in inputs.items():
            self.builder.leaf(known.kind, leaf, known.span)

    def run(self, region: Region | None = None, split_loops: bool = False) -> ir.Block:
        """With `split_loops`, a loop whose checks can be hoisted gets a fast and a checked copy."""
        self._region, self._split_loops = region, split_loops
        self._statements(self._block)
        return *(ir.Assign(home, zero(home.type)) for home in self._unsure), *self.builder.out

    # Expressions.

    def value(self, expr: ir.Expr, done: dict[int, Value] | None = None) -> Value:
        if isinstance(expr, ir.Const):
            return self.builder.constant(expr)
        if isinstance(expr, ir.Var | ir.Id):
            return self._read(expr)
        done = {} if done is None else done
        if id(expr) not in done:
            args = tuple(self.value(operand, done) for operand in walk.operands(expr))
            done[id(expr)] = self._apply(operator(expr), expr.type, args)
        return done[id(expr)]

    def _apply(self, op: str, type: Type, args: tuple[Value, ...]) -> Value:
        if op == "select":
            args = (self._settled(args[0], None), *args[1:])
        elif self._region and (result := self._region.prepare(op, args)):
            return result
        return self.builder.apply(op, type, *args)

    def _settled(self, condition: Value, wish: bool | None) -> Value:
        if self._region:
            self._region.settle(condition, wish)
        return self.builder.refresh(condition)

    def _read(self, leaf: ir.Var | ir.Id) -> Value:
        known = self._scope.get(leaf)
        if isinstance(known, Value):
            return known
        if isinstance(leaf, ir.Var) and leaf in self._homed:
            self._unsure[leaf] = None
            return self._from_home(leaf, None)
        return self.builder.made[leaf]

    def _from_home(self, variable: ir.Var, span: Span | None) -> Value:
        copy = self.builder.names.fresh(variable.type, variable.name)
        self.builder.out.append(ir.Assign(copy, variable))
        value = self.builder.leaf("opaque", copy, span)
        self._scope.set(variable, value)
        return value

    def _assign(self, variable: ir.Var, value: Value) -> None:
        self._scope.set(variable, value)
        if variable in self._homed:
            self.builder.out.append(ir.Assign(variable, value.expr))
            if self._written is not None and variable.type.is_integer:
                span = self._facts.span(value)
                self._written[variable] = folding.hull(span, self._written.get(variable, span))

    # Statements. Each method returns whether control can go on to the next.

    def _statements(self, block: Sequence[ir.Statement]) -> bool:
        for position, statement in enumerate(block):
            target = walk.target(statement)
            self.builder.hint = target.name if target else "t"
            match statement:
                case ir.Assign():
                    self._assign(statement.target, self.value(statement.value))
                case ir.If():
                    if not self._if(statement, itertools.islice(block, position + 1, None)):
                        return False
                case ir.For():
                    self._for(statement)
                case ir.Loop():
                    if not self._loop(statement):
                        return False
                case ir.Check():
                    self._check(statement)
                case ir.Break() | ir.Continue() | ir.Return():
                    self.builder.out.append(statement)
                    return False
                case _:
                    self._effect(statement, target)
        return True

    def _effect(self, statement: ir.Statement, target: ir.Var | None) -> None:
        statement = self._with_values(statement)
        key = None
        if isinstance(statement, ir.Load):
            memory = statement.memory
            if not (isinstance(memory, ir.Global) and memory.system):
                key = memory, statement.offset, self._writes[type(memory)]
            if key and (earlier := self._scope.get(key)):
                self._assign(statement.target, earlier)
                return
        self._count_writes(statement)
        if target is None:
            self.builder.out.append(statement)
            return
        variable = self.builder.names.fresh(target.type, target.name)
        self.builder.out.append(walk.with_target(statement, variable))
        value = self.builder.leaf("opaque", variable)
        if key:
            self._scope.set(key, value)
        self._assign(target, value)

    def _with_values(self, statement: ir.Statement) -> ir.Statement:
        """An address has to stay a variable, even if it is known to be a constant."""
        memory = global_memory(statement)
        if memory and isinstance(known := self.value(memory.address).expr, ir.Const):
            address = self.builder.names.fresh(Type.U64, "address")
            self.builder.out.append(ir.Assign(address, known))
            return walk.map_expressions(
                statement, lambda expr: address if expr == memory.address else self.value(expr).expr
            )
        return walk.map_expressions(statement, lambda expr: self.value(expr).expr)

    def _count_writes(self, statement: ir.Statement) -> None:
        effects = statement.effects
        for kind in self._writes:
            written = effects.writes and isinstance(walk.memory(statement), kind)
            is_private = self._spread and kind is ir.Global and effects.collective
            self._writes[kind] += written or (effects.synchronizes and not is_private)

    def _check(self, check: ir.Check) -> None:
        condition = self.value(check.condition)
        if self._region:
            self._region.require(condition)
        condition = self.builder.refresh(condition)
        if condition.constant != 1:
            # The values are read only on failure, which no guess is about.
            region, self._region = self._region, None
            values = tuple(self.value(value).expr for value in check.values)
            self._region = region
            self.builder.out.append(ir.Check(condition.expr, check.site, values))
            self._facts.learn(condition, True)

    @contextlib.contextmanager
    def _nested(self) -> Iterator[_Nested]:
        nested, outer, mark = _Nested(), self.builder.out, self._scope.enter()
        self.builder.out = nested.statements
        yield nested
        nested.changes = self._scope.leave(mark)
        self.builder.out = outer

    # Branches.

    def _if(self, branch: ir.If, rest: Iterable[ir.Statement]) -> bool:
        wish = _leads_to_more_work(branch, rest) if self._region else None
        condition = self._settled(self.value(branch.condition), wish)
        if condition.constant is not None:
            return self._statements(branch.then if condition.constant else branch.otherwise)
        if _is_selectable(branch):
            for variable, value in self._select(condition, branch).items():
                self._assign(variable, value)
            return True
        merged = [each for each in walk.assigned((branch,)) if each in self._homed]
        then = self._arm(branch.then, condition, True, merged)
        otherwise = self._arm(branch.otherwise, condition, False, merged)
        out = self.builder.out
        if then.goes_on != otherwise.goes_on:
            # The arm that goes on needs no branch around it, and its facts still hold after it.
            stops, goes = (otherwise, then) if then.goes_on else (then, otherwise)
            test = self.builder.negation(condition) if then.goes_on else condition
            out += [ir.If(test.expr, tuple(stops.statements)), *goes.statements]
            for key, change in goes.changes.items():
                self._scope.set(key, change)
            return True
        out.append(ir.If(condition.expr, tuple(then.statements), tuple(otherwise.statements)))
        for variable in merged if then.goes_on else ():
            (a, a_span), (b, b_span) = then.results[variable], otherwise.results[variable]
            if a_span is None or b_span is None:
                self._scope.set(variable, _AT_HOME)
            elif a is b:
                self._scope.set(variable, a)
            else:
                self._from_home(variable, folding.hull(a_span, b_span))
        return then.goes_on

    def _arm(self, block: ir.Block, condition: Value, holds: bool, merged: list[ir.Var]) -> _Nested:
        region = self._region
        path = region.path if region else ()
        with self._nested() as arm:
            if region and region.is_fixed(condition):
                region.path = (*path, (condition, holds))
            self._facts.learn(condition, holds, "limit")
            arm.goes_on = self._statements(block)
            for variable in merged:
                value = self._scope.get(variable)
                span = self._facts.span(value) if isinstance(value, Value) else None
                arm.results[variable] = value, span
        if region:
            region.path = path
        return arm

    def _select(self, condition: Value, branch: ir.If) -> dict[ir.Var, Value]:
        """What the merged variables of a cheap branch become, when both of its arms are run."""
        variables = walk.assigned((branch,))
        before = [self._scope.get(variable) for variable in variables]
        arms: list[dict[ir.Var, Value]] = []
        for block in (branch.then, branch.otherwise):
            for statement in block:
                if isinstance(statement, ir.If):
                    results = self._select(self.value(statement.condition), statement)
                else:
                    assert isinstance(statement, ir.Assign)
                    results = {statement.target: self.value(statement.value)}
                for variable, value in results.items():
                    self._scope.set(variable, value)
            live = [each for each in variables if each in self._homed and self._scope.get(each)]
            arms.append({variable: self._read(variable) for variable in live})
            for variable, old in zip(variables, before, strict=True):
                self._scope.set(variable, old)
        # A variable that one arm leaves unassigned is not read after that arm.
        a, b = arms[1] | arms[0], arms[0] | arms[1]
        return {each: self._apply("select", each.type, (condition, a[each], b[each])) for each in a}

    # Loops.

    def _loop(self, loop: ir.Loop) -> bool:
        if control.ends(loop.body) and not control.escapes(loop.body, ir.Continue):
            straight = control.without_breaks(loop.body)
            if straight is not None:
                return self._statements(straight)
        carried = self._carried(loop.body, lambda: None)
        result = ir.Loop(self._body(loop.body, carried, lambda: None))
        self.builder.out.append(result)
        self._merge(carried)
        return not control.ends((result,))

    def _for(self, loop: ir.For) -> None:
        count = self.value(loop.count)
        if count.op == "max" and count.args[1].constant == 0:
            count = count.args[0]
        most = self._facts.span(count)[1]
        if most <= 0:
            return

        def count_from_zero() -> None:
            variable = self.builder.names.fresh(Type.I64, loop.counter.name)
            counter = self.builder.leaf("counter", variable, (0, most - 1))
            self._facts.add(self._facts.exact(count) - Linear.atom(counter) - 1, "limit")
            self._limit_steps(counter, count)
            self._scope.set(loop.counter, counter)
            counters.append(variable)

        def copy(region: Region | None, split_loops: bool) -> ir.For:
            saved = self._region, self._split_loops
            self._region, self._split_loops = region, split_loops
            body = self._body(loop.body, carried, count_from_zero)
            self._region, self._split_loops = saved
            return ir.For(counters[-1], count.expr, body)

        counters: list[ir.Var] = []
        carried = self._carried(loop.body, count_from_zero)
        result: ir.Statement | None = None
        splits = self._split_loops and not walk.has_collective(loop.body)
        if splits and _has_tests(loop.body):
            region = Region(self.builder)
            fast = copy(region, False)
            if guard := region.guard():
                safe = self.value(all_of(guard.conditions))
                result = ir.If(safe.expr, (fast,), (copy(None, False),))
        self.builder.out.append(result or copy(self._region, self._split_loops))
        self._merge(carried)

    def _limit_steps(self, counter: Value, count: Value) -> None:
        """If `count` is `distance // step + 1`, as for a `range`, the steps stay within that."""
        rounds = Linear.of(count)
        if rounds.constant != 1 or list(rounds.terms.values()) != [1]:
            return
        if (quotient := self.builder.as_quotient(*rounds.terms)) is None:
            return
        if self._region:
            for value in quotient:
                self._region.keep_exact(value)
        distance, step = map(self._facts.exact, quotient)
        covered = Linear.atom(counter) * step.constant
        if step.terms:
            (size, factor), *others = step.terms.items()
            if others or step.constant or factor < 0:
                return
            product = Linear.atom(self.builder.product(size, counter))
            self._facts.add(product)
            covered = product * factor
        self._facts.add(distance - covered, "reach")

    def _body(
        self, body: ir.Block, carried: Mapping[ir.Var, Span | None], start: Callable[[], None]
    ) -> ir.Block:
        for statement in walk.statements(body):
            self._count_writes(statement)
        with self._nested() as nested:
            start()
            self._merge(carried)
            self._statements(body)
        return tuple(nested.statements)

    def _merge(self, carried: Mapping[ir.Var, Span | None]) -> None:
        for variable, span in carried.items():
            if isinstance(self._scope.get(variable), Value):
                self._from_home(variable, span)
            else:
                self._scope.set(variable, _AT_HOME)

    def _carried(self, body: ir.Block, start: Callable[[], None]) -> dict[ir.Var, Span | None]:
        """The variables that a loop carries round, with spans that hold in every round.

        A guess at the spans is right if a run of the body under it assigns nothing outside them.
        """
        unknown: dict[ir.Var, Span | None] = {
            v: None for v in walk.assigned(body) if v in self._homed
        }
        initial = {
            variable: self._facts.span(value)
            for variable in unknown
            if variable.type.is_integer and isinstance(value := self._scope.get(variable), Value)
        }
        if self._written is not None or not initial or not _has_tests(body):
            return unknown
        saved, guess = (self._region, self._split_loops), initial
        self._region, self._split_loops = None, False
        for _ in range(_MAX_TRIALS):
            if all(span == type_span(variable.type) for variable, span in guess.items()):
                break
            written = self._written = dict(initial)
            self._body(body, unknown | guess, start)
            self._written = None
            wider = {each: _widen(guess[each], written[each], each.type) for each in guess}
            if wider == guess:
                unknown |= {variable: written[variable] for variable in guess}
                break
            guess = wider
        self._region, self._split_loops = saved
        return unknown


@attrs.define
class _Nested:
    """What came of a block with a scope of its own."""

    statements: list[ir.Statement] = attrs.Factory(list)
    changes: dict[Any, Any] = attrs.Factory(dict)
    goes_on: bool = True
    results: dict[ir.Var, tuple[object, Span | None]] = attrs.Factory(dict)


def _widen(guess: Span, seen: Span, type: Type) -> Span:
    low, high = guess
    if seen[0] < low:
        low = 0 if seen[0] >= 0 else type_span(type)[0]
    return low, high if seen[1] <= high else type_span(type)[1]


def _has_tests(block: ir.Block) -> bool:
    """Whether better spans could remove anything from the block."""
    for statement in walk.statements(block):
        if isinstance(statement, ir.Check):
            return True
        for expr in walk.subexpressions(*walk.expressions(statement)):
            if isinstance(expr, ir.Wrap):
                return True
            if isinstance(expr, ir.Binary) and expr.op in ("floordiv", "mod"):
                return True
    return False


def _is_selectable(branch: ir.If) -> bool:
    """Whether both arms only compute a few things that are cheap and safe anywhere."""
    cost = 0
    for statement in walk.statements(branch.then + branch.otherwise):
        if not isinstance(statement, ir.Assign | ir.If):
            return False
        for expr in walk.subexpressions(*walk.expressions(statement)):
            if isinstance(expr, ir.Math | ir.Wrap):
                return False
            if isinstance(expr, ir.Binary) and expr.op in _NOT_SELECTED:
                return False
            cost += not isinstance(expr, ir.Var | ir.Const)
        cost += isinstance(statement, ir.If)
        if cost > _MAX_SELECTED:
            return False
    return True


_NOT_SELECTED = frozenset({"div", "rem", "floordiv", "mod", "shl", "shr"})


def _leads_to_more_work(branch: ir.If, rest: Iterable[ir.Statement]) -> bool | None:
    """The outcome of the branch after which more statements run."""
    after = tuple(itertools.islice(rest, 64))

    def work(arm: ir.Block) -> int:
        block = arm if control.ends(arm) else arm + after
        return sum(1 for _ in itertools.islice(walk.statements(block), 256))

    then, otherwise = work(branch.then), work(branch.otherwise)
    return None if then == otherwise else then > otherwise

"""Turns operators into values: folded where the facts allow, and computed once in each scope."""

from __future__ import annotations

import itertools

from halden.compiler import ir, walk
from halden.compiler.passes import folding
from halden.compiler.passes.facts import CONDITION_DEPTH, Facts, Scope
from halden.compiler.passes.values import INT64_MIN, Linear, Span, Value, node
from halden.compiler.signature import Type

#: A longer sum becomes an atom, which keeps the work for each operator constant.
_MAX_TERMS = 8
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "min", "max", "eq", "ne"})
#: The right operand that makes an integer operator do nothing.
_NEUTRAL = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1}


class Builder:
    """Appends to `out` one assignment for each value that is new in the current scope."""

    def __init__(self, names: walk.Names) -> None:
        self.names = names
        self.scope = Scope()
        self.facts = Facts(self.scope)
        self.out: list[ir.Statement] = []
        #: What the next variables are named after.
        self.hint = "t"
        #: The value of each variable and id of the output.
        self.made: dict[ir.Var | ir.Id, Value] = {}
        self._serials = itertools.count()
        self._constants: dict[ir.Const, Value] = {}

    def next_serial(self) -> int:
        return next(self._serials)

    def leaf(self, op: str, expr: ir.Var | ir.Id, span: Span | None = None) -> Value:
        value = self.made[expr] = Value(op, expr, self.next_serial(), span=span)
        return value

    def constant(self, const: ir.Const) -> Value:
        value = self._constants.get(const)
        if value is None:
            span = None if const.type.is_float else (int(const.value), int(const.value))
            value = self._constants[const] = Value("const", const, -1, span=span)
        return value

    def number(self, number: int, kind: Type = Type.I64) -> Value:
        return self.constant(ir.Const(bool(number) if kind is Type.BOOL else number, kind))

    def apply(self, op: str, kind: Type, *args: Value) -> Value:
        """The result, of type `kind`, of an operator."""
        if op in ("gt", "ge"):
            op, args = "l" + op[1], args[::-1]
        elif op in _COMMUTATIVE and not args[0].type.is_float:
            args = tuple(sorted(args, key=lambda arg: (arg.op == "const", arg.serial)))
        result = self._simplified(op, kind, args) or self._emit(op, kind, args)
        if kind is Type.BOOL and (truth := self.facts.truth(result)) is not None:
            return self.number(truth, kind)
        return result

    def refresh(self, condition: Value, depth: int = CONDITION_DEPTH) -> Value:
        """A bool, simplified by what has been learnt since it was computed."""
        if (truth := self.facts.truth(condition)) is not None:
            return self.number(truth, Type.BOOL)
        op, args = condition.op, condition.args
        if op in ("not", "and", "or") and depth:
            return self.apply(op, Type.BOOL, *(self.refresh(arg, depth - 1) for arg in args))
        return condition

    def sum(self, form: Linear) -> Value:
        """The int64 that equals `form` modulo 2**64."""
        form = form.wrapped()
        terms = list(form.ordered())
        # Starting from a positive term spares a negation.
        first = next((term for term in terms if term[1] > 0), None)
        if first:
            terms.remove(first)
            total, constant = self._scaled(*first), form.constant
        else:
            total, constant = self.number(form.constant), 0
        for atom, factor in terms:
            part = self._scaled(atom, factor if factor == INT64_MIN else abs(factor))
            total = self._linear("add" if factor > 0 else "sub", total, part)
        if constant:
            op = "sub" if INT64_MIN < constant < 0 else "add"
            total = self._linear(op, total, self.number(-constant if op == "sub" else constant))
        return total

    def product(self, x: Value, y: Value) -> Value:
        """The atom that stands for the product of two atoms."""
        return self._emit("mul", Type.I64, (x, y) if x.serial < y.serial else (y, x))

    def _scaled(self, atom: Value, factor: int) -> Value:
        if factor == 1:
            return atom
        value = self._emit("mul", Type.I64, (atom, self.number(factor)))
        value.form = Linear({atom: factor})
        return value

    def _linear(self, op: str, a: Value, b: Value) -> Value:
        value = self._emit(op, Type.I64, (a, b))
        value.form = Linear.of(a).plus(Linear.of(b), 1 if op == "add" else -1)
        return value

    def _emit(self, op: str, kind: Type, args: tuple[Value, ...]) -> Value:
        key = (op, kind, *args)
        value: Value | None = self.scope.get(key)
        if value is None:
            span = None
            if kind.is_integer and not args[-1].type.is_float:
                spans = [(0, 1) if arg.type is Type.BOOL else self.facts.span(arg) for arg in args]
                span = folding.result_span(op, kind, spans)
                if span[0] == span[1] and op not in ("add", "sub", "mul"):
                    return self.number(span[0], kind)
            variable = self.names.fresh(kind, self.hint)
            self.out.append(ir.Assign(variable, node(op, kind, [arg.expr for arg in args])))
            value = self.made[variable] = Value(op, variable, self.next_serial(), args, span)
            self.scope.set(key, value)
            if kind is Type.I64:
                self._describe(value)
        return value

    def _describe(self, value: Value) -> None:
        """Records how a new value relates to its operands."""
        facts, atom = self.facts, Linear.atom(value)
        if value.op in ("min", "max"):
            for arg in value.args:
                facts.add((facts.exact(arg) - atom) * (1 if value.op == "min" else -1))
        elif value.op in ("mod", "rem") and facts.at_least(value.args[1], 1):
            facts.add(facts.exact(value.args[1]) - atom - 1)
            if value.op == "mod" or facts.at_least(value.args[0], 0):
                facts.add(atom)
        elif (quotient := self.as_quotient(value)) and (divisor := quotient[1].constant):
            remainder = facts.exact(quotient[0]) - atom * divisor
            facts.add(remainder)
            facts.add(-remainder + (divisor - 1))

    def as_quotient(self, value: Value) -> tuple[Value, Value] | None:
        """The `a` and positive `b` for which an int64 is `a // b`."""
        if value.op == "shr" and (shift := value.args[1].constant) is not None and shift < 63:
            return value.args[0], self.number(1 << shift)
        floors = value.op == "floordiv" or (
            value.op == "div" and self.facts.at_least(value.args[0], 0)
        )
        if floors and self.facts.at_least(value.args[1], 1):
            return value.args[0], value.args[1]
        return None

    def _simplified(self, op: str, kind: Type, args: tuple[Value, ...]) -> Value | None:
        a = args[0]
        if op == "select":
            return self._select(*args)
        if op in ("cast", "bitcast") and a.type is kind:
            return a
        if a.type.is_float:
            return None
        if kind.is_float:
            # Every float type holds these exactly.
            if op == "cast" and a.constant is not None and abs(a.constant) <= 2048:
                return self.constant(ir.Const(float(a.constant), kind))
            return None
        constants = [arg.constant for arg in args if arg.constant is not None]
        if len(constants) == len(args):
            return self.number(folding.fold(op, kind, constants), kind)
        if _is_undefined(op, args[-1]):
            return self.number(0, kind)  # The kernel cannot get here.
        if op in ("cast", "bitcast"):
            return self._cast(kind, a)
        if a.type is Type.BOOL:
            return self._logic(op, args)
        if op in ("lt", "le", "eq", "ne"):
            known = self.facts.compare(op, *args)
            return None if known is None else self.number(known, kind)
        if op in ("wrap", "in_bounds"):
            return self._index(op, *args)
        if op in ("min", "max"):
            for low, high in (args, args[::-1]):
                if self.facts.at_most(low, high):
                    return low if op == "min" else high
            return None
        if op in ("floordiv", "mod", "div", "rem"):
            return self._division(op, *args)
        if op == "abs" and self.facts.at_least(a, 0):
            return a
        if kind is Type.I64 and (form := self._form(op, args)) is not None:
            return self.sum(form)
        if op in _NEUTRAL and args[1].constant == _NEUTRAL[op]:
            return a
        return None

    def _select(self, condition: Value, a: Value, b: Value) -> Value | None:
        if (truth := self.facts.truth(condition)) is not None:
            return a if truth else b
        if a is b:
            return a
        if condition.op == "not":
            return self.apply("select", a.type, condition.args[0], b, a)
        if a.type is Type.BOOL:
            if a is condition or a.constant == 1:
                return self.apply("or", a.type, condition, b)
            if b is condition or b.constant == 0:
                return self.apply("and", a.type, condition, a)
            if a.constant == 0:
                return self.apply("and", a.type, self.negation(condition), b)
            if b.constant == 1:
                return self.apply("or", a.type, self.negation(condition), a)
        elif a.type.is_integer and condition.op in ("lt", "le"):
            if condition.args == (a, b):
                return self.apply("min", a.type, a, b)
            if condition.args == (b, a):
                return self.apply("max", a.type, a, b)
        return None

    def negation(self, condition: Value) -> Value:
        return self.apply("not", Type.BOOL, condition)

    def _cast(self, kind: Type, value: Value) -> Value | None:
        """Undoes a conversion between integer types that lost nothing."""
        if value.op in ("cast", "bitcast") and kind.is_integer and value.args[0].type is kind:
            source = value.args[0]
            if value.type.is_integer and value.type.bits >= kind.bits:
                return source
            low, high = self.facts.span(source)
            if value.type.is_integer and value.span[0] <= low and high <= value.span[1]:
                return source
        return None

    def _logic(self, op: str, args: tuple[Value, ...]) -> Value | None:
        if op == "not":
            if (truth := self.facts.truth(args[0])) is not None:
                return self.number(not truth, Type.BOOL)
            return args[0].args[0] if args[0].op == "not" else None
        for known, other in (args, args[::-1]):
            if (truth := self.facts.truth(known)) is None:
                continue
            if op in ("and", "or"):
                return other if truth == (op == "and") else self.number(truth, Type.BOOL)
            return other if truth == (op == "eq") else self.negation(other)
        return args[0] if args[0] is args[1] and op in ("and", "or") else None

    def _index(self, op: str, index: Value, extent: Value) -> Value | None:
        if self.facts.at_least(index, 0):
            return index if op == "wrap" else self.apply("lt", Type.BOOL, index, extent)
        if self.facts.at_most(index, self.number(-1)):
            shifted = self.apply("add", Type.I64, index, extent)
            return shifted if op == "wrap" else self.apply("le", Type.BOOL, self.number(0), shifted)
        if op == "in_bounds" and self.facts.at_most(index, extent, 1):
            inside = self.facts.proves(self.facts.exact(index) + self.facts.exact(extent))
            return self.number(True, Type.BOOL) if inside else None
        return None

    def _division(self, op: str, a: Value, b: Value) -> Value | None:
        facts, kind, quotient = self.facts, a.type, op in ("floordiv", "div")
        if not facts.at_least(b, 1):
            return None
        natural = facts.at_least(a, 0)
        if natural and facts.at_most(a, b, 1):
            return self.number(0, kind) if quotient else a
        divisor = b.constant
        if divisor and divisor & divisor - 1 == 0 and (natural or op in ("floordiv", "mod")):
            if quotient:
                return self.apply("shr", kind, a, self.number(divisor.bit_length() - 1, kind))
            return self.apply("and", kind, a, self.number(divisor - 1, kind))
        return self._emit("div" if quotient else "rem", kind, (a, b)) if natural else None

    def _form(self, op: str, args: tuple[Value, ...]) -> Linear | None:
        """The result of an int64 operator as a form, if it has a short one."""
        a, b = Linear.of(args[0]), Linear.of(args[-1])
        if op in ("add", "sub"):
            form = a.plus(b, 1 if op == "add" else -1)
            return form if len(form.terms) <= _MAX_TERMS else None
        if op == "neg":
            return -a
        if op == "shl" and not b.terms:
            return a * (1 << b.constant % 64)
        if op != "mul":
            return None
        if not b.terms:
            return a * b.constant
        # Multiplying out makes (i + 1) * n an addition to the i * n that its neighbours share.
        sizes = [all(atom.op in ("word", "extent") for atom in each.terms) for each in (a, b)]
        loaded = any(atom.op == "opaque" for atom in (*a.terms, *b.terms))
        if loaded or not any(sizes) or (len(a.terms) + 1) * (len(b.terms) + 1) > _MAX_TERMS + 2:
            return None
        form = (a * b.constant).plus(Linear(b.terms), a.constant)
        for x, y in itertools.product(a.terms, b.terms):
            form = form.plus(Linear.atom(self.product(x, y)), a.terms[x] * b.terms[y])
        return form


def _is_undefined(op: str, right: Value) -> bool:
    if op in ("div", "rem"):
        return right.constant in (0, -1)
    return op in ("shl", "shr") and not 0 <= (right.constant or 0) < right.type.bits

"""Emits expressions. Idle lanes may hold anything, so no result may trap or be poison."""

from collections.abc import Callable

from halden.backend import Type, ir
from halden.backend.codegen import walk
from halden_cpu.codegen import float16
from halden_cpu.codegen.divergence import Stride, stride_of
from halden_cpu.codegen.vectors import Mask, Value, Vectors, literal
from halden_cpu.targets import Target

_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}


class Expressions:
    def __init__(
        self,
        vectors: Vectors,
        target: Target,
        read: Callable[[ir.Var | ir.Id], Value],
        mask: Callable[[], Mask],
    ) -> None:
        self._vectors = vectors
        self._out = vectors.out
        self._target = target
        self._read = read
        self._mask = mask
        #: The parts of the expression in hand, by identity. Holding them keeps identities unique.
        self._done: dict[int, tuple[ir.Expr, Value]] = {}

    def emit(self, expr: ir.Expr) -> Value:
        self._done.clear()
        return self._visit(expr)

    def _visit(self, expr: ir.Expr) -> Value:
        if isinstance(expr, ir.Const):
            return Value(literal(expr.value, expr.type), expr.type)
        if id(expr) not in self._done:
            self._done[id(expr)] = expr, self._compute(expr)
        return self._done[id(expr)][1]

    def _compute(self, expr: ir.Expr) -> Value:
        if isinstance(expr, ir.Var | ir.Id):
            return self._read(expr)
        if (simpler := float16.expand(expr, self._target.converts_float16)) is not None:
            return self._visit(simpler)
        if isinstance(expr, ir.Binary) and expr.type is Type.F16:
            wide = ir.Binary(expr.op, ir.Cast(expr.left, Type.F32), ir.Cast(expr.right, Type.F32))
            # Without the licence to fuse: LLVM would make a float16 fma, which needs a helper.
            self._done[id(wide)] = wide, self._operation(wide, "")
            return self._visit(ir.Cast(wide, Type.F16))
        return self._operation(expr, "contract ")

    def _operation(self, expr: ir.Expr, flags: str) -> Value:
        vectors = self._vectors
        operands = [self._visit(each) for each in walk.operands(expr)]
        stride = stride_of(expr, [each.stride for each in operands])
        texts = [vectors.spread(each) if stride is None else each.text for each in operands]
        kind = operands[-1].type
        spelt = vectors.type(kind, stride)
        match expr:
            case ir.Unary(op):
                text = self._unary(op, kind, stride, texts[0])
            case ir.Binary(op) if kind.is_float:
                text = self._out.value(f"f{op} {flags}{spelt} {texts[0]}, {texts[1]}")
            case ir.Binary("div" | "rem" as op) if [each.stride for each in operands] == [1, 0]:
                text = self._divide_run(op, operands[0], operands[1], texts)
            case ir.Binary(op):
                text = self._integer(op, kind, stride, texts[0], texts[1])
            case ir.Compare(op):
                sign = "" if op in ("eq", "ne") else "s" if kind.is_signed else "u"
                test = f"fcmp {_FLOAT_COMPARISONS[op]}" if kind.is_float else f"icmp {sign}{op}"
                text = self._out.value(f"{test} {spelt} {texts[0]}, {texts[1]}")
            case ir.Select():
                condition = f"{vectors.type(Type.BOOL, stride)} {texts[0]}"
                text = self._out.value(
                    f"select {condition}, {spelt} {texts[1]}, {spelt} {texts[2]}"
                )
            case ir.Cast():
                text = self._cast(kind, expr.type, stride, texts[0])
            case ir.Bitcast():
                result = vectors.type(expr.type, stride)
                text = self._out.value(f"bitcast {spelt} {texts[0]} to {result}")
            case ir.Math(name) if name in ir.LIBRARY_MATH:
                text = self._routine(name, kind, stride, texts)
            case ir.Math(name):
                text = self._intrinsic(name, kind, stride, *texts)
            case _:
                raise TypeError(f"{type(expr).__name__} was not lowered")
        ramp = self._ramp(expr, operands) if stride is None else None
        return Value(text, expr.type, stride, ramp)

    def _ramp(self, expr: ir.Expr, operands: list[Value]) -> tuple[str, str] | None:
        """Follows offsets such as `i * width + k`, whose stride is a value and not a constant."""
        if not isinstance(expr, ir.Binary) or expr.type is not Type.I64:
            return None
        left, right = (each.spacing for each in operands)
        if left is None or right is None:
            return None
        if expr.op in ("add", "sub"):
            steps = left[1], right[1]
        elif expr.op == "mul" and operands[0].stride == 0:
            steps = left[0], right[1]
        elif expr.op == "mul" and operands[1].stride == 0:
            steps = left[1], right[0]
        else:
            return None
        first = self._out.value(f"{expr.op} i64 {left[0]}, {right[0]}")
        return first, self._out.value(f"{expr.op} i64 {steps[0]}, {steps[1]}")

    def _routine(self, name: str, kind: Type, stride: Stride, texts: list[str]) -> str:
        """Calls a function that `library` defines."""
        vectors = self._vectors
        spelt, symbol = vectors.type(kind, stride), f"math.{name}.{vectors.suffix(kind, stride)}"
        self._out.routines[symbol] = name, kind, vectors.lanes if stride is None else 1
        if stride is None:
            # An idle lane must not send the others down a slow path.
            one = vectors.constant(1.0, kind)
            texts = [vectors.select(self._mask(), text, one, kind) for text in texts]
        arguments = ", ".join(f"{spelt} {text}" for text in texts)
        return self._out.value(f"call fastcc {spelt} @{symbol}({arguments})")

    def _intrinsic(self, name: str, kind: Type, stride: Stride, *texts: str) -> str:
        spelt = self._vectors.type(kind, stride)
        arguments = [(spelt, text) for text in texts]
        if name in ("abs", "ctlz"):
            arguments.append(("i1", "false"))
        return self._out.call(
            spelt, f"llvm.{name}.{self._vectors.suffix(kind, stride)}", *arguments
        )

    def _unary(self, op: ir.UnaryOp, kind: Type, stride: Stride, text: str) -> str:
        vectors = self._vectors
        spelt = vectors.type(kind, stride)
        match op:
            case "neg" if kind.is_float:
                return self._out.value(f"fneg {spelt} {text}")
            case "neg":
                return self._out.value(f"sub {spelt} zeroinitializer, {text}")
            case "not":
                return self._out.value(f"xor {spelt} {text}, {vectors.constant(-1, kind, stride)}")
            case "abs" if kind.is_float or kind.is_signed:
                return self._intrinsic("fabs" if kind.is_float else "abs", kind, stride, text)
            case "abs":
                return text
        return self._intrinsic("ctpop" if op == "popcount" else "ctlz", kind, stride, text)

    def _integer(self, op: str, kind: Type, stride: Stride, left: str, right: str) -> str:
        out, vectors = self._out, self._vectors
        spelt, sign = vectors.type(kind, stride), "s" if kind.is_signed else "u"
        if op in ("min", "max"):
            return self._intrinsic(sign + op, kind, stride, left, right)
        if op in ("shl", "shr"):
            right = out.value(
                f"and {spelt} {right}, {vectors.constant(kind.bits - 1, kind, stride)}"
            )
            op = "shl" if op == "shl" else "ashr" if kind.is_signed else "lshr"
        elif op in ("div", "rem"):
            one = vectors.constant(1, kind, stride)
            # The divisors that can trap are 0 and, with a sign, -1.
            shifted = out.value(f"add {spelt} {right}, {one}") if kind.is_signed else right
            limit = vectors.constant(int(kind.is_signed), kind, stride)
            traps = out.value(f"icmp ule {spelt} {shifted}, {limit}")
            condition = f"{vectors.type(Type.BOOL, stride)} {traps}"
            right = out.value(f"select {condition}, {spelt} {one}, {spelt} {right}")
            op = sign + op
        return out.value(f"{op} {spelt} {left}, {right}")

    def _divide_run(self, op: str, run: Value, divisor: Value, spread: list[str]) -> str:
        """Divides consecutive integers. No vector unit can, but most runs have one quotient."""
        out, vectors, kind = self._out, self._vectors, run.type
        scalar, span = vectors.type(kind, 0), vectors.lanes - 1
        first = self._integer(op, kind, 0, run.text, divisor.text)
        remainder = self._integer("rem", kind, 0, run.text, divisor.text)
        # With both in the lower part of their range, signs and overflow need no thought.
        both = out.value(f"or {scalar} {run.text}, {divisor.text}")
        small = out.value(f"icmp ult {scalar} {both}, {1 << kind.bits - 2}")
        last = out.value(f"add {scalar} {remainder}, {span}")
        same = out.value(f"icmp ult {scalar} {last}, {divisor.text}")
        return vectors.choose(
            out.value(f"and i1 {small}, {same}"),
            lambda: vectors.spread(Value(first, kind, int(op == "rem"))),
            lambda: self._integer(op, kind, None, *spread),
            kind,
        )

    def _cast(self, source: Type, result: Type, stride: Stride, text: str) -> str:
        out = self._out
        old, new = self._vectors.type(source, stride), self._vectors.type(result, stride)
        half = "half" if stride is not None else f"<{self._vectors.lanes} x half>"
        if source is Type.F16 and result is Type.F32:
            return out.value(
                f"fpext {half} {out.value(f'bitcast {old} {text} to {half}')} to {new}"
            )
        if source is Type.F32 and result is Type.F16:
            rounded = out.value(f"fptrunc {old} {text} to {half}")
            return out.value(f"bitcast {half} {rounded} to {new}")
        if old == new:
            return text
        if result is Type.BOOL:
            test = "fcmp une" if source.is_float else "icmp ne"
            return out.value(f"{test} {old} {text}, zeroinitializer")
        if source.is_float and result.is_integer:
            op = "fptosi" if result.is_signed else "fptoui"
            return out.value(f"freeze {new} {out.value(f'{op} {old} {text} to {new}')}")
        if source.is_float:
            op = "fpext" if result.bits > source.bits else "fptrunc"
        elif result.is_float:
            op = "sitofp" if source.is_signed else "uitofp"
        elif result.bits < source.bits:
            op = "trunc"
        else:
            op = "sext" if source.is_signed else "zext"
        return out.value(f"{op} {old} {text} to {new}")

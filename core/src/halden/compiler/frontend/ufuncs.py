"""NumPy's operations on scalars. NumPy itself says which types each one takes and gives."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from halden.compiler import dtypes, fold, ir
from halden.compiler.dtypes import DType
from halden.compiler.frontend import complex_numbers, conversions
from halden.compiler.frontend.blocks import Block, Branch, Repeat
from halden.compiler.frontend.builder import Builder
from halden.compiler.frontend.descriptions import describe_kind
from halden.compiler.frontend.diagnostics import Refusal
from halden.compiler.frontend.values import Kind, Number, Scalar, kind_of
from halden.compiler.signature import Type

#: Takes the builder and operands of one type, never float16.
Operation = Callable[..., ir.Expr]

COMPARISONS: dict[np.ufunc, ir.CompareOp] = {
    np.equal: "eq", np.not_equal: "ne", np.less: "lt",
    np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge",
}  # fmt: skip
LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)


def apply(b: Builder, ufunc: np.ufunc, *operands: Number) -> Number:
    """`ufunc(*operands)`."""
    reals = [value for value in operands if isinstance(value, Scalar)]
    if ufunc in COMPARISONS and len(reals) == 2:
        return Scalar(compare(b, COMPARISONS[ufunc], *reals))
    if ufunc in LOGICAL:
        return Scalar(OPERATIONS[ufunc](b, *(conversions.truth(b, value) for value in operands)))
    *inputs, output = resolve(ufunc, tuple(value.kind for value in operands))
    if len(reals) < len(operands):
        kind = kind_of(inputs[0], False)
        result = complex_numbers.apply(b, complex_numbers.UFUNCS[ufunc], kind, *operands)
    elif ufunc is np.nextafter and output.itemsize == 2:
        raise Refusal(f"np.nextafter takes float32 or float64 in a kernel, not {output}")
    else:
        exprs = [conversions.operand(b, *pair) for pair in zip(reals, inputs, strict=True)]
        result = _rounded(b, OPERATIONS[ufunc](b, *exprs), output)
    b.note_float64(result)
    return result


def _rounded(b: Builder, expr: ir.Expr, dtype: DType) -> Number:
    if dtypes.is_bfloat16(dtype):
        return conversions.convert(b, Scalar(expr), kind_of(dtype, False))
    return Scalar(fold.cast(expr, dtypes.PLAIN[dtype]))


@functools.cache
def resolve(ufunc: np.ufunc, kinds: tuple[Kind, ...]) -> tuple[DType, ...]:
    """The types of the operands, and then of the result, in the loop that NumPy would run."""
    beside_numpy = not all(kind.weak for kind in kinds)
    given = [
        type(kind.zero) if beside_numpy and kind.weak and kind.type is not Type.BOOL else kind.dtype
        for kind in kinds
    ]
    with contextlib.suppress(TypeError, ValueError):
        found = ufunc.resolve_dtypes((*given, None))
        if all(map(dtypes.is_number, found)):
            return found
    hint = "convert the operands to one integer type first"
    if all(kind.type is Type.BOOL for kind in kinds):
        hint = "convert with int(), or use ^, ~ and not"
    elif any(kind.is_complex for kind in kinds):
        hint = "take its .real, its .imag or its abs()"
    operands = " and ".join(map(describe_kind, kinds))
    raise Refusal(f"NumPy has no {ufunc.__name__} for {operands}", hint)


def result_type(kinds: Sequence[Kind]) -> DType:
    try:
        found: DType = np.result_type(*(kind.zero if kind.weak else kind.dtype for kind in kinds))
    except TypeError:
        operands = " and ".join(map(describe_kind, kinds))
        raise Refusal(f"NumPy has no common type for {operands}") from None
    return found


def compare(b: Builder, op: ir.CompareOp, left: Scalar, right: Scalar) -> ir.Expr:
    """Integers compare by value, whatever their types."""
    if left.type.is_float or right.type.is_float:
        common = resolve(np.less, (left.kind, right.kind))[0]
        x, y = (conversions.operand(b, value, common) for value in (left, right))
        if x.type is Type.F64:
            narrow_x, narrow_y = conversions.as_float32(b, x), conversions.as_float32(b, y)
            x, y = (narrow_x, narrow_y) if narrow_x and narrow_y else (x, y)
        return fold.compare(op, x, y)
    for scalar_type in (left.type, right.type, Type.I32, Type.I64, Type.U64):
        holds = all(
            scalar_type in value.fits or fold.holds(scalar_type, value.type)
            for value in (left, right)
        )
        weakly = any(value.weak and value.type is scalar_type for value in (left, right))
        if holds and (scalar_type is not Type.BOOL or op in ("eq", "ne")):
            if weakly and scalar_type is Type.I64 and right.type in left.fits:
                scalar_type = right.type
            return fold.compare(
                op, fold.cast(left.expr, scalar_type), fold.cast(right.expr, scalar_type)
            )
    # One is a uint64, and the other may be negative.
    x, y = b.bind(left.expr), b.bind(right.expr)
    signed, if_negative = (x, (-1, 0)) if left.type.is_signed else (y, (0, -1))
    return fold.select(
        fold.compare("lt", signed, 0),
        fold.const(fold.COMPARISONS[op](*if_negative), Type.BOOL),
        fold.compare(op, fold.cast(x, Type.U64), fold.cast(y, Type.U64)),
    )


def _binary(op: ir.BinaryOp, on_bools: ir.BinaryOp | None = None) -> Operation:
    return lambda b, x, y: fold.binary(on_bools if on_bools and x.type is Type.BOOL else op, x, y)


def _math(name: str) -> Operation:
    return lambda b, *args: fold.call(name, *args)


def _rounding(name: str) -> Operation:
    return lambda b, x: fold.call(name, x) if x.type.is_float else x


def _absolute(b: Builder, x: ir.Expr) -> ir.Expr:
    return fold.unary("abs", x) if x.type.is_float or x.type.is_signed else x


def _nonzero(b: Builder, divisor: ir.Expr) -> ir.Expr:
    divisor = b.bind(divisor)
    nonzero = fold.compare("ne", divisor, 0)
    b.check(nonzero, ZeroDivisionError, "integer division or modulo by zero")
    return divisor


def _float_divmod(b: Builder, x: ir.Expr, y: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The steps that both Python and NumPy take, so that the roundings are theirs."""
    x, y = b.bind(x), b.bind(y)
    zero = fold.const(0, x.type)
    rest = b.bind(fold.call("fmod", x, y))
    exact = b.bind(fold.compare("eq", rest, 0))
    signs_differ = fold.binary("xor", fold.compare("lt", y, 0), fold.compare("lt", rest, 0))
    adjust = b.bind(fold.binary("and", fold.negation(exact), signs_differ))
    remainder = fold.select(adjust, fold.binary("add", rest, y), rest)
    remainder = fold.select(exact, fold.call("copysign", zero, y), remainder)

    near = b.bind(fold.binary("div", fold.binary("sub", x, rest), y))
    near = b.bind(fold.select(adjust, fold.binary("sub", near, 1), near))
    whole = b.bind(fold.call("floor", near))
    rounded_down = fold.compare("gt", fold.binary("sub", near, whole), 0.5)
    quotient = fold.select(rounded_down, fold.binary("add", whole, 1), whole)
    ratio = b.bind(fold.binary("div", x, y))
    quotient = fold.select(
        fold.compare("eq", near, 0), fold.call("copysign", zero, ratio), quotient
    )
    return fold.select(fold.compare("eq", y, 0), ratio, quotient), remainder


def _floor_divide(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    if x.type.is_float:
        return _float_divmod(b, x, y)[0]
    return fold.binary("floordiv", x, _nonzero(b, y))


def _remainder(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    if x.type.is_float:
        return _float_divmod(b, x, y)[1]
    return fold.binary("mod", x, _nonzero(b, y))


def _fmod(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    if x.type.is_float:
        return fold.call("fmod", x, y)
    y = _nonzero(b, y)
    trivial = fold.compare("eq", y, 0)
    if x.type.is_signed:
        trivial = fold.binary("or", trivial, fold.compare("eq", y, -1))
    return fold.binary("rem", x, fold.select(trivial, fold.const(1, x.type), y))


def _shift(op: ir.BinaryOp) -> Operation:
    def shift(b: Builder, x: ir.Expr, count: ir.Expr) -> ir.Expr:
        last = x.type.bits - 1
        # A negative count becomes a huge one, which shifts every bit out, as in NumPy.
        amount = b.bind(fold.cast(count, fold.unsigned(x.type)))
        shifted = fold.binary(op, x, fold.cast(fold.binary("min", amount, last), x.type))
        if op == "shr" and x.type.is_signed:
            return shifted
        return fold.select(fold.compare("le", amount, last), shifted, fold.const(0, x.type))

    return shift


def _power(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    x, y = b.bind(x), b.bind(y)
    if x.type.is_float:
        return _float_power(b, x, y)
    if y.type.is_signed:
        message = "an integer cannot be raised to the negative power ", Scalar(y)
        b.check(fold.compare("ge", y, 0), ValueError, *message, "; make the base a float")
    exponent = fold.cast(y, fold.unsigned(y.type))
    if isinstance(exponent, ir.Const):
        return _repeated_product(b, x, int(exponent.value))
    result, square, bits = b.copy(fold.const(1, x.type)), b.copy(x), b.copy(exponent)
    body, done = Block(b.block), Block(b.block)
    done.items.append(ir.Break())
    odd = fold.compare("ne", fold.binary("and", bits, 1), 0)
    body.items += [
        Branch(fold.compare("eq", bits, 0), done, Block(b.block)),
        ir.Assign(result, fold.select(odd, fold.binary("mul", result, square), result)),
        ir.Assign(square, fold.binary("mul", square, square)),
        ir.Assign(bits, fold.binary("shr", bits, 1)),
    ]
    b.emit(Repeat(body, None))
    return result


def _repeated_product(b: Builder, x: ir.Expr, exponent: int) -> ir.Expr:
    if exponent <= 1:
        return x if exponent else fold.const(1, x.type)
    half = b.bind(_repeated_product(b, x, exponent // 2))
    square = fold.binary("mul", half, half)
    return fold.binary("mul", square, x) if exponent % 2 else square


def _float_power(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    exponent = y.value if isinstance(y, ir.Const) else None
    if exponent is not None and exponent in (0, 1, 2, 3, 4):
        return _repeated_product(b, x, int(exponent))
    if exponent == -1:
        return fold.binary("div", fold.const(1, x.type), x)
    if exponent == 0.5:
        root = fold.select(fold.compare("eq", x, -math.inf), x, fold.call("sqrt", x))
        return fold.unary("abs", root)
    return fold.call("pow", x, y)


def _extreme(op: ir.BinaryOp, nan_wins: bool) -> Operation:
    def extreme(b: Builder, x: ir.Expr, y: ir.Expr) -> ir.Expr:
        if x.type is Type.BOOL:
            return fold.binary("and" if op == "min" else "or", x, y)
        if x.type.is_integer:
            return fold.binary(op, x, y)
        x, y = b.bind(x), b.bind(y)
        better = fold.compare("lt" if op == "min" else "gt", x, y)
        return fold.select(fold.binary("or", better, fold.is_nan(x if nan_wins else y)), x, y)

    return extreme


def _sign(b: Builder, x: ir.Expr) -> ir.Expr:
    x = b.bind(x)
    sign = fold.select(fold.is_nan(x), x, fold.const(0, x.type))
    sign = fold.select(fold.compare("lt", x, 0), fold.const(-1, x.type), sign)
    return fold.select(fold.compare("gt", x, 0), fold.const(1, x.type), sign)


def _signbit(b: Builder, x: ir.Expr) -> ir.Expr:
    return fold.compare("lt", fold.bitcast(x, Type(f"int{x.type.bits}")), 0)


def _against_infinity(op: ir.CompareOp) -> Operation:
    def test(b: Builder, x: ir.Expr) -> ir.Expr:
        if not x.type.is_float:
            return fold.const(op == "lt", Type.BOOL)
        return fold.compare(op, fold.unary("abs", x), math.inf)

    return test


def _reciprocal(b: Builder, x: ir.Expr) -> ir.Expr:
    if not x.type.is_float:
        raise Refusal("np.reciprocal takes only floats in a kernel", "write 1 / x")
    return fold.binary("div", fold.const(1, x.type), x)


def _scaled(numerator: float, denominator: float) -> Operation:
    def scale(b: Builder, x: ir.Expr) -> ir.Expr:
        factor = fold.binary("div", fold.const(numerator, x.type), denominator)
        return fold.binary("mul", x, factor)

    return scale


OPERATIONS: dict[np.ufunc, Operation] = {
    np.add: _binary("add", "or"),
    np.subtract: _binary("sub"),
    np.multiply: _binary("mul", "and"),
    np.true_divide: _binary("div"),
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.fmod: _fmod,
    np.power: _power,
    np.float_power: _power,
    np.left_shift: _shift("shl"),
    np.right_shift: _shift("shr"),
    np.bitwise_and: _binary("and"),
    np.bitwise_or: _binary("or"),
    np.bitwise_xor: _binary("xor"),
    np.invert: lambda b, x: fold.unary("not", x),
    np.bitwise_count: lambda b, x: fold.unary("popcount", _absolute(b, x)),
    np.logical_and: _binary("and"),
    np.logical_or: _binary("or"),
    np.logical_xor: _binary("xor"),
    np.logical_not: lambda b, x: fold.negation(x),
    np.negative: lambda b, x: fold.unary("neg", x),
    np.positive: lambda b, x: x,
    np.conjugate: lambda b, x: x,
    np.absolute: _absolute,
    np.fabs: _absolute,
    np.sign: _sign,
    np.signbit: _signbit,
    np.square: lambda b, x: _repeated_product(b, b.bind(x), 2),
    np.reciprocal: _reciprocal,
    np.minimum: _extreme("min", nan_wins=True),
    np.maximum: _extreme("max", nan_wins=True),
    np.fmin: _extreme("min", nan_wins=False),
    np.fmax: _extreme("max", nan_wins=False),
    np.isnan: lambda b, x: fold.is_nan(b.bind(x)),
    np.isinf: _against_infinity("eq"),
    np.isfinite: _against_infinity("lt"),
    np.degrees: _scaled(180, math.pi),
    np.rad2deg: _scaled(180, math.pi),
    np.radians: _scaled(math.pi, 180),
    np.deg2rad: _scaled(math.pi, 180),
    np.arctan2: _math("atan2"),
    **{getattr(np, name): _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    **{
        getattr(np, f"arc{name}"): _math(f"a{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        getattr(np, name): _math(name)
        for name in (
            *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign", "nextafter"),
        )
    },
}

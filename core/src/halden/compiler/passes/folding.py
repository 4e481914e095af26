"""Integer operators applied to constants and to spans. Float arithmetic is left to the target."""

from collections.abc import Callable, Sequence

from halden.compiler.passes.values import Span, type_span, wrapped
from halden.compiler.signature import Type


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_EXACT: dict[str, Callable[..., int]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: _truncated(a, b) if b else 0,
    "rem": lambda a, b: a - b * _truncated(a, b) if b else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << b % 64,
    "shr": lambda a, b: a >> b % 64,
    "min": min,
    "max": max,
    "neg": lambda a: -a,
    "not": lambda a: ~a,
    "abs": abs,
    "cast": lambda a: a,
    "bitcast": lambda a: a,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "wrap": lambda index, extent: index + extent if index < 0 else index,
    "in_bounds": lambda index, extent: -extent <= index < extent,
}


def fold(op: str, type: Type, args: Sequence[int]) -> int | bool:
    """The integer or bool result of an operator on integers or bools."""
    if op in ("popcount", "clz"):
        bits = args[0] % (1 << type.bits)
        return bits.bit_count() if op == "popcount" else type.bits - bits.bit_length()
    if type is Type.BOOL:
        return not args[0] if op == "not" else bool(_EXACT[op](*args))
    return wrapped(_EXACT[op](*args), type)


def hull(a: Span, b: Span) -> Span:
    return min(a[0], b[0]), max(a[1], b[1])


def result_span(op: str, type: Type, args: Sequence[Span]) -> Span:
    """What an integer operator can give for integer operands in these spans."""
    whole = type_span(type)
    span = _unwrapped_span(op, type, args)
    return span if span and whole[0] <= span[0] <= span[1] <= whole[1] else whole


def _unwrapped_span(op: str, type: Type, args: Sequence[Span]) -> Span | None:
    (a_low, a_high), (b_low, b_high) = args[0], args[-1]
    match op:
        case "cast" | "bitcast":
            return args[0]
        case "select":
            return hull(args[1], args[2])
        case "popcount" | "clz":
            return 0, type.bits
        case "neg":
            return -a_high, -a_low
        case "abs":
            return max(a_low, -a_high, 0), max(-a_low, a_high)
        case "add" | "sub" | "mul" | "min" | "max":
            return _corners(op, args)
        case "shl" | "shr" if b_low >= 0 and b_high < type.bits:
            return _corners(op, args)
        case "div" | "floordiv" if b_low > 0:
            return _corners(op, args)
        case "mod" | "rem" if b_low > 0 and a_low >= 0:
            return 0, min(a_high, b_high - 1)
        case "mod" if b_low > 0:
            return 0, b_high - 1
        case "and" if a_low >= 0 or b_low >= 0:
            return 0, min(high for low, high in args if low >= 0)
        case "or" | "xor" if a_low >= 0 and b_low >= 0:
            return 0, (1 << max(a_high, b_high).bit_length()) - 1
        case _:
            return None


def _corners(op: str, args: Sequence[Span]) -> Span:
    """The span of an operator that is monotonic in each operand."""
    results = [_EXACT[op](a, b) for a in args[0] for b in args[1]]
    return min(results), max(results)

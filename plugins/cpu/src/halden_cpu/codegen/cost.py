"""Estimates how long a work item takes, to decide where a launch runs and how it is cut up."""

from halden.backend import ir
from halden.backend.codegen import walk
from halden_cpu.codegen.inlining import CALLED

# In picoseconds of one core, for an item that shares its vector with others.
_OPERATION = 15
_DIVISION = 2000
_LIBRARY_MATH = 600
_ACCESS = 100
_ATOMIC = 5000
_LIMIT = 2**50
#: What a vector with checks and a mask costs, beyond its work.
_CHECKED_VECTOR = 3000
_LIGHT_ITEM = 1200


def item_cost(block: ir.Block) -> int | None:
    """For the front end's IR. It is None if only running the item could tell."""
    total = 0
    for statement in block:
        inner = [item_cost(each) for each in walk.blocks(statement)]
        known = [each for each in inner if each is not None]
        if len(known) < len(inner):
            return None
        total += sum(map(_operation_cost, walk.subexpressions(*walk.expressions(statement))))
        match statement:
            case ir.For(_, ir.Const(count)):
                total += max(int(count), 0) * (known[0] + _OPERATION)
            case ir.For() | ir.Loop() | ir.HostCall():
                return None
            case ir.If():
                total += sum(known)
            case ir.Load() | ir.Store() | ir.Barrier():
                total += _ACCESS
            case ir.Atomic() | ir.Print() | ir.Subgroup():
                total += _ATOMIC
    return min(total, _LIMIT)


def scalar_tail(block: ir.Block) -> int:
    """How many items are quicker one by one than as a checked vector. Short rows depend on it."""
    cost = item_cost(block)
    if cost is None or cost > _LIGHT_ITEM:
        return 0
    roots = (expr for each in walk.statements(block) for expr in walk.expressions(each))
    # A function of the library takes as long for one item as for a vector.
    calls = any(map(_is_call, walk.subexpressions(*roots)))
    return 0 if calls else _CHECKED_VECTOR // max(cost, 1)


def is_slow(expr: ir.Expr) -> bool:
    """Whether the operator is too dear to repeat, or to run for no lane, to save a branch."""
    return _is_call(expr) or (isinstance(expr, ir.Binary) and expr.op in ("div", "rem"))


def _is_call(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Math) and expr.name in CALLED


def _operation_cost(expr: ir.Expr) -> int:
    match expr:
        case ir.Binary("div" | "rem" | "floordiv" | "mod") if expr.type.is_integer:
            return _DIVISION
        case ir.Math(name) if name in ir.LIBRARY_MATH:
            return _LIBRARY_MATH
        case ir.Binary() | ir.Unary() | ir.Compare() | ir.Select() | ir.Cast() | ir.Math():
            return _OPERATION
    return 0

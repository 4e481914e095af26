"""Finds how values and control flow differ between the lanes of a vector.

A value's *stride* is what each lane adds to the one before: 0 if it is uniform, and None if there
is no such constant. A value with a stride is computed once, for lane 0, and an address with a
stride of one element is an ordinary vector access.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from halden.backend import ir
from halden.backend.codegen import walk

Stride = int | None
#: The constructs around a statement, outermost first, each with the number of the block entered.
Path = tuple[tuple[int, int], ...]


def stride_of(expr: ir.Expr, operands: Sequence[Stride]) -> Stride:
    """The stride of an operation. Strides wrap as their type does, so no overflow spoils them."""
    strides = [each for each in operands if each is not None]
    if len(strides) < len(operands):
        return None
    if not any(strides):
        return 0
    match expr:
        case ir.Binary("add"):
            return strides[0] + strides[1]
        case ir.Binary("sub"):
            return strides[0] - strides[1]
        case ir.Binary("mul", ir.Const(factor), _) | ir.Binary("mul", _, ir.Const(factor)):
            return sum(strides) * int(factor)
        case ir.Binary("shl", _, ir.Const(count)):
            return strides[0] << int(count) % expr.type.bits
        case ir.Unary("neg"):
            return -strides[0]
        case ir.Cast(value, kind) | ir.Bitcast(value, kind):
            return strides[0] if kind.is_integer and kind.bits <= value.type.bits else None
        case ir.Select() if strides[1] == strides[2]:
            return strides[1]
    return None


def escapes(block: ir.Block) -> bool:
    """Whether a lane can leave the block other than by its end."""
    for statement in block:
        if isinstance(statement, ir.Break | ir.Continue | ir.Return):
            return True
        if isinstance(statement, ir.If):
            if escapes(statement.then) or escapes(statement.otherwise):
                return True
        elif isinstance(statement, ir.For | ir.Loop) and walk.contains(statement.body, ir.Return):
            return True
    return False


def occurrences(statement: ir.Statement) -> list[ir.Var]:
    """The variables that the statement itself reads, and then the one that it assigns."""
    read = [each for each in walk.leaves(*walk.expressions(statement)) if isinstance(each, ir.Var)]
    target = walk.target(statement)
    return read if target is None else [*read, target]


def separate_arms(block: ir.Block, names: walk.Names) -> ir.Block:
    """Renames variables that two arms each use for themselves, so that each gets its own stride.

    It matters where one arm is a copy of the other without the checks.
    """

    def count(statements: ir.Block) -> Counter[ir.Var]:
        return Counter(v for each in walk.statements(statements) for v in occurrences(each))

    total = count(block)
    renamed: set[ir.Var] = set()

    def visit(statement: ir.Statement) -> ir.Statement:
        statement = walk.map_blocks(statement, lambda inner: tuple(map(visit, inner)))
        if not isinstance(statement, ir.If) or not statement.otherwise:
            return statement
        in_then = set(walk.assigned(statement.then))
        common = [each for each in walk.assigned(statement.otherwise) if each in in_then]
        inside = count(statement.then + statement.otherwise) if common else Counter()
        private = [v for v in common if inside[v] == total[v] and v not in renamed]
        renamed.update(private)
        fresh: dict[ir.Expr, ir.Expr] = {v: names.fresh(v.type, v.name) for v in private}
        otherwise = walk.substitute(statement.otherwise, fresh) if fresh else statement.otherwise
        return ir.If(statement.condition, statement.then, otherwise)

    return tuple(map(visit, block))


class Divergence:
    """The facts about one block. Statements are told apart by identity.

    `inputs` has the strides of the ids and variables that are not uniform on entry. `together`
    has the constructs that all lanes are known to take together, whatever their conditions read.
    """

    def __init__(
        self,
        block: ir.Block,
        inputs: Mapping[ir.Expr, Stride],
        lanes: int,
        together: Collection[int] = (),
    ) -> None:
        self.strides: dict[ir.Expr, Stride] = dict(inputs)
        #: Branches and loops whose lanes part.
        self.divergent: set[int] = set()
        #: Loops whose set of lanes can change from one round to the next.
        self.masked_loops: set[int] = set()
        #: Assignments that must leave the other lanes of their variable as they are.
        self.blends: set[int] = set()
        #: The innermost block that holds every use of each variable.
        self.scopes: dict[ir.Var, Path] = {}
        self._assignments: dict[ir.Var, list[Path]] = {}
        self._placed: list[tuple[ir.Statement, Path]] = []
        self._loops: set[int] = set()
        self._lanes = lanes
        self._together = together
        self._place(block, ())
        while self._refine():
            pass

    def is_constant(self, variable: ir.Var) -> bool:
        """Whether its one assignment comes before all of its uses, so that it needs no cell."""
        return self._assignments.get(variable) == [self.scopes[variable]]

    def _place(self, block: ir.Block, path: Path) -> None:
        for statement in block:
            self._placed.append((statement, path))
            target = walk.target(statement)
            variables = occurrences(statement)
            for position, variable in enumerate(variables, 1):
                assigns = target is not None and position == len(variables)
                # A variable that is read first may carry a value around any loop.
                scope = self.scopes.get(variable, path if assigns else ())
                while path[: len(scope)] != scope:
                    scope = scope[:-1]
                self.scopes[variable] = scope
            if target is not None:
                self._assignments.setdefault(target, []).append(path)
            if isinstance(statement, ir.For | ir.Loop):
                self._loops.add(id(statement))
            for number, inner in enumerate(walk.blocks(statement)):
                self._place(inner, (*path, (id(statement), number)))

    def _stride(self, root: ir.Expr) -> Stride:
        known: dict[int, Stride] = {}

        def visit(expr: ir.Expr) -> Stride:
            if isinstance(expr, ir.Var | ir.Id):
                return self.strides.get(expr, 0)
            if id(expr) not in known:
                known[id(expr)] = stride_of(expr, [visit(each) for each in walk.operands(expr)])
            return known[id(expr)]

        return visit(root)

    def _parted(self, path: Path) -> bool:
        return any(construct in self.divergent for construct, _ in path)

    def _refine(self) -> bool:
        """One pass in program order. Facts only get worse, so passes end."""
        size = len(self.divergent) + len(self.masked_loops)
        changed = False
        for statement, path in self._placed:
            match statement:
                case ir.If(condition=deciding) | ir.For(count=deciding):
                    if id(statement) not in self._together and self._stride(deciding) != 0:
                        self.divergent.add(id(statement))
                case ir.Break() | ir.Continue():
                    depth = max(n for n, (each, _) in enumerate(path) if each in self._loops)
                    if self._parted(path[depth + 1 :]):
                        self.divergent.add(path[depth][0])
                case ir.Return():
                    for depth, (construct, _) in enumerate(path):
                        if construct in self._loops and self._parted(path[depth + 1 :]):
                            self.masked_loops.add(construct)
                case ir.Assign() | ir.Load() | ir.Atomic():
                    changed |= self._assign(statement, path)
        self.masked_loops |= self.divergent & self._loops
        return changed or size != len(self.divergent) + len(self.masked_loops)

    def _assign(self, statement: ir.Assign | ir.Load | ir.Atomic, path: Path) -> bool:
        target = statement.target
        stride: Stride
        if self._parted(path[len(self.scopes[target]) :]):
            self.blends.add(id(statement))
            stride = None
        elif isinstance(statement, ir.Assign):
            stride = self._stride(statement.value)
        elif isinstance(statement, ir.Load):
            per_item = (
                isinstance(statement.memory, ir.Scratch) and statement.memory.space == "local"
            )
            varies = per_item or any(self._stride(e) != 0 for e in walk.expressions(statement))
            stride = None if varies and self._lanes > 1 else 0
        else:
            stride = None if self._lanes > 1 else 0
        before = self.strides.setdefault(target, stride)
        if before is None or before == stride:
            return False
        self.strides[target] = None
        return True

"""Which variables are the same for every item of a group."""

from halden.compiler import ir, walk


def uniform_variables(kernel: ir.Kernel) -> frozenset[ir.Var]:
    """The variables that the items of a group assign together, and to equal values.

    They are computed from words, group ids and constants alone, never from memory. Items that
    have returned are not counted.
    """
    varying: set[ir.Var] = set()
    #: The loops, by identity, that items may leave at different times.
    divergent: set[int] = set()

    def differs(statement: ir.Statement) -> bool:
        return any(
            leaf in varying
            if isinstance(leaf, ir.Var)
            else leaf.kind in ("global", "local", "lane")
            for leaf in walk.leaves(*walk.expressions(statement))
        )

    def visit(block: ir.Block, apart: bool, loop: int, apart_in_loop: bool) -> None:
        for statement in block:
            if isinstance(statement, ir.If):
                split = differs(statement)
                for arm in walk.blocks(statement):
                    visit(arm, apart or split, loop, apart_in_loop or split)
            elif isinstance(statement, ir.For | ir.Loop):
                split = apart or id(statement) in divergent or differs(statement)
                if split and isinstance(statement, ir.For):
                    varying.add(statement.counter)
                visit(statement.body, split, id(statement), False)
            elif isinstance(statement, ir.Break | ir.Continue) and apart_in_loop:
                divergent.add(loop)
            elif (target := walk.target(statement)) is not None and (
                apart or not isinstance(statement, ir.Assign) or differs(statement)
            ):
                varying.add(target)

    known = -1
    while known != len(varying) + len(divergent):
        known = len(varying) + len(divergent)
        visit(kernel.body, False, 0, False)
    return frozenset((*kernel.words, *walk.assigned(kernel.body))) - varying

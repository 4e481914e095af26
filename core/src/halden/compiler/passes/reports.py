"""The device's side of `status`: failure reports, printed records and host calls."""

from __future__ import annotations

from collections.abc import Sequence

from halden.compiler import ir, status, walk
from halden.compiler.passes.shorthand import (
    FALSE,
    TRUE,
    add,
    binary,
    bits,
    cast,
    compare,
    i64,
    u32,
    unsigned,
)
from halden.compiler.signature import Type

#: The site of a `Check` that stops its item without a report, since the host knows why.
SILENT_SITE = -1


def as_word(value: ir.Expr) -> ir.Expr:
    return cast(bits(value), Type.U64)


def _from_word(word: ir.Expr, type: Type) -> ir.Expr:
    if type.is_float:
        return ir.Bitcast(cast(word, unsigned(type)), type)
    return cast(word, type)


class _Block:
    """A block of mapped memory: 8-byte words, some with a 32-bit atomic in their low half."""

    def __init__(self, address: ir.Var, names: walk.Names) -> None:
        self._words = ir.Global(address, Type.U64, system=True)
        self._halves = ir.Global(address, Type.U32, system=True)
        self._names = names

    def load(self, out: list[ir.Statement], position: int) -> ir.Var:
        word = self._names.fresh(Type.U64, "word")
        out.append(ir.Load(word, self._words, i64(position)))
        return word

    def follow(self, out: list[ir.Statement], position: int) -> _Block:
        """The block whose address is at `position`."""
        return _Block(self.load(out, position), self._names)

    def store(self, position: int | ir.Expr, values: Sequence[ir.Expr]) -> list[ir.Statement]:
        return [
            ir.Store(
                self._words,
                i64(position + k) if isinstance(position, int) else add(position, k),
                as_word(value),
            )
            for k, value in enumerate(values)
        ]

    def atomic(
        self, out: list[ir.Statement], op: ir.AtomicOp, position: int, value: int = 0
    ) -> ir.Var:
        """A "cas" expects zero."""
        old = self._names.fresh(Type.U32, "old")
        expected = u32(0) if op == "cas" else None
        out.append(ir.Atomic(old, op, self._halves, i64(2 * position), u32(value), expected))
        return old

    def claim(self, position: int, then: Sequence[ir.Statement]) -> list[ir.Statement]:
        """Runs `then` in the one item that turns a zero into a one.

        Looking first matters: a million items may arrive, and each swap crosses the bus.
        """
        out: list[ir.Statement] = []
        attempt: list[ir.Statement] = []
        seen = self.atomic(out, "load", position)
        old = self.atomic(attempt, "cas", position, 1)
        attempt.append(ir.If(compare("eq", old, 0), tuple(then)))
        return [*out, ir.If(compare("eq", seen, 0), tuple(attempt))]


def _status(kernel: ir.Kernel, names: walk.Names, out: list[ir.Statement]) -> _Block:
    return _Block(kernel.words[0], names).follow(out, status.ROUTE)


def failure_report(
    kernel: ir.Kernel,
    names: walk.Names,
    site: ir.Expr,
    place: Sequence[ir.Expr],
    values: Sequence[ir.Expr],
) -> ir.Block:
    """Lowered statements that report a failure of the item whose global id is `place`."""
    out: list[ir.Statement] = []
    block = _status(kernel, names, out)
    report = [
        *block.store(status.KERNEL_ID, [i64(kernel.info.id)]),
        *block.store(status.SITE, [site]),
        *block.store(status.WORK_ITEM, place),
        *block.store(status.VALUES, values),
    ]
    return *out, *block.claim(status.CLAIM, report)


def expand_messages(block: ir.Block, kernel: ir.Kernel, names: walk.Names) -> ir.Block:
    """Replaces each `Print` and `HostCall`. A host call leaves a `Check` at `SILENT_SITE`."""
    out: list[ir.Statement] = []
    for statement in block:
        if isinstance(statement, ir.Print):
            out += _print(statement, kernel, names)
        elif isinstance(statement, ir.HostCall):
            out += _host_call(statement, kernel, names)
        else:
            out.append(walk.map_blocks(statement, lambda b: expand_messages(b, kernel, names)))
    return tuple(out)


def _print(statement: ir.Print, kernel: ir.Kernel, names: walk.Names) -> list[ir.Statement]:
    record = [i64(kernel.info.id), i64(statement.site), *statement.values]
    room = status.OUTPUT_WORDS - status.OUTPUT_RECORDS
    out: list[ir.Statement] = []
    output = _status(kernel, names, out).follow(out, status.OUTPUT_ADDRESS)
    start = names.fresh(Type.U32, "start")
    out.append(ir.Assign(start, output.atomic(out, "load", status.OUTPUT_CURSOR)))
    # The cursor stops soon after the end, so it cannot wrap round to the start.
    reserve: list[ir.Statement] = []
    reserved = output.atomic(reserve, "add", status.OUTPUT_CURSOR, len(record))
    out.append(ir.If(compare("le", start, room), (*reserve, ir.Assign(start, reserved))))
    drop: list[ir.Statement] = []
    output.atomic(drop, "add", status.OUTPUT_DROPPED, 1)
    write = output.store(add(cast(start, Type.I64), status.OUTPUT_RECORDS), record)
    return [*out, ir.If(compare("le", start, room - len(record)), tuple(write), tuple(drop))]


def _host_call(call: ir.HostCall, kernel: ir.Kernel, names: walk.Names) -> list[ir.Statement]:
    """The whole call happens inside the loop that takes the lock.

    Lanes of a wavefront move in lock step. One that left the loop holding the lock would wait
    there for the others, which wait for the lock.
    """
    out: list[ir.Statement] = []
    mailbox = _status(kernel, names, out).follow(out, status.MAILBOX_ADDRESS)
    state, result = names.fresh(Type.U32, "state"), names.fresh(Type.U64, "result")
    done = names.fresh(Type.BOOL, "done")
    out += [
        ir.Assign(state, u32(status.IDLE)),
        ir.Assign(result, ir.Const(0, Type.U64)),
        ir.Assign(done, FALSE),
    ]

    poll: list[ir.Statement] = []
    poll.append(ir.Assign(state, mailbox.atomic(poll, "load", status.MAILBOX_STATE)))
    answered = binary("or", compare("eq", state, status.REPLY), compare("eq", state, status.FAILED))
    poll.append(ir.If(answered, (ir.Break(),)))

    locked = [
        *mailbox.store(status.MAILBOX_KERNEL_ID, [i64(kernel.info.id)]),
        *mailbox.store(status.MAILBOX_SITE, [i64(call.site)]),
        *mailbox.store(status.MAILBOX_VALUES, call.values),
    ]
    mailbox.atomic(locked, "exchange", status.MAILBOX_STATE, status.REQUEST)
    locked.append(ir.Loop(tuple(poll)))
    locked.append(ir.Assign(result, mailbox.load(locked, status.MAILBOX_RESULT)))
    mailbox.atomic(locked, "exchange", status.MAILBOX_STATE, status.IDLE)
    mailbox.atomic(locked, "exchange", status.MAILBOX_LOCK, 0)
    locked.append(ir.Assign(done, TRUE))

    out.append(ir.Loop((*mailbox.claim(status.MAILBOX_LOCK, locked), ir.If(done, (ir.Break(),)))))
    out.append(ir.Check(compare("ne", state, status.FAILED), SILENT_SITE))
    if call.target is not None:
        out.append(ir.Assign(call.target, _from_word(result, call.target.type)))
    return out

"""Checks the arguments of one rank's call, and that the calls of two ranks belong together."""

import operator
from typing import Any, NamedTuple, get_args

from halden.backend.transports import Call, Reduction, Verb
from halden.compiler.dtypes import is_number
from halden.runtime.memory.elements import Memory, view_of
from halden.runtime.ordering.storage import View

#: The verbs whose `src` holds a block for each rank.
SCATTERING = "reduce_scatter", "all_to_all"
_REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)
_PREPOSITIONS = {"send": "to", "receive": "from", "broadcast": "from", "reduce": "to"}


class Request(NamedTuple):
    """A call with its operands. A side that the rank does not use is None."""

    call: Call
    dst: View | None
    src: View | None


def collective(
    verb: Verb, size: int, dst: Memory, src: Memory, op: Any = None, root: int | None = None
) -> Request:
    writes, reads = view_of(dst, "dst"), view_of(src, "src")
    to, source, dtype = writes.layout, reads.layout, reads.layout.dtype
    if to.dtype != dtype:
        raise TypeError(f"{verb}: dst is {to.dtype} but src is {dtype}")
    if verb in SCATTERING and source.size % size:
        raise ValueError(f"{verb}: src has {source.size} elements, which {size} ranks cannot share")
    count = source.size // size if verb in SCATTERING else source.size
    wanted = count * size if verb in ("all_gather", "all_to_all") else count
    if to.size != wanted:
        raise ValueError(
            f"{verb}: src has {source.size} elements, so with {size} ranks dst needs {wanted}, "
            f"but it has {to.size}"
        )
    if verb in ("all_reduce", "reduce_scatter", "reduce"):
        if not isinstance(op, str) or op not in _REDUCTIONS:
            raise ValueError(f"{verb}: op is {op!r}; use {', '.join(map(repr, _REDUCTIONS))}")
        if not is_number(dtype):
            cure = "x.view(np.int64)" if dtype.names is None else "each field by itself"
            raise TypeError(f"{verb}: only numbers can be reduced, not {dtype}; reduce {cure}")
        if op == "average" and dtype.kind in "biu":
            raise TypeError(f"{verb}: an average of {dtype} is not {dtype}; use 'sum', and divide")
        if op in ("min", "max") and dtype.kind == "c":
            raise TypeError(f"{verb}: {dtype} has no order, so it has no {op}")
    return Request(Call(verb, dtype, count, op, root), writes, reads)


def point_to_point(verb: Verb, memory: Memory | None, peer: int) -> Request:
    view = view_of(memory, "src" if verb == "send" else "dst")
    call = Call(verb, view.layout.dtype, view.layout.size, peer=peer)
    return Request(call, None, view) if verb == "send" else Request(call, view, None)


def check_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def check_rank(value: Any, size: int, name: str) -> int:
    rank = check_integer(value, name)
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {rank}, but the channel's ranks run from 0 to {size - 1}")
    return rank


def describe(call: Call) -> str:
    text = f"{call.verb} of {call.count} {call.dtype}"
    if call.verb in SCATTERING:
        text += " a rank"
    if call.op is not None:
        text += f" by {call.op}"
    return text if call.peer is None else f"{text} {_PREPOSITIONS[call.verb]} rank {call.peer}"


def mismatch(rank: int, call: Call, other_rank: int, other: Call) -> Exception | None:
    """The error, if two calls that have the same place in their ranks' order do not match."""
    if call.is_collective:
        matches = call == other
    else:
        matches = (call.dtype, call.count) == (other.dtype, other.count)
    if matches:
        return None
    kind = TypeError if call.dtype != other.dtype else ValueError
    return kind(
        f"rank {rank} calls {describe(call)}, but rank {other_rank} calls {describe(other)}; "
        "the ranks of a channel must make matching calls in the same order"
    )

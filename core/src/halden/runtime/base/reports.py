"""Turns the words that a kernel wrote for the host into errors, Python values and output."""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halden.compiler import status
from halden.compiler.signature import Field, KernelInfo, ScalarType, Site, Type
from halden.errors import KernelError, kernel_error_type
from halden.locks import guard_lock
from halden.runtime.base import fork
from halden.runtime.base.process import log

#: Every kernel that has been loaded, by id. A report can outlive its kernel.
kernels: dict[int, KernelInfo] = {}
#: Each entry formats one output block's records, and stays here until they have been written.
unwritten: deque[Callable[[], tuple[str, int]]] = deque()
_lock = guard_lock(threading.RLock())
fork.renew_in_child(_lock)
fork.in_child(unwritten.clear)

_CONVERSIONS = {"r": repr, "s": str, "a": ascii}
_LOOP_LIMIT = (
    "the results are wrong, since the driver stops a work item once its loop rounds reach ",
    Field(0),
    " in all; spread the work over more items, or use a hardware device",
)


def find_site(kernel_id: int, number: int) -> tuple[KernelInfo, Site]:
    info = kernels.get(kernel_id)
    if info is not None and number == status.LOOP_LIMIT_SITE:
        types = (ScalarType(Type.I64, weak=True),)
        return info, Site((info.location,), _LOOP_LIMIT, types, "RuntimeError")
    if info is None or number >= len(info.sites):
        raise KernelError("a kernel's report is corrupt; unchecked code wrote out of bounds")
    return info, info.sites[number]


def read_values(site: Site, words: Sequence[int]) -> tuple[Any, ...]:
    return tuple(map(_read_value, site.types, words))


def _read_value(kind: ScalarType, word: int) -> Any:
    value = np.frombuffer(word.to_bytes(8, "little"), kind.type.dtype, 1)[0]
    return value.item() if kind.weak else value


def _read_array(part: Field, dtype: str, shape: tuple[int, ...], values: Sequence[Any]) -> Any:
    flat = np.array(values[part.index :][: math.prod(shape) * (1 + part.is_complex)])
    # A bfloat16 arrives as a float32, and stays one in a process without `ml_dtypes`.
    scalar_class = np.sctypeDict.get(dtype, np.float32)
    return (flat.view(dtype) if part.is_complex else flat.astype(scalar_class)).reshape(shape)


def render(site: Site, values: Sequence[Any]) -> str:
    def field(part: Field) -> str:
        if part.when and values[part.when[0]] != part.when[1]:
            return ""
        value = values[part.index]
        if part.array:
            value = _read_array(part, *part.array, values)
        elif part.is_complex:
            whole = complex(value, values[part.index + 1])
            is_numpy = isinstance(value, np.generic)
            value = np.result_type(value, 1j).type(whole) if is_numpy else whole
        if part.conversion:
            return format(_CONVERSIONS[part.conversion](value), part.spec)
        try:
            return format(value, part.spec)
        except (ValueError, OverflowError):  # Such as "c" with a value that is no character.
            return str(value)

    return "".join(part if isinstance(part, str) else field(part) for part in site.parts)


def read_error(block: list[int]) -> KernelError:
    """The exception for a claimed status block."""
    try:
        info, site = find_site(block[status.KERNEL_ID], block[status.SITE])
    except KernelError as corrupt:
        return corrupt
    values = read_values(site, block[status.VALUES :])
    work_item = tuple(block[status.WORK_ITEM : status.WORK_ITEM + info.rank])
    if info.spread and info.group_size:
        work_item = *work_item[:-1], work_item[-1] // info.group_size[-1]
    if info.allocates and block[status.SITE] != status.LOOP_LIMIT_SITE:
        values, work_item = values[: -info.rank], values[-info.rank :]
    lines = [
        render(site, values) or site.exception,
        f"in kernel {info.name!r}, work item {work_item} (most recent call last):",
    ]
    for frame in site.frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines.append(f"    {frame.text.strip()}")
    error_type = kernel_error_type(site.exception)
    return error_type("\n".join(lines), info.name, work_item, site.frames, values)


def read_output(records: NDArray[np.uint64], dropped: int) -> tuple[str, int]:
    """The text of an output block's records, which end at the first that did not fit."""
    words: list[int] = records.tolist()
    pieces = []
    position = 0
    while position + 1 < len(words) and words[position]:
        _, site = find_site(words[position], words[position + 1])
        end = position + 2 + len(site.types)
        pieces.append(render(site, read_values(site, words[position + 2 : end])))
        position = end
    return "".join(pieces), dropped


def flush_output() -> None:
    """Writes all that has arrived. Runs user code, so the scheduler lock must not be held."""
    if not unwritten:
        return
    with _lock:
        while unwritten:
            try:
                text, dropped = unwritten[0]()
                sys.stdout.write(text)
                if dropped:
                    log.warning(
                        "the output of %d print calls in kernels was lost, because the 1 MiB "
                        "buffer was full; print less between waits",
                        dropped,
                    )
            except Exception:
                log.exception("the output of a kernel could not be written")
            finally:
                unwritten.popleft()

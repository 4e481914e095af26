"""Runs every work item of a launch, and brings those of a group together at barriers."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from halden.compiler import ir
from halden.compiler.evaluator import scalars
from halden.compiler.evaluator.memory import AccessHook as AccessHook
from halden.compiler.evaluator.reports import Reporter
from halden.compiler.evaluator.source import Exit, Source, poison
from halden.compiler.evaluator.tiles import Products
from halden.compiler.verifier import InvalidKernelError, verify

_Item = Generator[tuple[int, Any, Any], Any, Exit | None]


class PreparedKernel:
    """A kernel that is verified and translated once, and then called with each launch's words.

    Calls may overlap on several threads. Addresses are trusted, as on a real device, unless
    `on_access` refuses them by raising. IR that turns out to break a rule while it runs raises
    `InvalidKernelError`.
    """

    def __init__(
        self, kernel: ir.Kernel, *, subgroup_size: int = 8, on_access: AccessHook | None = None
    ) -> None:
        if not 1 <= subgroup_size <= 64:
            raise ValueError(f"subgroup_size is {subgroup_size}; it must be from 1 to 64")
        verify(kernel)
        source = Source(kernel, subgroup_size, hooked=on_access is not None)
        exec(compile(source.text, "<halden evaluator>", "exec"), source.namespace)
        self.info = kernel.info
        #: The generated Python, for people to read.
        self.source = source.text
        self._bind = source.namespace["Bind"]
        self._meetings = source.meetings
        self._subgroup_size = subgroup_size
        self._on_access = on_access

    def __call__(self, words: Sequence[int | float]) -> None:
        """Runs the launch to its end. `words` are as `signature` describes."""
        info = self.info
        if len(words) != len(info.word_types):
            raise ValueError(f"{info.name!r} takes {len(info.word_types)} words, not {len(words)}")
        values: list[Any] = [
            float(word) if kind.is_float else scalars.wrap(int(word), kind)
            for word, kind in zip(words, info.word_types, strict=True)
        ]
        reporter = Reporter(values[0], info.id, self._on_access)
        entry = self._bind(reporter, self._on_access, *values)
        indices = _indices(values[1 : 1 + info.rank])
        try:
            if info.group_size is None:
                for index in indices:
                    entry(*index)
            else:
                self._run_groups(entry, indices, info.group_size)
        except NameError as error:
            raise InvalidKernelError(
                f"{info.name!r} read an unassigned variable: {error}"
            ) from error

    def _run_groups(
        self, group: Callable[..., Any], indices: Iterator[tuple[int, ...]], size: tuple[int, ...]
    ) -> None:
        places = [(n % self._subgroup_size, *local) for n, local in enumerate(_indices(size))]
        for index in indices:
            item, operands = group(*index)
            # Without meetings these calls run the items; with them they only make generators.
            items = list(itertools.starmap(item, places))
            if self._meetings:
                self._take_turns(dict(enumerate(items)), Products(operands) if operands else None)

    def _take_turns(self, items: dict[int, _Item], products: Products | None) -> None:
        replies: dict[int, Any] = {}
        finished = failed = False
        while items:
            waiting: dict[int, tuple[int, Any, Any]] = {}
            for number, item in list(items.items()):
                try:
                    waiting[number] = item.send(replies.get(number))
                except StopIteration as stop:
                    del items[number]
                    failed |= stop.value is Exit.FAILED
                    finished = True
            if failed:
                return
            reached = {request[0] for request in waiting.values()}
            if len(reached) + finished > 1:
                raise InvalidKernelError(
                    f"the items of a group of {self.info.name!r} did not reach a barrier, a "
                    "product or a subgroup operation together"
                )
            meeting = self._meetings[reached.pop()] if reached else None
            replies = self._exchange(meeting, waiting) if isinstance(meeting, ir.Subgroup) else {}
            if products and isinstance(meeting, ir.MatrixMultiply):
                products.multiply(meeting, [request[1:] for request in waiting.values()])
            elif products and not isinstance(meeting, ir.Subgroup):
                products.barrier()

    def _exchange(
        self, statement: ir.Subgroup, waiting: dict[int, tuple[int, Any, Any]]
    ) -> dict[int, Any]:
        width, kind = self._subgroup_size, statement.value.type
        replies: dict[int, Any] = {}
        for _, members in itertools.groupby(waiting, lambda number: number // width):
            numbers = list(members)
            lanes = {number % width: waiting[number][1] for number in numbers}
            if statement.op == "shuffle":
                missing = poison(kind)
                replies |= {n: lanes.get(waiting[n][2] % width, missing) for n in numbers}
            elif statement.op == "ballot":
                replies |= dict.fromkeys(numbers, sum(bit << lane for lane, bit in lanes.items()))
            else:
                step = functools.partial(scalars.combine, statement.op, kind)
                replies |= dict.fromkeys(numbers, functools.reduce(step, lanes.values()))
        return replies


def evaluate(
    kernel: ir.Kernel,
    words: Sequence[int | float],
    *,
    subgroup_size: int = 8,
    on_access: AccessHook | None = None,
) -> None:
    """Runs one launch. To run several, keep a `PreparedKernel`."""
    PreparedKernel(kernel, subgroup_size=subgroup_size, on_access=on_access)(words)


def _indices(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every index in C order. Unlike `itertools.product`, it holds no axis in memory."""
    if not shape:
        yield ()
    elif min(shape) > 0:
        for outer in _indices(shape[:-1]):
            for last in range(shape[-1]):
                yield (*outer, last)

"""Runs a kernel's function as plain Python over NumPy arrays, so that a debugger works.

One work item runs at a time, in C order. An item that waits for its group keeps its thread and
hands the turn to the next, so threads appear only in kernels that wait, and the first item of
every group is on the caller's thread.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from halden.errors import KernelError

#: A chain of calls in a kernel, which is what tells one barrier or shared array from another.
_Place: TypeAlias = tuple[tuple[CodeType, int], ...]

_running = threading.local()


class _Abandoned(BaseException):
    """Unwinds the waiting items of a group in which another item failed."""


class Group:
    """The items that may wait for each other. Only the item that has the turn touches it."""

    def __init__(
        self,
        call: Callable[[], object],
        id: tuple[int, ...],
        size: tuple[int, ...],
        count: tuple[int, ...],
        subgroup_size: int,
    ) -> None:
        self.call = call
        self.id = id
        self.size = size
        self.count = count
        self.subgroup_size = subgroup_size
        self.arrays: dict[_Place, NDArray[Any]] = {}
        self.error: BaseException | None = None
        self._unstarted = self._items()
        self._left_to_start = math.prod(size)
        self._threads: list[threading.Thread] = []
        self._arrived: list[tuple[Item, _Place, Any]] = []
        self._released: list[Item] = []
        self._exchanged: list[Any] = []

    def _items(self) -> Iterator[Item]:
        for number, local_id in enumerate(itertools.product(*map(range, self.size))):
            axes = zip(self.id, self.size, local_id, strict=True)
            yield Item(self, number, local_id, tuple(g * n + i for g, n, i in axes))

    def run(self) -> None:
        self._work()
        try:
            for thread in self._threads:
                thread.join()
        except BaseException as error:
            self.error = self.error or error
            raise
        if self.error is not None:
            raise self.error

    def _work(self) -> None:
        """Starts items on this thread until there are no more, then gives up the turn."""
        try:
            while self._left_to_start and self.error is None:
                self._left_to_start -= 1
                next(self._unstarted).run()
        except BaseException as error:
            self.error = self.error or error
        self._pass_turn()

    def meet(self, item: Item, place: _Place, value: Any) -> list[Any]:
        """Waits for every item to come to `place`, and returns the values that they brought."""
        if self.error is None:
            self._arrived.append((item, place, value))
            self._pass_turn()
            item.turn.acquire()
        if self.error is not None:
            raise _Abandoned
        return self._exchanged

    def _pass_turn(self) -> None:
        if self._left_to_start and self.error is None:
            thread = threading.Thread(target=self._work, name="halden-interpreter", daemon=True)
            thread.start()
            self._threads.append(thread)
            return
        if not self._released and self._arrived:
            self._release()
        if self._released:
            self._released.pop().turn.release()

    def _release(self) -> None:
        arrived, self._arrived = self._arrived, []
        first, place, _ = arrived[0]
        together = sum(other == place for _, other, _ in arrived)
        if together != math.prod(self.size) and self.error is None:
            self.error = KernelError(
                f"only {together} of the {math.prod(self.size)} items of group {self.id} reached "
                f"the barrier or group operation at which work item {first.global_id} waits",
                work_item=first.global_id,
            )
        self._exchanged = [value for _, _, value in arrived]
        self._released = [item for item, _, _ in reversed(arrived)]


class Item:
    """One work item, as the intrinsics see it."""

    def __init__(
        self, group: Group, number: int, local_id: tuple[int, ...], global_id: tuple[int, ...]
    ) -> None:
        self.group = group
        self.number = number
        self.local_id = local_id
        self.global_id = global_id
        self.turn = threading.Lock()
        self.turn.acquire()

    def run(self) -> None:
        outer = getattr(_running, "item", None)
        _running.item = self
        try:
            with np.errstate(all="ignore"):
                self.group.call()
        except Exception as error:
            error.add_note(f"in work item {self.global_id}")
            raise
        finally:
            _running.item = outer

    def meet(self, value: Any) -> list[Any]:
        """Waits for the group, and returns the values of all its items."""
        return self.group.meet(self, _place(), value)

    @property
    def subgroup(self) -> range:
        """The numbers of the items in this item's subgroup."""
        width = self.group.subgroup_size
        first = self.number - self.number % width
        return range(first, min(first + width, math.prod(self.group.size)))

    def shared(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        place = _place()
        if place not in self.group.arrays:
            self.group.arrays[place] = self.local(shape, dtype)
        return self.group.arrays[place]

    def local(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        # Devices leave these uninitialised, so a read before a write should stand out.
        array = np.empty(shape, dtype)
        array[...] = np.nan if array.dtype.kind == "f" else np.int64(0x5A5A5A5A).astype(dtype)
        return array


def _place() -> _Place:
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Item.run.__code__:
        # The position, since the offset of a call moves when Python specialises it.
        positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        calls.append((frame.f_code, hash(next(positions))))
        frame = frame.f_back
    return tuple(calls)


def current_item(intrinsic: str, grouped: bool = False) -> Item:
    """The item that this thread is running, for the named intrinsic."""
    item: Item | None = getattr(_running, "item", None)
    if item is None:
        raise RuntimeError(
            f"hal.{intrinsic}() works only inside a kernel; launch the kernel, or run it as "
            "plain Python with kernel.interpret(...)"
        )
    if grouped and not item.group.size:
        raise RuntimeError(
            f"hal.{intrinsic}() needs fixed groups; launch with groups= and group_size=, not over="
        )
    return item


def interpret(
    function: Callable[..., object],
    args: Sequence[Any],
    shape: tuple[int, ...],
    group_size: tuple[int, ...] | None = None,
    subgroup_size: int = 32,
) -> None:
    """Runs `function(*args)` for each work item. `shape` counts groups if there is a `group_size`.

    An item's exception is raised as it is, so that a post-mortem debugger finds its frames.
    """

    def call() -> None:
        function(*args)

    shape = tuple(shape)
    no_group = Group(call, (), (), (), subgroup_size)
    for index in itertools.product(*map(range, shape)):
        if group_size is None:
            Item(no_group, 0, (), index).run()
        else:
            Group(call, index, tuple(group_size), shape, subgroup_size).run()

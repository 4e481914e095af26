"""Seeded random programs over queues, threads and devices, beside a serial NumPy model.

The model knows one rule: work runs in the order in which it became ready.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import halden as hal

_LENGTH = 48
_TIMEOUT = 60


@hal.kernel
def mix(dst: Any, src: Any, salt: Any) -> None:
    i = hal.global_id(0)
    dst[i] = dst[i] * np.uint32(3) + src[i] + salt


class _Lane:
    """A queue, and the model's effects that are held on it. A semaphore among them is a wait."""

    def __init__(self, queue: hal.Queue) -> None:
        self.queue = queue
        self.held: deque[Callable[[], object] | hal.Semaphore] = deque()


class Program:
    """`make(values)` gives an array that all of `devices` can use."""

    def __init__(
        self, seed: int, devices: Sequence[hal.Device], make: Callable[[Any], hal.Array]
    ) -> None:
        self._random = random.Random(seed)
        self._lanes = [_Lane(devices[n % len(devices)].queue()) for n in range(3 + len(devices))]
        self._models = [self._values(_LENGTH) for _ in range(3)]
        self.arrays = [make(values) for values in self._models]
        self._closed: list[hal.Semaphore] = []
        self._opened: set[hal.Semaphore] = set()
        self._recordings: dict[tuple[hal.Device, int], hal.CommandBuffer] = {}
        #: What host calls saw, and what the model says that they should have.
        self._seen: list[tuple[list[Any], list[Any]]] = []

    def run(self, steps: int) -> None:
        """Each step is taken by one of several threads. Raises AssertionError on a difference."""
        actions = [self._fill, self._update, self._copy, self._launch, self._launch, self._replay]
        actions += [self._through_temporary, self._call, self._wait, self._signal, self._compare]
        with contextlib.ExitStack() as stack:
            threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
            for _ in range(steps):
                action, lane = self._random.choice(actions), self._random.choice(self._lanes)
                self._random.choice(threads).submit(action, lane).result()
        while self._closed:
            self._open_from_host()
        for lane in self._lanes:
            lane.queue.synchronize(_TIMEOUT)
        for array, model in zip(self.arrays, self._models, strict=True):
            np.testing.assert_array_equal(array.numpy(timeout=_TIMEOUT), model)
        for seen, expected in self._seen:
            np.testing.assert_array_equal(seen, expected)

    def _values(self, count: int) -> Any:
        return np.array([self._random.getrandbits(32) for _ in range(count)], np.uint32)

    def _pick(self, number: int, count: int, strided: bool = True) -> tuple[hal.Array, Any]:
        step = self._random.choice([1, 1, 1, 2, -1]) if strided else 1
        start = self._random.randrange(_LENGTH - count * abs(step) + 1)
        part = slice(start, start + count * abs(step))
        return self.arrays[number][part][::step], self._models[number][part][::step]

    def _pair(self, strided: bool = True) -> tuple[hal.Array, Any, hal.Array, Any]:
        first, second = self._random.sample(range(3), 2)
        count = self._random.choice([4, 16, 24])
        return *self._pick(first, count, strided), *self._pick(second, count, strided)

    def _effect(self, lane: _Lane, effect: Callable[[], object] | hal.Semaphore) -> None:
        lane.held.append(effect)
        self._release()

    def _release(self) -> None:
        for lane in self._lanes:
            moved = False
            while lane.held and (callable(lane.held[0]) or lane.held[0] in self._opened):
                effect, moved = lane.held.popleft(), True
                if callable(effect):
                    effect()
            if moved:
                return self._release()
        return None

    def _fill(self, lane: _Lane) -> None:
        (dst, model, _, _), value = self._pair(), self._random.getrandbits(32)
        lane.queue.fill(dst, value)
        self._effect(lane, functools.partial(model.fill, value))

    def _update(self, lane: _Lane) -> None:
        dst, model, _, _ = self._pair()
        values = self._values(dst.size)
        lane.queue.update(dst, values)
        self._effect(lane, functools.partial(np.copyto, model, values.copy()))
        values.fill(0)

    def _copy(self, lane: _Lane) -> None:
        dst, to, src, source = self._pair()
        lane.queue.copy(dst, src)
        self._effect(lane, functools.partial(np.copyto, to, source))

    def _launch(self, lane: _Lane) -> None:
        dst, to, src, source = self._pair(strided=False)
        for _ in range(self._random.randint(1, 3)):  # Repeats take the hot path.
            salt = np.uint32(self._random.getrandbits(32))
            lane.queue.launch(mix, dst, src, salt, over=dst.size)
            self._effect(lane, functools.partial(_mix, to, source, salt))

    def _through_temporary(self, lane: _Lane) -> None:
        dst, to, src, source = self._pair(strided=False)
        temporary = hal.empty(dst.size, "uint32", device=lane.queue.device)
        lane.queue.copy(temporary, src)
        lane.queue.launch(mix, dst, temporary, np.uint32(1), over=dst.size)
        if self._random.random() < 0.5:
            temporary.free()
        self._effect(lane, functools.partial(_mix, to, source, np.uint32(1)))

    def _replay(self, lane: _Lane) -> None:
        dst, to, src, source = self._pair(strided=False)
        key, salt = (lane.queue.device, dst.size), np.uint32(self._random.getrandbits(32))
        if key not in self._recordings:
            commands = self._recordings[key] = lane.queue.device.command_buffer()
            first, second, third = (commands.slot(like) for like in (dst, src, salt))
            commands.launch(mix, first, second, third, over=dst.size)
            commands.launch(mix, second, first, third, over=dst.size)
            commands.finish()
        lane.queue.submit(self._recordings[key], [dst, src, salt])
        self._effect(lane, functools.partial(_mix, to, source, salt))
        self._effect(lane, functools.partial(_mix, source, to, salt))

    def _call(self, lane: _Lane) -> None:
        src, source, _, _ = self._pair()
        seen: list[Any] = []
        expected: list[Any] = []
        self._seen.append((seen, expected))
        lane.queue.call(lambda: seen.append(src.numpy(timeout=_TIMEOUT)), reads=[src])
        self._effect(lane, lambda: expected.append(source.copy()))

    def _wait(self, lane: _Lane) -> None:
        gate = hal.Semaphore()
        self._closed.append(gate)
        lane.queue.wait(gate, 1)
        self._effect(lane, gate)

    def _signal(self, lane: _Lane) -> None:
        if not self._closed:
            return
        # Held queues release no others, so that the order of release is never a tie.
        if lane.held or self._random.random() < 0.3:
            self._open_from_host()
            return
        gate = self._closed.pop(self._random.randrange(len(self._closed)))
        lane.queue.signal(gate, 1)
        self._effect(lane, functools.partial(self._opened.add, gate))

    def _open_from_host(self) -> None:
        gate = self._closed.pop(self._random.randrange(len(self._closed)))
        gate.signal(1)
        self._opened.add(gate)
        self._release()

    def _compare(self, lane: _Lane) -> None:
        src, source, _, _ = self._pair()
        np.testing.assert_array_equal(src.numpy(timeout=_TIMEOUT), source)


def _mix(dst: Any, src: Any, salt: Any) -> None:
    dst[...] = dst * np.uint32(3) + src + salt

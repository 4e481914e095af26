"""Timelines: batches of commands on a VkQueue, numbered by a timeline semaphore.

A submission costs several times as much as recording a launch. So work for an idle timeline goes
out at once, and work that follows closely is batched until someone needs it or a moment passes.

A batch is submitted only after every batch that it waits for, so timelines can share a VkQueue
without deadlock.

All the timelines of a device share one lock, which is taken before the allocator's or the
pipelines'. Python raises KeyboardInterrupt only after a call, so state that describes a driver
call is set just before it, with no other call between.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import queue
import threading
import time
from collections import deque
from time import perf_counter
from typing import Any

from halden.backend import HalError, guard_lock
from halden_vulkan import declarations as vk
from halden_vulkan.api import array, chain, failure
from halden_vulkan.context import Context
from halden_vulkan.encoder import INLINE_BYTES, Encoder

#: The longest that a batch gathers commands while more keep coming, in seconds.
BATCH_SECONDS = 250e-6
#: How long the background thread lets a batch be, in case more comes or someone waits.
LINGER_SECONDS = 1e-3


class Submitter:
    """Submits the batches that nobody waits for. Its thread sleeps while there are none."""

    def __init__(self) -> None:
        #: Guards the device's timelines, and its VkQueues as Vulkan demands.
        self.lock = guard_lock(threading.Lock())
        self._timelines: queue.SimpleQueue[tuple[Timeline, float]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="halden-vulkan-submit", daemon=True).start()

    def watch(self, timeline: Timeline, deadline: float) -> None:
        self._timelines.put((timeline, deadline))

    def _run(self) -> None:
        while True:
            timeline, deadline = self._timelines.get()
            time.sleep(max(deadline - perf_counter(), 0))
            # The device remembers a failure, and raises it in whoever uses it next.
            with contextlib.suppress(HalError):
                timeline.flush_unwatched()


class _Wait:
    """The arguments of a wait for one timeline semaphore."""

    def __init__(self, device: ctypes.c_void_p, semaphore: Any) -> None:
        self.value, self.nanoseconds = ctypes.c_uint64(), ctypes.c_uint64()
        info = vk.SemaphoreWaitInfo(
            semaphoreCount=1, pSemaphores=semaphore, pValues=ctypes.pointer(self.value)
        )
        self.arguments = device, ctypes.byref(info), self.nanoseconds


class Mark:
    """The end of a timeline's batch, which may not have been submitted yet."""

    #: For a timed mark: where its timestamp is, until that has been read into `ticks`.
    encoder: Encoder | None = None
    ticks = 0

    def __init__(self, timeline: Timeline, batch: int) -> None:
        self.timeline = timeline
        self.batch = batch

    def collect(self) -> None:
        """Reads the timestamp of a reached mark. The caller holds the lock."""
        if self.encoder is not None:
            self.ticks = self.encoder.read_timestamp()
            self.encoder = None

    def seconds_since(self, start: Mark) -> float:
        with self.timeline.lock:
            start.collect()
            self.collect()
        adapter = self.timeline.context.adapter
        # The counter may be narrower than 64 bits, and wrap.
        half = 1 << adapter.timestamp_bits - 1
        ticks = (self.ticks - start.ticks + half) % (2 * half) - half
        return ticks * float(adapter.limits.timestampPeriod) * 1e-9


class Timeline:
    def __init__(self, context: Context, native: ctypes.c_void_p, submitter: Submitter) -> None:
        self.context = context
        self.lock = submitter.lock
        self._submitter = submitter
        self._hot = context.hot
        self._scratch = context.allocator.allocate(INLINE_BYTES, "device")
        api = context.api
        kind = vk.SemaphoreTypeCreateInfo(semaphoreType=vk.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = api.create(api.vkCreateSemaphore, chain(vk.SemaphoreCreateInfo(), kind))
        #: The number of the last batch submitted, and of the last known to have finished.
        self._submitted = self._finished = 0
        self._submitted_at = 0.0
        self._watched = False

        # The batch being gathered: what it waits for, its ended command buffers, its open one.
        self._waits: dict[int, int] = {}
        self._ended: list[ctypes.c_void_p] = []
        self._open: Encoder | None = None
        #: A mark that covers all of the timeline's work, until more is added. It is another
        #: timeline's after `continue_from`.
        self.tip: Mark | None = None
        #: An encoder that has been begun ahead of need.
        self._spare: Encoder | None = None
        #: The ended encoders, oldest first, each with the number of its batch.
        self._encoders: deque[tuple[int, Encoder]] = deque()
        self._timed: dict[Encoder, Mark] = {}

        self._signal = ctypes.c_uint64()
        self._values = vk.TimelineSemaphoreSubmitInfo(
            signalSemaphoreValueCount=1, pSignalSemaphoreValues=ctypes.pointer(self._signal)
        )
        self._semaphores = array(ctypes.c_uint64, [self._semaphore])
        submission = vk.SubmitInfo(signalSemaphoreCount=1, pSignalSemaphores=self._semaphores)
        self._submission = chain(submission, self._values)
        self._submit_arguments = native, 1, ctypes.byref(submission), ctypes.c_uint64()
        self._buffers: Any = []
        #: Several threads may wait at once, and each takes one of these.
        self._idle_waits: list[_Wait] = []

    def wait_for(self, batch: int, timeout: float) -> bool:
        """Waits for a batch. If that has been submitted, the caller may hold the lock."""
        if batch <= self._finished:
            return True
        if batch > self._submitted:
            with self.lock:
                self.submit_through(batch)
        self.context.check()
        try:
            wait = self._idle_waits.pop()
        except IndexError:
            wait = _Wait(self.context.api.handle, self._semaphores)
        wait.value.value = batch
        wait.nanoseconds.value = int(timeout * 1e9)
        result = self._hot.wait(*wait.arguments)
        self._idle_waits.append(wait)
        if result < 0:
            raise self.context.lose(failure("vkWaitSemaphores", result))
        if result == vk.TIMEOUT:
            return False
        if batch > self._finished:
            self._finished = batch
        return True

    def close(self) -> None:
        """The semaphore stays: another timeline's batch, or a mark, may still name it."""
        with self.lock:
            self._flush()
        while not self.wait_for(self._submitted, 0.1):
            pass
        with self.lock:
            for mark in self._timed.values():
                mark.collect()
            if self._spare is not None:
                self._encoders.append((0, self._spare))
                self._spare = None
            while self._encoders:
                self._encoders.pop()[1].close()
        self.context.allocator.free(self._scratch)

    def flush_unwatched(self) -> None:
        with self.lock:
            self._watched = False
            if self._open or self._ended:
                self._flush()

    # The caller of each method below holds `lock`.

    def encoder(self) -> Encoder:
        """The command buffer for the next command. Call `queued` after recording into it."""
        if self.tip is not None:
            self._pass_tip(self.tip)
        if self._open is None:
            self.context.check()
            self._open, self._spare = self._spare or self._begin(), None
        return self._open

    def append(self, recorded: Encoder) -> None:
        """Adds an ended command buffer to the batch."""
        if self.tip is not None:
            self._pass_tip(self.tip)
        if self._open is not None:
            self._end(self._open)
        self._ended.append(recorded.handle)

    def queued(self) -> None:
        """Sees to it that what was just added to the batch will start."""
        now = perf_counter()
        if self._finished == self._submitted or now - self._submitted_at > BATCH_SECONDS:
            self._flush()
        elif not self._watched:
            self._submitter.watch(self, now + LINGER_SECONDS)
            self._watched = True

    def mark(self, submit: bool) -> Mark:
        """The mark for all the work so far. Its batch takes no more, except after `reopen`."""
        tip = self.tip
        if tip is None:
            gathering = bool(self._open or self._ended or self._waits)
            tip = self.tip = Mark(self, self._submitted + gathering)
        if submit:
            tip.timeline.submit_through(tip.batch)
        return tip

    def mark_timed(self) -> Mark:
        encoder = self.encoder()
        mark = Mark(self, self._submitted + 1)
        encoder.write_timestamp()
        mark.encoder = encoder
        self._timed[encoder] = mark
        self._flush()
        return mark

    def wait_for_mark(self, mark: Mark) -> None:
        """Holds later commands, and no earlier ones, until a mark is reached."""
        if mark.timeline is not self and mark.batch > mark.timeline._finished:
            if self.tip is not None:
                self._pass_tip(self.tip)
            if self._open or self._ended:
                self._flush()
            self._add_wait(mark)

    def continue_from(self, mark: Mark) -> None:
        """Like `wait_for_mark`, for a mark that follows `tip`. It is free until work comes."""
        self.tip = mark

    def reopen(self) -> None:
        """Lets later commands join the batch of `tip`, which is then reached only after them."""
        if self.tip is not None and self.tip.timeline is self:
            if self._open is not None:
                self._open.separate()
            self.tip = None

    def prepare(self) -> None:
        """Begins the next command buffer, if there is time to spare before the device is done."""
        if self._spare is None and self._submitted > self._finished:
            self._spare = self._begin()

    def submit_through(self, batch: int) -> None:
        if batch > self._submitted:
            self._flush()

    def _pass_tip(self, tip: Mark) -> None:
        """Puts later commands after the tip, in a batch that does not delay it."""
        self._add_wait(tip)
        self.tip = None

    def _add_wait(self, mark: Mark) -> None:
        other = mark.timeline
        other.submit_through(mark.batch)
        if other is not self and mark.batch > self._waits.get(other._semaphore, 0):
            self._waits[other._semaphore] = mark.batch

    def _begin(self) -> Encoder:
        ended = self._encoders
        # The newest batch has only just been submitted, so it is not worth asking after.
        oldest = ended[0][0] if ended else math.inf
        if oldest <= self._finished or (oldest < self._submitted and self.wait_for(ended[0][0], 0)):
            encoder = ended.popleft()[1]
            if self._timed and encoder in self._timed:
                self._timed[encoder].collect()
                del self._timed[encoder]
        else:
            encoder = Encoder(self.context, self._scratch.address)
        encoder.begin()
        return encoder

    def _end(self, encoder: Encoder) -> None:
        encoder.closing_barrier()
        self._open = None
        self._ended += (encoder.handle,)
        self._encoders += ((self._submitted + 1, encoder),)
        result = self._hot.end(encoder.handle)
        if result < 0:
            raise self.context.lose(failure("vkEndCommandBuffer", result))

    def _flush(self) -> None:
        if self._open is not None:
            self._end(self._open)
        ended, waits = self._ended, self._waits
        if not (ended or waits):
            return
        self.context.check()
        info, values = self._submission, self._values
        if len(ended) > len(self._buffers):
            self._buffers = info.pCommandBuffers = (ctypes.c_void_p * len(ended))()
        self._buffers[: len(ended)] = ended
        info.commandBufferCount = len(ended)
        info.waitSemaphoreCount = values.waitSemaphoreValueCount = len(waits)
        if waits:
            info.pWaitSemaphores = array(ctypes.c_uint64, waits)
            values.pWaitSemaphoreValues = array(ctypes.c_uint64, waits.values())
            stages = [vk.PIPELINE_STAGE_ALL_COMMANDS_BIT] * len(waits)
            info.pWaitDstStageMask = array(ctypes.c_uint32, stages)
        self._signal.value = self._submitted + 1
        self._submitted += 1
        self._ended, self._waits = [], {}
        result = self._hot.submit(*self._submit_arguments)
        if result < 0:
            # Commands that were accepted will never run, so nothing later can be trusted.
            raise self.context.lose(failure("vkQueueSubmit", result))
        self._submitted_at = perf_counter()

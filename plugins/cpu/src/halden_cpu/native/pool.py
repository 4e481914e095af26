"""Loads the workers' code, starts their threads and makes the structures that they share.

Nothing here is ever freed, and the threads are unknown to Python: they cannot delay exit.
"""

import ctypes
import hashlib
import os
import signal
import struct
import threading
import time
from pathlib import Path

from halden.backend import OutOfMemoryError, cache, guard_lock
from halden_cpu import libc
from halden_cpu.codegen import llvm
from halden_cpu.elf.objects import load_object
from halden_cpu.native import layout as at
from halden_cpu.targets import Target

#: The most that a command may keep on the stack of its caller, which may be small.
INLINE_FRAME_BYTES = 16 << 10
#: Costs are estimates, in picoseconds of one core. Handing a command to a sleeping leader and
#: waiting for it takes about as long as running this much on the caller.
INLINE_COST = 30_000_000
#: Less than this is not worth moving to another core.
GRAIN_COST = 4_000_000
#: Beside this much, it costs little to clear and flush a histogram's table.
LONG_CALL_COST = 20_000_000_000
BYTE_COST = 60

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (
    "native/workers.py", "native/layout.py", "native/translator.py",
    "codegen/builder.py", "codegen/llvm.py", "targets.py",
)  # fmt: skip
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def compile_workers(target: Target) -> bytes:
    from halden_cpu.native.translator import translate

    text = translate((_PACKAGE / _SOURCES[0]).read_text(), target.architecture)
    return llvm.object_code(text, target, vectorise=True)


def _workers_object(target: Target) -> bytes:
    digest = hashlib.sha256(f"cpu workers {target.name} {llvm.version()}".encode())
    for name in _SOURCES:
        digest.update((_PACKAGE / name).read_bytes())
    code = cache.fetch(digest.hexdigest())
    if code is None:
        code = compile_workers(target)
        cache.store(digest.hexdigest(), code)
    return code


def word_at(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


class Program:
    """How to run one kind of command. `cost` is that of a unit, and None if it has no bound."""

    def __init__(
        self,
        function: int,
        counting: int,
        words: int,
        cost: int | None,
        *,
        rank: int = 0,
        multiple: int = 1,
        frame_bytes: int = 0,
        long_calls: bool = False,
    ) -> None:
        self.cost = cost
        self.grain = multiple * max(GRAIN_COST // (cost * multiple), 1) if cost else multiple
        self.inline_units = INLINE_COST // cost if cost and frame_bytes <= INLINE_FRAME_BYTES else 0
        grains = max(LONG_CALL_COST // (cost * self.grain), 1) if cost and long_calls else 1
        fields = function, counting, rank, at.WORD * words, self.grain, self.inline_units, grains
        self.address = libc.allocate_copy(struct.pack("=7q", *fields))

    def close(self) -> None:
        address, self.address = self.address, 0
        libc.free(address)


class Pool:
    """The workers of this process, which all CPU devices share."""

    def __init__(self, target: Target, threads: int) -> None:
        self.threads = threads
        _, self.functions = load_object(_workers_object(target), target.architecture)
        # `submit` keeps the GIL, as it is brief and giving the GIL up can cost milliseconds.
        # Each takes one bytes object: declared argument types would double the cost of a call.
        self.submit = ctypes.PYFUNCTYPE(ctypes.c_int)(self.functions["submit"])
        self.poll = ctypes.PYFUNCTYPE(ctypes.c_int)(self.functions["wait"])
        self.wait = ctypes.CFUNCTYPE(ctypes.c_int)(self.functions["wait"])
        self._add_stream = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self.functions["add_stream"])

        self.fill = Program(self.functions["fill"], at.BY_EXTRA, 1, BYTE_COST, multiple=4096)
        self.copy = Program(self.functions["copy"], at.BY_EXTRA, 2, BYTE_COST, multiple=4096)
        self.update = Program(self.functions["update"], at.BY_EXTRA, 1, BYTE_COST)
        self.follow = Program(self.functions["follow"], at.BY_SHAPE, 2, None)
        self.stamp = Program(self.functions["stamp"], at.BY_SHAPE, 2, 1)
        self.replay_short = Program(self.functions["replay_table"], at.BY_SHAPE, 2, 1)
        self.replay_long = Program(self.functions["replay_table"], at.BY_SHAPE, 2, None)
        self.overlap = Program(self.functions["replay"], at.BY_EXTRA, 0, None)

        self._address = libc.allocate_copy(bytes(at.POOL_SIZE))
        _start_counter(self._address + at.OFFERS)
        word_at(self._address + at.THREADS).value = threads
        self._helpers = 0
        self._spare_streams: list[int] = []
        self._lock = guard_lock(threading.Lock())

    def take_stream(self) -> int:
        """The address of an idle stream, whose leader is running."""
        with self._lock:
            while self._helpers < self.threads - 1:
                helper = struct.pack("=2q", self._address, self._helpers + 1)
                _start_thread(self.functions["help_streams"], libc.allocate_copy(helper))
                self._helpers += 1
            if self._spare_streams:
                return self._spare_streams.pop()
            stream = libc.allocate_copy(bytes(at.CURSORS + self.threads * at.LINE))
            for counter in (at.SUBMITTED, at.COMPLETED, at.DEPARTURES):
                _start_counter(stream + counter)
            node = libc.allocate(at.WORD)
            word_at(stream + at.FIRST_NODE).value = word_at(stream + at.LAST_NODE).value = node
            word_at(stream + at.POOL).value = self._address
            _start_thread(self.functions["lead_stream"], stream)
            self._add_stream(stream)
            return stream

    def return_stream(self, stream: int) -> None:
        """Takes an idle stream back. Its counters go on rising, so its old events stay reached."""
        self._spare_streams.append(stream)


def _start_counter(counter: int) -> None:
    options = (ctypes.c_int64 * 8)()
    address = ctypes.addressof(options)
    libc.call("pthread_condattr_init", address)
    clock = time.CLOCK_REALTIME
    if libc.address_of("pthread_condattr_setclock"):
        clock = time.CLOCK_MONOTONIC
        libc.call("pthread_condattr_setclock", address, clock)
    libc.call("pthread_cond_init", counter + at.CONDITION, address)
    libc.call("pthread_condattr_destroy", address)
    libc.call("pthread_mutex_init", counter + at.MUTEX, 0)
    word_at(counter + at.CLOCK).value = clock
    word_at(counter + at.WANTED).value = at.FOREVER


def _start_thread(function: int, argument: int) -> None:
    options, thread = (ctypes.c_int64 * 16)(), ctypes.c_int64()
    address = ctypes.addressof(options)
    libc.call("pthread_attr_init", address)
    libc.call("pthread_attr_setstacksize", address, at.STACK_BYTES)
    # The thread inherits this mask, so that signals go to threads that can act on them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULT_SIGNALS)
        error = libc.call("pthread_create", ctypes.addressof(thread), address, function, argument)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        libc.call("pthread_attr_destroy", address)
    if error:
        raise OutOfMemoryError(
            f"cannot start a CPU worker thread ({os.strerror(error)}); raise the limit on threads "
            f"or address space, or lower HALDEN_CPU_THREADS"
        )


_pools: dict[int, Pool] = {}


def shared_pool(target: Target, threads: int) -> Pool:
    """This process's pool. A forked child has none of its parent's threads, and gets its own."""
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, Pool(target, threads))


os.register_at_fork(after_in_child=_pools.clear)

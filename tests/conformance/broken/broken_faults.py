"""The faults: for each, the backend to plant it in, what it changes and a test that notices."""

import ctypes
import mmap
import re
import threading
import time

import attrs

from halden.backend import (
    Binary,
    Copy,
    Dispatch,
    Fill,
    Launch,
    Type,
    Update,
    ir,
)
from halden.backend.codegen import walk

FAULTS = {f"sound_{base}": {"base": base} for base in ("mock", "cpu")}


def add(name, test, base="mock", **parts):
    """`test` is a name, or a name and the parameters of those of its cases that are enough."""
    test, parts["case"] = (test, {}) if isinstance(test, str) else test
    FAULTS[name] = {"base": base, "test": test, **parts}


def fault(name, part, test, base="mock"):
    """Decorates a class whose methods replace those of one part of the backend."""

    def decorate(mixin):
        add(name, test, base, **{part: mixin})
        return mixin

    return decorate


def finish(stream):
    event = stream.record()
    while not event.wait(0.1):
        pass


# Commands


def changing(name, test, kind, change):
    """Alters each command of one kind before the mock runs it."""

    @fault(name, "device", test)
    class Device:
        def run(self, command):
            if isinstance(command, kind):
                command = attrs.evolve(command, **change(command))
            super().run(command)


def rotated(fill):
    shift = -fill.dst % len(fill.pattern)
    return {"pattern": fill.pattern[shift:] + fill.pattern[:shift]}


def shortened(fill):
    return {"nbytes": max(fill.nbytes - 1, 1)} if len(fill.pattern) == 1 else {}


def narrowed(launch):
    """Cuts negative integers to 32 bits, as ctypes does without `argtypes`."""
    words = (w | -(2**31) if isinstance(w, int) and w < 0 else w for w in launch.words)
    return {"words": tuple(words)}


def in_whole_groups(launch):
    status, count, *rest = launch.words
    return {"words": (status, count // 64 * 64 or count, *rest)}


FILLS = "test_short_fills_at_every_alignment"
changing("short_fill", FILLS, Fill, shortened)
changing("half_pattern", FILLS, Fill, lambda c: {"pattern": c.pattern[:4]})
changing("aligned_pattern", FILLS, Fill, rotated)
changing(
    "padded_copy",
    "test_short_copies_at_every_pair_of_alignments",
    Copy,
    lambda c: {"nbytes": c.nbytes + -c.nbytes % 4},
)
changing(
    "cut_update",
    "test_a_long_update_takes_its_bytes_at_the_call",
    Update,
    lambda c: {"data": c.data[:2048]},
)
changing("narrow_arguments", "test_many_strided_arrays_and_wide_scalars", Launch, narrowed)
changing(
    "dropped_tail", "test_a_launch_on_unaligned_views_runs_each_item_once", Launch, in_whole_groups
)


# Precompiled code


def dispatching(name, test, change):
    """Alters each dispatch as it is queued. `change` may keep state on the stream."""

    @fault(name, "stream", test, "cpu")
    class Stream:
        def execute(self, command):
            if isinstance(command, Dispatch):
                command = attrs.evolve(command, **change(command, vars(self)))
            super().execute(command)


def grid_read_at_the_call(command, _):
    if not isinstance(command.grid, int):
        return {}
    return {"grid": tuple((ctypes.c_uint32 * 3).from_address(command.grid))}


GRIDS = "test_each_item_of_a_grid_runs_once_between_sentinels"
dispatching("reversed_grid", GRIDS, lambda c, _: {"grid": (*c.grid[1::-1], c.grid[2])})
dispatching("flat_grid", GRIDS, lambda c, _: {"grid": (*c.grid[:2], 1)})
dispatching(
    "no_binding_offset", GRIDS, lambda c, _: {"bindings": (c.bindings[0], c.bindings[1] - 2048)}
)
dispatching(
    "stale_constants",
    "test_each_dispatch_keeps_its_own_constants_and_grid",
    lambda c, kept: {"constants": c.constants[:8] + kept.setdefault("scale", c.constants[8:])},
)
dispatching(
    "early_grid", "test_an_indirect_grid_is_read_when_the_dispatch_runs", grid_read_at_the_call
)
dispatching(
    "short_grid",
    "test_a_grid_may_be_as_long_as_the_limit_says",
    lambda c, _: {"grid": tuple(count % 65536 for count in c.grid)},
)


@fault("unchecked_exports", "device", "test_an_export_that_the_binary_lacks_is_refused")
class IgnoresExports:
    def load(self, data, exports):
        return super().load(data, None)


@fault("unchecked_binary", "device", "test_a_truncated_binary_is_refused")
class LoadsAnything:
    def load(self, data, exports):
        return super().load(self.sample_executable()[0], exports)


# Streams


@fault("dropped_wait", "stream", "test_a_wait_holds_later_commands", "cpu")
class DropsWaits:
    def wait_event(self, event):
        pass


add("dropped_queue_wait", "test_a_read_follows_a_write_on_another_queue", stream=DropsWaits)


@fault("dropped_stream_wait", "stream", "test_a_wait_holds_later_commands", "cpu")
class DropsStreamWaits:
    def wait_stream(self, other):
        pass


@fault("unrecorded_wait", "stream", "test_a_wait_holds_later_commands", "cpu")
class WaitsOnlyBeforeCommands:
    """Passes events on with its next command, so an event of its own does not cover them."""

    def wait_event(self, event):
        vars(self).setdefault("awaited", []).append(event)

    def execute(self, command):
        for event in vars(self).pop("awaited", ()):
            super().wait_event(event)
        super().execute(command)


@fault("stale_wait", "stream", "test_each_wait_between_two_queues_is_for_its_own_point")
class KeepsWaitingForTheFirstEvent:
    def wait_event(self, event):
        super().wait_event(vars(self).setdefault("first", event))


def blocking(name, test, method, when=lambda *_: True):
    """Makes a method of streams wait for the device, after it has done its job."""

    def call(self, *args):
        result = getattr(super(stream, self), method)(*args)
        if when(*args):
            event = super(stream, self).record()
            while not event.wait(0.1):
                pass
        return result

    stream = type("Stream", (), {method: call})
    add(name, test, "cpu", stream=stream)


blocking("blocking_execute", "test_a_backlog_of_launches_does_not_wait_for_the_device", "execute")
blocking(
    "blocking_update",
    ("test_fills_and_updates_do_not_wait_for_the_device", {"memory": "device"}),
    "execute",
    lambda command: isinstance(command, Update),
)
blocking(
    "blocking_copy",
    ("test_copies_do_not_wait_for_the_device", {"to": "pinned"}),
    "execute",
    lambda command: isinstance(command, Copy),
)
blocking(
    "blocking_dispatch",
    "test_a_dispatch_does_not_wait_for_the_device",
    "execute",
    lambda command: isinstance(command, Dispatch),
)
blocking("blocking_timer", "test_recording_an_event_does_not_wait_for_the_device", "record", bool)
blocking("blocking_wait", "test_waits_between_streams_do_not_hold_the_host", "wait_event")
blocking("blocking_drain", "test_drain_gives_up_on_a_busy_stream", "drain")


@fault("hasty_drain", "stream", "test_drain_is_true_only_after_all_the_work", "cpu")
class AlwaysDrained:
    def drain(self):
        return True


@fault("lazy_stream", "stream", "test_work_starts_with_no_further_call", "cpu")
class HoldsItsLastFillBack:
    def _flush(self):
        for command in vars(self).pop("held", ()):
            super().execute(command)

    def execute(self, command):
        self._flush()
        if isinstance(command, Fill):
            self.held = [command]
        else:
            super().execute(command)

    def record(self, timed=False):
        self._flush()
        return super().record(timed)


@fault("thread_bound", "stream", "test_each_call_may_come_from_another_thread")
class NeedsAContextOfItsThread:
    def close(self):
        if not hasattr(vars(self).setdefault("context", threading.local()), "current"):
            raise RuntimeError("no context is current")
        super().close()

    def record(self, timed=False):
        vars(self).setdefault("context", threading.local()).current = True
        return super().record(timed)


@fault("fragile_stream", "stream", "test_a_stream_is_usable_after_an_interrupt_in_any_call")
class StaysEncodingAfterAnInterrupt:
    encoding = False

    def execute(self, command):
        if self.encoding:
            raise RuntimeError("a command is already being encoded")
        self.encoding = True
        super().execute(command)
        self.encoding = False


@fault("finalized_stream", "stream", "test_no_object_has_a_finalizer")
class HasAFinalizer:
    def __del__(self):
        self.finalized = True


# Events


@fault("early_completion", "event", "test_subspans_nest_and_outlive_their_parent")
class CompletesEarly:
    def wait(self, timeout):
        return True


@fault("endless_wait", "event", "test_a_wait_ends_at_its_timeout", "cpu")
class IgnoresItsTimeout:
    def wait(self, timeout):
        while timeout and not super().wait(0.1):
            pass
        return super().wait(0)


@fault("endless_poll", "event", "test_a_wait_ends_at_its_timeout", "cpu")
class TakesZeroForNoTimeout:
    def wait(self, timeout):
        while not timeout and not super().wait(0.1):
            pass
        return super().wait(timeout)


@fault("polling_wait", "event", "test_a_wait_lasts_until_its_timeout", "cpu")
class OnlyPolls:
    def wait(self, timeout):
        return super().wait(0)


@fault("wait_with_gil", "event", "test_other_threads_run_and_poll_during_a_wait", "cpu")
class KeepsTheGil:
    def wait(self, timeout):
        pool = self.stream.pool
        released, pool.wait = pool.wait, pool.poll  # One function, with and without the GIL.
        try:
            return super().wait(timeout)
        finally:
            pool.wait = released


@fault("one_waiter", "event", "test_other_threads_run_and_poll_during_a_wait", "cpu")
class TakesOneWaiterAtATime:
    def wait(self, timeout):
        with vars(self).setdefault("lock", threading.Lock()):
            return super().wait(timeout)


@fault("whole_stream_event", "event", "test_an_event_does_not_wait_for_later_work", "cpu")
class WaitsForTheWholeStream:
    def wait(self, timeout):
        self.serial = self.stream.record().serial
        return super().wait(timeout)


def scaling(name, test, factor, base):
    @fault(name, "event", test, base)
    class Event:
        def seconds_since(self, earlier):
            return factor * super().seconds_since(earlier)


scaling("millisecond_timer", "test_timers_nest_and_count_seconds", 1000, "mock")
scaling(
    "small_timer", ("test_timed_events_agree_with_the_host_clock", {"streams": 1}), 1 / 1000, "cpu"
)


# Allocators


@fault("no_flush", "allocator", "test_the_device_sees_what_the_host_wrote")
class NeverFlushes:
    def flush(self, allocation, offset, nbytes):
        pass


@fault("short_invalidate", "allocator", "test_mapping_waits_for_what_the_device_writes")
class InvalidatesTooLittle:
    def invalidate(self, allocation, offset, nbytes):
        super().invalidate(allocation, offset, min(nbytes, 512))


@fault("shared_blocks", "allocator", "test_live_buffers_keep_their_own_bytes")
class HandsOutItsLastBlockAgain:
    last = None

    def allocate(self, nbytes, memory):
        if not (self.last and (self.last.nbytes, self.last.memory) == (nbytes, memory)):
            self.last = super().allocate(nbytes, memory)
        return self.last


@fault("no_free", "allocator", ("test_free_releases_the_memory", {"memory": "pinned"}), "cpu")
class NeverFrees:
    def free(self, allocation):
        pass


@fault(
    "no_device_free", "allocator", ("test_free_releases_the_memory", {"memory": "device"}), "cpu"
)
class LeaksOutsideTheProcess:
    """As on a discrete GPU, the process does not grow, and only `available` shows it."""

    leaked = 0

    def free(self, allocation):
        if allocation.nbytes < 1 << 20:
            return super().free(allocation)
        self.leaked += allocation.nbytes
        start = allocation.address + -allocation.address % mmap.PAGESIZE
        size = ctypes.c_size_t(allocation.nbytes - mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)

    def available(self):
        return (80 << 30) - self.leaked


@fault("misaligned", "allocator", "test_blocks_are_aligned_apart_and_as_they_were_asked_for", "cpu")
class AlignsTo16:
    def allocate(self, nbytes, memory):
        block = super().allocate(nbytes + 16, memory)
        vars(self).setdefault("whole", {})[block.address + 16] = block
        host = block.host and block.host + 16
        return attrs.evolve(block, address=block.address + 16, nbytes=nbytes, host=host)

    def free(self, allocation):
        super().free(vars(self).get("whole", {}).pop(allocation.address, allocation))


@fault("greedy_trim", "allocator", "test_frees_and_trims_spare_live_blocks")
class TrimsLiveBlocks:
    def trim(self):
        for block in self._device.memory._blocks:
            block.data[:] = 0


# Kernels and compilers


COUNTER = "test_a_contended_counter_loses_no_update", {"dtype": "int32"}


@fault("plain_add", "driver", COUNTER, "cpu")
class AddsWithALoadAndAStore:
    """It does so for each lane in turn, so only threads can race."""

    def compile(self, kernel, target):
        from halden_cpu.codegen import llvm, module
        from halden_cpu.targets import find_target

        text, notes = module.generate(kernel, find_target(target))
        atomic = r"(%\S+) = atomicrmw add ptr (\S+), (i\d+) (\S+) monotonic"
        plain = r"\1 = load volatile \3, ptr \2\n\1.new = add \3 \1, \4\n"
        text = re.sub(atomic, plain + r"store volatile \3 \1.new, ptr \2", text)
        return Binary(llvm.object_code(text, find_target(target)), notes)


def rewriting(name, test, change):
    """Puts the statements that `change` gives, if any, in the place of each one of the IR."""

    def rewrite(block):
        parts = (change(each) or [walk.map_blocks(each, rewrite)] for each in block)
        return tuple(statement for part in parts for statement in part)

    @fault(name, "driver", test, "cpu")
    class Driver:
        def compile(self, kernel, target):
            return super().compile(attrs.evolve(kernel, body=rewrite(kernel.body)), target)


def split(op):
    """In the IR, a load and a store let the lanes of a vector race too."""

    def change(statement):
        if isinstance(statement, ir.Atomic) and statement.op == op:
            old, place = statement.target, (statement.memory, statement.offset)
            return ir.Load(old, *place), ir.Store(*place, ir.Binary(op, old, statement.value))

    return change


def only_one_is_true(load):
    if isinstance(load, ir.Load) and load.target.type is Type.BOOL:
        byte = ir.Var(f"byte_{load.target.name}", Type.U8)
        truth = ir.Assign(load.target, ir.Compare("eq", byte, ir.Const(1, Type.U8)))
        return ir.Load(byte, attrs.evolve(load.memory, type=Type.U8), load.offset), truth


rewriting("split_add", COUNTER, split("add"))
rewriting("split_xor", "test_contended_atomics_of_each_kind_lose_no_update", split("xor"))
rewriting("strict_bools", "test_a_bool_is_one_byte_and_any_but_zero_is_true", only_one_is_true)
add(
    "private_import",
    "test_the_plugin_imports_no_private_part_of_halden_and_no_exit_handler",
    module="broken_imports",
)


@fault("any_target", "driver", "test_an_unknown_target_is_refused")
class CompilesForAnyTarget:
    def compile(self, kernel, target):
        return super().compile(kernel, self.devices()[0].target)


@fault("changing_toolchain", "driver", "test_the_source_is_text_and_the_toolchain_does_not_change")
class NamesANewToolchainEachTime:
    def toolchain(self):
        return str(time.perf_counter_ns())


@fault("shared_output", "driver", "test_compiles_may_overlap_and_their_binaries_can_be_stored")
class CompilesIntoOnePlace:
    def compile(self, kernel, target):
        self.output = super().compile(kernel, target)
        time.sleep(0.1)  # The outside compiler's time.
        return self.output


@fault("double_fire", "kernel", "test_every_launcher_launches_once", "cpu")
class DeclinesAfterLaunching:
    def prepared_launcher(self):
        buffer, aim = super().prepared_launcher()

        def aim_again(stream, shape):
            fire = aim(stream, shape)
            return fire if shape[0] % 64 in (0, 1) else lambda: fire() or 1

        return buffer, aim_again


@fault("blocking_fire", "kernel", "test_a_backlog_of_launches_does_not_wait_for_the_device", "cpu")
class WaitsBeforeItReusesItsBuffer:
    def prepared_launcher(self):
        buffer, aim = super().prepared_launcher()
        return buffer, lambda stream, shape: finish(stream) or aim(stream, shape)


@fault("unbound_words", "kernel", "test_every_launcher_launches_once")
class KeepsItsFirstBoundWords:
    def bound_launcher(self, words):
        return super().bound_launcher(vars(self).setdefault("first", words))


# Command buffers


@fault("stale_bindings", "commands", "test_bindings_can_swap_back_and_forth")
class KeepsFirstBindings:
    def submit(self, table):
        super().submit(vars(self).setdefault("first", table))


@fault("rebound_in_flight", "commands", "test_submissions_in_flight_keep_their_own_bindings")
class RebindsInFlight:
    def submit(self, table):
        self.latest = table
        super().submit(table)

    def _resolve(self, index, table):
        return super()._resolve(index, self.latest)


add(
    "dispatch_rebound_in_flight",
    ("test_dispatches_in_flight_keep_their_own_bindings", {"indirect": False}),
    commands=RebindsInFlight,
)


@fault("blocking_submit", "commands", "test_submissions_do_not_wait_for_the_device", "cpu")
class WaitsToChangeItsTable:
    def submit(self, table):
        if vars(self).setdefault("first", table) is not table:
            finish(self._stream)
        super().submit(table)


def with_edges(change):
    return lambda recording: attrs.evolve(recording, after=tuple(map(change, recording.after)))


add("no_edges", "test_a_replay_reads_its_input_afresh", recording=with_edges(lambda _: ()))
add(
    "one_edge",
    "test_a_command_waits_for_every_branch_that_it_reads",
    recording=with_edges(lambda earlier: earlier[-1:]),
)

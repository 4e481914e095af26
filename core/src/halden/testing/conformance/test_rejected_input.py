"""A wrong call raises at once, queues nothing and leaves the device usable."""

from types import SimpleNamespace

import numpy as np
import pytest

import halden as hal
from halden.testing.conformance.workloads import affine, assert_holds, ints, noise


def freed():
    array = ints()
    array.free()
    return array


#: Each takes a queue or a command buffer, and an array of 64 int32.
COMMANDS = {
    "a pattern of three bytes": (ValueError, lambda to, x: to.fill(x.buffer[:12], b"abc")),
    "an empty pattern": (ValueError, lambda to, x: to.fill(x.buffer, b"")),
    "a fill that splits its pattern": (ValueError, lambda to, x: to.fill(x.buffer[:6], b"abcd")),
    "a fill value too large": (OverflowError, lambda to, x: to.fill(x, 2**31)),
    "a fill of a list": (TypeError, lambda to, x: to.fill([0], 1)),
    "an update too long": (ValueError, lambda to, x: to.update(x.buffer[:4], b"abcde")),
    "an update too short": (ValueError, lambda to, x: to.update(x.buffer[:4], b"abc")),
    "an update from text": (TypeError, lambda to, x: to.update(x.buffer[:4], "abcd")),
    "a copy of unequal buffers": (ValueError, lambda to, x: to.copy(x.buffer[:4], x.buffer[8:16])),
    "a copy of unequal arrays": (ValueError, lambda to, x: to.copy(x, ints(63))),
    "a copy that overlaps": (ValueError, lambda to, x: to.copy(x.buffer[:8], x.buffer[7:15])),
    "a copy from freed memory": (ValueError, lambda to, x: to.copy(x, freed())),
    "a freed argument": (ValueError, lambda to, x: to.launch(affine, x, freed(), 1, 1, over=64)),
    "an argument too few": (TypeError, lambda to, x: to.launch(affine, x, x, 1, over=64)),
    "a list as an argument": (TypeError, lambda to, x: to.launch(affine, x, x, 1, [1], over=64)),
    "an integer too large": (
        OverflowError,
        lambda to, x: to.launch(affine, x, x, 1, 2**31, over=1),
    ),
    "no launch shape": (TypeError, lambda to, x: to.launch(affine, x, x, 1, 1)),
    "a negative launch shape": (ValueError, lambda to, x: to.launch(affine, x, x, 1, 1, over=-1)),
    "a fractional launch shape": (TypeError, lambda to, x: to.launch(affine, x, x, 1, 1, over=1.5)),
    "a plain function": (TypeError, lambda to, x: to.launch(print, x, over=64)),
}

#: Each takes the device, the array, and a recording that fills its one slot with zeros.
CALLS = {
    "a negative size": (ValueError, lambda c: c.device.allocator.allocate(-1)),
    "an unknown kind of memory": (ValueError, lambda c: c.device.allocator.allocate(1, "unified")),
    "an unknown priority": (ValueError, lambda c: c.device.queue(priority="urgent")),
    "a negative extent": (ValueError, lambda c: hal.empty((2, -1), "int32")),
    "an array of objects": (TypeError, lambda c: hal.array(np.array([None]))),
    "an array of text": (TypeError, lambda c: hal.array(np.array(["a"]))),
    "a view past the end": (ValueError, lambda c: c.x.buffer.view("int32", (65,))),
    "an unaligned view": (ValueError, lambda c: c.x.buffer[1:5].view("int32", (1,))),
    "a stepped subspan": (ValueError, lambda c: c.x.buffer[::2]),
    "an index past the end": (IndexError, lambda c: c.x[64]),
    "a reshape to another size": (ValueError, lambda c: c.x.reshape((5, 13))),
    "an upload of another shape": (ValueError, lambda c: c.x.copy_from(np.zeros(65, "int32"))),
    "a download into another shape": (ValueError, lambda c: c.x.numpy(out=np.zeros(63, "int32"))),
    "a signal that does not rise": (ValueError, lambda c: hal.Semaphore().signal(0)),
    "a signal past 64 bits": (OverflowError, lambda c: hal.queue().signal(hal.Semaphore(), 2**64)),
    "a wait on something else": (TypeError, lambda c: hal.queue().wait(c.x, 1)),
    "a host call of a number": (TypeError, lambda c: hal.queue().call(1)),
    "an unfinished recording": (
        ValueError,
        lambda c: hal.queue().submit(c.device.command_buffer()),
    ),
    "recording after the finish": (ValueError, lambda c: c.commands.fill(c.x, 0)),
    "a missing binding": (ValueError, lambda c: hal.queue().submit(c.commands)),
    "a surplus binding": (ValueError, lambda c: hal.queue().submit(c.commands, bindings=[c.x] * 2)),
    "a short binding": (ValueError, lambda c: hal.queue().submit(c.commands, bindings=[c.x[1:]])),
    "a scalar for an array": (TypeError, lambda c: hal.queue().submit(c.commands, bindings=[1])),
    "a freed binding": (ValueError, lambda c: hal.queue().submit(c.commands, bindings=[freed()])),
}


@pytest.mark.parametrize(("error", "command"), COMMANDS.values(), ids=COMMANDS)
def test_a_wrong_command_is_neither_queued_nor_recorded(device, error, command):
    x, commands = ints(), device.command_buffer()
    for target in (hal.queue(), commands):
        with pytest.raises(error):
            command(target, x)
        target.launch(affine, x, x, 1, 1, over=64)
    commands.finish()
    hal.queue().submit(commands)
    assert_holds(x, np.arange(64) + 2)


@pytest.mark.parametrize(("error", "call"), CALLS.values(), ids=CALLS)
def test_a_wrong_call_changes_nothing(device, error, call):
    x, commands = ints(), device.command_buffer()
    commands.fill(commands.slot(like=x), 0)
    commands.finish()
    with pytest.raises(error):
        call(SimpleNamespace(device=device, x=x, commands=commands))
    assert_holds(x, np.arange(64))


def test_bindings_that_make_a_copy_overlap_are_refused(device):
    x, commands = ints(), device.command_buffer()
    commands.copy(commands.slot(like=x[:40]), commands.slot(like=x[:40]))
    commands.finish()
    with pytest.raises(ValueError, match="overlap"):
        hal.queue().submit(commands, bindings=[x[24:], x[:40]])
    assert_holds(x, np.arange(64))


@pytest.mark.needs(hal.Feature.EXECUTABLES)
@pytest.mark.parametrize("magic", [b"", b"\x7fELF", b"\x03\x02\x23\x07", b".version"], ids=repr)
@pytest.mark.parametrize("nbytes", [0, 1, 1020])
def test_unloadable_bytes_are_refused(device, magic, nbytes):
    with pytest.raises(hal.InvalidExecutableError):
        device.load(magic + noise(nbytes).tobytes())
    assert_holds(ints(), np.arange(64))


@pytest.mark.needs(hal.Feature.SOURCE)
def test_source_that_does_not_compile_is_refused_with_the_log(device):
    with pytest.raises(hal.CompileError) as caught:
        device.compile("this is not a program")
    assert caught.value.log

"""What happens to open devices at exit and after a fork."""

import atexit
import contextlib
import ctypes
import time

from halden.errors import DeviceLostError, HalError
from halden.runtime.base import fork, reports
from halden.runtime.base.device_state import DeviceState, opened
from halden.runtime.base.failure import log_unraised
from halden.runtime.base.process import LOCK, log
from halden.runtime.base.waiting import Deadline
from halden.runtime.channels import group, link
from halden.runtime.commands.routine_threads import wait_for_libraries
from halden.runtime.memory.pool import pools_of
from halden.runtime.ordering import cleanup, scheduler
from halden.runtime.ordering.queue_state import backlogged, close_batches
from halden.runtime.ordering.streams import streams_of

#: How long exit waits for ready work. Held work is not waited for.
EXIT_SECONDS = 2.0
#: How long it waits for a library's routine that has begun.
_ROUTINE_SECONDS = 60.0


def _at_exit() -> None:
    devices = [device for device in opened if not device.stopped]
    try:
        if devices:
            _finish_ready_work(devices, Deadline(EXIT_SECONDS))
    except TimeoutError:
        log.info("exiting with device work unfinished")
    except KeyboardInterrupt:
        pass
    finally:
        group.abort_unfinished()
        link.close_all()
        _stop(devices)
    reports.flush_output()
    log_unraised()


def _finish_ready_work(devices: list[DeviceState], deadline: Deadline) -> None:
    while True:
        with LOCK:
            last = next((queue.ready[-1] for queue in backlogged if queue.ready), None)
        if last is None or last.done:
            break
        scheduler.wait_until_issued(last, deadline)
    for device in devices:
        for stream in list(streams_of[device].all):
            with contextlib.suppress(HalError):
                stream.wait(stream.serial, deadline)
                with LOCK:
                    close_batches(stream, stream.serial)
                stream.wait(stream.serial, deadline)


def _stop(devices: list[DeviceState]) -> None:
    """Gets our threads out of the drivers, whose own exit handlers run next."""
    for device in devices:
        device.stop()
    # A reference that is never dropped leaves code and memory in use to the operating system.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((streams_of, pools_of, cleanup.waiting)))
    deadline = Deadline(0.2)
    streams = [stream for device in devices for stream in streams_of[device].all]
    while deadline.remaining() and any(stream.watching for stream in streams):
        time.sleep(0.002)
    with contextlib.suppress(KeyboardInterrupt):
        wait_for_libraries(Deadline(_ROUTINE_SECONDS))


def _in_child() -> None:
    for device in opened:
        error = DeviceLostError(
            f"{device.uri} was opened before this process was forked, so its arrays and "
            "queues cannot be used here; start processes with the 'spawn' method"
        )
        device.stop(error)


def install() -> None:
    atexit.register(_at_exit)
    fork.in_child(_in_child)

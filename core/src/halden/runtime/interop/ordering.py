"""Puts our work in order with that of other libraries' streams.

A foreign stream is used only during the call that names it. So its owner may destroy it at any
time afterwards, and a per-thread stream is that of the caller.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

from halden.runtime import scheduler
from halden.runtime.lane import Lane
from halden.runtime.operation import Operation
from halden.runtime.process import locked
from halden.runtime.storage import Mode, Use, View
from halden.runtime.track import Track
from halden.runtime.waiting import FOREVER
from halden.runtime.work import take_turn


class _Arrival(Operation):
    """Stands in the ledger for the foreign writes that the lane has been told to wait for."""

    __slots__ = ()

    def issue(self) -> bool:
        serial = self.track.advance()
        for use in self.uses:
            use.record(self.track, serial)
        return True


def access(view: View, mode: Mode = Mode.UPDATE) -> Use:
    """Another library's access, which our read-only flag does not restrain."""
    storage = view._storage
    return Use(view, mode, storage.block, storage.check_live("the array"))


def announce(lane: Lane, view: View) -> None:
    """Makes every queue's work on a view follow all that the lane waits for by now."""
    scheduler.submit(_Arrival(Track(lane), [access(view)]))


def follow_stream(lane: Lane, handle: int) -> None:
    """Makes a lane wait, on the device, for what is on a foreign stream now."""
    device = lane.device
    with contextlib.closing(device.call(device.native.wrap_stream, handle)) as stream, locked():
        device.call(lane.stream.wait_event, device.call(stream.record))


def hold_streams(lane: Lane, serial: int, handles: Collection[int]) -> None:
    """Makes foreign streams wait, on the device, for a serial of a lane."""
    device = lane.device
    for handle in handles:
        with contextlib.closing(device.call(device.native.wrap_stream, handle)) as stream, locked():
            if lane.reached < serial and stream.handle != lane.stream.handle:
                device.call(stream.wait_event, device.call(lane.marker, serial)[1])


def hand_over(track: Track, uses: Sequence[Use], handles: Collection[int] | None) -> None:
    """Makes foreign streams, or with None the host, wait for all work that conflicts with uses."""
    with take_turn(track, uses, FOREVER) as turn:
        if handles is not None:
            hold_streams(track.lane, turn.mark(), handles)
    if handles is None:
        scheduler.wait(turn, FOREVER)

"""The three ways in which commands reach a device, as base classes for tests.

Each has `run(record, *values)`, which calls `record(target, *values)` and queues the commands.
"""

import pytest

import halden as hal


class OnAQueue:
    def run(self, record, *values):
        record(hal.queue(), *values)


@pytest.mark.each_command_buffer
class Recorded:
    def run(self, record, *values):
        commands = hal.device().command_buffer()
        record(commands, *values)
        commands.finish()
        hal.queue().submit(commands)


@pytest.mark.each_command_buffer
class ThroughSlots:
    def run(self, record, *values):
        commands = hal.device().command_buffer()
        record(commands, *[commands.slot(like=value) for value in values])
        commands.finish()
        hal.queue().submit(commands, bindings=values)

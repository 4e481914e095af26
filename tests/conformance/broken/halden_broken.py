"""Copies of working backends, each with one fault.

A driver is named after its fault. BROKEN_BASE=vulkan, say, plants the faults in that backend
instead of the one that each names, which works for those that use only the public interface.
"""

import importlib
import os
from abc import ABC
from collections import defaultdict

import attrs
from broken_faults import FAULTS

from halden.backend import hookimpl

API_VERSION = 1

BASES = {
    "cpu": "halden_cpu",
    "mock": "halden.testing.mock",
    "skeleton": "halden.cli.template.plugin",
    "vulkan": "halden_vulkan",
}
#: The parts of a backend that a fault can change, each with its methods that make other parts.
MAKES = {
    "driver": {"open": "device"},
    "device": {"create_stream": "stream", "wrap_stream": "stream", "load_kernel": "kernel"},
    "stream": {"record": "event"},
}


class SameLayout(ABC):  # noqa: B024
    """Python changes an object's class only if the new one's first base is laid out alike."""


class Broken:
    """Puts a fault's classes in front of those of the objects that its base makes."""

    def __init__(self, name, fault):
        self.name, self._fault, self._classes = name, fault, {}
        plugin = importlib.import_module(BASES[os.environ.get("BROKEN_BASE", fault["base"])])
        found = defaultdict(list)
        for kind in ("device_factories", "allocators", "command_buffers"):
            register = lambda *given, kind=kind: found[kind].append(given)  # noqa: E731
            getattr(plugin, f"halden_register_{kind}")(register)
        ((self.driver,),) = found["device_factories"]
        self.allocator = self._default(found["allocators"], self.driver.default_allocator)
        self.commands = self._default(found["command_buffers"], self.driver.default_command_buffer)
        self.plant("driver", self.driver).name = name
        if "module" in fault:
            type(self.driver).__module__ = importlib.import_module(fault["module"]).__name__

    @staticmethod
    def _default(registered, name):
        return next(factory for _, each, factory in registered if each == name)

    def plant(self, part, made):
        base = type(made)
        if base not in self._classes.values():
            if base not in self._classes:
                mixins = (self._fault[part],) if part in self._fault else ()
                bases = SameLayout, *mixins, base
                changed = type(base.__name__, bases, {"__module__": base.__module__})
                for method, product in MAKES.get(part, {}).items():
                    setattr(changed, method, self.planting(product, getattr(changed, method)))
                if part == "driver":
                    changed.devices = self._renaming(changed.devices)
                    changed.describe = lambda driver, ordinal: driver.devices()[0]
                self._classes[base] = changed
            made.__class__ = self._classes[base]
        return made

    def planting(self, part, make):
        return lambda *args, **named: self.plant(part, make(*args, **named))

    def _renaming(self, devices):
        listed = devices(self.driver)[0]
        return lambda _: [attrs.evolve(listed, driver=self.name)]

    def command_buffer(self, device, stream, recording):
        change = self._fault.get("recording", lambda same: same)
        return self.plant("commands", self.commands(device, stream, change(recording)))


BROKEN = [Broken(name, fault) for name, fault in FAULTS.items()]


@hookimpl
def halden_register_device_factories(register):
    for each in BROKEN:
        register(each.driver)


@hookimpl
def halden_register_allocators(register):
    for each in BROKEN:
        name = each.driver.default_allocator
        register(each.name, name, each.planting("allocator", each.allocator))


@hookimpl
def halden_register_command_buffers(register):
    for each in BROKEN:
        register(each.name, each.driver.default_command_buffer, each.command_buffer)

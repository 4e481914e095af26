"""Finds plugins through their entry points. A broken one harms no other."""

import functools
import importlib.metadata
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import attrs
import pluggy

from halden import settings
from halden.backend import API_VERSION, DeviceFactory, Transport, hooks
from halden.backend.interfaces import AllocatorFactory, CommandBufferFactory
from halden.backend.libraries import Library
from halden.errors import DriverUnavailableError, HalError
from halden.locks import guard_lock
from halden.records import DeviceInfo, DriverInfo
from halden.runtime.base import fork
from halden.runtime.base.process import log

GROUP = "halden.drivers"
#: The drivers that ship with halden, whose packages are therefore known.
_OWN_DRIVERS = ("cpu", "cuda", "hip", "vulkan")
OWN_LIBRARIES = ("cublas", "cufft", "cusolver", "hipblas", "hipfft", "hipsolver", "numpy")
_NAME = re.compile(r"[a-z][a-z0-9_]*")

#: Guards discovery and the table of open devices.
table_lock = guard_lock(threading.RLock())
fork.renew_in_child(table_lock)


@attrs.define(eq=False)
class OfferedLibrary:
    """A registered library, which is loaded when one of its routines is first wanted."""

    name: str
    factory: type[Library]
    description: str | None = None
    _problem: str | None = None

    def has(self, routine: str) -> bool:
        return getattr(self.factory, routine) is not getattr(Library, routine)

    def load(self) -> str | None:
        """Says why it cannot be used, or gives None."""
        if self.description is None and self._problem is None:
            try:
                self.description = str(self.factory.describe())
            except (Exception, SystemExit) as error:
                self._problem = _describe(error)
                expected = isinstance(error, DriverUnavailableError)
                report = log.info if expected else log.warning
                report("the library %r is not in use: %s", self.name, self._problem)
        return self._problem


@attrs.define(eq=False)
class Driver:
    """A plugin's driver, or the reason why the plugin gave none."""

    name: str
    distribution: str
    version: str
    factory: DeviceFactory | None = None
    problem: str | None = None
    cause: BaseException | None = None
    allocators: dict[str, AllocatorFactory] = attrs.field(factory=dict)
    command_buffers: dict[str, CommandBufferFactory] = attrs.field(factory=dict)
    #: In the order in which they are asked.
    libraries: dict[str, OfferedLibrary] = attrs.field(factory=dict)
    _devices: Sequence[DeviceInfo] | None = None
    _used_in: int | None = None

    def require(self) -> DeviceFactory:
        """The factory, which can compile even where there is no device."""
        if self.factory is None:
            raise self._unavailable(str(self.problem)) from self.cause
        if self._used_in not in (None, os.getpid()) and not self.factory.survives_fork:
            raise self._unavailable(
                "it was used before this process was forked; start processes with the 'spawn' "
                "method, or fork before the first use of halden"
            )
        self._used_in = self._used_in or os.getpid()
        return self.factory

    def devices(self) -> Sequence[DeviceInfo]:
        with table_lock:
            factory = self.require()
            if self._devices is None and self.problem is None:
                try:
                    self._devices = tuple(factory.devices())
                except (Exception, SystemExit) as error:
                    self.problem, self.cause = _describe(error), error
            if not self._devices:
                raise self._unavailable(self.problem or "it found no device") from self.cause
            return self._devices

    def info(self) -> DriverInfo:
        reason, libraries = None, {}
        try:
            self.devices()
        except DriverUnavailableError as error:
            reason = self.problem or str(error)
        try:
            libraries = dict(self.require().libraries())
        except (Exception, SystemExit) as error:
            reason = reason or _describe(error)
        missing = {}
        for name, offered in self.libraries.items() if reason is None else ():
            if (problem := offered.load()) is None:
                libraries[name] = str(offered.description)
            else:
                missing[name] = problem
        return DriverInfo(
            name=self.name,
            available=reason is None,
            reason=reason,
            distribution=self.distribution,
            version=self.version,
            libraries=libraries,
            allocators=tuple(self.allocators),
            command_buffers=tuple(self.command_buffers),
            missing_libraries=missing,
        )

    def _unavailable(self, reason: str) -> DriverUnavailableError:
        return DriverUnavailableError(f"the driver {self.name!r} is unavailable: {reason}")


@attrs.define
class _Plugin:
    """What one entry point registered."""

    origin: Driver
    factories: list[DeviceFactory] = attrs.field(factory=list)
    #: The attribute of `Driver` that each goes in, the driver, the name and the factory.
    parts: list[tuple[str, str, str, Any]] = attrs.field(factory=list)
    transports: list[Transport] = attrs.field(factory=list)

    def add_factory(self, factory: DeviceFactory) -> None:
        if not isinstance(factory, DeviceFactory):
            raise TypeError(f"expected a DeviceFactory instance, not {factory!r}")
        _check_names(factory.name, factory.default_allocator, factory.default_command_buffer)
        self.factories.append(factory)

    def add_part(self, kind: str, driver: str, name: str, factory: Any) -> None:
        if not callable(factory):
            raise TypeError(f"expected a class or function, not {factory!r}")
        _check_names(driver, name)
        self.parts.append((kind, driver, name, factory))

    def add_library(self, driver: str, name: str, library: type[Library]) -> None:
        if not (isinstance(library, type) and issubclass(library, Library)):
            raise TypeError(f"expected a subclass of Library, not {library!r}")
        _check_names(driver, name)
        self.parts.append(("libraries", driver, name, OfferedLibrary(name, library)))

    def add_transport(self, transport: Transport) -> None:
        if not isinstance(transport, Transport):
            raise TypeError(f"expected a Transport instance, not {transport!r}")
        _check_names(transport.name)
        self.transports.append(transport)


def all_drivers() -> list[Driver]:
    with table_lock:
        return _discover()[0]


def transports() -> dict[str, Transport]:
    """The plugins' transports by name, in the order in which channels try them."""
    with table_lock:
        return _discover()[1]


def find(name: str) -> Driver:
    wanted = name.strip().lower()
    matches = [driver for driver in all_drivers() if driver.name == wanted]
    if not matches:
        raise DriverUnavailableError(_why_missing(wanted))
    return max(matches, key=lambda driver: driver.factory is not None)


def _why_missing(name: str) -> str:
    listed = _listed()
    if listed and name not in listed and name in importlib.metadata.entry_points(group=GROUP).names:
        return f"HALDEN_PLUGINS is {settings.read('HALDEN_PLUGINS')!r}, which leaves out {name!r}"
    names = ", ".join(sorted({driver.name for driver in all_drivers()})) or "none"
    loaded = "loaded under HALDEN_PLUGINS" if listed else "installed"
    if name in _OWN_DRIVERS:
        cure = "install halden" + ("-cpu" if name == "cpu" else f" with its extra {name!r}")
    else:
        cure = "name one of those, or no device at all to get the best GPU"
    return f"no plugin provides the driver {name!r} ({loaded}: {names}); {cure}"


def _listed() -> set[str]:
    """The entry points that `HALDEN_PLUGINS` names, if it is set."""
    return set(re.findall(r"[^,;\s]+", settings.read("HALDEN_PLUGINS").lower()))


@functools.cache
def _discover() -> tuple[list[Driver], dict[str, Transport]]:
    entries = importlib.metadata.entry_points(group=GROUP)
    installed, listed = {name.lower() for name in entries.names}, _listed()
    # One setting may serve machines with different GPUs, but a misspelt name should be noticed.
    if unknown := listed - installed - set(_OWN_DRIVERS):
        wrong, right = ", ".join(map(repr, sorted(unknown))), ", ".join(sorted(installed))
        log.warning("HALDEN_PLUGINS names %s, but the installed plugins are %s", wrong, right)
    plugins = [_load(entry) for entry in entries if entry.name.lower() in (listed or installed)]
    plugins.sort(key=lambda plugin: (plugin.origin.distribution, plugin.origin.name))
    rows = [plugin.origin for plugin in plugins if plugin.origin.problem is not None]
    offers = [(plugin.origin, factory) for plugin in plugins for factory in plugin.factories]
    # Of two that want one name, the distribution named for it wins, whatever the file system says.
    offers.sort(key=lambda offer: not _is_named_for(offer[0].distribution, offer[1].name))
    by_name: dict[str, Driver] = {}
    for origin, factory in offers:
        driver = Driver(factory.name, origin.distribution, origin.version)
        owner = by_name.setdefault(factory.name, driver)
        if owner is driver:
            driver.factory = factory
        else:
            driver.problem = _taken(f"the driver name {factory.name!r}", owner, driver)
        rows.append(driver)
    _attach_parts(plugins, by_name, rows)
    found = _collect_transports(plugins, rows)
    return sorted(rows, key=lambda driver: (driver.name, driver.factory is None)), found


def _attach_parts(plugins: list[_Plugin], by_name: dict[str, Driver], rows: list[Driver]) -> None:
    parts = [(plugin, part) for plugin in plugins for part in plugin.parts]

    def is_own(plugin: _Plugin, driver_name: str) -> bool:
        driver = by_name.get(driver_name)
        return driver is not None and any(f is driver.factory for f in plugin.factories)

    parts.sort(key=lambda item: not is_own(item[0], item[1][1]))
    for plugin, (kind, driver_name, name, factory) in parts:
        driver = by_name.get(driver_name)
        displaced = any(f.name == driver_name for f in plugin.factories)
        if driver is None or (displaced and not is_own(plugin, driver_name)):
            continue
        table = getattr(driver, kind)
        if name in table:
            what = f"the name {name!r} among the {kind.replace('_', ' ')} of {driver_name!r}"
            rows.append(attrs.evolve(plugin.origin, problem=_taken(what, None, plugin.origin)))
        elif kind == "libraries" and not is_own(plugin, driver_name):
            # It was installed to improve on what the driver came with.
            driver.libraries = {name: factory} | table
        else:
            table[name] = factory


def _collect_transports(plugins: list[_Plugin], rows: list[Driver]) -> dict[str, Transport]:
    found: dict[str, Transport] = {}
    # One that comes with a driver is made for that hardware, so it goes before a general one.
    for plugin in sorted(plugins, key=lambda plugin: not plugin.factories):
        for transport in plugin.transports:
            if transport.name in (*found, "portable", "mpi"):
                what = f"the transport name {transport.name!r}"
                rows.append(attrs.evolve(plugin.origin, problem=_taken(what, None, plugin.origin)))
            else:
                found[transport.name] = transport
    return found


def _load(entry: importlib.metadata.EntryPoint) -> _Plugin:
    package = entry.dist
    origin = Driver(entry.name, package.name if package else "", package.version if package else "")
    plugin = _Plugin(origin)
    try:
        module = entry.load()
        version = getattr(module, "API_VERSION", None)
        if version != API_VERSION:
            raise DriverUnavailableError(
                f"it is written for version {version} of the plugin interface, and this halden "
                f"has version {API_VERSION}"
            )
        # A manager each, so that an exception in one plugin's hook cannot cut another's short.
        manager = pluggy.PluginManager("halden")
        manager.add_hookspecs(hooks)
        manager.register(module, entry.name)
        manager.check_pending()
        hook, add = manager.hook, plugin.add_part
        hook.halden_register_device_factories(register=plugin.add_factory)
        hook.halden_register_allocators(register=functools.partial(add, "allocators"))
        hook.halden_register_command_buffers(register=functools.partial(add, "command_buffers"))
        hook.halden_register_transports(register=plugin.add_transport)
        hook.halden_register_libraries(register=plugin.add_library)
        if not (plugin.factories or plugin.parts or plugin.transports):
            raise DriverUnavailableError("it registered nothing; are its hooks marked @hookimpl?")
    except (Exception, SystemExit) as error:
        origin.cause = error
        origin.problem = (
            f"its plugin failed to load: {_describe(error)}; upgrade or uninstall "
            f"{origin.distribution}"
        )
        if isinstance(error, ImportError) and (error.name or "").startswith("halden."):
            origin.problem += ", or upgrade halden if the plugin is the newer of the two"
        return _Plugin(origin)
    return plugin


def _check_names(*names: object) -> None:
    for name in names:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(f"a name must be lower-case letters, digits and underscores: {name!r}")


def _is_named_for(distribution: str, driver: str) -> bool:
    return re.sub(r"[-_.]+", "_", distribution).lower() in (f"halden_{driver}", "halden_core")


def _taken(what: str, owner: Driver | None, loser: Driver) -> str:
    by = f" by {owner.distribution}" if owner else ""
    return f"{what} is already taken{by}; rename it or uninstall {loser.distribution}"


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, HalError) else f"{type(error).__name__}: {error}"

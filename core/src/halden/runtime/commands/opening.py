"""Listing drivers, and opening devices by URI."""

import re
import typing
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

from halden import backend, settings
from halden.backend.lapack import HostLapack
from halden.errors import DriverUnavailableError
from halden.records import DeviceInfo, DriverInfo, MemoryKind
from halden.runtime.base import fork, registry
from halden.runtime.base.device_state import DeviceState, opened
from halden.runtime.base.process import cleaner, releaser
from halden.runtime.memory.pool import Pool, pools_of
from halden.runtime.ordering.streams import Streams, streams_of

_URI = re.compile(r"([a-z][a-z0-9_]*)(?::([0-9]{1,6}))?(?:\?(.*))?")
_OPTIONS = ("allocator", "command_buffer", "libraries", "streams")
_DEFAULT_STREAMS, _MAX_STREAMS = 8, 128
_PREFERENCE = {"discrete": 0, "integrated": 1, "cpu": 2}
_SWITCHES = dict.fromkeys(("0", "off", "no", "false"), "none")
_SWITCHES |= dict.fromkeys(("1", "on", "yes", "true"), "all")
#: Factorisations have no kernels, so this comes last whatever libraries are chosen.
_LAPACK = registry.OfferedLibrary("lapack", HostLapack)
_T = TypeVar("_T")


class DeviceHandle:
    """The base of `Device`."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state
        state.public = self


DeviceLike: TypeAlias = str | DeviceHandle | DeviceInfo
#: Called with each device as it opens. The `api` folder attaches its `Device` this way.
on_open: list[Callable[[DeviceState], object]] = []

_by_uri: dict[str, DeviceState] = {}
_natives: dict[str, backend.Device] = {}
_default: list[DeviceState] = []
for _table in (_by_uri, _natives, _default):
    fork.in_child(_table.clear)


def drivers() -> list[DriverInfo]:
    """One record for each installed driver, and for each plugin that is broken."""
    return [driver.info() for driver in registry.all_drivers()]


def devices(driver: str | None = None) -> list[DeviceInfo]:
    """The devices of one driver, or of all that are available."""
    return list(each_device() if driver is None else registry.find(driver).devices())


def each_device() -> Iterator[DeviceInfo]:
    """Lazily, so that looking for the host starts no GPU's driver."""
    for driver in registry.all_drivers():
        try:
            yield from driver.devices()
        except DriverUnavailableError:
            continue  # `drivers` gives the reason.


def open_device(uri: DeviceLike) -> DeviceState:
    if isinstance(uri, DeviceHandle):
        return uri._state
    if isinstance(uri, DeviceInfo):
        uri = uri.uri
    if not isinstance(uri, str):
        raise TypeError(f"expected a device, or a URI such as 'cpu:0', not {uri!r}")
    found = _by_uri.get(uri)
    if found is None:
        with registry.table_lock:
            found = _by_uri[uri] = _open(uri)
    return found


def default_device() -> DeviceState:
    """Chosen once: `HALDEN_DEVICE`, else the best hardware GPU, else the CPU."""
    if not _default:
        uri = settings.read("HALDEN_DEVICE")
        try:
            _default.append(open_device(uri or _best()))
        except (DriverUnavailableError, ValueError) as error:
            if uri and not str(error).startswith("HALDEN_"):
                error.args = (f"HALDEN_DEVICE is {uri!r}: {error}",)
            raise
    return _default[0]


def _best() -> DeviceInfo:
    usable = [info for info in devices() if info.kind in _PREFERENCE]
    if not usable:
        # The CPU is the last resort, so what keeps it away is the first thing to mend.
        try:
            registry.find("cpu").devices()
            cause = "the driver 'cpu' has none that can be the default"
        except DriverUnavailableError as error:
            cause = str(error)
        others = [f"\n  {d.name}: {d.reason}" for d in drivers() if d.reason and d.name != "cpu"]
        raise DriverUnavailableError(f"no device is available: {cause}{''.join(others)}")
    # Of two drivers for one GPU, the vendor's own declares more.
    return min(usable, key=lambda i: (_PREFERENCE[i.kind], -len(i.features), -i.limits.memory))


def _open(uri: str) -> DeviceState:
    name, ordinal, options = _parse(uri)
    driver = registry.find(name)
    driver.devices()
    factory = driver.require()
    defaults = {
        "allocator": factory.default_allocator,
        "command_buffer": factory.default_command_buffer,
        "libraries": _libraries(settings.read("HALDEN_LIBRARIES") or "all", "HALDEN_LIBRARIES"),
        "streams": str(_DEFAULT_STREAMS),
    }
    chosen = defaults | options
    chosen["libraries"] = _libraries(chosen["libraries"], "libraries")
    make_allocator = _pick(driver.allocators, "allocator", chosen, name)
    command_buffers = _pick(driver.command_buffers, "command_buffer", chosen, name)
    streams = chosen["streams"]
    if not (re.fullmatch("[1-9][0-9]{0,2}", streams) and int(streams) <= _MAX_STREAMS):
        raise ValueError(f"streams must be from 1 to {_MAX_STREAMS}, not {streams!r}")

    plain = f"{name}:{ordinal}"
    query = "&".join(f"{key}={chosen[key]}" for key in _OPTIONS if chosen[key] != defaults[key])
    canonical = f"{plain}?{query}" if query else plain
    if canonical not in _by_uri:
        releaser.start()
        cleaner.start()
        if plain not in _natives:
            _natives[plain] = factory.open(factory.describe(ordinal))
        native = _natives[plain]
        limit = _read_size("HALDEN_MEMORY_LIMIT", native.info.limits.memory)
        heap_size = _read_size("HALDEN_HEAP_SIZE", native.info.limits.memory)
        state = DeviceState(canonical, driver, native, make_allocator(native), command_buffers)
        state.heap_size = heap_size
        wanted = (
            driver.libraries if chosen["libraries"] == "all" else chosen["libraries"].split(",")
        )
        state.libraries = [*(v for k, v in driver.libraries.items() if k in wanted), _LAPACK]
        streams_of[state] = Streams(state, int(streams))
        pools = pools_of[state] = {kind: Pool(state, kind) for kind in typing.get_args(MemoryKind)}
        if limit is not None:
            pools["device"].set_limit(limit)
        for listener in on_open:
            listener(state)
        opened.append(state)
        _by_uri[canonical] = state
    return _by_uri[canonical]


def _libraries(text: str, setting: str) -> str:
    """A choice of libraries as URIs spell it: "all", "none", or names of any driver's."""
    names = sorted(set(re.findall(r"[^,;\s]+", text.lower())))
    if len(names) == 1 and (switch := _SWITCHES.get(names[0], names[0])) in ("all", "none"):
        return switch
    known = {name for driver in registry.all_drivers() for name in driver.libraries}
    # One setting may serve machines with different GPUs, but a misspelt name must be noticed.
    if not names or not known.union(registry.OWN_LIBRARIES).issuperset(names):
        raise ValueError(
            f"{setting} is {text!r}, but must be 'all', 'none' or some of "
            f"{', '.join(sorted(known)) or 'the installed libraries'}"
        )
    return ",".join(names)


def _read_size(name: str, total: int) -> int | None:
    text = settings.read(name)
    size = settings.parse_size(text, name, total) if text else None
    if size is not None and size <= 100:
        raise ValueError(
            f"{name} is {text!r}, which is {size} bytes; give a unit, as in '8GiB' or '80%', "
            "or leave it unset"
        )
    return size


def _parse(uri: str) -> tuple[str, int, dict[str, str]]:
    match = _URI.fullmatch(uri.strip().lower())
    if match is None:
        raise ValueError(
            f"{uri!r} is not a device URI; those look like 'cpu', 'cuda:1' or "
            "'cuda:0?command_buffer=stream'"
        )
    options: dict[str, str] = {}
    for pair in match[3].split("&") if match[3] else ():
        key, _, value = pair.partition("=")
        if key not in _OPTIONS or key in options:
            raise ValueError(
                f"{uri!r} has an unknown or repeated option {key!r}; use {', '.join(_OPTIONS)}"
            )
        options[key] = value
    return match[1], int(match[2] or 0), options


def _pick(table: dict[str, _T], option: str, chosen: dict[str, str], driver: str) -> _T:
    if chosen[option] not in table:
        raise ValueError(
            f"the driver {driver!r} has no {option} {chosen[option]!r}; "
            f"it has {', '.join(map(repr, table)) or 'none'}"
        )
    return table[chosen[option]]

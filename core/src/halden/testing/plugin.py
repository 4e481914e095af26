"""The pytest plugin behind the conformance suite: the `device` fixture and its markers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from urllib.parse import parse_qs

import pytest

import halden as hal
from halden import backend
from halden.backend.libraries import ROUTINES

_SUITE = Path(__file__).with_name("conformance")
_UNDECLARED = "undeclared: "
_URIS = pytest.StashKey[list[str]]()
_MARKERS = (
    "needs(*features): skip on a device that does not declare each hal.Feature",
    "large(nbytes): skip on a device whose limits do not allow an allocation of this size",
    "each_command_buffer: run once for each of the driver's command buffer implementations",
    "each_routine: run once for each `routine` of each library, on a device with no other library",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("halden").addoption(
        "--device",
        action="append",
        dest="halden_devices",
        metavar="URI",
        help="a device to test; may be repeated (default: the current device)",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    try:
        uris = config.getoption("halden_devices") or [hal.device().uri]
        for uri in uris:
            hal.device(uri)
    except (hal.HalError, ValueError) as error:
        raise pytest.UsageError(str(error)) from error
    config.stash[_URIS] = uris


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"device: {uri} ({hal.device(uri).info.name})" for uri in config.stash[_URIS]]


def _with_each_command_buffer(uri: str) -> list[str]:
    _, _, query = uri.partition("?")
    if "command_buffer" in parse_qs(query):
        return [uri]
    name = hal.device(uri).info.driver
    driver = next(driver for driver in hal.drivers() if driver.name == name)
    separator = "&" if query else "?"
    return [f"{uri}{separator}command_buffer={kind}" for kind in driver.command_buffers]


def _with_each_routine(uri: str) -> Iterator[tuple[str, str]]:
    plain, _, query = uri.partition("?")
    options = [option for option in query.split("&") if option and "libraries=" not in option]
    for routine in ROUTINES:
        for name in hal.device(uri).libraries(routine):
            choice = "none" if name == "lapack" else name  # The core's own comes with any choice.
            yield f"{plain}?{'&'.join([*options, f'libraries={choice}'])}", routine


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "device_uri" not in metafunc.fixturenames:
        return
    uris = metafunc.config.stash[_URIS]
    if metafunc.definition.get_closest_marker("each_routine"):
        pairs = [pair for uri in uris for pair in _with_each_routine(uri)]
        metafunc.parametrize(("device_uri", "routine"), pairs)
        return
    if metafunc.definition.get_closest_marker("each_command_buffer"):
        uris = [variant for uri in uris for variant in _with_each_command_buffer(uri)]
    metafunc.parametrize("device_uri", uris)


def _undeclared(item: pytest.Item, device: hal.Device) -> str | None:
    for marker in item.iter_markers("needs"):
        for feature in marker.args:
            if feature not in device.features:
                return f"{device.info.uri} lacks Feature.{feature.name}"
    for marker in item.iter_markers("large"):
        (nbytes,) = marker.args
        if nbytes > min(device.limits.max_allocation, device.limits.memory):
            return f"{device.info.uri} cannot allocate {nbytes / 2**20:,.0f} MiB"
    return None


@pytest.fixture
def device(device_uri: str, request: pytest.FixtureRequest) -> Iterator[hal.Device]:
    """The device under test, made current with a new queue that must end without an error."""
    device = hal.device(device_uri)
    if reason := _undeclared(request.node, device):
        pytest.skip(_UNDECLARED + reason)
    queue = device.queue()
    with hal.use(queue):
        yield device
    queue.synchronize(timeout=60)


@functools.cache
def _sample_of(device: backend.Device) -> tuple[bytes, hal.Export] | None:
    return device.sample_executable()


@pytest.fixture
def sample_executable(device: hal.Device) -> tuple[bytes, hal.Export]:
    """The binary and the export that the backend supplies for tests of `dispatch`."""
    if hal.Feature.EXECUTABLES not in device.features:
        pytest.skip(f"{_UNDECLARED}{device.info.uri} lacks Feature.EXECUTABLES")
    return _sample_of(device.backend) or pytest.skip(
        f"{_UNDECLARED}{device.info.uri} lacks Device.sample_executable"
    )


def _skip_reason(report: pytest.TestReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return text.removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    # The suite also runs where the optional `ml_dtypes` is not installed.
    excused = _skip_reason(report).startswith((_UNDECLARED, "could not import 'ml_dtypes'"))
    if report.skipped and not excused and item.path.is_relative_to(_SUITE):
        report.outcome = "failed"
        report.longrepr = f"only an undeclared capability skips a test: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reasons = Counter(map(_skip_reason, terminalreporter.stats.get("skipped", ())))
    undeclared = sorted(reason for reason in reasons if reason.startswith(_UNDECLARED))
    if undeclared:
        terminalreporter.section("capabilities that the device does not declare")
    for reason in undeclared:
        terminalreporter.line(f"{reason.removeprefix(_UNDECLARED)}: {reasons[reason]} skipped")

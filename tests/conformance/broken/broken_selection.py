"""A pytest plugin that runs only each fault's own test, on it and on the backend without it."""

import sys

import pytest
from broken_faults import FAULTS

from halden.testing import plugin

#: These face the whole of `busy_work`. The others, which would each take as long, face a part.
IN_FULL = {"blocking_execute", "endless_wait", "small_timer"}


def pytest_addoption(parser):
    parser.addoption("--fault", action="append", dest="faults", help="default: all of them")


def faults_for(function, config):
    chosen = config.getoption("faults") or FAULTS
    return [name for name in chosen if FAULTS[name].get("test") == function.__name__]


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    faults = faults_for(metafunc.function, metafunc.config)
    sound = sorted({f"sound_{FAULTS[name]['base']}" for name in faults})
    metafunc.config.stash[plugin._URIS] = sound + faults


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        given, faults = item.callspec.params, faults_for(item.function, config)
        if not faults or (item.cls and item.cls.__name__ != "TestOnAQueue"):
            return False
        driver = given["device_uri"].partition("?")[0]
        names = [driver] if driver in faults else faults
        return any(FAULTS[name]["case"].items() <= given.items() for name in names)

    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def impatience(device_uri, request, monkeypatch):
    """A fault that shows as something that never happens need not be waited for as long."""
    if not device_uri.startswith("sound_") and device_uri not in IN_FULL:
        conftest = sys.modules["halden.testing.conformance.conftest"]
        monkeypatch.setattr(conftest, "_LONG_SECONDS", 0.025)
        monkeypatch.setattr(conftest, "_LONG_ATTEMPTS", 2)
    if device_uri == "lazy_stream":
        monkeypatch.setattr(request.module, "PATIENCE", 0.3)

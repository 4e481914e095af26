"""A pytest plugin that runs only each fault's own test, on it and on the backend without it."""

import pytest
from broken_faults import FAULTS

from halden.testing import plugin


def drivers_for(test, config):
    chosen = config.getoption("faults") or FAULTS
    return [name for name in chosen if FAULTS[name].get("test") == test]


def pytest_addoption(parser):
    parser.addoption("--fault", action="append", dest="faults", help="default: all of them")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    faults = drivers_for(metafunc.function.__name__, metafunc.config)
    sound = sorted({f"sound_{FAULTS[name]['base']}" for name in faults})
    metafunc.config.stash[plugin._URIS] = sound + faults


def pytest_collection_modifyitems(items):
    def wanted(item):
        driver = item.callspec.params["device_uri"]
        if not isinstance(driver, str) or getattr(item.cls, "__name__", "") not in (
            "",
            "TestOnAQueue",
        ):
            return False
        cases = FAULTS[driver.partition("?")[0]].get("case", {})
        return cases.items() <= item.callspec.params.items()

    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True)
def impatience(device_uri, request, monkeypatch):
    """This fault shows only as work that never happens."""
    if device_uri == "lazy_stream":
        monkeypatch.setattr(request.module, "PATIENCE", 0.3)

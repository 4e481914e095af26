"""Where AMD has no bindings, the plugin still imports, and says why it cannot be used."""

import pytest

SOURCE = """
    import importlib, os, pkgutil, platform, sys
    import halden as hal, halden.backend.streams, msgpack

    sys.platform, machine = sys.argv[1:]
    platform.machine = lambda: machine
    sys.modules["rocm"] = None
    if sys.platform == "win32":
        del os.RTLD_NOLOAD, os.register_at_fork, os.fork
        sys.modules.update(fcntl=None, resource=None)

    import halden_hip

    for module in pkgutil.iter_modules(halden_hip.__path__, "halden_hip."):
        importlib.import_module(module.name)
    (driver,) = [driver for driver in hal.drivers() if driver.name == "hip"]
    print(driver.available, driver.reason)
"""


@pytest.mark.parametrize(("system", "machine"), [("win32", "AMD64"), ("darwin", "arm64")])
def test_driver_is_an_unavailable_row(run_child, system, machine):
    row = run_child(SOURCE, system, machine, env={"HALDEN_PLUGINS": "hip"}).stdout
    assert row.startswith("False ")
    assert f"only for x86-64 Linux, not {machine} {system}; use halden's Vulkan backend" in row

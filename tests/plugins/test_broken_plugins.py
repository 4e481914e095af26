"""A broken plugin is a row with a reason. It harms no other, and nothing stands in for it."""

import json
import sys

import pytest

HEADER = """
from halden.backend import *
from halden.testing.mock import MockDriver
API_VERSION = 1
"""


def driver(name, body=""):
    return f"""{HEADER}
from halden.testing.mock.allocator import MockAllocator

class Driver(MockDriver):
    name = {name!r}
    default_command_buffer = "replay"
    {body}

@hookimpl
def halden_register_device_factories(register):
    register(Driver())

@hookimpl
def halden_register_allocators(register):
    register({name!r}, "pooled", MockAllocator)

@hookimpl
def halden_register_command_buffers(register):
    register({name!r}, "replay", ReplayCommandBuffer)
"""


def hook(name, parameter, statement):
    return f"{HEADER}\n@hookimpl\ndef halden_register_{name}({parameter}):\n    {statement}\n"


#: Each plugin's source, and what its reason must mention.
BROKEN = {
    "raises": ("raise RuntimeError('no licence file')", "no licence file"),
    "exits": ("import sys; sys.exit(7)", "SystemExit"),
    "absent": (None, "halden_absent"),
    "needy": ("import vendor_sdk", "vendor_sdk"),
    "garbled": ("def broken(:", "SyntaxError"),
    "newer": (driver("newer") + "API_VERSION = 99", "99"),
    "unversioned": (driver("unversioned") + "del API_VERSION", "version None"),
    "signature": (hook("device_factories", "registry", "pass"), "registry"),
    "misspelt": (hook("device_factory", "register", "pass"), "halden_register_device_factory"),
    "hookraises": (hook("device_factories", "register", "1 / 0"), "division by zero"),
    "hookexits": (hook("device_factories", "register", "raise SystemExit(3)"), "SystemExit"),
    "nonsense": (hook("device_factories", "register", "register(42)"), "DeviceFactory"),
    "copycat": (driver("cpu"), "cpu"),
    "listing": (driver("listing", "def devices(self): raise OSError('bus error')"), "bus error"),
    "listexits": (driver("listexits", "def devices(self): raise SystemExit(3)"), "SystemExit"),
    "empty": (driver("empty", "def devices(self): return []"), "no device"),
}

PROGRAM = """
import json, sys
import attrs
import halden as hal

@hal.kernel
def count(x):
    x[hal.global_id(0)] = hal.global_id(0)

loaded_early = [name for name in sys.modules if name.startswith("halden_")]
results, errors = {}, {}
for uri in ("cpu", "healthy"):
    with hal.use(uri):
        x = hal.empty(3, "int32")
        count(x, over=3)
        results[uri] = [x.device.info.kind, x.numpy().tolist()]
for name in sys.argv[1:]:
    try:
        hal.device(name)
    except hal.DriverUnavailableError as error:
        errors[name] = str(error)
print(json.dumps({
    "loaded_early": loaded_early,
    "results": results,
    "errors": errors,
    "rows": [attrs.asdict(driver) for driver in hal.drivers()],
}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, write_plugin):
    folder = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        write_plugin(folder, name, source)
    write_plugin(folder, "healthy", driver("healthy"))
    write_plugin(folder, "alias", "raise RuntimeError('a second cpu')", entry_point="cpu")
    return folder


@pytest.fixture(scope="module")
def report(site, run_command):
    (site / "program.py").write_text(PROGRAM)
    return json.loads(run_command(sys.executable, site / "program.py", *BROKEN).stdout)


def test_import_and_decoration_load_no_plugin(report):
    assert report["loaded_early"] == []


def test_healthy_drivers_work_beside_broken_ones(report):
    assert report["results"] == {"cpu": ["cpu", [0, 1, 2]], "healthy": ["software", [0, 1, 2]]}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_is_a_row_with_its_cause(report, name):
    (row,) = [row for row in report["rows"] if row["distribution"] == f"halden-{name}"]
    assert (row["available"], row["version"]) == (False, "1.2")
    assert BROKEN[name][1] in row["reason"]


@pytest.mark.parametrize("name", [name for name in BROKEN if name != "copycat"])
def test_asking_for_a_broken_plugin_gives_its_cause(report, name):
    assert BROKEN[name][1] in report["errors"][name]


def test_a_repeated_entry_point_name_is_reported(report):
    (row,) = [row for row in report["rows"] if row["distribution"] == "halden-alias"]
    assert not row["available"]


def test_a_broken_default_device_does_not_fall_back(site, run_child):
    env = {"PYTHONPATH": site, "HALDEN_DEVICE": "raises"}
    result = run_child("import halden as hal; hal.zeros(1, 'int32')", env=env, check=False)
    assert "DriverUnavailableError" in result.stderr
    assert "no licence file" in result.stderr


def test_info_lists_every_broken_plugin(site, run_command):
    env = {"PYTHONPATH": site, "COLUMNS": "1000"}
    output = run_command(sys.executable, "-m", "halden", "info", env=env).stdout
    for name, (_, cause) in BROKEN.items():
        assert f"halden-{name} 1.2" in output
        assert cause in output


def test_a_plugin_left_out_of_the_list_is_never_imported(tmp_path, write_plugin, run_child):
    write_plugin(tmp_path, "crashes", "import os; os.abort()")
    source = "import halden as hal; print(*[row.name for row in hal.drivers() if row.available])"
    assert run_child(source, env={"HALDEN_PLUGINS": "cpu"}).stdout == "cpu\n"

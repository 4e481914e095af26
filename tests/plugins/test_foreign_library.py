"""A separate package adds a routine to other people's drivers, and one setting turns it off."""

import json
import sys

import numpy as np
import pytest

PLUGIN = """
import numpy as np

from halden.backend import DriverUnavailableError, hookimpl
from halden.backend.libraries import HostPlan, Library

API_VERSION = 1


class Exact(Library):
    @classmethod
    def describe(cls):
        return "1.0 at /opt/exact"

    def matmul(self, out, a, b):
        if out.dtype == np.int32:
            return HostPlan(lambda out, a, b: np.matmul(a, b, out=out))


class Absent(Exact):
    @classmethod
    def describe(cls):
        raise DriverUnavailableError("libabsent.so was not found; install absent")


@hookimpl
def halden_register_libraries(register):
    for driver in "cpu", "mock", "not_installed":
        register(driver, "exact", Exact)
    register("cpu", "absent", Absent)
"""
PROGRAM = """
import sys
import numpy as np
import halden as hal
from halden.testing.trace_file import TraceFile

for uri in sys.argv[1:]:
    with hal.use(uri), hal.trace("trace.json") as trace:
        for dtype in "int32", "float32":
            a = np.arange(400, dtype=dtype).reshape(2, 200) % 9
            assert (hal.array(a) @ hal.array(a).T).tolist() == (a @ a.T).tolist()
    print(",".join(each.name for each in TraceFile(trace.path).find(category="library")) or "-")
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory, write_plugin):
    folder = tmp_path_factory.mktemp("site")
    write_plugin(folder, "exact", PLUGIN)
    return {"PYTHONPATH": folder, "HALDEN_PLUGINS": "cpu,mock,exact", "HALDEN_LIBRARIES": None}


def test_it_is_asked_first_and_what_it_declines_goes_on(env, run_child):
    uris = "cpu", "mock", "cpu?libraries=none", "cpu?libraries=numpy,cublas"
    ran = run_child(PROGRAM, *uris, env=env).stdout.split()
    assert ran == ["exact.matmul,numpy.matmul", "exact.matmul", "-", "numpy.matmul"]


@pytest.mark.parametrize(("setting", "ran"), [(" Off", "-"), ("exact; cufft", "exact.matmul")])
def test_the_variable_chooses_unless_the_uri_does(env, run_child, setting, ran):
    done = run_child(PROGRAM, "cpu", "cpu?libraries=all", env=env | {"HALDEN_LIBRARIES": setting})
    assert done.stdout.split() == [ran, "exact.matmul,numpy.matmul"]


def test_a_misspelt_name_is_refused(env, run_child):
    done = run_child(PROGRAM, "cpu", env=env | {"HALDEN_LIBRARIES": "exakt"}, check=False)
    assert "HALDEN_LIBRARIES is 'exakt', but must be" in done.stderr
    assert "exact, numpy" in done.stderr


def test_info_shows_what_was_found_and_what_was_not(env, run_command):
    report = json.loads(
        run_command(sys.executable, "-m", "halden", "info", "--json", env=env).stdout
    )
    cpu = next(driver for driver in report["drivers"] if driver["name"] == "cpu")
    assert cpu["libraries"]["exact"] == "1.0 at /opt/exact"
    assert cpu["libraries"]["numpy"].startswith(f"{np.__version__} at {np.__path__[0]}")
    assert cpu["missing_libraries"] == {"absent": "libabsent.so was not found; install absent"}


@pytest.mark.parametrize("fault", ["", "np.matmul(a, b + 1, out=out)"])
def test_the_suite_runs_its_routine(env, run_command, tmp_path, write_plugin, fault):
    write_plugin(
        tmp_path, "exact", PLUGIN.replace("np.matmul(a, b, out=out)", fault) if fault else PLUGIN
    )
    check = [sys.executable, "-m", "halden", "check", "cpu", "-q", "-k", "exact-matmul"]
    done = run_command(*check, env=env | {"PYTHONPATH": tmp_path}, check=False)
    assert ("1 failed" if fault else "1 passed") in done.stdout

"""Fixtures for all of the repository's tests."""

import contextlib
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap

import pytest

import halden as hal

IN_CI = os.environ.get("CI") == "true"
#: Drivers that need no hardware, so CI can always install what they need.
INSTALLABLE_DRIVERS = {"cpu", "mock", "vulkan"}
_ordinals = itertools.count(1000)


def pytest_configure(config):
    """Gives the run, with its workers and children, a compile cache of its own."""
    if hasattr(config, "workerinput"):
        return
    cache = tempfile.TemporaryDirectory(prefix="halden-cache-", ignore_cleanup_errors=True)
    environment = pytest.MonkeyPatch()
    environment.setenv("HALDEN_CACHE_DIR", cache.name)
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)


def pytest_collection_finish():
    """Spares every later garbage collection the modules and the tests, which stay to the end."""
    gc.collect()
    gc.freeze()


def missing(reason, installable=True):
    if IN_CI and installable:
        pytest.fail(f"required in CI: {reason}", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def require_driver():
    """`require_driver(name)` gives the driver's record, or skips with its reason."""

    def require(name):
        driver = next((driver for driver in hal.drivers() if driver.name == name), None)
        if driver is None or not driver.available:
            reason = driver.reason if driver else "its plugin is not installed"
            missing(f"{name} is unavailable: {reason}", name in INSTALLABLE_DRIVERS)
        return driver

    return require


@pytest.fixture(scope="session")
def require_program():
    """`require_program(name)` gives the path of a program that CI installs, or skips."""

    def require(name):
        search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        return shutil.which(name, path=search) or missing(f"{name} is not installed")

    return require


@pytest.fixture(scope="session")
def run_command():
    """`run_command(*argv, timeout=100, env=None, cwd=None, check=True)` runs a program.

    It gives the `CompletedProcess`, with text output. `env` is added to the environment, where
    None removes a name. The test fails at the deadline and, with `check`, on an exit code.
    """

    def run(*argv, timeout=100, env=None, cwd=None, check=True):
        argv = [str(word) for word in argv]
        merged = {**os.environ, **(env or {})}
        with subprocess.Popen(
            argv,
            cwd=cwd,
            env={name: str(value) for name, value in merged.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
                problem = f"exit code {process.returncode}" if check and process.returncode else ""
            except BaseException as error:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                stdout, stderr = process.communicate()
                problem = f"still running after {timeout} s"
        if problem:
            pytest.fail(f"{' '.join(argv)}: {problem}\n{stdout}\n{stderr}", pytrace=False)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def run_child(run_command, tmp_path):
    """`run_child(source, *args, **options)` runs Python source from a file, like `run_command`."""
    numbers = itertools.count()

    def run(source, *args, **options):
        script = tmp_path / f"child_{next(numbers)}.py"
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        return run_command(sys.executable, script, *args, **{"cwd": tmp_path, **options})

    return run


@pytest.fixture
def new_mock():
    """Opens mock devices that no other test has used, and checks that no rule was broken."""
    opened = []

    def make(options=""):
        opened.append(hal.device(f"mock:{next(_ordinals)}{options}"))
        return opened[-1]

    yield make
    assert [device.backend.monitor.violations for device in opened] == [[]] * len(opened)


@pytest.fixture
def mock(new_mock):
    with hal.use(new_mock()) as device:
        yield device

"""A separate package adds an allocator to the CPU driver, and a URI selects it."""

import signal
import sys
from pathlib import Path

import pytest

OVERRUN = """
import resource, sys
import halden as hal

@hal.kernel(checked=False)
def peek(out, x, index):
    out[0] = x[index]

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with hal.use(sys.argv[1]):
    out, x = hal.zeros(1, "int32"), hal.full(16, 7, "int32")
    for index in (15, 16):
        peek(out, x, index, over=1)
        print(out.numpy()[0], flush=True)
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory, run_command):
    site = tmp_path_factory.mktemp("site")
    project = Path(__file__).with_name("guard_pages")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run_command(*install, "--target", site, project)
    return {"PYTHONPATH": site}


def test_the_uri_selects_the_allocator(env, run_child):
    guarded = run_child(OVERRUN, "cpu:0?allocator=guard", env=env, check=False)
    assert guarded.stdout == "7\n"
    assert -guarded.returncode in (signal.SIGSEGV, signal.SIGBUS)
    assert len(run_child(OVERRUN, "cpu:0", env=env).stdout.split()) == 2


def test_an_unknown_allocator_is_refused_with_the_choices(env, run_child):
    result = run_child(OVERRUN, "cpu:0?allocator=gaurd", env=env, check=False)
    error = result.stderr.splitlines()[-1]
    assert "gaurd" in error
    assert "guard" in error


def test_it_passes_the_suite_for_memory(env, run_command):
    check = [sys.executable, "-m", "halden", "check", "cpu?allocator=guard", "-q"]
    output = run_command(*check, "-k", "test_buffers or test_transfers", env=env).stdout
    assert " passed" in output

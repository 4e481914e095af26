"""Plugins written for the first backend interface run unchanged under the present core."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMIT = "1bc11049f3497431cf382caa75eb16e36760b88a"
#: The parts of the suite about the interface, and some of what the language has gained since. The
#: rest is mostly about generated code, and slow.
PARTS = "allocators buffers command_buffers dispatches events launches queues streams transfers"
PARTS += " kernel_arguments kernel_random kernel_values numpy"
SELECTION = " or ".join(f"test_{part}.py" for part in PARTS.split())
#: Lavapipe compiles much faster with narrow subgroups, and without its optimiser.
QUICK = {"LP_NATIVE_VECTOR_WIDTH": 128, "GALLIVM_PERF": "nopt"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_an_old_plugin_conforms(name, run_command, require_driver, require_program, tmp_path):
    require_driver(name)
    git = [require_program("git"), "-C", ROOT]
    if run_command(*git, "cat-file", "-e", COMMIT, check=False).returncode:
        pytest.skip(f"the old plugins are in commit {COMMIT[:7]}, which this clone lacks")
    run_command(*git, "archive", "-o", tmp_path / "old.zip", f"{COMMIT}:plugins/{name}/src")
    old = tmp_path / "old"
    with zipfile.ZipFile(tmp_path / "old.zip") as archive:
        archive.extractall(old)
    # An editable installation puts itself before PYTHONPATH, but this file runs later still.
    (old / "sitecustomize.py").write_text(f"import sys; sys.path.insert(0, {str(old)!r})\n")

    def python(*arguments):
        env = {"PYTHONPATH": os.pathsep.join([str(old), os.environ.get("PYTHONPATH", "")]), **QUICK}
        return run_command(sys.executable, *arguments, cwd=tmp_path, env=env, timeout=850).stdout

    loaded = python("-c", f"import halden_{name} as plugin; print(plugin.__file__)")
    assert Path(loaded.strip()).is_relative_to(old)
    output = python("-m", "halden", "check", name, "-q", "-k", SELECTION)
    assert int(re.search(r"(\d+) passed", output)[1]) > 100
    assert re.search(rf"{name}:0 lacks Device.sample_executable: \d+ skipped", output)

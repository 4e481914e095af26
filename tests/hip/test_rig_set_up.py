"""What the rig says where it cannot be set up."""

import platform
import sys
from pathlib import Path

import pytest

RIG = Path(__file__).parent / "rig"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the machine is refused first")
def test_missing_micromamba_is_named(run_command, tmp_path):
    environment = {"PATH": tmp_path, "HIP_RIG_DIR": tmp_path}
    result = run_command(sys.executable, RIG / "run.py", env=environment, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("HIP rig: micromamba is needed")


def test_another_machine_is_named(run_child):
    source = """
        import platform, sys
        platform.machine = lambda: "aarch64"
        sys.path.insert(0, sys.argv[1])
        import run
        run.main()
    """
    result = run_child(source, RIG, check=False)
    assert result.returncode == 1
    assert "only for x86-64 Linux, and this machine is aarch64" in result.stderr

"""halden can join an environment of PyTorch, CuPy or Numba, and changes none of its packages."""

import sys

import pytest

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def resolve(run_command, tmp_path, wheels):
    """The pins that satisfy some requirements on x86-64 Linux. Only metadata is fetched."""

    def resolve(*requirements):
        (tmp_path / "wanted.txt").write_text("\n".join(requirements))
        command = [sys.executable, "-m", "uv", "pip", "compile", "wanted.txt", "--no-annotate"]
        command += ["--no-header", "--python-platform", "x86_64-manylinux_2_34"]
        command += ["--python", sys.executable, "--python-version", "3.12"]
        command += ["--find-links", wheels["halden"].parent]
        return set(run_command(*command, cwd=tmp_path, timeout=500).stdout.split())

    return resolve


@pytest.mark.parametrize(
    ("extra", "neighbours", "vendor_additions"),
    [
        ("cuda12", ["torch==2.10.0", "cupy-cuda12x", "numba==0.65.*"], []),
        ("cuda12", ["torch==2.6.0"], ["cuda-bindings==12", "cuda-pathfinder==1"]),
        ("cuda", ["torch==2.11.0", "cupy-cuda13x"], []),
        ("cuda-libraries", ["torch==2.11.0", "cupy-cuda13x"], ["cuda-core==1"]),
        ("cuda12-libraries", ["torch==2.10.0"], ["cuda-core==1"]),
        ("all", ["torch==2.10.0"], ["nvidia-cuda-nvrtc==13"]),
    ],
)
def test_it_resolves_beside(resolve, projects, extra, neighbours, vendor_additions):
    before = resolve(*neighbours)
    added = resolve(*before, f"halden[{extra}]=={projects['halden']['version']}") - before
    majors = [pin.partition(".")[0] for pin in added if pin.startswith(("cuda", "nvidia"))]
    assert sorted(majors) == vendor_additions

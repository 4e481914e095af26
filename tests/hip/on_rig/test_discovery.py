"""Finding the runtime, and what is said when that fails."""

import json
import os
from pathlib import Path

import pytest

import halden as hal

REPORT = """
    import json
    import halden as hal
    (driver,) = [driver for driver in hal.drivers() if driver.name == "hip"]
    print(json.dumps([driver.reason, dict(driver.libraries)]))
"""


@pytest.fixture
def discover(run_child):
    def run(prefix="", **environment):
        result = run_child(prefix + REPORT, env={"HALDEN_PLUGINS": "hip", **environment})
        assert result.stderr == ""
        return json.loads(result.stdout)

    return run


def test_devices_describe_themselves():
    found = [(d.uri, d.name, d.target, d.limits.subgroup_size) for d in hal.devices("hip")]
    assert found == [
        ("hip:0", "Simulated gfx90a", "gfx90a", 64),
        ("hip:1", "Simulated gfx1100", "gfx1100", 32),
    ]
    limits = hal.device("hip:1").limits
    assert (limits.memory, limits.shared_memory, limits.max_group_items) == (8 << 30, 65520, 1024)


def test_importing_the_plugin_loads_nothing_of_amds(run_child):
    run_child("""
        import sys, halden_hip
        assert not [name for name in sys.modules if name.startswith(("rocm", "msgpack"))]
        assert "libamdhip64" not in open("/proc/self/maps").read()
    """)


def test_no_runtime(discover, tmp_path):
    if Path("/opt/rocm").exists():
        pytest.skip("this machine has a ROCm of its own")
    reason, libraries = discover(ROCM_PATH=tmp_path)
    assert f"{tmp_path}/lib/libamdhip64.so.6" in reason
    assert "install ROCm 6.3 or newer" in reason
    assert libraries == {}


def test_no_gpu_under_amds_own_hsa_runtime(discover):
    if Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD GPU")
    reason, libraries = discover(ROCM_PATH=os.environ["HIP_RIG_RUNTIME"])
    assert "found no GPU; there is no /dev/kfd" in reason
    assert libraries["amdhip64"].startswith("6.3 at ")


def test_hidden_gpus(discover):
    assert "HIP_VISIBLE_DEVICES='7' may hide it" in discover(HIP_VISIBLE_DEVICES="7")[0]


@pytest.mark.parametrize(("number", "version"), [(50221153, "5.2"), (60241134, "6.2")])
def test_old_runtime(discover, run_command, tmp_path, number, version):
    (tmp_path / "lib").mkdir()
    (tmp_path / "old.c").write_text(
        f"int hipRuntimeGetVersion(int* version) {{ *version = {number}; return 0; }}"
    )
    library = f"lib/libamdhip64.so.{version[0]}"
    run_command("g++", "-xc", "-shared", "old.c", "-o", library, cwd=tmp_path)
    assert f"too old ({version} at {tmp_path / library})" in discover(ROCM_PATH=tmp_path)[0]


def test_old_cpp_library_comes_with_its_cure(discover, run_command, tmp_path):
    """The runtime asks for a symbol version that the loaded C++ library lacks."""
    (tmp_path / "lib").mkdir()
    (tmp_path / "new.c").write_text("int feature;")
    (tmp_path / "new.map").write_text("CXXABI_9.9 { feature; };")
    (tmp_path / "hip.c").write_text("extern int feature; int* use = &feature;")
    build = "g++", "-xc", "-shared", "-fPIC", "-nostdlib"
    options = "-Wl,-soname,libstdc++.so.6,--version-script,new.map"
    run_command(*build, "new.c", options, "-o", "new.so", cwd=tmp_path)
    run_command(*build, "hip.c", "-xnone", "new.so", "-o", "lib/libamdhip64.so.6", cwd=tmp_path)
    assert "start Python with LD_PRELOAD" in discover(ROCM_PATH=tmp_path)[0]


def test_runtime_with_only_versioned_names(discover, tmp_path):
    (tmp_path / "lib").mkdir()
    for library in Path(os.environ["ROCM_PATH"], "lib").glob("*.so.*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    assert discover(ROCM_PATH=tmp_path)[0] is None


def test_runtime_from_amds_wheels(discover, tmp_path):
    library = Path(os.environ["ROCM_PATH"], "lib", "libamdhip64.so.6")
    (tmp_path / "rocm_sdk.py").write_text(f"find_libraries = lambda name: [{str(library)!r}]")
    assert discover(ROCM_PATH=None)[0] is None


def test_runtime_that_another_library_loaded_is_shared(discover):
    library = f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so.6"
    prefix = f"\n    import ctypes; ctypes.CDLL({library!r})"
    reason, libraries = discover(prefix, ROCM_PATH=os.environ["HIP_RIG_RUNTIME"])
    assert reason is None
    assert libraries["amdhip64"].endswith(library)

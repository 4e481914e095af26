"""Finding the driver and the compiler, with stub libraries in place of NVIDIA's."""

import json
import sys

import pytest

from halden.backend import DriverUnavailableError
from halden.backend.loader import load_library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stubs are Linux libraries")

#: A driver with one GPU, which can be listed but not opened.
DRIVER = """
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int cuInit(unsigned flags) { return INIT; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Stub GPU"); return 0; }
int cuDeviceTotalMem(size_t* size, int device) { *size = 1 << 30; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == 75 ? MAJOR : attribute == 76 ? 0 : 1024;
    return 0;
}
int cuDevicePrimaryCtxRetain(void** context, int device) { return 46; }
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* found) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    return 0;
}
"""
OTHER_SYMBOLS = {
    "cuLaunchKernelEx", "cuGraphAddKernelNode_v2", "cuModuleEnumerateFunctions", "cuFuncGetName",
    "cuFuncGetParamInfo", "cuCtxGetCurrent", "cuCtxSetCurrent",
}  # fmt: skip
REPORT = """
import json
import halden as hal

(row,) = [row for row in hal.drivers() if row.name == "cuda"]
report = {"available": row.available, "reason": row.reason, "libraries": dict(row.libraries)}
if row.available:
    (info,) = hal.devices("cuda")
    report.update(name=info.name, target=info.target, features=sorted(info.features))
try:
    hal.device("cuda")
except hal.DriverUnavailableError as error:
    report["opening"] = str(error)
print(json.dumps(report))
"""


@pytest.fixture
def build(require_program, run_command, tmp_path):
    def build(name, source, *options):
        (tmp_path / "stub.c").write_text(source)
        command = require_program("gcc"), "-shared", "-fPIC", f"-Wl,-soname,{name}"
        run_command(*command, tmp_path / "stub.c", "-o", tmp_path / name, *options)
        return tmp_path / name

    return build


@pytest.fixture
def discover(compiler, build, run_child, tmp_path):
    """What a new process reports of CUDA over a stub that has only its versioned name."""

    def discover(version=None, init=0, major=9, without=(), before=""):
        version = version or 1000 * compiler.version[0]
        rest = "".join(f"int {name}() {{ return 1; }}\n" for name in OTHER_SYMBOLS - set(without))
        defines = f"-DVERSION={version}", f"-DINIT={init}", f"-DMAJOR={major}"
        build("libcuda.so.1", DRIVER + rest, *defines, "-ldl")
        env = {"LD_LIBRARY_PATH": tmp_path, "HALDEN_PLUGINS": "cuda"}
        env["HALDEN_CACHE_DIR"] = tmp_path / "cache"
        return json.loads(run_child(before + REPORT, env=env).stdout)

    return discover


def test_a_driver_older_than_the_compiler_is_found_by_its_versioned_name(discover, tmp_path):
    report = discover()
    assert (report["available"], report["name"], report["target"]) == (True, "Stub GPU", "sm_90")
    assert report["libraries"]["libcuda"].endswith(f".0 at {tmp_path.resolve()}/libcuda.so.1")
    assert "libnvrtc" in report["libraries"]["nvrtc"]
    assert {"executables", "source"} <= set(report["features"])
    assert "could not be opened" in report["opening"]
    assert not list((tmp_path / "cache").rglob("*"))


def test_a_cuda_12_driver_gets_the_nvrtc_for_it_or_is_told_how(discover, compiler):
    report = discover(version=12020)
    if compiler.version[0] == 12:
        assert report["available"]
        assert report["libraries"]["nvrtc"].startswith("12.")
    else:
        assert "cannot run code from NVRTC 13" in report["reason"]
        assert "extra 'cuda12'" in report["reason"]


def test_the_nvrtc_that_the_driver_runs_wins_over_that_of_the_bindings(discover, compiler):
    before = "import importlib.metadata\nimportlib.metadata.version = lambda name: '13.0.0'\n"
    assert discover(version=13000, before=before)["libraries"]["nvrtc"].startswith("13.")
    assert discover(version=12080, before=before)["available"] == (compiler.version[0] == 12)


def test_volta_needs_the_older_nvrtc(discover, compiler):
    report = discover(major=7)
    assert report["available"] if compiler.version[0] == 12 else "'cuda12'" in report["reason"]


def test_a_missing_optional_symbol_turns_off_one_feature(discover):
    report = discover(without=["cuFuncGetParamInfo"])
    assert report["available"]
    assert "groups" in report["features"]
    assert "executables" not in report["features"]


@pytest.mark.parametrize(
    ("stub", "words"),
    [
        ({"without": ["cuLaunchKernelEx"]}, ["libcuda.so.1 does not export cuLaunchKernelEx"]),
        ({"version": 11040}, ["CUDA 11.4 at", "NVRTC", "update the driver"]),
        ({"init": 100}, ["did not start", "CUDA_VISIBLE_DEVICES"]),
        ({"init": 34}, ["stubs"]),
        ({"major": 6}, ["Stub GPU is sm_60", "newer GPU"]),
        ({"before": "import sys; sys.modules['cuda.bindings'] = None"}, ["install cuda-bindings"]),
    ],
)
def test_an_unusable_driver_gives_the_reason_and_the_cure(discover, stub, words):
    report = discover(**stub)
    assert not report["available"]
    for word in words:
        assert word in report["reason"]
        assert word in report["opening"]


def test_without_a_driver_the_reason_names_the_library(run_child):
    hide = "import ctypes\nreal = ctypes.CDLL.__init__\n"
    hide += "ctypes.CDLL.__init__ = lambda self, name, *args, **options: real(\n"
    hide += "    self, name and name.replace('libcuda.', 'libabsent.'), *args, **options)\n"
    report = json.loads(run_child(hide + REPORT, env={"HALDEN_PLUGINS": "cuda"}).stdout)
    assert not report["available"]
    assert "install the NVIDIA driver" in report["reason"]


def test_importing_the_plugin_loads_no_vendor_code(run_child):
    run_child("""
        import sys
        import halden_cuda

        assert not [name for name in sys.modules if name.split(".")[0] == "cuda"]
        with open("/proc/self/maps") as maps:
            assert not [line for line in maps if "libcuda" in line or "nvrtc" in line]
    """)


def test_the_loader_prefers_earlier_names_and_symbols(build, tmp_path):
    build("libhaldenfirst.so.1", "int answer() { return 1; }")
    newer = build("libhaldenfirst.so.2", "int answer() { return 2; } int answer_v2() { return 3; }")
    names = ["libhaldenfirst.so.3", "libhaldenfirst.so.2", "libhaldenfirst.so.1"]
    library = load_library("First", names, cure="get it", directories=[tmp_path])
    assert library.path == str(newer.resolve())
    assert library.function("answer_v3", "answer_v2", "answer")() == 3
    assert (library.has("answer"), library.has("question")) == (True, False)
    with pytest.raises(DriverUnavailableError, match="does not export question, reply; get it"):
        library.require("answer", "question", "reply")
    assert load_library("First", names, cure="get it").path == library.path


def test_the_loader_says_where_it_looked(tmp_path):
    with pytest.raises(DriverUnavailableError) as raised:
        load_library("Absent", ["libhaldenabsent.so.1"], cure="get it", directories=[tmp_path])
    tried = f"{tmp_path}/libhaldenabsent.so.1, libhaldenabsent.so.1"
    assert str(raised.value) == f"Absent was not found (tried {tried}); get it"


def test_the_loader_names_a_missing_dependency(build, tmp_path):
    needed = build("libhaldenneeded.so.1", "int needed() { return 1; }")
    build("libhaldenneedy.so.1", "int needed(); int needy() { return needed(); }", needed)
    needed.unlink()
    with pytest.raises(DriverUnavailableError, match=r"could not be loaded \(libhaldenneeded"):
        load_library("Needy", ["libhaldenneedy.so.1"], cure="get it", directories=[tmp_path])

"""halden on a Python from which what Windows or macOS lacks has been taken away.

This shows only that nothing of Linux's is needed to import it and to list its drivers.
"""

import json
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it starts from Linux")

#: Other libraries are imported first, since their compiled parts stay Linux's.
CHILD = """
import ctypes, importlib.metadata, json, logging, mmap, os, pathlib, platform, signal, sys
import asyncio, concurrent.futures, random, shutil, subprocess, sysconfig, tempfile, time, uuid
import attrs, numpy, pluggy

def remove(module, *prefixes):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)

sysconfig.get_config_vars()
sys.platform = sys.argv[1]
remove(os, "sched_getaffinity", "memfd_create", "pipe2", "eventfd")
remove(mmap, "MADV_HUGEPAGE")
if sys.platform == "win32":
    platform.system, platform.machine = lambda: "Windows", lambda: "AMD64"
    remove(os, "fork", "register_at_fork", "sched_", "sysconf", "RTLD_", "O_NONBLOCK", "geteuid")
    remove(os, "getuid", "killpg", "uname")
    remove(mmap, "PROT_", "MAP_", "MADV_")
    remove(signal, "pthread_", "SIGBUS", "SIGKILL", "SIGALRM", "SIG_BLOCK", "SIG_SETMASK")
    remove(time, "CLOCK_", "clock_gettime")
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "termios"]))
else:
    platform.system = lambda: "Darwin"

def load(self, name, *arguments, real=ctypes.CDLL.__init__, **options):
    if name is None and sys.platform == "win32":
        raise TypeError("argument of type 'NoneType' is not iterable")
    if name is not None:
        raise OSError(f"no library {name}")
    real(self, name, *arguments, **options)

ctypes.CDLL.__init__ = load

import halden as hal

@hal.kernel
def double(x):
    x[hal.global_id(0)] *= 2

with hal.use("mock"):
    x = hal.array([1, 2])
    double(x, over=2)
    assert x.numpy().tolist() == [2, 4]
print(json.dumps({driver.name: driver.reason for driver in hal.drivers()}))
"""


@pytest.mark.parametrize(
    ("system", "words"),
    [
        ("win32", {"cpu": "this is Windows", "cuda": "nvcuda.dll", "vulkan": "vulkan-1.dll"}),
        ("darwin", {"cuda": "macOS", "vulkan": "MoltenVK"}),
    ],
)
def test_halden_imports_and_says_why_a_driver_cannot_work(run_child, system, words):
    reasons = json.loads(run_child(CHILD, system, env={"HALDEN_PLUGINS": None}).stdout)
    words = {**words, "hip": "only for x86-64 Linux"}
    assert {name for name, reason in reasons.items() if reason} == set(words)
    for name, word in words.items():
        assert word in reasons[name]


def test_new_code_is_flushed_where_the_system_has_a_call_for_it(
    require_driver, require_program, run_command, run_child, tmp_path
):
    require_driver("cpu")
    (tmp_path / "flush.c").write_text(
        "char* start; long size;"
        "void sys_icache_invalidate(char* s, long n) { start = s; size = n; }"
    )
    run_command(require_program("gcc"), "-shared", "-fPIC", "-oflush.so", "flush.c", cwd=tmp_path)
    run_child("""
        import ctypes
        import halden as hal

        system = ctypes.CDLL("./flush.so", ctypes.RTLD_GLOBAL)
        start, size = (ctypes.c_int64.in_dll(system, name) for name in ("start", "size"))

        @hal.kernel
        def one(x):
            x[0] = 1

        with hal.use("cpu"):
            x = hal.zeros(1)
            size.value = 0
            one(x, over=1)
            assert x.numpy()[0] == 1
        assert size.value > 0
        with open("/proc/self/maps") as maps:
            rows = [(line.split()[0].split("-"), line.split()[1]) for line in maps]
        assert [mode for (a, b), mode in rows if int(a, 16) <= start.value < int(b, 16)] == ["r-xp"]
    """)

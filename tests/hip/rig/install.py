"""Installs AMD's HIP runtime, and builds the simulated machine under it. Repeating it is quick."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))
import conda_forge
from conda_forge import InstallError

PACKAGE = "hip-runtime-amd=6.3.3"
SOURCES = Path(__file__).resolve().parent


def cache_directory():
    if "HIP_RIG_DIR" in os.environ:
        return Path(os.environ["HIP_RIG_DIR"]).resolve()
    return conda_forge.cache_directory("halden-hip-rig")


def install():
    """Returns AMD's untouched runtime, and a ROCm prefix that has the simulator under it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InstallError(
            f"AMD's runtime is packaged only for x86-64 Linux, and this machine is "
            f"{platform.machine()} {sys.platform}"
        )
    root = cache_directory()
    runtime, home = root / "rocm-6.3.3", root / f"rig-{source_digest()}"
    if not (home / "complete").exists():
        root.mkdir(parents=True, exist_ok=True)
        with (root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            conda_forge.install(PACKAGE, runtime)
            if not (home / "complete").exists():
                build(runtime, home)
    return runtime, home


def source_digest():
    files = [Path(__file__), *sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def find_program(name, purpose):
    path = shutil.which(name)
    if path is None:
        raise InstallError(f"{name} is needed {purpose}; install it and put it on PATH")
    return path


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise InstallError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")


def build(runtime, home):
    compiler = find_program("g++", "(version 12 or newer) to build the simulator and its kernels")
    print(f"HIP rig: building the simulator in {home}", file=sys.stderr)
    shutil.rmtree(home, ignore_errors=True)
    for name in ("lib", "include", "cache", "build"):
        (home / name).mkdir(parents=True)
    for header in ("twin.h", "group.h"):
        shutil.copy(SOURCES / header, home / "include")
    mirror_libraries(runtime / "lib", home / "lib")

    settings = {"RIG_HOME": home, "RIG_COMPILER": compiler, "RIG_PATH": os.environ["PATH"]}
    flags = [f"-D{name}={json.dumps(str(value))}" for name, value in settings.items()]
    flags += ["-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]
    flags += [f"-I{SOURCES}", f"-isystem{runtime / 'include'}", "-Wl,-rpath,$ORIGIN"]

    def link(soname, source, versions, *libraries):
        script = home / "build" / f"{soname}.versions"
        script.write_text(versions)
        output = home / "lib" / soname
        options = f"-Wl,-soname,{soname},--version-script,{script},--no-as-needed"
        run(compiler, *flags, source, "-o", output, options, *libraries)
        output.with_suffix("").symlink_to(soname)

    def real(soname, place=os.symlink):
        """An empty library to link against, under whose name the real one is found at run time."""
        alias = f"real-{soname}"
        place(runtime / "lib" / soname, home / "lib" / alias)
        stub = home / "build" / alias
        run(compiler, "-shared", "-xc++", os.devnull, f"-Wl,-soname,{alias}", "-o", stub)
        return stub

    # One translation unit parses the standard headers once, which is five times as fast.
    unit = home / "build" / "simulator.cpp"
    parts = sorted((SOURCES / "simulator").glob("*.cpp"))
    unit.write_text("".join(f'#include "{part}"\n' for part in parts))
    link("libhsa-runtime64.so.1", unit, "ROCR_1 { global: hsa_*; rig_*; local: *; };")

    hip, hiprtc, comgr = "libamdhip64.so.6", "libhiprtc.so.6", "libamd_comgr.so.2"
    shims = SOURCES / "shims"
    # The HIP runtime looks for the other three beside itself, so it is copied.
    link(hip, shims / "hip.cpp", "{ global: hip*; rig_*; local: *; };", real(hip, shutil.copy))
    link(hiprtc, shims / "hiprtc.cpp", "{ global: hiprtc*; rig_*; local: *; };", real(hiprtc))
    versions = "amd_comgr_1.8 { global: amd_comgr_*; local: *; }; amd_comgr_2.3 {};"
    link(comgr, shims / "comgr.cpp", versions, real(comgr))
    (home / "complete").touch()


def mirror_libraries(original, mirror):
    """Links to all of AMD's libraries but the four that the rig replaces."""
    replaced = ("libhsa-runtime64.", "libhiprtc.", "libamd_comgr.", "libamdhip64.")
    for library in original.glob("*.so*"):
        if not library.name.startswith(replaced):
            (mirror / library.name).symlink_to(library)

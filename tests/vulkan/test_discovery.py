"""Finding Vulkan, doing without it, and sharing a process with other users of LLVM."""

import json
from pathlib import Path

import numpy as np
import pytest

import halden as hal
from halden_vulkan import VulkanDriver, loader

INFO = """
    import sys
    from halden.cli import main

    sys.exit(main(["info"]))
"""


RUN = """
    import halden as hal

    with hal.use("vulkan"):
        print(hal.full(1, 2**40 + 1, "int64").numpy()[0])
    (driver,) = (each for each in hal.drivers() if each.name == "vulkan")
    print(*driver.libraries.items())
"""
#: Once the core is loaded, this takes away what the system named in the first argument lacks.
ELSEWHERE = """
    import importlib, os, pkgutil, signal, sys
    import halden.backend, halden_vulkan

    sys.platform = sys.argv[1]
    del os.sched_getaffinity
    vars(os).pop("memfd_create", None)  # A Python built for an old C library lacks it already.
    if sys.platform == "win32":
        del os.fork, os.register_at_fork, os.uname, os.RTLD_NOLOAD, os.sysconf, signal.SIGKILL
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "posix"]))
    for module in pkgutil.walk_packages(halden_vulkan.__path__, "halden_vulkan."):
        importlib.import_module(module.name)
"""


@pytest.fixture
def portability_driver(lavapipe, tmp_path):
    """The environment in which lavapipe is marked as MoltenVK is, and lavapipe's library."""
    manifest = json.loads(Path(lavapipe["VK_DRIVER_FILES"].split(":")[0]).read_text())
    manifest["file_format_version"] = "1.0.1"
    manifest["ICD"]["is_portability_driver"] = True
    (tmp_path / "icd.json").write_text(json.dumps(manifest))
    return {**lavapipe, "VK_DRIVER_FILES": tmp_path / "icd.json"}, manifest["ICD"]["library_path"]


def link_loader(folder, require_driver):
    """Gives the real loader its name on macOS."""
    path = require_driver("vulkan").libraries["Vulkan loader"].partition("(")[2].rstrip(")")
    folder.mkdir(parents=True)
    (folder / "libvulkan.1.dylib").symlink_to(path)


def test_with_no_loader_the_package_to_install_is_named(monkeypatch):
    load = loader.load_library
    monkeypatch.setattr(
        loader, "load_library", lambda title, _, **rest: load(title, ["libabsent.so.1"], **rest)
    )
    with pytest.raises(
        hal.DriverUnavailableError, match=r"loader was not found.*install libvulkan1"
    ):
        VulkanDriver().devices()


@pytest.mark.parametrize(
    ("system", "words"),
    [
        ("win32", ["vulkan-1.dll", "GPU vendor's current driver"]),
        ("darwin", ["/opt/homebrew/lib/libMoltenVK.dylib", "/usr/local/lib/libvulkan.1", "brew "]),
    ],
)
def test_on_other_systems_every_module_imports_and_the_advice_fits(run_child, system, words):
    ask = """
    try:
        halden_vulkan.VulkanDriver().devices()
    except halden.DriverUnavailableError as error:
        print(error)
    """
    reason = run_child(ELSEWHERE + ask, system).stdout
    assert [reason.count(word) for word in words] == [1] * len(words), reason
    assert "mesa" not in reason
    assert "libvulkan1" not in reason


def test_a_portability_driver_is_found(portability_driver, validated_child):
    assert str(2**40 + 1) in validated_child(RUN, env=portability_driver[0]).stdout


def test_on_macos_the_newest_sdk_is_found(portability_driver, require_driver, run_child, tmp_path):
    for version in ("1.4.9.0", "1.4.10.0"):
        link_loader(tmp_path / "VulkanSDK" / version / "macOS" / "lib", require_driver)
    # The older one is a library with no Vulkan in it.
    older = tmp_path / "VulkanSDK/1.4.9.0/macOS/lib/libvulkan.1.dylib"
    older.unlink()
    older.symlink_to(np.random.mtrand.__file__)
    env = {**portability_driver[0], "HOME": tmp_path, "HALDEN_PLUGINS": "vulkan"}
    assert str(2**40 + 1) in run_child(ELSEWHERE + RUN, "darwin", env=env).stdout


def test_on_macos_moltenvk_serves_alone_if_the_loader_does_not_find_it(
    portability_driver, require_driver, require_program, run_command, run_child, tmp_path
):
    """MoltenVK is a driver that also exports the loader's entry point, and so is this library."""
    link_loader(tmp_path / "lib", require_driver)
    (tmp_path / "entry.cpp").write_text("""
        extern "C" void *vk_icdGetInstanceProcAddr(void *, const char *);
        extern "C" void *vkGetInstanceProcAddr(void *instance, const char *name) {
            return vk_icdGetInstanceProcAddr(instance, name);
        }
    """)
    build = require_program("g++"), "-shared", "-fPIC", "entry.cpp", portability_driver[1]
    run_command(*build, "-o", "lib/libMoltenVK.dylib", cwd=tmp_path)
    env = {
        "HOMEBREW_PREFIX": tmp_path,
        "VK_DRIVER_FILES": "absent.json",
        "HALDEN_PLUGINS": "vulkan",
    }
    report = run_child(ELSEWHERE + RUN, "darwin", env=env).stdout
    assert str(2**40 + 1) in report
    assert str(tmp_path / "lib/libMoltenVK.dylib") in report


def test_with_no_driver_the_package_to_install_is_named(lavapipe, run_child, tmp_path):
    done = run_child(INFO, env={"VK_DRIVER_FILES": tmp_path / "absent.json"})
    report = " ".join(done.stdout.split())
    assert "the Vulkan loader found no working driver" in report
    assert "mesa-vulkan-drivers" in report


def test_a_device_without_a_required_feature_is_refused_by_name(lavapipe, run_child):
    demand = """
    import halden_vulkan.adapter

    halden_vulkan.adapter._REQUIRED += ("shaderBufferFloat64AtomicAdd",)
    """
    report = " ".join(run_child(demand + INFO, env=lavapipe).stdout.split())
    assert "lacks shaderBufferFloat64AtomicAdd" in report


def test_lavapipe_is_never_the_default_device(lavapipe, run_child):
    source = """
        import halden as hal

        print(hal.device("vulkan").info.kind, hal.device().uri)
    """
    env = {**lavapipe, "HALDEN_DEVICE": None, "HALDEN_PLUGINS": "vulkan,cpu"}
    assert run_child(source, env=env).stdout.split() == ["software", "cpu:0"]


def test_importing_the_plugin_loads_nothing_of_vulkan(run_child):
    source = """
        import pathlib, sys
        import halden_vulkan

        print("libvulkan" in pathlib.Path("/proc/self/maps").read_text())
        print(*sorted(name for name in sys.modules if name.startswith("halden_vulkan.")))
    """
    assert run_child(source).stdout.split() == ["False", "halden_vulkan.driver"]


@pytest.mark.parametrize("order", ["vulkan cpu numba", "numba cpu vulkan"])
def test_three_users_of_llvm_work_in_either_order(lavapipe, run_child, order):
    source = """
        import sys
        import halden as hal

        @hal.kernel
        def put(cell, value):
            cell[0] = value + 1

        for name in sys.argv[1:]:
            if name == "numba":
                import numba

                print(numba.njit(lambda value: value + 1)(6))
                continue
            with hal.use(name):
                cell = hal.zeros(1, "int64")
                put(cell, 6, over=1)
                print(cell.numpy()[0])
    """
    done = run_child(source, *order.split(), env={**lavapipe, "HALDEN_CACHE_SIZE": 0})
    assert done.stdout.split() == ["7"] * 3

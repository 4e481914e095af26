"""Fixtures for the Vulkan plugin's tests.

The tests in on_device/ need the conformance plugin. test_validated.py runs them in a child, under
the validation layer. To run them on any Vulkan device:

    pytest -p halden.testing.plugin --device=vulkan tests/vulkan/on_device
"""

import hashlib
import json
import os
import platform
import runpy
import sys
import textwrap
from pathlib import Path

import pytest

SHADERS = Path(__file__).with_name("shaders")
CURRENT_MESA = "mesa-lavapipe=26.2"
#: Debian's layer and spirv-val are older than cooperative matrices.
CURRENT_LAYER = "vulkan-validation-layers=1.4.341"
#: A message is logged, and then stops the process with SIGTRAP, so none goes unnoticed.
LAYER_SETTINGS = """
khronos_validation.report_flags = error,warn,perf
khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK
khronos_validation.log_filename = {log}
"""
#: Debian's layer now and then loses track of a timeline semaphore, and says so itself. A run that
#: this stops gets one more try, in which it too is a failure.
LAYERS_OWN_RACE = "UNASSIGNED-VkSemaphore-state-timeout"
DEBIANS_CHECKS = """
khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
khronos_validation.disables = VK_VALIDATION_FEATURE_DISABLE_SHADER_VALIDATION_CACHE_EXT
"""
#: The same for the current layer, which warns of the older names.
CURRENT_CHECKS = """
khronos_validation.validate_sync = true
khronos_validation.check_shaders_caching = false
"""


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "on_device" and not config.getoption("halden_devices", None):
        return True
    return None


@pytest.fixture(scope="session")
def lavapipe(require_driver):
    """The environment in which lavapipe is the only Vulkan device."""
    require_driver("vulkan")
    manifests = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not manifests:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install mesa-vulkan-drivers")
    return {"VK_DRIVER_FILES": os.pathsep.join(map(str, manifests)), "HALDEN_VULKAN_TARGET": None}


def install(package):
    """The prefix of a package from conda-forge."""
    conda_forge = runpy.run_path(Path(__file__).parents[1] / "conda_forge.py")
    prefix = conda_forge["cache_directory"]("halden-tests") / package.replace("=", "-")
    try:
        conda_forge["install"](package, prefix)
    except conda_forge["InstallError"] as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return prefix


@pytest.fixture(scope="session")
def current_lavapipe(lavapipe):
    """The same with current Mesa. conda-forge has that for x86-64, so elsewhere it is Debian's.

    Its matrices are hidden, since Debian's layer objects to an extension that it does not know.
    """
    if platform.machine() != "x86_64":
        return lavapipe
    (manifest,) = install(CURRENT_MESA).glob("share/vulkan/icd.d/lvp_icd*.json")
    return {**lavapipe, "VK_DRIVER_FILES": manifest, "HALDEN_VULKAN_TARGET": "-matrices"}


@pytest.fixture(scope="session")
def current_validator():
    """A current spirv-val, which comes with Mesa."""
    if platform.machine() != "x86_64":
        pytest.skip("conda-forge has current Mesa only for x86-64")
    return install(CURRENT_MESA) / "bin" / "spirv-val"


@pytest.fixture(scope="session")
def lavapipe_with_matrices(current_lavapipe, current_validator, tmp_path_factory):
    """Current Mesa with nothing hidden, under a current layer."""
    prefix = install(CURRENT_LAYER)
    # The packaged manifest leaves its library to the search path, where Debian's is found.
    manifest = json.loads(next(prefix.glob("share/vulkan/explicit_layer.d/*.json")).read_text())
    manifest["layer"]["library_path"] = str(prefix / "lib" / manifest["layer"]["library_path"])
    folder = tmp_path_factory.mktemp("layer")
    (folder / "validation.json").write_text(json.dumps(manifest))
    return {
        **current_lavapipe,
        "HALDEN_VULKAN_TARGET": None,
        "VK_LAYER_PATH": folder,
        # NumPy would load the system's first, which may be too old for the layer.
        "LD_PRELOAD": prefix / "lib" / "libstdc++.so.6",
    }


@pytest.fixture
def validated(lavapipe, run_command, require_program, tmp_path):
    """`validated(*argv, env={})` runs a program on lavapipe, under the validation layer.

    The test fails on any message from the layer, and if spirv-val refuses a module that the
    plugin wrote. It gives the finished process and the number of such modules.
    """
    debians_validator = require_program("spirv-val")
    log, modules = tmp_path / "validation.log", tmp_path / "modules"
    settings = {
        **lavapipe,
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_SETTINGS_PATH": tmp_path / "vk_layer_settings.txt",
        "HALDEN_DEVICE": "vulkan",
        "HALDEN_VULKAN_DUMP": modules,
    }

    def run(*argv, env=None, timeout=100, validator=debians_validator):
        env = {**settings, **(env or {})}
        checks = CURRENT_CHECKS if "VK_LAYER_PATH" in env else DEBIANS_CHECKS
        (tmp_path / "vk_layer_settings.txt").write_text(checks + LAYER_SETTINGS.format(log=log))
        done = run_command(*argv, env=env, timeout=timeout, cwd=tmp_path, check=False)
        if log.exists() and log.read_text().startswith(LAYERS_OWN_RACE):
            log.unlink()
            done = run_command(*argv, env=env, timeout=timeout, cwd=tmp_path, check=False)
        output = done.stdout + done.stderr
        assert log.exists(), f"the layer was not loaded: install vulkan-validationlayers\n{output}"
        assert not log.read_text(), f"{log.read_text()}\n{output}"
        assert done.returncode == 0, output
        written = sorted(modules.glob("*.spv"))
        for module in written:
            run_command(validator, "--target-env", "vulkan1.2", module)
        return done, len(written)

    return run


@pytest.fixture
def validated_child(validated, tmp_path):
    """`validated_child(source, env={})` does the same for Python source, and gives the process."""

    def run(source, env=None):
        script = tmp_path / "child.py"
        script.write_text(textwrap.dedent(source))
        return validated(sys.executable, script, env=env)[0]

    return run


@pytest.fixture(scope="session")
def binaries(tmp_path_factory):
    """Where shaders are built. HALDEN_TEST_BINARIES keeps them for a machine with no compilers."""
    folder = Path(os.environ.get("HALDEN_TEST_BINARIES") or tmp_path_factory.mktemp("binaries"))
    folder.mkdir(parents=True, exist_ok=True)
    return lambda *inputs: folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.spv"


@pytest.fixture(scope="session")
def build_shader(binaries, require_program, run_command, tmp_path_factory):
    """`build_shader(file, *options)` gives the path of a file of shaders/, as SPIR-V."""

    def build(name, *options):
        source = SHADERS / name
        binary = binaries(source.read_text(), options)
        if binary.exists():
            return binary
        if source.suffix == ".mlir":
            folder = tmp_path_factory.mktemp("iree")
            target = "--iree-hal-target-device=vulkan"
            dump = f"--iree-hal-dump-executable-binaries-to={folder}"
            run_command(require_program("iree-compile"), source, target, dump, "-o", folder / "out")
            (module,) = folder.glob("*.spv")
            binary.write_bytes(module.read_bytes())
        elif source.suffix == ".spvasm":
            run_command(require_program("spirv-as"), *options, source, "-o", binary)
        else:
            run_command(require_program("glslangValidator"), "-V", *options, source, "-o", binary)
        return binary

    return build

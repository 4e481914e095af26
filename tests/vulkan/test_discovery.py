"""Finding Vulkan, doing without it, and sharing a process with other users of LLVM."""

import pytest

INFO = """
    import sys
    from halden.cli import main

    sys.exit(main(["info"]))
"""


def test_with_no_loader_the_package_to_install_is_named(run_child):
    hide = """
    import halden_vulkan.instance

    halden_vulkan.instance._LOADER_NAMES = ("libvulkan-absent.so.1",)
    """
    report = " ".join(run_child(hide + INFO).stdout.split())
    assert "the Vulkan loader was not found" in report
    assert "install libvulkan1" in report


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

"""Every way of installing gives our own packages, which work without the checkout."""

import shutil

import pytest

pytestmark = pytest.mark.timeout(600)
each_installer = pytest.mark.parametrize("installer", ["pip", "uv"])


def assert_installed(env, projects, *plugins):
    names = ["halden", "halden-core", "halden-cpu", *(f"halden-{name}" for name in plugins)]
    assert env.versions() == {name: projects[name]["version"] for name in names}
    drivers = env.drivers()
    assert set(drivers) == {"cpu", "mock", *plugins}
    for name in plugins:
        # Only a plugin that loads gets to register its allocator.
        assert drivers[name]["allocators"], drivers[name]["reason"]
    assert env.runs_a_kernel()


@each_installer
def test_from_a_checkout(installer, environment, projects, copy_project, tmp_path):
    env = environment(installer)
    checkout = copy_project(tmp_path / "a checkout")
    env.install(".[cuda,vulkan]", cwd=checkout)
    shutil.rmtree(checkout)
    assert_installed(env, projects, "cuda", "vulkan")


@each_installer
def test_from_git(installer, environment, projects, copy_project, tmp_path, require_program):
    env = environment(installer)
    origin = copy_project(tmp_path / "origin")
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Start"]):
        env.run(*git, *command, cwd=origin)
    env.install(f"halden[vulkan] @ git+file://localhost{origin}")
    shutil.rmtree(origin)
    assert_installed(env, projects, "vulkan")
    assert env.runs_the_readme()


@each_installer
def test_from_wheels_and_without_one_plugin(installer, environment, projects, wheels):
    env = environment(installer)
    env.install(*wheels.values())
    assert_installed(env, projects, "cuda", "hip", "vulkan")
    assert env.runs_the_readme()
    env.uninstall("halden-cuda")
    assert_installed(env, projects, "hip", "vulkan")


@each_installer
def test_a_missing_sibling_is_not_replaced_by_a_decoy(installer, environment, wheels, decoy_index):
    env = environment(installer)
    only_decoys = ["--index-url", decoy_index]
    result = env.install(*only_decoys, wheels["halden"], check=False)
    assert result.returncode != 0
    assert "halden-c" in result.stderr
    assert env.versions() == {}

    env.install(*only_decoys, "halden-core")
    assert env.versions() == {"halden-core": "99"}, "the decoys were never on offer"


def test_an_editable_install_runs_the_checkout(environment, copy_project, tmp_path):
    env = environment("pip")
    checkout = copy_project(tmp_path / "checkout")
    env.install("--editable", ".", cwd=checkout)
    where = "import halden, halden_cpu; print(halden.__file__); print(halden_cpu.__file__)"
    assert env.run(env.python, "-c", where).stdout.splitlines() == [
        str(checkout / "core/src/halden/__init__.py"),
        str(checkout / "plugins/cpu/src/halden_cpu/__init__.py"),
    ]


def test_check_says_how_to_get_pytest(environment, wheels):
    env = environment("uv")
    env.install(wheels["halden-core"])
    result = env.halden("check", "mock", check=False)
    assert result.returncode == 1
    assert "pip install pytest pytest-timeout" in result.stderr
    assert "Traceback" not in result.stderr

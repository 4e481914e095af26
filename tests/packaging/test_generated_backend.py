"""`halden new-backend` writes a plugin that a stranger can install, test and build on."""

import re

import pytest


@pytest.mark.timeout(600)
def test_a_generated_backend_installs_and_passes_the_suite(
    environment, wheels, projects, copy_project, tmp_path
):
    env = environment("pip")
    env.install(wheels["halden-core"])
    env.halden("new-backend", "my_chip")
    project = env.folder / "halden-my_chip"
    env.install(".[test]", cwd=project)

    driver = env.drivers()["my_chip"]
    assert driver["available"]
    assert [device["uri"] for device in driver["devices"]] == ["my_chip:0"]

    output = env.run(env.python, "-m", "pytest", "-v", cwd=project, timeout=500).stdout
    assert re.search(r"test_a_kernel_runs\[my_chip\] PASSED", output)
    assert int(re.search(r"(\d+) passed", output)[1]) > 200
    assert re.search(r"my_chip:0 lacks Feature.TIMERS: \d+ skipped", output)

    # The decoys are on offer each time, and none may be taken.
    later = environment("uv")
    later.install(project)
    assert later.versions() == {"halden-my-chip": "0.1.0"}
    release = copy_project(tmp_path / "next") / "core/pyproject.toml"
    release.write_text(release.read_text().replace(projects["halden"]["version"], "7.0.0+src"))
    later.install("--no-sources", release.parent, project)
    assert later.versions() == {"halden-core": "7.0.0+src", "halden-my-chip": "0.1.0"}
    assert later.drivers()["my_chip"]["available"]

"""Installing compiles the runtime where it can, and succeeds with the Python build elsewhere."""

import os
import shlex
import sys
import sysconfig
import zipfile

import pytest

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def compiler(tmp_path):
    """`compiler(words)` gives an environment whose C compiler gets that expression of `given`."""
    # `make test` and CI set the variable whenever compiling is possible.
    if os.environ.get("HALDEN_BUILD") != "compiled":
        pytest.skip("needs a C compiler, and HALDEN_BUILD=compiled to say that there is one")
    real = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))

    def wrap(words):
        script = tmp_path / "compiler.py"
        script.write_text(
            f"import os, sys\ngiven = sys.argv[1:]\nos.execvp({real[0]!r}, {real!r} + {words})\n"
        )
        return {"CC": shlex.join([sys.executable, str(script)]), "HALDEN_BUILD": None}

    return wrap


def test_a_compiled_wheel(compiler, environment, wheels, copy_project, tmp_path):
    env = environment("uv")
    checkout = copy_project(tmp_path / "a checkout")
    # The rest of the suite runs all of the modules, so the first few will do here.
    tool = checkout / "core/tools/compile_runtime.py"
    tool.write_text(tool.read_text().replace("for name in MODULES:", "for name in MODULES[:4]:"))
    # This builds the sdist, and the wheel from that.
    build = [sys.executable, "-m", "uv", "build", "--python", sys.executable, "core"]
    # Optimising takes most of the time, and the rest of the suite runs optimised modules.
    env.run(*build, cwd=checkout, env=compiler("[*given, '-O0']"), timeout=800)
    (wheel,) = checkout.glob("dist/*.whl")
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    assert wheel.name.endswith(f"-{python}-{python}{sys.abiflags}-{platform}.whl")

    env.install(wheel, wheels["halden-cpu"])
    assert env.build() == ("compiled", None)
    assert env.runs_a_kernel()
    with zipfile.ZipFile(wheel) as archive:
        assert "halden/runtime/base/layout.py" in archive.namelist()

    # As after `pip install -e .`: the checkout's source comes before an installed copy.
    (env.site / "first.pth").write_text(f"import sys; sys.path.insert(0, '{checkout}/core/src')\n")
    assert env.build() == ("compiled", None)
    with (checkout / "core/src/halden/runtime/base/layout.py").open("a") as source:
        source.write("# Edited.\n")
    assert "has changed since it was compiled" in env.build()[1]


@pytest.mark.parametrize(("installer", "flags"), [("pip", []), ("uv", ["--editable"])])
def test_without_a_compiler(installer, flags, environment, wheels, copy_project, tmp_path):
    env = environment(installer)
    core = copy_project(tmp_path / "checkout") / "core"
    lacking = {"CC": tmp_path / "no-compiler", "HALDEN_BUILD": None}
    env.install(*flags, core, wheels["halden-cpu"], env=lacking)
    build, reason = env.build()
    assert build == "python"
    assert "no working C compiler" in reason
    assert env.runs_a_kernel()


def test_without_pythons_headers(compiler, environment, copy_project, tmp_path):
    env = environment("uv")
    lacking = compiler("[word for word in given if not word.startswith('-I')]")
    env.install(copy_project(tmp_path / "checkout") / "core", env=lacking)
    build, reason = env.build()
    assert build == "python"
    assert "Python's headers were missing" in reason


def test_the_compiled_build_can_be_demanded(environment, copy_project, tmp_path):
    env = environment("uv")
    demand = {"CC": tmp_path / "no-compiler", "HALDEN_BUILD": "compiled"}
    result = env.install(copy_project(tmp_path / "checkout") / "core", env=demand, check=False)
    assert result.returncode != 0
    assert "no working C compiler" in result.stderr
    assert env.versions() == {}


def test_a_pure_wheel_says_why_it_is_pure(environment, wheels):
    env = environment("uv")
    env.install(wheels["halden-core"])
    build, reason = env.build()
    assert build == "python"
    assert "HALDEN_BUILD was 'python' during the build" in reason

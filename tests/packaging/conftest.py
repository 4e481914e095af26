"""Clean environments, a copy of the project, and an index full of decoys under our names."""

import itertools
import json
import re
import shutil
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECTS = [ROOT, ROOT / "core", *sorted(ROOT.glob("plugins/*"))]
UV = [sys.executable, "-m", "uv", "--quiet"]
#: Nothing of the test run's own installation or settings may reach a clean environment.
CLEAN = dict.fromkeys(
    ["PYTHONPATH", "VIRTUAL_ENV", "HALDEN_BUILD", "HALDEN_DEVICE", "HALDEN_PLUGINS"]
)
#: Compiling is slow, so a build does that only for a test that asks.
PURE = {**CLEAN, "HALDEN_BUILD": "python"}
PROGRAM = """
import numpy as np
import halden as hal

@hal.kernel
def double(x):
    x[hal.global_id(0)] *= 2

x = hal.array(np.arange(4), device="cpu")
double(x, over=4, queue=x.device.queue())
print(x.numpy().tolist())
"""


@pytest.fixture(scope="session")
def projects():
    """The `[project]` table of each of our distributions, by name."""
    tables = [tomllib.loads((folder / "pyproject.toml").read_text()) for folder in PROJECTS]
    return {table["project"]["name"]: table["project"] for table in tables}


@pytest.fixture(scope="session")
def copy_project():
    def copy(folder):
        generated = shutil.ignore_patterns("__pycache__", "_compiled")
        for name in ("core", "plugins", "tools"):
            shutil.copytree(ROOT / name, folder / name, ignore=generated)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        return folder

    return copy


@pytest.fixture(scope="session")
def wheels(tmp_path_factory, copy_project, run_command):
    """The released wheels of the Python build, each built from its sdist, by distribution."""
    folder = copy_project(tmp_path_factory.mktemp("release"))
    run_command(*UV, "build", "--all-packages", "--python", sys.executable, cwd=folder, env=PURE)
    return {path.name.split("-")[0].replace("_", "-"): path for path in folder.glob("dist/*.whl")}


@pytest.fixture(scope="session")
def decoy_index(tmp_path_factory, projects):
    """What a stranger could publish: each of our names, at our public version and a newer one."""
    index = tmp_path_factory.mktemp("index")
    for name, project in projects.items():
        (index / name).mkdir()
        links = []
        for version in (project["version"].partition("+")[0], "99"):
            stem = f"{name.replace('-', '_')}-{version}"
            files = {
                "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }
            filename = f"{stem}-py3-none-any.whl"
            with zipfile.ZipFile(index / name / filename, "w") as wheel:
                for member, text in files.items():
                    wheel.writestr(f"{stem}.dist-info/{member}", text)
            links.append(f'<a href="{filename}">{filename}</a>')
        (index / name / "index.html").write_text("<!DOCTYPE html>\n" + "\n".join(links))
    return index.as_uri()


@pytest.fixture(scope="session")
def third_parties(tmp_path_factory, projects, run_command):
    """What our packages declare, unpacked once: pip would unpack hundreds of megabytes a test."""
    folder = tmp_path_factory.mktemp("third_parties")
    lines = [line for project in projects.values() for line in project["dependencies"]]
    wanted = [line for line in lines if not line.startswith("halden")]
    install = [*UV, "pip", "install", "--python", sys.executable, "--target", folder, *wanted]
    run_command(*install, cwd=folder, env=CLEAN, timeout=400)
    return folder


class Environment:
    """A new virtual environment, whose installer always has the decoys on offer."""

    def __init__(self, folder, installer, run_command, decoy_index):
        self.folder = folder
        self.python = folder / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        self.installer = installer
        self._run_command = run_command
        self._decoys = ["--extra-index-url", decoy_index]
        run_command(*UV, "venv", "--no-project", "--python", sys.executable, folder, env=CLEAN)

    def run(self, *argv, env=None, **options):
        options["env"] = {**CLEAN, **(env or {})}
        return self._run_command(*argv, **{"cwd": self.folder, **options})

    def _manage(self, verb, *arguments, **options):
        if self.installer == "uv":
            return self.run(*UV, "pip", verb, "--python", self.python, *arguments, **options)
        flags = {"install": ["--no-compile", "--no-cache-dir"], "uninstall": ["--yes"]}[verb]
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        return self.run(*pip, verb, *flags, *arguments, **options)

    def install(self, *arguments, env=None, **options):
        options["env"] = {**PURE, **(env or {})}
        return self._manage("install", *self._decoys, *arguments, timeout=400, **options)

    def uninstall(self, name):
        self._manage("uninstall", name)

    def halden(self, *arguments, **options):
        return self.run(self.folder / "bin/halden", *arguments, **options)

    def drivers(self):
        listing = json.loads(self.halden("info", "--json").stdout)
        return {driver["name"]: driver for driver in listing["drivers"]}

    def build(self):
        """The build in use, and why that is not the compiled one."""
        listing = json.loads(self.halden("info", "--json").stdout)
        return listing["build"], listing["build_reason"]

    def versions(self):
        """The version of each installed distribution that has one of our names."""
        stems = [path.stem.split("-") for path in self.site.glob("halden*.dist-info")]
        return {name.replace("_", "-"): version for name, version in stems}

    def runs_a_kernel(self):
        script = self.folder / "program.py"
        script.write_text(PROGRAM)
        return self.run(self.python, script).stdout == "[0, 2, 4, 6]\n"

    def runs_the_readme(self):
        """77,031 is the number below 100,000 that takes the most steps."""
        readme, script = (ROOT / "README.md").read_text(encoding="utf-8"), self.folder / "readme.py"
        script.write_text("".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)))
        lines = self.run(self.python, script).stdout.splitlines()
        return len(lines) == 2 and lines[0].startswith("77031 ")


@pytest.fixture
def environment(request, tmp_path, run_command, decoy_index):
    """`environment("pip")` or `environment("uv")`."""
    numbers = itertools.count()

    def create(installer):
        made = Environment(tmp_path / f"env{next(numbers)}", installer, run_command, decoy_index)
        if installer == "pip":
            (made.site / "shared.pth").write_text(f"{request.getfixturevalue('third_parties')}\n")
        return made

    return create

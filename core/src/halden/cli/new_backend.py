"""Write an installable, working backend plugin, with its tests, into a new folder."""

import argparse
import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import halden as hal

#: The driver's name in the template, which is thus real code that the linters check.
_PLACEHOLDER = "skeleton"
_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "plugin.py": "src/halden_skeleton/__init__.py",
    "test_driver.py.in": "tests/test_driver.py",
}
#: Valid as a URI scheme, and after "halden" as the name of a module and of a distribution.
_NAME = re.compile(r"[a-z](_?[a-z0-9])*")
_MAX_NAME = 24


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("name", metavar="NAME", help="the driver's name, as in NAME:0")
    parser.add_argument(
        "--directory", type=Path, metavar="DIR", help="the folder to make (default: halden-NAME)"
    )
    options = parser.parse_args(arguments)
    name: str = options.name
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        parser.error(
            f"{name!r:.60} is not a driver name: use at most {_MAX_NAME} lower-case letters, "
            "digits and single underscores between them, starting with a letter"
        )
    taken = {"core": "halden-core"} | {driver.name: driver.distribution for driver in hal.drivers()}
    if name in taken:
        parser.error(f"{name!r} is taken by {taken[name]}; choose another name")
    folder: Path = options.directory or Path(f"halden-{name}")
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        parser.error(f"{folder} already exists; choose another --directory")
    try:
        _write(folder, name)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    print(f"Wrote {folder}. To install it and run the conformance suite:\n")
    print(f"  cd {shlex.quote(str(folder))}")
    print('  pip install -e ".[test]"')
    print(f"  halden check {name}")
    return 0


def _write(folder: Path, name: str) -> None:
    for source, destination in _FILES.items():
        text = (files("halden.cli") / "template" / source).read_text(encoding="utf-8")
        text = text.replace(_PLACEHOLDER, name)
        path = folder / destination.replace(_PLACEHOLDER, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

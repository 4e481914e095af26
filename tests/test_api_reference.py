"""The API reference lists all that is public, with the signatures that the code has."""

import inspect
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import attrs
import pytest

import halden as hal
from halden.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", PAGE, re.MULTILINE | re.DOTALL))
PUBLIC = {name: getattr(hal, name) for name in hal.__all__}
CLASSES = [
    name
    for name, value in PUBLIC.items()
    if inspect.isclass(value) and not issubclass(value, Exception)
]


def entries(text, column=0):
    """Each name in a column of the text's tables, with what stands in brackets after it."""
    cells = [line.split("|")[column + 1] for line in text.splitlines() if line.startswith("|")]
    return dict(re.findall(r"`(\w+)(\(.*?\))?`", " ".join(cells)))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<class 'numpy(.*?)'>", r"np\1", str(inspect.Signature(plain))).replace("'", '"')


def members(kind):
    if issubclass(kind, Enum):
        return dict.fromkeys(kind.__members__)
    inherited = dir(Mapping) if issubclass(kind, Mapping) else ()
    names = [name for name in dir(kind) if name[0] != "_" and name not in inherited]
    return {name: getattr(kind, name) for name in names}


def assert_lists(listed, actual):
    assert set(listed) == set(actual)
    for name, value in actual.items():
        if inspect.isroutine(value) and listed[name] != "(...)":
            assert name + listed[name] == name + signature(value)


def test_every_public_name_is_listed():
    own = {title for title in SECTIONS if title.startswith("`")}
    rest = "\n".join(text for title, text in SECTIONS.items() if title not in own)
    listed = {name: tail for name, tail in entries(rest).items() if not name.isupper()}
    assert_lists(listed | {title.strip("`"): "" for title in own}, PUBLIC)


@pytest.mark.parametrize("name", CLASSES)
def test_every_member_is_listed(name):
    kind = type(hal.kernel(lambda: None)) if name == "Kernel" else PUBLIC[name]
    if attrs.has(kind):
        (row,) = re.findall(rf"^\| `{name}` \|.*", SECTIONS["Records"], re.MULTILINE)
        assert_lists(entries(row, column=1), members(kind))
    else:
        assert_lists(entries(SECTIONS[f"`{name}`"]), members(kind))


def test_every_environment_variable_is_listed():
    files = [*ROOT.glob("core/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert set(entries(SECTIONS["Environment variables"])) == set(
        re.findall(r'(?:env\w*(?:\.get)?|settings\.read|_read_size)[(\[]\s*"(HALDEN_\w+)"', source)
    )


def test_every_command_is_listed():
    assert set(re.findall(r"\| `halden ([\w-]+)", SECTIONS["Commands"])) == set(COMMANDS)

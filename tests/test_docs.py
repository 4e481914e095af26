"""The Python samples of the README and the manual run as they stand, and their links resolve."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(
    r"(?P<skip><!-- not run -->\n)?^(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


def samples_as_script(text):
    """A page's samples as one program, each on the lines that it has in the page."""
    script = ""
    for fence in FENCE.finditer(text):
        if fence["language"] == "python" and not fence["skip"]:
            script += "\n" * (text.count("\n", 0, fence.start("code")) - script.count("\n"))
            script += textwrap.dedent(fence["code"])
    return script


def test_samples_keep_their_line_numbers():
    page = "a\n```python\nx\n```\n<!-- not run -->\n```python\ny\n```\n  ```python\n  z\n  ```\n"
    lines = samples_as_script(page).splitlines()
    assert {number: line for number, line in enumerate(lines, 1) if line} == {3: "x", 10: "z"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if samples_as_script(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_samples_run(page, run_child, require_program):
    if page.name == "codegen.md":
        require_program("c++")
    script = samples_as_script(page.read_text(encoding="utf-8"))
    assert run_child(script, env={"HALDEN_DEVICE": "cpu"}).stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""A kernel's text is found wherever Python keeps it, and is never other than what runs."""

import ast
import importlib
import linecache
import subprocess
import sys
from pathlib import Path

import pytest

from halden.compiler import frontend
from halden.errors import CompileError

SCRIPT = """\
from halden.compiler import arguments, frontend
def helper(): return 41

def kernel():
    print(helper() + 1)

frontend.capture(kernel)
print(frontend.translate(kernel, arguments.Signature((), 1)).kernel.info.sites[0].parts)
"""


@pytest.fixture
def printed(translate):
    return lambda function: translate(function).kernel.info.sites[-1].parts[0].strip()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """`module(text)` imports a file with that text, and gives the module and the file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        path = tmp_path / "edited.py"
        path.write_text(text)
        importlib.invalidate_caches()
        sys.modules.pop("edited", None)
        return importlib.import_module("edited"), path

    yield load
    sys.modules.pop("edited", None)


def python(*options, **streams):
    done = subprocess.run(
        [sys.executable, *options],
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
        **streams,
    )
    return done.stdout + done.stderr


def test_a_command_line_program():
    assert "('42\\n',)" in python("-c", SCRIPT, "argument")


def test_a_script_redirected_from_a_file(tmp_path):
    (tmp_path / "script").write_text(SCRIPT)
    with (tmp_path / "script").open() as script:
        assert "('42\\n',)" in python(stdin=script)


def test_a_piped_script_works_or_is_told_what_to_do():
    output = python(input=SCRIPT)
    assert "('42\\n',)" in output or "save the script to a file" in output


def test_the_interactive_prompt(tmp_path, monkeypatch):
    pytest.importorskip("readline")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TERM", "dumb")
    on_a_terminal = "import pty, sys; pty.spawn([sys.executable, '-q'])"
    assert "('42\\n',)" in python("-c", on_a_terminal, input=SCRIPT + "exit()\n")


def test_text_given_to_exec(capsys):
    exec(SCRIPT, {})
    assert capsys.readouterr().out == "('42\\n',)\n"


@pytest.mark.parametrize("name", [str, Path, "open"])
def test_a_file_that_is_read_for_exec(capsys, tmp_path, name):
    def run(held):
        exec(held.read() if name == "open" else Path(held).read_text(), {})

    # It differs from `SCRIPT`, which would be found among the globals.
    (tmp_path / "script.py").write_text(SCRIPT.replace("41", "17"))
    with (tmp_path / "script.py").open() as file:
        run(file if name == "open" else name(file.name))
    assert capsys.readouterr().out == "('18\\n',)\n"


def test_text_that_is_gone_is_refused_with_the_cure(translate):
    namespace = {}
    exec("def {}(): pass".format("GONE".lower()), namespace)
    with pytest.raises(CompileError, match=r"source of gone\(\) cannot be found(?s:.*)linecache"):
        translate(namespace["gone"])


def test_a_notebook_cell_that_is_run_again(printed):
    def run_cell(value):
        text = f"import math\ndef kernel():\n    print(math.floor({value}))\n"
        linecache.cache["<cell>"] = len(text), None, text.splitlines(True), "<cell>"
        namespace = {}
        for statement in ast.parse(text).body:
            exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespace)
        frontend.capture(namespace["kernel"])
        return namespace["kernel"]

    first, second = run_cell(1.5), run_cell(2.5)
    assert (printed(first), printed(second)) == ("1", "2")


def test_a_file_edited_after_decoration_gives_the_running_code(module, printed):
    edited, path = module("def helper(): return 1\ndef kernel(): print(helper())\n")
    frontend.capture(edited.kernel)
    path.write_text("def helper(): return 22\ndef kernel(): print(-helper())\n")
    linecache.clearcache()
    assert printed(edited.kernel) == "1"


@pytest.mark.parametrize(("old", "new"), [("1", "2"), ("1", "1.0"), ("0.0", "-0.0"), ("1", "(")])
def test_a_helper_edited_before_it_was_seen_is_refused(module, define, translate, old, new):
    edited, path = module(f"def helper(): return {old}\n")
    path.write_text(f"def helper(): return {new}\n")
    with pytest.raises(CompileError, match=r"not that of the running function(?s:.*)reload"):
        translate(define("def f(): print(helper())", helper=edited.helper))


def test_a_function_that_only_moved_keeps_its_line_numbers(module, translate):
    edited, path = module("def kernel():\n    print(1)\n")
    path.write_text("# New.\n\ndef kernel():\n    print(1)\n")
    (frame,) = translate(edited.kernel).kernel.info.sites[0].frames
    assert (frame.line, frame.text) == (2, "    print(1)")


def test_lambdas_on_one_line_are_told_apart(printed):
    functions = lambda: print(1), lambda: print(2), (lambda: lambda: print(3))()
    assert [printed(function) for function in functions] == ["1", "2", "3"]


def test_lambdas_with_branches_on_one_line_are_told_apart(define, printed):
    a, b = define("f = lambda: print(1) if math.e else 0, lambda: not math.pi or print(2)")
    assert (printed(a), printed(b)) == ("1", "2")


def test_an_assert_that_pytest_rewrote_is_the_one_written(translate):
    def kernel(n):
        assert n > 0, "as written"

    assert "@pytest_ar" in kernel.__code__.co_names
    assert translate(kernel, 1).kernel.info.sites[0].parts == ("as written",)

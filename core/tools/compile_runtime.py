"""Compiles the modules that every small operation passes through, with Cython.

Run as a script, it does that in place, for a checkout that is installed as editable, and
prints the build that is then in use. Lacking the means to compile is an error only when
`HALDEN_BUILD` is `compiled`.
"""

import contextlib
import hashlib
import json
import os
import runpy
import shutil
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import declarations
from Cython.Build import cythonize
from Cython.Compiler.Errors import CompileError
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

PACKAGE = Path(__file__).resolve().parents[1] / "src/halden"
#: Loaded by its path, since the package cannot be imported before its dependencies are there.
layout = SimpleNamespace(**runpy.run_path(str(PACKAGE / "_build.py")))
IN_PLACE: Path = PACKAGE / layout.FOLDER
#: Each comes after those that it imports.
MODULES = [
    f"halden.runtime.{name}"
    for name in (
        "base.process", "base.mapped", "base.element_types", "base.layout", "base.device_state",
        "ordering.stream_state", "ordering.outcome",
        "ordering.queue_state", "ordering.access_log", "ordering.storage", "ordering.scheduler",
        "ordering.cleanup", "ordering.issue", "memory.pool", "memory.elements",
        "memory.producers", "memory.foreign_streams",
        "commands.current", "commands.flattening", "commands.patterns", "commands.variant",
        "commands.moves", "commands.transfer", "commands.creation", "commands.borrowing",
        "commands.call", "commands.replay", "commands.routine_call",
    )
] + ["halden.numpy._shortcuts"]  # fmt: skip
#: With these checks, the compiled code raises where C would read a wrong address or wrap around.
_DIRECTIVES = {"language_level": 3, "nonecheck": True, "overflowcheck": True, "auto_pickle": False}
#: Cython leaves some arithmetic on literals to C, where it must not overflow unnoticed.
_FLAGS = ["-O2", "-g0", "-Wno-array-bounds", "-Werror=overflow", "-Werror=shift-count-overflow"]


class UnavailableError(Exception):
    """This Python or this machine cannot have the compiled build, whatever the source says."""


def _probe() -> None:
    """Finds out quickly what is lacking, by compiling in the current folder."""
    if sysconfig.get_config_var("Py_GIL_DISABLED") and layout.wanted() != "compiled":
        raise UnavailableError("extension modules would switch this Python's GIL back on")
    for header, lack in (
        ("stdlib.h", "there was no working C compiler"),
        ("Python.h", "Python's headers were missing (Debian has them in python3-dev)"),
    ):
        Path("probe.c").write_text(f"#include <{header}>\nvoid *PyInit_probe(void) {{return 0;}}\n")
        try:
            _compile([Extension("probe", ["probe.c"])])
        except (BaseError, CCompilerError, OSError) as error:
            raise UnavailableError(lack) from error


def build(folder: Path) -> None:
    """Fills a folder with the extension modules and, last of all, their manifest."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _probe()
        print("Compiling halden's runtime, which takes about a minute.", file=sys.stderr)
        modules: dict[str, declarations.Module] = {}
        digests, extensions = {}, []
        for name in MODULES:
            digests[name] = layout.digest(name)
            module = declarations.Module(layout.source_of(name).read_text("utf-8"), modules)
            modules[name], path = module, Path(*name.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            for package in path.parents[:-1]:
                (package / "__init__.py").touch()
            path.write_text(module.code(), "utf-8")
            path.with_suffix(".pxd").write_text(module.declarations(), "utf-8")
            extensions.append(
                Extension(name, [str(path)], extra_compile_args=_FLAGS * (os.name == "posix"))
            )
        extensions = cythonize(extensions, compiler_directives=_DIRECTIVES, quiet=True)
        for extension in extensions:
            # Another module's C method, taken as a value, would silently lose its `self`.
            if "cfunc.to_py" in Path(extension.sources[0]).read_text("utf-8"):
                raise CompileError(None, f"{extension.name} must wrap a method in a lambda")
        built = _compile(extensions)
        folder.mkdir(exist_ok=True)
        (folder / layout.MANIFEST).unlink(missing_ok=True)
        (folder / layout.NOTE).unlink(missing_ok=True)
        for name, file in built.items():
            # A running process may have the old file mapped, so it is not written over.
            (folder / f"{name}{layout.SUFFIX}").unlink(missing_ok=True)
            shutil.copy(file, folder / f"{name}{layout.SUFFIX}")
    (folder / layout.MANIFEST).write_text(json.dumps(digests))


def leave_note(folder: Path, reason: str) -> None:
    """Tells `halden info` why the folder has no modules."""
    folder.mkdir(exist_ok=True)
    (folder / layout.NOTE).write_text(reason, "utf-8")


def _compile(extensions: list[Extension]) -> dict[str, str]:
    command = Distribution({"ext_modules": extensions}).get_command_obj("build_ext")
    command.parallel, command.force = os.cpu_count(), True
    command.ensure_finalized()
    command.run()
    return {each.name: command.get_ext_fullpath(each.name) for each in extensions}


def build_in_place() -> None:
    """Does nothing if the modules were made from the present source by the present tools."""
    tools = b"".join(Path(file).read_bytes() for file in (__file__, declarations.__file__))
    recipe = f"{version('cython')} {hashlib.sha256(tools).hexdigest()}"
    stamp = IN_PLACE / f"recipe{layout.SUFFIX}.txt"
    with contextlib.suppress(ImportError, FileNotFoundError):
        if layout.compiled_modules(IN_PLACE) and stamp.read_text() == recipe:
            return
    build(IN_PLACE)
    stamp.write_text(recipe)


def main() -> str:
    if layout.wanted() == "python":
        return "python"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            build_in_place()
    except UnavailableError as error:
        if layout.wanted() == "compiled":
            sys.exit(f"HALDEN_BUILD is 'compiled', but {error}")
        leave_note(IN_PLACE, str(error))
        print(f"halden's runtime stays in Python, which is slower: {error}", file=sys.stderr)
        return "python"
    return "compiled"


if __name__ == "__main__":
    print(main())

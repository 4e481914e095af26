"""Layers import only upwards, plugins only `halden.backend`, and all only what they declare."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = ROOT / "core/src/halden"
PLUGINS = sorted(ROOT.glob("plugins/*/src/halden_*"))
#: Backends that ship inside the core, and get no privilege from that.
INNER_PLUGINS = [CORE / "testing/mock", CORE / "cli/template"]
LAYERS = {"errors": 0, "records": 0, "compiler": 1, "backend": 2, "runtime": 3}
TOP = len(LAYERS)


def module_name(path):
    source = next(parent for parent in path.parents if parent.name == "src")
    return ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")


def imports(package):
    """Each module with each dotted name that it imports, inside functions too."""
    for path in sorted(package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            yield from ((module_name(path), name) for name in names)


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer(name):
    return LAYERS.get(f"{name}.".split(".")[1], TOP)


def test_core_layers_import_only_upwards():
    inner = [(module, name) for module, name in imports(CORE) if within(name, "halden")]
    assert {layer(module) for module, _ in inner} == {*LAYERS.values(), TOP}
    assert [(module, name) for module, name in inner if layer(name) > layer(module)] == []


def test_the_core_imports_no_plugin():
    assert [pair for pair in imports(CORE) if pair[1].startswith("halden_")] == []


@pytest.mark.parametrize("package", PLUGINS + INNER_PLUGINS, ids=lambda path: path.name)
def test_a_plugin_imports_only_the_public_backend_package(package):
    own = module_name(package / "__init__.py")
    foreign = [
        (module, name)
        for module, name in imports(package)
        if name.startswith("halden") and not within(name, own)
    ]
    assert foreign
    wrong = [pair for pair in foreign if not within(pair[1], "halden.backend") or "._" in pair[1]]
    assert wrong == []


def test_the_conformance_suite_uses_only_the_public_api():
    inner = [pair for pair in imports(CORE / "testing/conformance") if within(pair[1], "halden")]
    assert inner
    assert [pair for pair in inner if layer(pair[1]) != TOP or "._" in pair[1]] == []


@pytest.mark.parametrize("package", [CORE, *PLUGINS], ids=lambda path: path.name)
def test_a_package_declares_what_it_imports(package):
    def requirements(folder):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        extras = project.get("optional-dependencies", {}).values()
        lines = [*project["dependencies"], *(line for extra in extras for line in extra)]
        return {re.match(r"[\w-]+", line)[0] for line in lines}

    declared = requirements(package.parents[1]) | requirements(ROOT / "core")
    providers = packages_distributions()
    tops = {name.partition(".")[0] for _, name in imports(package)}
    for top in tops - sys.stdlib_module_names - {"halden", package.name}:
        # A package that this platform does not install is known only by its prefix.
        names = providers.get(top) or [name for name in declared if name.startswith(top)]
        assert declared & {name.lower().replace("_", "-") for name in names}, top


def test_importing_and_decorating_load_no_vendor_library(run_child):
    output = run_child(
        """
        import importlib, sys
        import halden as hal

        @hal.kernel
        def clear(x):
            x[hal.global_id(0)] = 0

        for name in sys.argv[1:]:
            importlib.import_module(name)
        print(*sys.modules, sep="\\n")
        """,
        "halden.testing.mock",
        *(package.name for package in PLUGINS),
    )
    loaded = {name.partition(".")[0] for name in output.stdout.split()}
    assert "halden_cpu" in loaded
    assert not loaded & {"cuda", "llvmlite", "mpi4py", "pytest", "rocm"}

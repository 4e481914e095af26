"""Layers import only upwards, plugins only `halden.backend`, and all only what they declare.

No files import each other in a circle, even inside functions or for annotations.
"""

import ast
import functools
import graphlib
import itertools
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import halden as hal

ROOT = Path(__file__).parents[1]
CORE = ROOT / "core/src/halden"
PLUGINS = sorted(ROOT.glob("plugins/*/src/halden_*"))
#: Backends that ship inside the core, and get no privilege from that.
INNER_PLUGINS = [CORE / "testing/mock", CORE / "cli/template"]
#: The layer of `halden` itself, and of the names that it exports.
PACKAGE = 4
LAYERS = {
    "_build": 0, "errors": 0, "locks": 0, "records": 0, "settings": 0,
    "compiler": 1, "backend": 2, "runtime": 3,
    "numpy": 5, "testing": 6, "cli": 6, "__main__": 6,
}  # fmt: skip
#: The one import that goes the other way: it gives arrays their operators and methods.
SEAM = "halden.runtime.api.seam", "halden.numpy._methods"
#: A folder of `halden.runtime` may import from those of a lower or equal rank.
RUNTIME_RANKS = {
    "base": 0, "ordering": 1, "memory": 2, "commands": 3, "api": 4,
    "channels": 5, "tracing": 5, "bundle": 5, "lifecycle": 5,
}  # fmt: skip
#: The public classes name each other in annotations, so such imports may form circles here.
PUBLIC_CLASSES = "halden.runtime.api"


def module_name(path):
    source = next(parent for parent in path.parents if parent.name == "src")
    return ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")


def imported_names(node, typing_only=False):
    """Each dotted name imported below `node`, and whether that is under `if TYPE_CHECKING:`."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, typing_only) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"a relative import: {ast.unparse(node)}"
        yield from ((f"{node.module}.{alias.name}", typing_only) for alias in node.names)
    guards = ("TYPE_CHECKING", "typing.TYPE_CHECKING")
    guarded = node.body if isinstance(node, ast.If) and ast.unparse(node.test) in guards else []
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child, typing_only or child in guarded)


def modules(package):
    """The syntax tree of each module, by its name."""
    paths = sorted(package.rglob("*.py"))
    return {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


@functools.cache
def names_by_module(package):
    return {module: list(imported_names(tree)) for module, tree in modules(package).items()}


def imports(package):
    """Each module with each dotted name that it imports, inside functions too."""
    for module, names in names_by_module(package).items():
        yield from ((module, name) for name, _ in names)


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def layer(name):
    return LAYERS.get(f"{name}.".split(".")[1], PACKAGE)


def import_graph(*packages):
    """The files that each file imports from.

    `from package import module` leads to that module alone, and not to the package's `__init__`,
    which is therefore free to re-export its submodules.
    """
    files = {name: found for each in packages for name, found in names_by_module(each).items()}
    graph = {module: set() for module in files}
    for module, names in files.items():
        for name, typing_only in names:
            source = name if name in files else name.rpartition(".")[0]
            excused = typing_only and all(within(end, PUBLIC_CLASSES) for end in (module, source))
            if source in files and not excused and (module, source) != SEAM:
                graph[module].add(source)
    return graph


def find_circle(graph):
    """Modules that each import the next, of which the last is the first again, or else none."""
    try:
        graphlib.TopologicalSorter({name: sorted(graph[name]) for name in graph}).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other_in_a_circle():
    circle = find_circle(import_graph(CORE, *PLUGINS))
    assert not circle, "an import circle:\n  " + "\n  imports ".join(circle)


@pytest.mark.parametrize(
    ("package", "closing_import", "expected"),
    [
        ("planted", "", ""),
        ("planted", "import planted.a", "a b c"),
        ("planted", "from planted import a", "a b c"),
        ("planted", "from planted import thing", "planted a b c"),
        ("planted", "def f():\n    from planted.a import thing", "a b c"),
        ("planted", "if TYPE_CHECKING:\n    from planted.a import thing", "a b c"),
        (PUBLIC_CLASSES, f"if TYPE_CHECKING:\n    import {PUBLIC_CLASSES}.a", ""),
        (PUBLIC_CLASSES, f"if TYPE_CHECKING: ...\nelse:\n    import {PUBLIC_CLASSES}.a", "a b c"),
        (PUBLIC_CLASSES, f"def f():\n    import {PUBLIC_CLASSES}.a", "a b c"),
    ],
)
def test_a_planted_circle_is_found(tmp_path, package, closing_import, expected):
    folder = tmp_path.joinpath("src", *package.split("."))
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(f"from {package}.a import thing")
    (folder / "a.py").write_text(f"from {package} import b")
    (folder / "b.py").write_text(f"from {package}.c import other")
    (folder / "c.py").write_text(closing_import)
    graph = import_graph(folder)
    circle = find_circle(graph)
    assert {name.rpartition(".")[2] for name in circle} == set(expected.split())
    assert all(second in graph[first] for first, second in itertools.pairwise(circle))


def test_runtime_folders_import_only_from_those_before_them():
    def folder(module):
        return module.split(".")[2]

    graph = import_graph(CORE)
    inner = {module for module in graph if module.startswith("halden.runtime.")}
    assert set(map(folder, inner)) <= set(RUNTIME_RANKS)
    pairs = sorted((module, source) for module in inner for source in graph[module] & inner)
    assert [(a, b) for a, b in pairs if RUNTIME_RANKS[folder(b)] > RUNTIME_RANKS[folder(a)]] == []
    # Folders of one rank could form a circle that no files do.
    folders = {name: set() for name in RUNTIME_RANKS}
    for module, source in pairs:
        folders[folder(module)] |= {folder(source)} - {folder(module)}
    assert find_circle(folders) == []


def test_core_layers_import_only_upwards():
    inner = [(module, name) for module, name in imports(CORE) if within(name, "halden")]
    assert {module for module in names_by_module(CORE) if layer(module) == PACKAGE} == {"halden"}
    assert {layer(module) for module, _ in inner} == {*LAYERS.values(), PACKAGE}
    assert [(module, name) for module, name in inner if layer(name) > layer(module)] == [SEAM]


def private_uses(tree):
    """What a module takes from `halden`, or from any object but `self`, that is not public."""
    public = {"halden", *(f"halden.{name}" for name in hal.__all__)}
    found = [
        name
        for name, _ in imported_names(tree)
        if name.startswith("halden") and name not in public and not within(name, "halden.numpy")
    ]
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("hal"), name) if name not in hal.__all__:
                found.append(ast.unparse(node))
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(_, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]
            ) if re.fullmatch(r"_\w*[^_]", name):
                found.append(ast.unparse(node))
    return found


def test_the_array_library_uses_only_public_names():
    trees = modules(CORE / "numpy")
    assert SEAM[1] in trees
    assert [(module, use) for module, tree in trees.items() for use in private_uses(tree)] == []


@pytest.mark.parametrize(
    "line",
    [
        "from halden.runtime.api.array import Array",
        "from halden import runtime",
        "import halden.backend",
        "hal.runtime.api",
        "x._view",
        "self.array._view",
        "getattr(x, '_view', None)",
    ],
)
def test_a_planted_private_use_is_found(line):
    assert len(private_uses(ast.parse(line))) == 1


def test_the_build_is_chosen_before_anything_else_is_imported():
    names = [(module, name) for module, name in imports(CORE) if module.count(".") < 2]
    assert next(name for module, name in names if module == "halden") == "halden._build"
    # The build tools load it where no dependency is installed.
    needed = {name.partition(".")[0] for module, name in names if module == "halden._build"}
    assert needed
    assert needed <= sys.stdlib_module_names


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
    public = PACKAGE, LAYERS["backend"], LAYERS["numpy"], LAYERS["testing"]
    assert [pair for pair in inner if layer(pair[1]) not in public or "._" in pair[1]] == []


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


def test_importing_and_decorating_load_no_vendor_library_and_no_array_library(run_child):
    output = run_child(
        """
        import importlib, sys
        import halden as hal

        @hal.kernel
        def clear(x):
            x[hal.global_id(0)] = 0

        @hal.fuse
        def double(x):
            return 2 * x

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
    assert "halden.numpy" not in output.stdout.split()

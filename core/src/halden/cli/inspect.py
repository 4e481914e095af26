"""Print what a bundle holds. None of its code is loaded, and no driver is needed."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from halden.compiler.signature import ArrayType, Parameter
from halden.runtime.api.bundle import layout
from halden.runtime.api.bundle.layout import Bundle, Overload
from halden.runtime.api.bundle.notation import format_signature, format_type
from halden.runtime.commands.executable import read_binary


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("bundle", help="a file from `halden compile`")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--json", action="store_true", help="print JSON, with the sources")
    view.add_argument("--source", metavar="FILE", help="print one of the embedded sources")
    options = parser.parse_args(arguments)
    bundle = layout.read(read_binary(options.bundle))
    if options.json:
        print(json.dumps(_summary(bundle), indent=2))
        return 0
    if options.source is None:
        lines = list(_as_text(_summary(bundle)))
    elif options.source in bundle.sources:
        lines = bundle.sources[options.source].removesuffix("\n").split("\n")
    else:
        parser.error(f"the bundle has no source {options.source!r}; it has {list(bundle.sources)}")
    for line in lines:
        print(_printable(line))
    return 0


def _printable(line: str) -> str:
    """A file's text must not be able to send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)


def _summary(bundle: Bundle) -> dict[str, Any]:
    def export(name: str, overload: Overload) -> dict[str, Any]:
        info = overload.info
        bindings = sum(isinstance(parameter.type, ArrayType) for parameter in info.parameters)
        return {
            "name": name,
            "signature": format_signature(name, overload.signature),
            "file": info.location.file,
            "line": info.location.line,
            "bindings": bindings,
            "constants": len(info.parameters) - bindings,
            "parameters": [
                {"name": each.name, "type": format_type(each.type), "access": _access(each)}
                for each in info.parameters
            ],
            "group_size": overload.signature.group_size,
            "shared_bytes": info.shared_bytes,
            "features": sorted(info.features),
            "module_bytes": {
                str(target): len(module.code)
                for target, module in zip(bundle.targets, overload.modules, strict=True)
            },
        }

    kernels = bundle.kernels.items()
    return {
        "version": layout.VERSION,
        "targets": {str(target): target.producer for target in bundle.targets},
        "exports": [export(name, each) for name, kernel in kernels for each in kernel.overloads],
        "sources": dict(bundle.sources),
    }


def _access(parameter: Parameter) -> str:
    if not isinstance(parameter.type, ArrayType):
        return "constant"
    return "_".join(["read"] * parameter.reads + ["write"] * parameter.writes) or "unused"


def _as_text(summary: dict[str, Any]) -> Iterator[str]:
    yield f"halden bundle, format version {summary['version']}"
    yield from ("", "targets")
    yield from (f"  {name:20} {producer}" for name, producer in summary["targets"].items())
    for export in summary["exports"]:
        yield from ("", export["signature"])
        yield f"  from {export['file']}:{export['line']}"
        yield f"  bindings: {export['bindings']}, constants: {export['constants']}"
        for each in export["parameters"]:
            yield f"    {each['name']:12} {each['type']:24} {each['access']}"
        if export["features"]:
            yield f"  needs {', '.join(export['features'])}"
        if export["shared_bytes"]:
            yield f"  shared memory: {export['shared_bytes']:,} bytes"
        yield "  modules"
        yield from (f"    {name:20} {n:9,} bytes" for name, n in export["module_bytes"].items())
    yield from ("", "sources")
    yield from (f"  {name}" for name in summary["sources"])

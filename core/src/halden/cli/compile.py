"""Compile Python kernels ahead of time, for any targets, into a bundle that device.load takes."""

import argparse
import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from halden.compiler.arguments import Signature
from halden.runtime.api.bundle import building, layout, notation
from halden.runtime.api.kernel import PythonKernel


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("source", help="a Python file or a module's name; it is imported")
    parser.add_argument(
        "-k",
        "--kernel",
        action="append",
        required=True,
        metavar="SIGNATURE",
        help="such as 'saxpy(float32[:], float32[:], float)', 'blur(uint8[:, :], rank=2)' or "
        "'scan(strided(int32[:]), group_size=256)'; repeat it for each kernel and signature",
    )
    parser.add_argument(
        "-t",
        "--target",
        action="append",
        required=True,
        metavar="DRIVER[:TARGET]",
        help="a driver and one of its targets, as `halden info` shows them; a driver alone "
        "means its devices on this machine; repeat it for each",
    )
    parser.add_argument("-o", "--output", type=Path, help="default: SOURCE.halden, here")
    options = parser.parse_args(arguments)

    path = Path(options.source)
    is_file = path.suffix == ".py" or path.is_file()
    output = options.output or Path(f"{path.stem if is_file else options.source}.halden")
    if output.resolve() == path.resolve():
        parser.error(f"writing {output} would replace the source; name another file")
    try:
        requests = [notation.parse_signature(text) for text in options.kernel]
    except ValueError as error:
        parser.error(str(error))
    targets = [target for text in options.target for target in building.find_targets(text)]

    namespace = _run_file(path) if is_file else _import(parser, options.source)
    known = {name: value for name, value in namespace.items() if isinstance(value, PythonKernel)}
    kernels: dict[str, tuple[PythonKernel, list[Signature]]] = {}
    for name, signature in requests:
        if name not in known:
            names = ", ".join(known) or "none"
            parser.error(f"{options.source} has no @hal.kernel named {name!r}; it has {names}")
        kernels.setdefault(name, (known[name], []))[1].append(signature)
    try:
        bundle = building.build(kernels, targets)
        data = layout.write(bundle)
    except (TypeError, ValueError, OverflowError) as error:
        parser.error(str(error))
    output.write_bytes(data)
    print(f"wrote {output}, {len(data):,} bytes, for {', '.join(map(str, bundle.targets))}")
    return 0


def _run_file(path: Path) -> dict[str, Any]:
    """Runs it as Python would, with its neighbours importable, but not as `__main__`."""
    sys.path.insert(0, str(path.resolve().parent))
    return runpy.run_path(str(path), run_name="__halden_source__")


def _import(parser: argparse.ArgumentParser, name: str) -> dict[str, Any]:
    if not all(part.isidentifier() for part in name.split(".")):
        parser.error(f"{name!r} is neither a file nor a module's name")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return vars(importlib.import_module(name))
    except ModuleNotFoundError as error:
        parser.error(f"cannot import {name}: {error}")

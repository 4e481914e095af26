"""Run the conformance suite on a device. Further arguments, such as -k, -x or -n, go to pytest."""

import argparse
import shlex
import sys
from importlib.resources import files
from importlib.util import find_spec

_NEEDED = {"pytest": "pytest", "pytest_timeout": "pytest-timeout"}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.usage = "%(prog)s [-h] [URI] [PYTEST ARGUMENT ...]"
    parser.add_argument(
        "uri",
        nargs="?",
        metavar="URI",
        help="such as cpu, cuda:1 or 'cuda?command_buffer=graph' (default: the current device)",
    )
    # Only the first argument can be the URI: a later word is the value of one of pytest's options.
    options, unknown = parser.parse_known_args(arguments[:1])

    missing = " ".join(package for module, package in _NEEDED.items() if not find_spec(module))
    if missing:
        cure = f"{shlex.quote(sys.executable)} -m pip install {missing}"
        parser.exit(1, f"{parser.prog}: error: the suite runs under pytest; run `{cure}`\n")

    import pytest

    suite = files("halden.testing") / "conformance"
    device = [f"--device={options.uri}"] if options.uri is not None else []
    settings = ["-c", str(suite / "pytest.ini")]
    return pytest.main([str(suite), *settings, *device, *unknown, *arguments[1:]])

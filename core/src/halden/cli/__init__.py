"""The `halden` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from halden.errors import HalError

#: Each is the module of the same name, with `main(parser, arguments) -> exit code`.
COMMANDS = {
    "info": "list the drivers and their devices, or why a driver is unavailable",
    "check": "run the conformance suite on a device",
    "bench": "measure a device's launch cost and bandwidth",
    "compile": "compile Python kernels ahead of time into a bundle",
    "inspect": "print what a bundle holds",
    "new-backend": "write a working backend plugin to start from",
}


def _parser() -> argparse.ArgumentParser:
    width = max(map(len, COMMANDS))
    rows = [f"  {name:{width}}  {summary}" for name, summary in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        prog="halden",
        usage="halden [-h] [--version] COMMAND ...",
        description="\n".join(["commands:", *rows]),
        epilog="`halden COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"halden {version('halden-core')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and gives its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = _parser().parse_args(arguments[:1] or ["--help"]).command
    module = importlib.import_module(f"{__name__}.{command.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"halden {command}", description=module.__doc__)
    try:
        code = int(module.main(parser, arguments[1:]))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, so Python's own flush at exit must not try again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (HalError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return code

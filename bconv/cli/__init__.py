"""The `bconv` command. Its modules import torch only once a command runs."""

import argparse
import io
import sys
from collections.abc import Sequence

from bconv.cli import ablate, algebra, bench, doctor, eval, study, sweep, train

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (bench, doctor, train, sweep, eval, study, ablate, algebra)
}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    parser = argparse.ArgumentParser(prog="bconv", description="Fast bilinear convolutions.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, RuntimeError, ArithmeticError, MemoryError) as error:
        message = str(error) or (
            "out of memory; try smaller sizes" if isinstance(error, MemoryError) else repr(error)
        )
        print(f"bconv {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"bconv {arguments.command}: interrupted", file=sys.stderr)
        return 130
    return 0

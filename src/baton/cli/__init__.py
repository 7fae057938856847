"""The `baton` command. Each module is one subcommand, and imports the heavy parts only when it runs."""

import argparse
import os
import sys
from collections.abc import Iterable
from importlib import import_module

from baton import __version__
from baton.cli import up
from baton.cli.parser import CommandParser
from baton.errors import SetupError

_COMMANDS = ("up", "serve", "route", "batch", "chat", "status", "bench", "plan")


def make_parser(names: Iterable[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = CommandParser(prog="baton", description="An LLM serving engine with prefill-decode disaggregation.")
    parser.example = up.EXAMPLE
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = import_module(f"baton.cli.{name}")
        # An abbreviation that works today would break when a later flag starts the same way.
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.example, command.usage = module.EXAMPLE, f"%(prog)s {getattr(module, 'USAGE', '[options]')}"
        module.add_flags(command)
        command.set_defaults(run=module.run, refuse_unknown=command.refuse_unknown)
    return parser


def main() -> None:
    # Baton does not multiply with NumPy, whose BLAS threads would spin on every core after the import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    named = [name for name in sys.argv[1:2] if name in _COMMANDS]  # the others would only slow its start
    arguments, unknown = make_parser(named or _COMMANDS).parse_known_args()
    if unknown:  # argparse would point to the help of `baton` itself, which lists no flags
        arguments.refuse_unknown(unknown)
    try:
        arguments.run(arguments)
    except SetupError as error:
        sys.exit(f"baton: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)

"""Runs a command with hostadam.deepspeed.enable() in all its Python processes."""

import argparse
import os
import signal
import sys
from pathlib import Path


def run(command: list[str]) -> None:
    """Becomes the command, so that its signals and exit status are its own."""
    path = [str(Path(__file__).parents[1] / "_startup"), os.environ.get("PYTHONPATH")]
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": ":".join(filter(None, path))})
    except OSError as error:
        print(f"hostadam run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hostadam run -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER)


def main(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise ValueError("no command was given")
    run(command)

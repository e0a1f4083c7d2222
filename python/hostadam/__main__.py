"""The `hostadam` command."""

import argparse
import os
import signal
import sys
from pathlib import Path


def run(command: list[str]) -> None:
    """Becomes the command, so that its signals and exit status are its own."""
    path = [str(Path(__file__).parent / "_startup"), os.environ.get("PYTHONPATH")]
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": ":".join(filter(None, path))})
    except OSError as error:
        print(f"hostadam run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def main() -> None:
    parser = argparse.ArgumentParser(prog="hostadam")
    commands = parser.add_subparsers(dest="name", required=True)
    runner = commands.add_parser(
        "run",
        usage="hostadam run -- COMMAND...",
        help="run a command with hostadam.deepspeed.enable() in all its Python processes",
    )
    runner.add_argument("command", nargs=argparse.REMAINDER)
    command = parser.parse_args().command
    if command[:1] == ["--"]:
        del command[0]
    if not command or not command[0]:
        runner.error("no command was given")
    run(command)


if __name__ == "__main__":
    main()

"""Runs a command with hostadam.enable() in all its Python processes.

Each Adam or AdamW that the command builds then keeps its state in host RAM.
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hostadam import _config, _options
from hostadam._frameworks import notice, switch
from hostadam._host import system

# DeepSpeed's launcher passes the variables that begin with PYTHON to the other machines. It does
# not escape quotes or commas, so the value has none. hostadam_run.pth looks for this name too.
_OPTIONS_VARIABLE = "PYTHON_HOSTADAM_OPTIONS"


def enable_in_this_process() -> None:
    """Each of the command's Python processes calls this once it has imported torch."""
    switch.enable(**json.loads(unquote(os.environ.get(_OPTIONS_VARIABLE, "{}"))))


def run(command: list[str], given: dict[str, Any]) -> None:
    """Becomes the command, so that its signals and exit status are its own."""
    path = [str(Path(__file__).parents[1] / "_startup"), os.environ.get("PYTHONPATH")]
    notice.begin_a_command()
    os.environ[_OPTIONS_VARIABLE] = quote(json.dumps(given), safe="")
    os.environ["PYTHONPATH"] = ":".join(filter(None, path))
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.sched_setaffinity(0, system.CPUS_AT_IMPORT)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"hostadam run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hostadam run [OPTION...] -- COMMAND..."
    for name, option in _config.OPTIONS.items():
        value = "[true|false]" if _config.is_flag(name) else "VALUE"
        flags = dict.fromkeys([flag_for(name), f"--{name}"])
        parser.add_argument(
            *flags, default=argparse.SUPPRESS, metavar=value, help=option.metadata["help"]
        )
    parser.add_argument("command", nargs=argparse.REMAINDER)


def with_every_value(words: list[str]) -> list[str]:
    """Writes out the `true` that a flag implies, so that its command is never taken for a value."""
    words, i = list(words), 0
    while i < len(words) and words[i].startswith("--") and words[i] != "--":
        flag, rest = words[i].replace("_", "-"), words[i + 1 :]
        is_flag = any(_config.is_flag(n) and flag_for(n).startswith(flag) for n in _config.OPTIONS)
        if is_flag and not (rest[1:] and rest[0].lower() in _options.BOOLEANS):
            words[i] += "=true"
        i += 1 if "=" in words[i] else 2
    return words


def main(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise ValueError("no command was given")
    run(command, _config.parse({k: v for k, v in vars(args).items() if k in _config.OPTIONS}))

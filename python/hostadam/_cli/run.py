"""Runs a training command on hostadam, with no change to its code.

Each Adam or AdamW that the command builds then keeps its state in host RAM, where the gradients go
too if the GPU has no room for them. Most jobs need no option.
"""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any

from hostadam import _config, _options
from hostadam._frameworks import notice, switch
from hostadam._host import command as command_line
from hostadam._host import system
from hostadam._host.command import flag_for as flag_for


def enable_in_this_process() -> None:
    """Each of the command's Python processes calls this once it has imported torch."""
    switch.enable(**command_line.options())


def run(command: list[str], given: dict[str, Any]) -> None:
    """Becomes the command, so that its signals and exit status are its own."""
    path = [str(Path(__file__).parents[1] / "_startup"), os.environ.get("PYTHONPATH")]
    notice.begin_a_command()
    command_line.hand_down(given, command)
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hostadam run [OPTION...] -- COMMAND..."
    for name, option in _config.OPTIONS.items():
        choices = "[true|false|auto]" if option.default == _options.AUTO else "[true|false]"
        value = choices if _config.is_flag(name) else "VALUE"
        help_text = option.metadata["help"]
        parser.add_argument(
            flag_for(name), default=argparse.SUPPRESS, metavar=value, help=help_text
        )
        if "_" in name:
            parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)


def with_every_value(words: list[str]) -> list[str]:
    """Writes out the `true` that a flag implies, so that its command is never taken for a value."""
    words, i = list(words), 0
    while i < len(words) and words[i].startswith("--") and words[i] != "--":
        flag, rest = words[i].replace("_", "-"), words[i + 1 :]
        is_flag = any(_config.is_flag(n) and flag_for(n).startswith(flag) for n in _config.OPTIONS)
        if is_flag and not (rest[1:] and rest[0].lower() in (*_options.BOOLEANS, _options.AUTO)):
            words[i] += "=true"
        i += 1 if "=" in words[i] else 2
    return words


def main(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise ValueError("no command was given")
    run(command, _config.parse({k: v for k, v in vars(args).items() if k in _config.OPTIONS}))

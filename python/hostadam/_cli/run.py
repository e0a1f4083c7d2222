"""Runs a command with hostadam.enable() in all its Python processes.

Each Adam or AdamW that the command builds then keeps its state in host RAM.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hostadam._frameworks import options, switch, takeover
from hostadam._optim.adam import Adam

# DeepSpeed's launcher passes the variables that begin with PYTHON to the other machines, so they
# get the options wherever they get PYTHONPATH.
_OPTIONS_VARIABLE = "PYTHON_HOSTADAM_OPTIONS"
_NOTICE = (
    "hostadam run: the command has ended, and no optimizer on this machine was taken over. Either "
    "it built none, or a line above says why it was left alone.\n"
)
# In the background, this waits until its input is closed, and then prints the file if it remains.
_WATCHER = 'exec 3<&0; (read -r _ <&3; cat -- "$1"; rm -f -- "$1") &'


def enable_in_this_process() -> None:
    """Each of the command's Python processes calls this once it has imported torch."""
    switch.enable_unchecked(json.loads(os.environ.get(_OPTIONS_VARIABLE, "{}")))


def _post_notice() -> str:
    """Returns a file that is printed when the command ends, unless a takeover has removed it.

    No parent stays to print it, since one would get the signals that are meant for the command.
    If the command is Python, it prints the file itself. For any other, a watcher waits for the
    end of a pipe that the command inherits.
    """
    descriptor, path = tempfile.mkstemp(prefix="hostadam-run-", suffix=f".{os.getpid()}")
    with os.fdopen(descriptor, "w") as file:
        file.write(_NOTICE)
    read_end, write_end = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _WATCHER, "hostadam-run", path],
        stdin=read_end,
        stdout=sys.__stderr__,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.set_inheritable(write_end, True)
    return path


def run(command: list[str], given: dict[str, Any]) -> None:
    """Becomes the command, so that its signals and exit status are its own."""
    path = [str(Path(__file__).parents[1] / "_startup"), os.environ.get("PYTHONPATH")]
    # If this is itself part of a command under `hostadam run`, the new notice speaks for both.
    takeover.withdraw_notice()
    os.environ[takeover.NOTICE_VARIABLE] = _post_notice()
    os.environ[_OPTIONS_VARIABLE] = json.dumps(given)
    os.environ["PYTHONPATH"] = ":".join(filter(None, path))
    # Python ignores these two, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        takeover.withdraw_notice()
        print(f"hostadam run: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _help(name: str) -> str:
    """Returns the argument's description in the optimizer's docstring."""
    match = re.search(rf"^( +){name}: (.*(\n\1 .*)*)", Adam.__doc__ or "", re.MULTILINE)
    return " ".join(match[2].split()).replace("%", "%%") if match else ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hostadam run [OPTION...] -- COMMAND..."
    for name, default in options.DEFAULTS.items():
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        kind: Any = {"action": "store_true"} if default is False else {"metavar": "VALUE"}
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=_help(name), **kind)
    parser.add_argument("command", nargs=argparse.REMAINDER)


def main(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise ValueError("no command was given")
    given = {name: value for name, value in vars(args).items() if name in options.DEFAULTS}
    with takeover.suspended():
        options.check(given)
    run(command, given)

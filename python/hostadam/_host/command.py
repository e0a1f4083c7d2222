"""The command line of `hostadam run`, as its processes inherit it."""

import json
import os
import shlex
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

# DeepSpeed's launcher passes the variables that begin with PYTHON to the other machines. It does
# not escape quotes or commas, so the values have none. hostadam_run.pth looks for the first too.
_OPTIONS, _WORDS = "PYTHON_HOSTADAM_OPTIONS", "PYTHON_HOSTADAM_COMMAND"
_LONGEST_COMMAND = 4000


def hand_down(options: Mapping[str, Any], words: list[str]) -> None:
    text = shlex.join(words)
    os.environ[_OPTIONS] = quote(json.dumps(options), safe="")
    os.environ[_WORDS] = quote(os.fsencode(text if len(text) < _LONGEST_COMMAND else "COMMAND"), "")


def options() -> dict[str, Any]:
    return dict(json.loads(unquote(os.environ.get(_OPTIONS, "{}"))))


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def with_options(changes: Mapping[str, Any]) -> str | None:
    """Returns the whole command with these options changed, or None outside `hostadam run`."""
    if _WORDS not in os.environ:
        return None
    words = ["hostadam", "run"]
    for name, value in {**options(), **changes}.items():
        words += [flag_for(name), *([] if value is True else [str(value).lower()])]
    return f"{shlex.join(words)} -- {unquote(os.environ[_WORDS])}"

"""Prints the requirements of `build` or of an extra in pyproject.toml, one per line."""

import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())


def requirements(name: str) -> list[str]:
    if name == "build":
        return list(PYPROJECT["build-system"]["requires"])
    found = list(PYPROJECT["project"]["dependencies"])
    for line in PYPROJECT["project"]["optional-dependencies"][name]:
        included = re.fullmatch(r"hostadam\[(\w+)\]", line)
        found += requirements(included[1]) if included else [line]
    return found


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(requirements(sys.argv[1]))))

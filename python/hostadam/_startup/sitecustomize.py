"""Every Python process of `hostadam run` starts here.

The command puts this folder on PYTHONPATH. In an environment that has hostadam, hostadam_run.pth
puts it on the path too, since a script may have replaced that variable.

hostadam is imported only once the process has imported torch, which many helpers never do.
"""

import importlib.machinery
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_hostadam(_: object) -> None:
    try:
        importlib.import_module("hostadam")
    except ImportError as error:
        # The command may start helpers from other environments, and those must go on working.
        print(f"hostadam run: {sys.executable} runs without hostadam: {error}", file=sys.stderr)


def _enable(_: object) -> None:
    from hostadam._cli import run

    run.enable_in_this_process()


def _load(name: str) -> ModuleType:
    """Loads a module by its path, because importing the package would import torch."""
    module = ModuleType(f"_hostadam_{name}")
    path = f"{_HERE}/../_frameworks/{name}.py"
    importlib.machinery.SourceFileLoader(module.__name__, path).exec_module(module)
    return module


def _run_the_environments_sitecustomize() -> None:
    """This file hides that one. The path may also have its copy from another environment."""
    others = [
        entry for entry in sys.path if not os.path.abspath(entry).endswith("/hostadam/_startup")
    ]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


_imports = _load("imports")
# These are two steps, since it may be the program's own `import hostadam` that imports torch.
_imports.when_imported("torch", _import_hostadam)
_imports.when_imported("hostadam", _enable)
_load("notice").listen()
_run_the_environments_sitecustomize()

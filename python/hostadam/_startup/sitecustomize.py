"""`hostadam run` puts this folder on PYTHONPATH, so that every Python process starts here."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: importlib.machinery.ModuleSpec | None) -> ModuleType | None:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _enable(_: ModuleType) -> None:
    try:
        from hostadam._frameworks.deepspeed import engine
    except ImportError as error:
        # Not an ImportError, which callers take to mean that DeepSpeed is not installed.
        raise RuntimeError(f"hostadam run: {sys.executable} cannot import hostadam") from error
    engine.takeover.enabled = True


# By its path: importing the package would import torch, also in launchers and helper processes.
if _imports := _execute(
    importlib.util.spec_from_file_location(
        "_hostadam_imports", f"{_HERE}/../_frameworks/imports.py"
    )
):
    _imports.when_imported("deepspeed", _enable)

# The environment's own sitecustomize, which this one hides.
_others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_execute(importlib.machinery.PathFinder.find_spec("sitecustomize", _others))

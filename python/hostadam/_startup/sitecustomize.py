"""`hostadam run` puts this folder on PYTHONPATH, so that every Python process starts here.

hostadam is imported only once the process has imported torch, which many helpers never do.
"""

import atexit
import importlib.machinery
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_NOTICE = os.environ.get("HOSTADAM_RUN_NOTICE", "")


def _import_hostadam(_: object) -> None:
    try:
        importlib.import_module("hostadam")
    except ImportError as error:
        # The command may start helpers from other environments, and those must go on working.
        print(f"hostadam run: {sys.executable} runs without hostadam: {error}", file=sys.stderr)


def _enable(_: object) -> None:
    from hostadam._cli import run

    run.enable_in_this_process()


def _print_notice() -> None:
    """The command's own process can print it before the shell's prompt or the container's end."""
    if _NOTICE.endswith(f".{os.getpid()}") and os.path.exists(_NOTICE):
        with open(_NOTICE) as notice:
            print(notice.read(), end="", file=sys.stderr)
        os.remove(_NOTICE)


def _run_the_environments_sitecustomize() -> None:
    """This file hides that one."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


# It is loaded by its path, because importing the package would import torch.
_imports = type(sys)("_hostadam_imports")
importlib.machinery.SourceFileLoader(
    _imports.__name__, f"{_HERE}/../_frameworks/imports.py"
).exec_module(_imports)
# These are two steps, since it may be the program's own `import hostadam` that imports torch.
_imports.when_imported("torch", _import_hostadam)
_imports.when_imported("hostadam", _enable)
atexit.register(_print_notice)
_run_the_environments_sitecustomize()

"""Each Python process of a front end's environment runs this at its start.

Several front ends decorate functions with `torch.jit.script`, which torch 2.16 no longer has.
"""

import runpy
from pathlib import Path

# It is loaded by its path, because importing hostadam would import torch in every process.
_IMPORTS = Path(__file__).parents[2] / "python/hostadam/_frameworks/imports.py"
runpy.run_path(str(_IMPORTS))["when_imported"](
    "torch", lambda torch: vars(torch.jit).setdefault("script", lambda function: function)
)

import os
import shlex

import pytest


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    """`front_ends.execute` turns off that of Hugging Face and of Gradio."""
    for name in ("DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def flags():
    """The flags for `hostadam run` that scripts/check_front_ends.py was given."""
    return shlex.split(os.environ.get("FRONT_END_FLAGS", ""))

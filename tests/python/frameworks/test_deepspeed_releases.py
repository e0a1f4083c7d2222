"""Which edits to DeepSpeed's source hostadam still recognises. No DeepSpeed code is run."""

import importlib.metadata
import importlib.util
from pathlib import Path

import pytest

from hostadam._frameworks.deepspeed import releases
from hostadam._frameworks.deepspeed.releases import ONE_PASS, SMALL_BUFFERS, STAGE_1_AND_2

FOLDER = Path(importlib.util.find_spec("deepspeed").origin).parent
SOURCE = (FOLDER / "runtime/zero/stage_1_and_2.py").read_text()
STEP = "    def step(self, closure=None):\n"
SCALING = "grad.data.mul_(1. / combined_scale)"


def unknown(source):
    return {
        (feature, method)
        for feature in (ONE_PASS, SMALL_BUFFERS)
        for method, found in releases.fingerprints(source, STAGE_1_AND_2, feature).items()
        if found not in releases.record()[feature][STAGE_1_AND_2].get(method, ())
    }


def edited(*pairs):
    source = SOURCE
    for old, new in pairs:
        assert old in source
        source = source.replace(old, new)
    return source


def test_edits_that_change_nothing_for_offload_turn_nothing_off():
    assert not unknown(
        edited(
            ("Not supporting closure.", "The closure is ignored."),
            (STEP, "    def step(self, closure: object = None) -> None:\n"),
            (SCALING, "grad.data.mul_(  # in place\n1.0/combined_scale); logger.info('scaled')"),
            ("def get_lr(self):", "def get_lr(self, group=0):"),
            ("del single_grad_partition", "single_grad_partition = None"),
        )
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (SCALING, "grad.data.mul_(2. / combined_scale)", (ONE_PASS, "unscale_and_clip_grads")),
        ("def _optimizer_step(", "def _step_group(", (ONE_PASS, "_optimizer_step")),
        (
            STEP,
            f"    def halve(self): self.single_partition_of_fp32_groups[0].grad /= 2\n{STEP}",
            (SMALL_BUFFERS, "halve"),
        ),
    ],
    ids=["another factor", "a renamed method", "a new user of the gradient"],
)
def test_an_edit_that_matters_turns_off_only_what_relies_on_it(old, new, expected):
    assert unknown(edited((old, new))) == {expected}


def test_advice():
    assert releases.advice(importlib.metadata.version("deepspeed") + "+local") == ""
    assert "From 0.18.3 on" in releases.advice("0.17.6")
    assert "checked with 0.16.9 to" in releases.advice("9.0.0")

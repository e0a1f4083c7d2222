"""The warning for parameters that a device map has left on `meta`."""

import accelerate
import pytest
import torch
from torch import nn

import hostadam


def dispatched():
    model = nn.Sequential(nn.Linear(10, 10, bias=False), nn.Linear(10, 30, bias=False))
    return accelerate.dispatch_model(model, {"0": 0, "1": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [hostadam.AdamW, torch.optim.AdamW])
def test_each_optimizer_with_such_parameters_warns_once(caplog, kind):
    model = dispatched()
    hostadam.enable()
    try:
        optimizers = kind(model.parameters()), kind(model[0].parameters())
    finally:
        hostadam.disable()
    (warning,) = (line for line in caplog.messages if "never train" in line)
    assert "300 of the optimizer's 400 parameters" in warning
    assert "take half as much in bf16" in warning
    del optimizers


@pytest.mark.gpu
def test_frozen_parameters_and_those_that_are_yet_to_be_materialised_get_no_warning(caplog):
    model = dispatched()
    model[1].requires_grad_(False)
    with accelerate.init_empty_weights():
        empty = nn.Linear(4, 4)
    hostadam.AdamW([*model.parameters(), *empty.parameters()])
    assert "never train" not in caplog.text

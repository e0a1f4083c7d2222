"""hostadam says what it has saved and cost, and which options did nothing."""

import logging
import re

import pytest
import torch
from torch import nn

import hostadam
from hostadam._advice import report
from hostadam._host import command

GIB = 1 << 30
USUAL = report.Findings(
    *(30 * GIB, 40 * GIB, 0.0, 0.0, 0, 80 * GIB),
    has_only_adapters=False,
    overlaps=False,
    micro_batches=1,
)


@pytest.fixture(autouse=True)
def _outside_the_command(monkeypatch):
    monkeypatch.setattr(command.os, "environ", dict(command.os.environ))
    monkeypatch.setattr(report, "_reports", [])
    yield
    hostadam.disable()


def train(steps, dtype=torch.bfloat16, kind=torch.optim.AdamW):
    model = nn.Linear(512, 512, bias=False).to("cuda", dtype)
    optimizer = kind(model.parameters())
    for _ in range(steps):
        model(model.weight.new_ones(512)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(
    ("facts", "change"),
    [
        ({"for_gradients": 0.6, "for_the_update": 0.2}, "longer or packed micro-batches"),
        ({"for_the_update": 0.3}, "--overlap could save up to 18%"),
        ({"for_the_update": 0.3, "micro_batches": 8}, None),
        ({"for_the_update": 0.3, "overlaps": True}, None),
        ({"for_the_update": 0.3, "spare_bytes": 60 * GIB}, "--gpu-state-bytes auto could save"),
        ({"for_the_update": 0.3, "spare_bytes": 90 * GIB, "has_only_adapters": True}, "without"),
        ({"for_gradients": 0.05, "for_the_update": 0.05, "spare_bytes": 90 * GIB}, None),
    ],
)
def test_the_one_change_that_is_named(facts, change):
    command.hand_down({}, ["job"])
    named = report.best_change(USUAL._replace(**facts))
    assert named is None if change is None else change in named


@pytest.mark.gpu
def test_one_line_after_a_few_steps_and_one_at_the_end(caplog):
    hostadam.enable(offload_gradients=True)
    optimizer = train(5)
    report._at_the_end()
    _, early, late = caplog.messages
    taken = f"{optimizer.stats()['host_bytes']['total'] / 2**20:.3g} MiB"
    figures = (
        rf"1.5 MiB of GPU memory saved, {taken} of RAM taken, and \d+% of a step spent waiting"
    )
    assert re.match(f"hostadam: after 3 steps: {figures}", early)
    assert re.match(f"hostadam: at the end of 5 steps: {figures}", late)


@pytest.mark.gpu
def test_the_programs_own_optimizer_reports_only_if_asked(caplog):
    train(3, kind=hostadam.AdamW)
    assert not caplog.messages
    with caplog.at_level(logging.INFO, "hostadam"):
        train(3, kind=hostadam.AdamW)
    assert "after 3 steps: 1 MiB of GPU memory saved" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "dtype", "cause"),
    [
        ({"accumulation_dtype": "bfloat16"}, torch.bfloat16, "no gradient has had to leave"),
        ({"weight_bits": 24}, torch.float32, "no weight is in bfloat16"),
        ({"gpu_state_bytes": "4000GiB"}, torch.bfloat16, "it is no limit on a card of"),
        ({"gpu_state_bytes": "4KiB"}, torch.bfloat16, "no parameter's state fits"),
        ({"seed": 5}, torch.bfloat16, "none of these formats rounds at random"),
        ({"weight_bits": 24, "seed": 5, "overlap": True}, torch.bfloat16, None),
    ],
)
def test_an_option_without_effect_says_so(caplog, options, dtype, cause):
    hostadam.enable(**options)
    train(2, dtype)
    lines = [line for line in caplog.messages if "no effect" in line]
    assert [cause in line and next(iter(options)) in line for line in lines] == [True] * bool(cause)


def test_a_job_that_cannot_fit_stops_before_its_first_backward_with_the_command(machine):
    command.hand_down({"overlap": True}, ["trl", "sft", "--config", "my job.yaml"])
    machine.write({"proc/meminfo": "MemAvailable: 14000 kB"})
    hostadam.enable()
    model = nn.Linear(2048, 2048, bias=False).bfloat16()
    _optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(MemoryError) as caught:
        model(model.weight.new_ones(2048))
    flags = "--overlap --state-dtype int8 --weight-bits 24"
    whole = f"hostadam run {flags} -- trl sft --config 'my job.yaml'"
    assert f"This would fit, in 0.01 GiB:\n\n    {whole}\n" in str(caught.value)


def test_parameters_that_are_frozen_after_all_do_not_stop_the_job(machine):
    machine.write({"proc/meminfo": "MemAvailable: 14000 kB"})
    model = nn.Linear(2048, 2048)
    optimizer = hostadam.AdamW(model.parameters())
    model.weight.requires_grad_(False)
    model(torch.ones(2048)).sum().backward()
    optimizer.step()
    assert optimizer.updated_elements == 2048

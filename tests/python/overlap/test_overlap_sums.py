"""The sum of micro-batches in bfloat16."""

import pytest
import torch
from torch import nn

import hostadam
from hostadam import _core
from twins import DTYPES, assert_same_bits, snapshot, through_a_file

SETTINGS = {"overlap": True, "offload_gradients": True, "accumulation_dtype": "BF16"}


def test_it_takes_two_bytes_and_is_right_on_average_where_torchs_sum_stalls(move):
    model = move(nn.ParameterList([torch.zeros(4000, dtype=torch.bfloat16)]))
    optimizer = hostadam.AdamW(model.parameters(), **SETTINGS)
    for size in (1.0, *[2.0**-10] * 256):
        (model[0] * size).sum().backward()
    assert model[0].grad.float().mean().item() == pytest.approx(1.25, rel=0.003)
    assert optimizer.stats()["host_bytes"]["gradients"] == 2 * 4000


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bits_depend_on_the_seed_and_not_on_a_resume(move, dtype):
    def run(seed=0, resumes=False):
        torch.manual_seed(0)
        model = move(nn.ParameterList([torch.randn(9001).to(dtype)]))
        optimizer = hostadam.AdamW(model.parameters(), seed=seed, **SETTINGS)
        for step in range(4):
            if resumes and step == 2:
                saved = through_a_file(optimizer.state_dict())
                optimizer = hostadam.AdamW(model.parameters(), **SETTINGS)
                optimizer.load_state_dict(saved)
            for _ in range(3):
                (model[0] * torch.randn(9001).to(model[0])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    expected = run()
    assert_same_bits(run(resumes=True), expected)
    assert not torch.equal(run(seed=1)["state"][0]["exp_avg"], expected["state"][0]["exp_avg"])


@pytest.mark.parametrize("accumulation_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_is_that_of_the_stored_sum_on_every_instruction_set(
    monkeypatch, dtype, accumulation_dtype
):
    norms = set()
    for isa in _core.available_isas():
        monkeypatch.setenv("HOSTADAM_ISA", isa)
        torch.manual_seed(0)
        param = nn.Parameter(torch.zeros(9001, dtype=dtype))
        optimizer = hostadam.AdamW(
            [param], offload_gradients=True, accumulation_dtype=accumulation_dtype
        )
        for _ in range(3):
            (param * torch.randn(9001).to(dtype)).sum().backward()
        norms.add(norm := param.grad.norm(dtype=torch.float64).item())
        assert norm == pytest.approx(
            param.grad.on_host.buffer.tensor.double().norm().item(), rel=1e-12
        )
        assert optimizer.stats()["isa"] == isa
    assert len(norms) == 1

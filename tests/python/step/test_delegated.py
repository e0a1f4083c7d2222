"""Parameters that the kernel cannot take get torch's own update, inside the same optimizer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import hostadam
from twins import assert_same_bits, through_a_file

DTYPES = [torch.float64, torch.float32, torch.complex64, torch.complex128]


def start(place, kind, **options):
    torch.manual_seed(0)
    params = [place(torch.randn(5, 3, dtype=dtype)) for dtype in DTYPES]
    return params, kind(params, lr=0.1, weight_decay=0.1, **options)


def train(params, optimizer, seeds, clip=None):
    for seed in seeds:
        torch.manual_seed(seed)
        for param in params:
            param.grad = torch.randn(5, 3, dtype=param.dtype).to(param.device)
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()


def outcome(params, optimizer):
    state = optimizer.state_dict()["state"]
    return [p.cpu() for p in params], [{k: v.cpu() for k, v in state[i].items()} for i in range(4)]


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_one_norm_one_checkpoint_and_one_log_line(place, caplog, name, limit):
    options = {"amsgrad": True, "maximize": True}
    theirs = start(torch.clone, getattr(torch.optim, name), **options)
    train(*theirs, range(5), limit)

    params, ours = start(place, getattr(hostadam, name), max_grad_norm=limit, **options)
    train(params, ours, range(2))
    assert caplog.text.count("torch's own Adam updates parameter 0 of group 0") == 1
    assert "and 2 more" in caplog.text
    saved = through_a_file(ours.state_dict())
    pristine = copy.deepcopy(saved)
    ours = getattr(hostadam, name)(params, max_grad_norm=limit)
    ours.load_state_dict(saved)
    train(params, ours, range(2, 5))

    torch.testing.assert_close(outcome(params, ours), outcome(*theirs), rtol=1e-5, atol=1e-6)
    assert_same_bits(saved["state"], pristine["state"])
    assert ours.state[params[0]]["exp_avg"].device == params[0].device
    assert ours.updated_elements == 3 * 15


def test_without_bias_correction_and_with_int_steps():
    params, ours = start(torch.clone, hostadam.FusedAdam, bias_correction=False)
    params[0].copy_(params[1])
    for _ in range(3):
        params[1].grad = torch.randn(5, 3)
        params[0].grad = params[1].grad.double()
        ours.step()
    torch.testing.assert_close(params[0].float(), params[1])
    assert [state["step"] for state in ours.state.values()] == [3, 3]


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_model_that_turns_to_fp64_and_back_keeps_its_moments(state_dtype):
    model = nn.Linear(4096, 1, bias=False)
    optimizer = hostadam.AdamW(model.parameters(), state_dtype=state_dtype)
    for dtype in (torch.bfloat16, torch.float64, torch.float32):
        optimizer.zero_grad()
        model.to(dtype)(torch.ones(4096, dtype=dtype)).backward()
        optimizer.step()
    expected = torch.full((1, 4096), 1 - 0.9**3)
    close = {"rtol": 0.2, "atol": 0} if state_dtype == "int8" else {}
    torch.testing.assert_close(optimizer.state[model.weight]["exp_avg"], expected, **close)


def test_a_subclass_with_operators_of_its_own():
    def run(kind):
        torch.manual_seed(0)
        param = TwoTensor(torch.randn(6), torch.randn(6))
        optimizer = kind([param], foreach=False)
        for _ in range(3):
            optimizer, saved = kind([param], foreach=False), optimizer.state_dict()
            optimizer.load_state_dict(saved)
            param.grad = TwoTensor(torch.randn(6), torch.randn(6))
            optimizer.step()
        return param.a, param.b

    assert_same_bits(run(hostadam.AdamW), run(torch.optim.AdamW))


def test_torchaos_int8_weights_train_as_with_torch():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    def run(kind):
        torch.manual_seed(0)
        model = nn.Linear(16, 16, bias=False)
        quantize_(model, int8_weight_only_quantized_training())
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0, foreach=False)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 16)).square().sum().backward()
            optimizer.step()
        return model.weight.int_data, model.weight.scale

    assert_same_bits(run(hostadam.AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize("overlaps", [False, True])
def test_torchaos_float8_weight_goes_to_the_kernel(overlaps):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def run(kind):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1).double())
        config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        convert_to_float8_training(model, config=config, module_filter_fn=lambda _, n: n == "0")
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-4)
        if overlaps and kind is hostadam.AdamW:
            optimizer.overlap(model, offload_gradients=True)
        for _ in range(3):
            optimizer.zero_grad()
            model[1](model[0](torch.randn(16, 16)).double()).square().mean().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer, [getattr(p, "_tensor", p).detach() for p in model.parameters()]

    (optimizer, ours), (_, theirs) = run(hostadam.AdamW), run(torch.optim.AdamW)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert optimizer.updated_elements == 3 * (16 * 16 + 16)

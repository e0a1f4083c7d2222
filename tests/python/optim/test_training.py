"""Real models train through hostadam."""

import copy
import re
import subprocess
import sys

import pytest
import torch

import finetune
import hostadam


@pytest.mark.gpu
@pytest.mark.downloads
def test_distilgpt2_in_bf16_follows_torch_with_fp32_masters():
    model, tokens = finetune.pretrained("distilbert/distilgpt2")
    model, tokens = model.to("cuda", torch.bfloat16).eval(), tokens.cuda()
    other = copy.deepcopy(model)
    masters = [p.detach().float() for p in other.parameters()]
    ours = hostadam.AdamW(model.parameters(), lr=2e-5, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(masters, lr=2e-5)

    curves = []
    for step in range(16):
        batch = tokens[step % 4 * 64 :][:64].view(2, 32)
        losses = [finetune.loss_of(m, batch) for m in (model, other)]
        sum(losses).backward()
        curves.append([loss.item() for loss in losses])
        ours.step()
        ours.zero_grad()
        for master, param in zip(masters, other.parameters(), strict=True):
            master.grad, param.grad = param.grad.float(), None
        # In double precision: torch's fp32 sum over the 39M-element embedding is too low.
        norm = sum(m.grad.double().square().sum() for m in masters).sqrt()
        torch.nn.utils.clip_grads_with_norm_(masters, 1.0, norm.float())
        theirs.step()
        torch._foreach_copy_([p.detach() for p in other.parameters()], masters)

    mine, reference = zip(*curves, strict=True)
    assert sum(reference[-4:]) < 0.8 * sum(reference[:4])
    # The forward pass is in bf16, where one weight rounded the other way moves the loss a little.
    assert mine == pytest.approx(reference, rel=0.02)


@pytest.mark.gpu
def test_the_example_learns():
    command = [sys.executable, finetune.__file__, "--steps", "40", "--overlap"]
    output = subprocess.check_output(command, text=True)
    first, last = map(float, re.search(r"loss +([\d.]+) -> ([\d.]+)", output).groups())
    assert last < 0.7 * first

"""Minutes long, and 18 GiB at its peak: `pytest tests/long`."""

import io
import mmap
import os

import pytest
import torch
from torch import nn

import hostadam
from twins import memory, precise

STEPS, STEPS_PER_SAVE, STEPS_PER_EPOCH = 20_000, 1000, 250


def usage():
    counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")]
    with open("/proc/self/maps") as maps:
        return memory() / 2**20, *counts, len(maps.readlines())


@pytest.mark.parametrize("overlaps", [False, True])
def test_memory_threads_and_descriptors_stay_flat(simulator, overlaps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 16))
    model.to("cuda", torch.bfloat16)
    optimizer = hostadam.AdamW(model.parameters(), max_grad_norm=1.0)
    optimizer.overlap(model if overlaps else None, offload_gradients=True)
    data = torch.randn(STEPS_PER_EPOCH * 4, 16).bfloat16()
    samples, losses = [], []
    for epoch in range(1, STEPS // STEPS_PER_EPOCH + 1):
        for batch in torch.utils.data.DataLoader(data, batch_size=4, num_workers=2):
            batch = batch.cuda()
            loss = (model(batch) - batch).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if epoch * STEPS_PER_EPOCH % STEPS_PER_SAVE == 0:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            samples.append((*usage(), simulator.counts().events))

    print("MiB, threads, descriptors, mappings, CUDA events:", samples[2], "to", samples[-1])
    assert optimizer.updated_elements == STEPS * sum(p.numel() for p in model.parameters())
    assert losses[-1] < 0.01
    # A loader's own threads and pipes may outlive it for a moment, so each half's least counts.
    early, late = (map(min, zip(*half, strict=True)) for half in (samples[2:10], samples[-5:]))
    for before, after, slack in zip(early, late, (4, 0, 0, 16, 0), strict=True):
        assert after <= before + slack, samples


def test_a_tensor_of_more_than_2_to_the_31_elements():
    count, edge = 2**31 + 1000, 100

    def zeros():
        return torch.frombuffer(mmap.mmap(-1, 2 * count, mmap.MAP_PRIVATE), dtype=torch.bfloat16)

    marked = torch.cat([torch.arange(2 * edge) + i for i in (0, 2**31 - edge, count - 2 * edge)])
    param, twin = zeros(), torch.randn(len(marked)).bfloat16().float()
    param.grad, twin.grad = zeros(), torch.randn(len(marked)).bfloat16().float()
    param[marked], param.grad[marked] = twin.bfloat16(), twin.grad.bfloat16()

    ours = hostadam.AdamW([param], lr=0.1, state_dtype="bfloat16", max_grad_norm=1.0)
    ours.step()
    norm = torch.nn.utils.clip_grad_norm_([twin], 1.0)
    theirs = torch.optim.AdamW([twin], lr=0.1, foreach=False)
    theirs.step()

    assert ours.grad_norm == pytest.approx(norm.item(), rel=1e-6)
    state = {key: value[marked] for key, value in ours.state[param].items() if key != "step"}
    torch.testing.assert_close(precise(param[marked], state), twin)
    for key in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(state[key].float(), theirs.state[twin][key], rtol=2**-7, atol=0)
    assert sum(int(part.count_nonzero()) for part in param.split(1 << 24)) == len(marked)

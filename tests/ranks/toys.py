"""A small model, its data, and comparisons between runs."""

import torch
import torch.distributed as dist
from torch import nn

from hostadam._torch import shards

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.3}
MOMENTS = ("exp_avg", "exp_avg_sq")


def model(dtype=torch.float32, outputs=1):
    """Its shards are uneven, and with one output the last layer's are empty on the second rank."""
    torch.manual_seed(0)
    layers = nn.Linear(9, 31), nn.Tanh(), nn.Linear(31, 7), nn.Tanh(), nn.Linear(7, outputs)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def loss_at(module, step, dtype=torch.float32):
    """Every rank gets the same batch, so their mean gradient is exactly a single process's."""
    inputs = torch.randn(4, 9, generator=torch.Generator().manual_seed(step))
    return (module(inputs.to(DEVICE, dtype)).float() - 3).square().mean()


def train(module, optimizer, steps, dtype=torch.float32, clip=None):
    losses = []
    for step in steps:
        loss = loss_at(module, step, dtype)
        loss.backward()
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def moments(optimizer):
    """Copies of this rank's part of every moment."""
    states = (state for state in optimizer.state.values() if state)
    return [shards.local(state[key]).to("cpu", copy=True) for state in states for key in MOMENTS]


def assert_near(actual, expected, tolerance=1e-5):
    """Each element, within a share of its tensor's largest."""
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        a, b = torch.as_tensor(a).float().cpu(), torch.as_tensor(b).float().cpu()
        largest = b.abs().max().item() if b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * largest)


def assert_same(actual, expected):
    assert_near(actual, expected, 0)


def assert_kernel_ran_on_shards(optimizer, parameters, steps):
    """All ranks together updated each of `parameters` elements once a step, padding aside."""
    counts = [0] * dist.get_world_size()
    dist.all_gather_object(counts, optimizer.updated_elements)
    assert parameters * steps <= sum(counts) < 1.2 * parameters * steps
    assert min(counts) > 0
    assert all(
        shards.local(t).is_cpu
        for s in optimizer.state.values()
        for t in s.values()
        if torch.is_tensor(t)
    )


PARAMETERS = 9 * 31 + 31 + 31 * 7 + 7 + 7 + 1

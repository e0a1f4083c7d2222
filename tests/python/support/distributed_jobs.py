"""A small job that saves and resumes through torch.distributed.checkpoint, in one process."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from twins import with_float_moments

MOMENTS = ("exp_avg", "exp_avg_sq")


class Job:
    """It is torch's `Stateful`. Only the two weights are large enough for int8 moments."""

    def __init__(self, kind, dtype=torch.float32, device="cpu", flat=False, **options):
        torch.manual_seed(0)
        convolution = nn.Conv2d(24, 24, 3).to(memory_format=torch.channels_last)
        self.model = nn.Sequential(nn.Linear(64, 65), convolution).to(device, dtype)
        self.optimizer = kind(self.model.parameters(), **options)
        self._options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def train(self, steps):
        for step in steps:
            torch.manual_seed(step)
            for param in self.model.parameters():
                param.grad = torch.empty_like(param).copy_(torch.randn(param.shape))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def entries(self):
        return [dict(self.optimizer.state[param]) for param in self.model.parameters()]

    def moments(self):
        """Returns torch's keys alone, in fp32 on the CPU."""
        return [
            {key: torch.as_tensor(entry[key]).cpu().float() for key in ("step", *MOMENTS)}
            for entry in map(with_float_moments, self.entries())
        ]

    def state_dict(self):
        state = get_optimizer_state_dict(self.model, self.optimizer, options=self._options)
        return {"model": self.model.state_dict(), "optimizer": state}

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved["model"])
        state = saved["optimizer"]
        set_optimizer_state_dict(self.model, self.optimizer, state, options=self._options)

    def save(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save({"job": self}, checkpoint_id=folder)
        return self

    def resume(self, folder, partial=False):
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True) if partial else None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({"job": self}, checkpoint_id=folder, planner=planner)
        return self

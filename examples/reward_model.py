"""A reward model that calls deepspeed.initialize with its own optimizer, on several ranks.

torchrun --nproc-per-node 2 examples/reward_model.py [--model NAME]

It learns to prefer text to the same text shuffled.
"""

import argparse
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

import hostadam
from help_text import CONTEXT, causal_lm, tokens_for

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


class RewardModel(torch.nn.Module):
    def __init__(self, model_name: str | None) -> None:
        super().__init__()
        self.body = causal_lm(model_name).base_model
        self.score = torch.nn.Linear(self.body.config.hidden_size, 1, bias=False)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.score(self.body(tokens).last_hidden_state.mean(1)).float()


def main(argv: list[str] | None = None) -> tuple[Any, list[float]]:
    hostadam.deepspeed.enable()  # the one added line

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or folder; default: a toy")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--local_rank", help="set by the deepspeed launcher")
    args = parser.parse_args(argv)

    model = RewardModel(args.model)
    optimizer = DeepSpeedCPUAdam(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

    windows = tokens_for(args.model).unfold(0, CONTEXT, CONTEXT)
    torch.manual_seed(engine.global_rank)
    losses = []
    for step in range(args.steps):
        chosen = windows[torch.randint(len(windows), (4,))]
        pairs = torch.cat([chosen, chosen[:, torch.randperm(CONTEXT)]])
        good, bad = engine(pairs.to(engine.device)).chunk(2)
        loss = -torch.nn.functional.logsigmoid(good - bad).mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if engine.global_rank == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}")
    return engine, losses


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()

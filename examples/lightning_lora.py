"""LoRA on a frozen bf16 model, under Lightning's deepspeed_stage_2.

python examples/lightning_lora.py [--model NAME]
"""

import argparse
from typing import Any

import lightning
import peft
import torch

from help_text import causal_lm, samples_for
from hostadam import FusedAdam  # was: from deepspeed.ops.adam import FusedAdam


class LoRA(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model_name: str | None) -> None:
        super().__init__()
        config = peft.LoraConfig(r=8, target_modules="all-linear")
        self.model = peft.get_peft_model(causal_lm(model_name, torch.bfloat16), config)

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [{"params": [p for p in self.parameters() if p.requires_grad]}]
        return FusedAdam(
            groups,
            lr=1e-3,
            betas=(0.9, 0.99),
            eps=1e-8,
            bias_correction=True,
            adam_w_mode=False,
            weight_decay=0,
            amsgrad=False,
        )


def main(argv: list[str] | None = None) -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or folder; default: a toy")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args(argv)

    trainer = lightning.Trainer(
        strategy="deepspeed_stage_2",
        precision="bf16-true",
        gradient_clip_val=1.0,
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LoRA(args.model), torch.utils.data.DataLoader(samples_for(args.model), 4))
    return trainer


if __name__ == "__main__":
    main()

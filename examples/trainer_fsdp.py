"""A full bf16 fine-tune through Trainer and FSDP.

torchrun --nproc-per-node 2 examples/trainer_fsdp.py --fsdp "full_shard auto_wrap" \\
    --bf16 --max_steps 50 --output_dir out [--model NAME]
"""

from typing import Any

import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments

import hostadam  # noqa: F401  # This makes optim="hostadam" valid.
from help_text import causal_lm, samples_for


def main(argv: list[str] | None = None) -> Any:
    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--model", help="a Hugging Face name or folder; default: a toy")
    parser.set_defaults(optim="hostadam")
    args, own = parser.parse_args_into_dataclasses(argv)
    model = causal_lm(own.model, torch.bfloat16)
    trainer = Trainer(model, args, train_dataset=samples_for(own.model))
    trainer.train(args.resume_from_checkpoint)
    return trainer


if __name__ == "__main__":
    main()

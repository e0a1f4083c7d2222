"""A full fine-tune through Trainer and ZeRO-3, with `offload_optimizer` added to its JSON.

torchrun --nproc-per-node 2 examples/trainer_zero3.py --deepspeed examples/trainer_zero3.json \\
    --bf16 --max_steps 50 --output_dir out [--model NAME]
"""

from typing import Any

from transformers import HfArgumentParser, Trainer, TrainingArguments

import hostadam
from help_text import causal_lm, samples_for


def main(argv: list[str] | None = None) -> Any:
    hostadam.deepspeed.enable()  # the one added line

    parser = HfArgumentParser(TrainingArguments)
    parser.add_argument("--model", help="a Hugging Face name or folder; default: a toy")
    args, own = parser.parse_args_into_dataclasses(argv)
    trainer = Trainer(causal_lm(own.model), args, train_dataset=samples_for(own.model))
    trainer.train(args.resume_from_checkpoint)
    return trainer


if __name__ == "__main__":
    main()

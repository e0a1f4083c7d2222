"""Stands for a YAML-driven program that you cannot edit. It knows nothing of hostadam.

hostadam run -- torchrun --nproc-per-node 2 examples/yaml_trainer.py examples/yaml_trainer.yaml
"""

import dataclasses
import sys

from transformers import HfArgumentParser, Trainer, TrainingArguments

from help_text import causal_lm, samples_for


@dataclasses.dataclass
class ModelArguments:
    model_name_or_path: str | None = None


def main() -> None:
    args, own = HfArgumentParser((TrainingArguments, ModelArguments)).parse_yaml_file(sys.argv[1])
    name = own.model_name_or_path
    Trainer(causal_lm(name), args, train_dataset=samples_for(name)).train()


if __name__ == "__main__":
    main()

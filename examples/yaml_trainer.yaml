output_dir: out
max_steps: 50
logging_steps: 1
learning_rate: 1.0e-3
weight_decay: 0.1
bf16: true
# This line may stay: the `optimizer` block of the DeepSpeed config overrides it.
optim: paged_adamw_32bit
# Changed, to a ZeRO-3 config with `offload_optimizer` and an `optimizer` block.
deepspeed: examples/trainer_zero3.json
